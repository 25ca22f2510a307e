"""Figures as rows of text, which the terminal and the HTML page both show."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text

from loadgen.runs.folder import Run, Search, Setup
from loadgen.runs.records import Record
from loadgen.runs.score import ON_TIME_BAR, SLOWDOWN_BAR, Score, sample, score

MISSING = "–"
MOST_WORKERS = 128
BAR = f"{ON_TIME_BAR:.0%} on time and a slowdown of at most {SLOWDOWN_BAR:g}×"
LAG_S = 0.25  # an eighth of the default TTFT limit
LAG_SHARE, SPOILT_SHARE = 0.02, 0.25  # of requests sent later than that: worth a warning, and past judging
SOURCES = {
    "simulator": "the simulator: an engine model in virtual time, not GPUs",
    "simulated fleet": "the simulated fleet: an engine model behind real HTTP, not GPUs",
    "live": "a live URL",
}


class Grid(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def __rich__(self) -> Table:
        wide = len(self.header) > 6
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=wide)
        for index, title in enumerate(self.header):
            stacked = "\n".join(title.rsplit(" ", 1)) if wide else title
            table.add_column(Text(stacked), justify="right" if index else "left", overflow="fold")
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


def figures(runs: Sequence[Run], names: Iterable[str] = FIGURES) -> Grid:
    return Grid(["", *names], [[run.setup.name, *(FIGURES[name](run.score) for name in names)] for run in runs])


def comparison(runs: Sequence[Run]) -> Grid:
    """For a terminal: a column for each run or, where they would not fit, only the main figures."""
    if len(runs) > 4:
        return figures(runs, ["Failed", "On time", "Slowdown", "TTFT p99", "TPOT p99", "Cache hits"])
    grid = figures(runs)
    header, *rows = map(list, zip(grid.header, *grid.rows, strict=True))
    return Grid(header, rows)


def capacities(search: Search) -> Grid:
    tails = ["On time", "Slowdown", "TTFT p99", "TPOT p99"]
    rows = [
        [
            contender.policy,
            str(contender.aggregators),
            number(contender.capacity, "{:.3g}"),
            number(contender.concurrent_sessions, "{:,.0f}"),
            *(FIGURES[name](contender.score) if contender.score else MISSING for name in tails),
        ]
        for contender in search.contenders
    ]
    return Grid(["Policy", "Aggre-\ngators", "Capacity", "Sessions", *tails], rows)


def capacity_key(search: Search) -> str:
    return (
        f"Capacity is the highest load ({search.load_unit}) with {BAR}. "
        "The sessions open at once, and the other figures, are at that load."
    )


def worker_name(worker: str | None) -> str:
    return (worker or "unknown worker").removeprefix("http://")


def worker_order(name: str) -> str:
    """Puts worker-2 before worker-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(6), name)


def workers(run: Run) -> Grid:
    decoded: dict[str, list[Record]] = defaultdict(list)
    for record in run.records:
        decoded[worker_name(record.worker)].append(record)
    sent = Counter(worker_name(r.prefill_worker) for r in run.records if r.prefill_worker and r.error is None)

    def row(name: str, records: list[Record], handed_off: int) -> list[str]:
        own, served = score(sample(records, run.setup.limits)), [r for r in records if r.error is None]
        input_tokens = sum(record.input_tokens for record in served)
        ideal = sum(record.ideal_cached_tokens for record in served) / input_tokens if input_tokens else None
        moved = sum(record.input_tokens for record in served if record.prefill_worker)
        shown = (FIGURES[figure](own) for figure in ("Requests", "On time", "TPOT p99", "Cache hits"))
        return [name, *shown, percent(ideal), f"{handed_off:,}", f"{own.handoffs:,}", f"{moved:,}"]

    names = sorted({*decoded, *sent}, key=worker_order)
    rows = [row(name, decoded[name], sent[name]) for name in names[:MOST_WORKERS]] if len(names) > 1 else []
    header = ["Worker", "Requests", "On time", "TPOT p99", "Cache hits", "Ideal hits"]
    handoffs = ["Handoffs sent", "Handoffs received", "Their prompt tokens"]
    return Grid(header + handoffs, [*rows, row("All", run.records, sent.total())])


