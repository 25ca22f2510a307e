"""How every run ends: the page is written, and the result goes to stdout as tables or as JSON."""

from collections.abc import Sequence
from pathlib import Path

from loadgen.report import tables
from loadgen.report.text import say
from loadgen.report.verdict import provenance, verdict, warnings
from loadgen.runs.results.folder import Run, Search, as_builtins
from loadgen.runs.results.records import CUT_OFF
from router.console import print_json, stdout


def show(page: Path, runs: Sequence[Run] = (), searches: Sequence[Search] = (), *, as_json: bool) -> None:
    from loadgen.report.page import write_page  # matplotlib is slow to import

    write_page(page, runs, searches)
    if as_json:
        results = [{"setup": run.setup, "complete": run.complete, "score": run.score} for run in runs]
        summary = {"verdict": verdict(runs, searches), "warnings": warnings(runs, searches), "report": str(page)}
        print_json(as_builtins({**summary, "runs": results, "searches": searches}))
        return
    if runs:
        stdout.print(tables.comparison(runs))
    for search in searches:
        stdout.print(tables.capacities(search), tables.capacity_key(search))
    endings = [line for search in searches for line in (search.verdict, search.config) if line] or [verdict(runs)]
    say(*warnings(runs, searches), provenance(runs, searches), "", *endings, f"Report: {page}")


def finish(folder: Path, runs: Sequence[Run], *, as_json: bool, may_refuse: bool = False) -> None:
    """Shows the runs, and exits with 130 after Ctrl-C, or 1 if a request failed other than by an intended overload."""
    if runs:
        show(folder / "report.html", runs, as_json=as_json)
    if not runs or not all(run.complete for run in runs):
        raise SystemExit(130)
    failed = (record for run in runs for record in run.records if record.error is not None)
    if any(not (may_refuse and (each.refused or each.unsent or each.error == CUT_OFF)) for each in failed):
        raise SystemExit(1)
