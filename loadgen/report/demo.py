"""Prints the demo's result in words that need no manual."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from loadgen.report.run_warnings import warnings
from loadgen.report.text import Grid, percent, print_lines, seconds, whole
from loadgen.runs.folder import RecordedRun
from router.console import stdout
from router.scheduling import DEFAULT_POLICY

LONG_WAIT_S = 5

_OURS = "This router"
_RIVALS = {
    "cache-aware": "follows the longest cached prefix, as SGLang's and vLLM's routers do by default",
    "least-prefill": "picks the GPU with the least to prefill, and is our benchmarks' strongest rival on this traffic",
}


def _waits_s(run: RecordedRun, *, first_turns: bool) -> list[float]:
    """Return the times to first token of the sessions' first turns, or of their follow-up turns."""
    waits_s = [record.ttft_s for record in run.records if (record.turn == 0) == first_turns]
    return [wait_s for wait_s in waits_s if wait_s is not None]


def _long_follow_up_waits(run: RecordedRun) -> str:
    return whole(sum(wait_s > LONG_WAIT_S for wait_s in _waits_s(run, first_turns=False)))


def _longest_follow_up_wait(run: RecordedRun) -> str:
    return seconds(max(_waits_s(run, first_turns=False), default=None))


def _longest_first_wait(run: RecordedRun) -> str:
    return seconds(max(_waits_s(run, first_turns=True), default=None))


def _late(run: RecordedRun) -> str:
    return whole(run.sample.requests - run.sample.on_time)


def _mean_first_wait(run: RecordedRun) -> str:
    waits_s = _waits_s(run, first_turns=True)
    return seconds(fmean(waits_s) if waits_s else None)


def _longest_stall(run: RecordedRun) -> str:
    stalls_s = [record.longest_stall_s for record in run.records if record.longest_stall_s is not None]
    return seconds(max(stalls_s, default=None))


_ROWS: dict[str, Callable[[RecordedRun], str]] = {
    f"Follow-ups that waited over {LONG_WAIT_S} s": _long_follow_up_waits,
    "Longest wait of a follow-up": _longest_follow_up_wait,
    "Longest pause in mid-reply": _longest_stall,
    "Mean wait of a first turn": _mean_first_wait,
    "Longest wait of a first turn": _longest_first_wait,
    "Requests on time": lambda run: percent(run.score.on_time_share),
    "Requests refused or unfinished": lambda run: whole(run.score.failed),
}


def show_demo(folder: Path, runs: Sequence[RecordedRun], traffic: str) -> None:
    """Write report.html in the folder, and print a table with what it means. `traffic` describes the load."""
    from loadgen.report.page import write_page  # matplotlib is slow to import, and --help does not need it

    page = folder / "report.html"
    write_page(page, runs, searches=())
    stdout.print(demo_table(runs))
    stdout.print(*_legend(runs, traffic), sep="\n")
    stdout.print()
    stdout.print(*conclusion(runs), sep="\n")
    print_lines(f"Charts, in which this router is called {DEFAULT_POLICY}: {page}")


def demo_table(runs: Sequence[RecordedRun]) -> Grid:
    """Return the figures that a user of an agent would notice, with a column for each policy."""
    names = [_OURS if run.setup.name == DEFAULT_POLICY else run.setup.name for run in runs]
    return Grid(["", *names], [[title, *map(figure, runs)] for title, figure in _ROWS.items()])


def _legend(runs: Sequence[RecordedRun], traffic: str) -> list[str]:
    limits = runs[0].setup.limits
    return [
        f"Traffic: {traffic}. No real GPU was used.",
        "A wait is the time to first token. A follow-up is any turn after a session's first.",
        f"On time means a wait of at most {limits.ttft_s:g} s plus "
        f"{limits.ttft_factor:g} times the request's own prefill, and then {1 / limits.tpot_s:.0f} tokens a second.",
        *(f"{name} {description}." for name, description in _RIVALS.items()),
    ]


def conclusion(runs: Sequence[RecordedRun]) -> list[str]:
    """Compare this router, whose run comes first, with the rivals' rules: what it gains, and what that costs.

    Return the runs' warnings instead, if they have any. A busy machine distorts the waits, and a request that was
    refused has none.
    """
    if problems := warnings(runs):
        return ["These figures do not give a fair comparison:", *(f"- {problem}" for problem in problems)]
    ours, *rivals = runs

    def theirs(figure: Callable[[RecordedRun], str]) -> str:
        return " and ".join(f"{figure(run)} with {run.setup.name}" for run in rivals)

    return [
        f"With this router, {_late(ours)} of {ours.score.requests:,} requests were late, against {theirs(_late)}.",
        f"The longest pause in a reply was {_longest_stall(ours)}, against {theirs(_longest_stall)}.",
        "This router cuts long prefills into slices, and runs short turns and replies between them. That can delay "
        f"big first prompts: the slowest waited {_longest_first_wait(ours)}, against {theirs(_longest_first_wait)}.",
    ]
