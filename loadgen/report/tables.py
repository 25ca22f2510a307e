"""Figures as rows of text, which the terminal and the HTML page both show."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text

from loadgen.runs.folder import Run, Search
from loadgen.runs.score import Score

MISSING = "–"
SOURCES = {
    "simulator": "the simulator: an engine model in virtual time, not GPUs",
    "simulated fleet": "the simulated fleet: an engine model behind real HTTP, not GPUs",
    "live": "a live URL",
}


class Grid(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def __rich__(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=len(self.header) > 6)
        for index, title in enumerate(self.header):
            table.add_column(Text(title), justify="right" if index else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*map(Text, row))
        return table


def seconds(value: float | None) -> str:
    if value is None:
        return MISSING
    if value < 0.9995:
        return f"{value * 1e3:.{1 if value < 0.1 else 0}f} ms"
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f} s"


def percent(share: float | None) -> str:
    return number(share, "{:.1%}")


def number(value: float | None, form: str) -> str:
    return MISSING if value is None else form.format(value)


def _time(metric: str, statistic: str) -> Callable[[Score], str]:
    return lambda score: seconds(getattr(getattr(score, metric), statistic, None))


FIGURES: dict[str, Callable[[Score], str]] = {
    "Requests": lambda score: f"{score.requests:,}",
    "Failed": lambda score: f"{score.failed:,}",
    "On time": lambda score: percent(score.on_time_share),
    "Slowdown": lambda score: number(score.slowdown, "{:.2f}×"),
    "TTFT mean": _time("ttft_s", "mean"),
    "TTFT p50": _time("ttft_s", "p50"),
    "TTFT p99": _time("ttft_s", "p99"),
    "TPOT p50": _time("tpot_s", "p50"),
    "TPOT p99": _time("tpot_s", "p99"),
    "Latency mean": _time("latency_s", "mean"),
    "Latency p99": _time("latency_s", "p99"),
    "Cache hits": lambda score: percent(score.hit_ratio),
    "Handoffs": lambda score: f"{score.handoffs:,}",
}


def comparison(runs: Sequence[Run]) -> Grid:
    """A column for each run; with more than fit a terminal, a row for each and the main figures only."""
    if len(runs) <= 4:
        rows = [[name, *(show(run.score) for run in runs)] for name, show in FIGURES.items()]
        return Grid(["", *(run.setup.name for run in runs)], rows)
    main = ["Failed", "On time", "Slowdown", "TTFT p99", "TPOT p99", "Cache hits"]
    return Grid(["", *main], [[run.setup.name, *(FIGURES[name](run.score) for name in main)] for run in runs])


def capacities(search: Search) -> Grid:
    figures = ["On time", "Slowdown", "TTFT p99", "TPOT p99"]
    rows = [
        [
            contender.policy,
            str(contender.aggregators),
            number(contender.capacity, "{:.3g}"),
            number(contender.concurrent_sessions, "{:,.0f}"),
            *(FIGURES[name](contender.score) if contender.score else MISSING for name in figures),
        ]
        for contender in search.contenders
    ]
    return Grid(["Policy", "Aggre-\ngators", f"Capacity,\n{search.load_unit}", "Sessions\nat once", *figures], rows)


def verdict(runs: Sequence[Run]) -> str:
    best, *others = sorted(runs, key=lambda run: (-(run.score.on_time_share or 0), run.score.slowdown or 0))
    score = best.score
    if score.failed == score.requests:
        return "No request succeeded." if score.requests else "No request finished."
    share = percent(score.on_time_share)
    if not others:
        bar = "meets" if score.meets_bar else "misses"
        return f"{share} of {score.requests:,} requests were on time, at a slowdown of {score.slowdown:.2f}×: this {bar} the bar."
    if all(run.score.on_time_share == score.on_time_share for run in others):
        return f"Every run had {share} of its requests on time; {best.setup.name} had the lowest slowdown."
    rest = ", ".join(f"{percent(run.score.on_time_share)} for {run.setup.name}" for run in others[:3])
    return f"{best.setup.name} had the most requests on time: {share}, against {rest}."


def cautions(runs: Sequence[Run]) -> list[str]:
    """What a reader must know before trusting the figures. One that holds for every run is given once."""
    found = [_cautions(run) for run in runs]
    common = [line for lines in found[:1] for line in lines if all(line in other for other in found)]
    own = [
        f"{run.setup.name}: {line}"
        for run, lines in zip(runs, found, strict=True)
        for line in lines
        if line not in common
    ]
    if len({(run.setup.trace, run.setup.settings.get("load"), run.setup.limits) for run in runs}) > 1:
        common.insert(0, "These runs differ in trace, load or limits, so they are not like for like.")
    return common + own


def _cautions(run: Run) -> list[str]:
    lines = [] if run.complete else ["The run was cut short: the figures cover the requests that had ended."]
    errors = Counter(record.error for record in run.records if record.error is not None)
    lines += [f"{count:,} failed: {error}" for error, count in errors.most_common(3)]
    if rest := sum(count for _, count in errors.most_common()[3:]):
        lines.append(f"{rest:,} failed with other messages, which records.jsonl holds.")
    return lines + run.setup.notes


def provenance(runs: Sequence[Run], searches: Sequence[Search]) -> str:
    setups = [*(search.setup for search in searches), *(run.setup for run in runs)]
    return "Figures from " + "; and from ".join(dict.fromkeys(SOURCES[setup.source] for setup in setups)) + "."
