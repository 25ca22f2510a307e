"""Ends a command: writes the HTML page, prints the results as tables or JSON, and sets the exit status."""

from collections.abc import Sequence
from pathlib import Path

from loadgen.report import tables
from loadgen.report.on_time import explain_on_time, first_tokens_on_time
from loadgen.report.run_warnings import warnings
from loadgen.report.text import print_lines
from loadgen.report.verdict import provenance, verdict
from loadgen.runs.folder import RecordedRun, SearchResult, as_builtins
from loadgen.runs.records import CUT_OFF, Record
from router.console import print_json, stdout

EXIT_FAILURES = 1
EXIT_INTERRUPTED = 130


def show(
    folder: Path, runs: Sequence[RecordedRun] = (), searches: Sequence[SearchResult] = (), *, as_json: bool
) -> None:
    """Write report.html in the folder, and print the results."""
    from loadgen.report.page import write_page  # matplotlib is slow to import, and --help does not need it

    page = folder / "report.html"
    write_page(page, runs, searches)
    if as_json:
        _print_as_json(page, runs, searches)
    else:
        _print_as_tables(page, runs, searches)


def show_and_exit(folder: Path, runs: Sequence[RecordedRun], *, as_json: bool, expects_overload: bool = False) -> None:
    """Show the runs, and set the exit status."""
    if runs:
        show(folder, runs, as_json=as_json)
    exit_with_status(runs, expects_overload=expects_overload)


def exit_with_status(runs: Sequence[RecordedRun], *, expects_overload: bool) -> None:
    """Exit with an error status after Ctrl-C, or if a request failed unexpectedly. Otherwise return."""
    if not runs or not all(run.complete for run in runs):
        raise SystemExit(EXIT_INTERRUPTED)
    failures = [record for run in runs for record in run.records if record.error is not None]
    if expects_overload:
        failures = [record for record in failures if not _is_due_to_overload(record)]
    if failures:
        raise SystemExit(EXIT_FAILURES)


def _is_due_to_overload(record: Record) -> bool:
    return record.refused or record.unsent or record.error == CUT_OFF


def _print_as_json(page: Path, runs: Sequence[RecordedRun], searches: Sequence[SearchResult]) -> None:
    document = {
        "verdict": verdict(runs, searches),
        "warnings": warnings(runs, searches),
        "report": str(page),
        "runs": [
            {
                "setup": run.setup,
                "complete": run.complete,
                "score": run.score,
                "first_tokens_on_time_share": first_tokens_on_time(run),
            }
            for run in runs
        ],
        "searches": searches,
    }
    print_json(as_builtins(document))


def _print_as_tables(page: Path, runs: Sequence[RecordedRun], searches: Sequence[SearchResult]) -> None:
    if runs:
        stdout.print(tables.narrow_runs_table(runs))
    for search in searches:
        print_lines("", search.verdict.replace("\n", "\n\n"))
        stdout.print(tables.capacity_table(search), tables.capacity_caption(search))
    print_lines(*explain_on_time(runs), *warnings(runs, searches), provenance(runs, searches), "")

    if not searches:
        print_lines(verdict(runs))
    print_lines(f"Report: {page}")
