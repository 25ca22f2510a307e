"""How every run ends: the page is written, and the result goes to stdout as tables or as JSON."""

from collections.abc import Sequence
from pathlib import Path

from loadgen.report import tables
from loadgen.runs.folder import Run, Search, plain
from router.console import print_json, stdout


def show(page: Path, runs: Sequence[Run] = (), searches: Sequence[Search] = (), *, as_json: bool) -> None:
    if as_json:
        results = [{"setup": run.setup, "complete": run.complete, "score": run.score} for run in runs]
        verdict = searches[0].verdict if searches else tables.verdict(runs)
        print_json(plain({"verdict": verdict, "runs": results, "searches": searches, "report": str(page)}))
        return
    for search in searches:
        stdout.print(tables.capacities(search))
        _say(*search.setup.notes, search.verdict, search.config)
    if runs and not searches:
        stdout.print(tables.comparison(runs))
        _say(*tables.cautions(runs), tables.verdict(runs))
    _say(tables.provenance(runs, searches), f"Report: {page}")


def _say(*lines: str) -> None:
    for line in filter(None, lines):
        stdout.print(line, soft_wrap=True)