def reasons(run: Run) -> str:
    counts = Counter(record.reason for record in run.records if record.reason)
    return ", ".join(f"{reason} {count:,}" for reason, count in counts.most_common(12))


def setups(made: Sequence[Setup]) -> Grid:
    facts = [
        {"source": s.source, "trace": s.trace, **s.settings, "profile": s.profile.name, "made at": s.made_at}
        for s in made
    ]
    keys = dict.fromkeys(key for fact in facts for key in fact)
    return Grid(["", *(s.name for s in made)], [[key, *(fact.get(key, MISSING) for fact in facts)] for key in keys])


def verdict(runs: Sequence[Run], searches: Sequence[Search] = ()) -> str:
    if searches:
        return searches[0].verdict
    best, *others = sorted(runs, key=lambda run: (-(run.score.on_time_share or 0), run.score.slowdown or math.inf))
    top = best.score
    if top.failed == top.requests:
        return "No request succeeded." if any(run.records for run in runs) else "No request ended."
    if any(len(_lags_s(run)) > SPOILT_SHARE * len(run.records) for run in runs):
        return "No verdict: this machine fell too far behind the schedule. Lower --speed, or run it when idle."
    share, slowdown = percent(top.on_time_share), FIGURES["Slowdown"](top)
    if not others:
        outcome = "meets" if top.meets_bar else "misses"
        return f"{share} of requests were on time, with a slowdown of {slowdown}: that {outcome} the bar."
    met = [run.setup.name for run in (best, *others) if run.score.meets_bar]
    bar = f"The bar was met by {', '.join(met) if met else 'none of them'}."
    if tied := [run.setup.name for run in others if run.score.on_time_share == top.on_time_share]:
        return f"{', '.join([best.setup.name, *tied])}: a tie, with {share} of requests on time. {bar}"
    rest = " and ".join(f"{percent(run.score.on_time_share)} for {run.setup.name}" for run in others[:2])
    return f"{best.setup.name} had the most requests on time: {share}, against {rest}. {bar}"


def cautions(runs: Sequence[Run], searches: Sequence[Search] = ()) -> list[str]:
    """What a reader must know before trusting the figures. One that holds for every run is given once."""
    lines = [note for search in searches for note in search.setup.notes]
    if len({(run.setup.traffic, run.setup.limits) for run in runs}) > 1:
        lines.append("These runs differ in trace, load or limits, so they are not like for like.")
    found = [_cautions(run) for run in runs]
    for run, own in zip(runs, found, strict=True):
        lines += [line if all(line in other for other in found) else f"{run.setup.name}: {line}" for line in own]
    return list(dict.fromkeys(lines))


def _lags_s(run: Run) -> list[float]:
    return [lag_s for record in run.records if (lag_s := record.sent_s - record.due_s) > LAG_S]


def _cautions(run: Run) -> list[str]:
    lines = [] if run.complete else ["The run was cut short: the figures cover the requests that had ended."]
    lags_s = _lags_s(run)
    if len(lags_s) > LAG_SHARE * len(run.records):
        lines.append(
            f"The load generator could not keep up: {len(lags_s):,} requests were sent over {seconds(LAG_S)} "
            f"late (at worst {seconds(max(lags_s))}), and that counts in their latency. Lower the speed or the load."
        )
    kinds: dict[str, list[str]] = {}
    for error in filter(None, (record.error for record in run.records)):
        kinds.setdefault(error[:8] + re.sub(r"\d+", "", error[8:]), []).append(error)  # alike but for token counts
    errors = sorted(kinds.values(), key=len, reverse=True)
    lines += [f"{len(alike):,} failed like this: {alike[0]}" for alike in errors[:3]]
    if rest := sum(map(len, errors[3:])):
        lines.append(f"{rest:,} failed in other ways, which records.jsonl holds.")
    return lines + run.setup.notes


def provenance(runs: Sequence[Run], searches: Sequence[Search]) -> str:
    made = [search.setup for search in searches] + [run.setup for run in runs]
    return "Figures from " + "; and from ".join(dict.fromkeys(SOURCES[setup.source] for setup in made)) + "."
