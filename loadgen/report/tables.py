"""The tables of runs and searches, which the terminal and the HTML page both show."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from loadgen.formatting import rounded
from loadgen.report.text import MISSING, Grid, number, percent, seconds, whole
from loadgen.runs.capacity_results import DeploymentResult
from loadgen.runs.folder import RecordedRun, RunSetup, SearchResult
from loadgen.runs.records import Record
from loadgen.runs.score import MAX_SLOWDOWN, MIN_ON_TIME_SHARE, LatencyLimits, Score, sample, score

SLO_IN_WORDS = f"{MIN_ON_TIME_SHARE:.0%} on time and a slowdown of at most {MAX_SLOWDOWN:g}×"
_MAX_RUNS_AS_COLUMNS = 4
_MAX_WORKER_ROWS = 128
_MAX_REASONS = 12

FIGURES: dict[str, Callable[[Score], str]] = {
    "Requests": lambda score: whole(score.requests),
    "Failed": lambda score: whole(score.failed - score.refused),
    "Refused": lambda score: whole(score.refused),
    "On time": lambda score: percent(score.on_time_share),
    "Slowdown": lambda score: number(score.slowdown, "{:.2f}×"),
    "TTFT mean": lambda score: seconds(score.ttft_s.mean if score.ttft_s else None),
    "TTFT p50": lambda score: seconds(score.ttft_s.p50 if score.ttft_s else None),
    "TTFT p99": lambda score: seconds(score.ttft_s.p99 if score.ttft_s else None),
    "TPOT p50": lambda score: seconds(score.tpot_s.p50 if score.tpot_s else None),
    "TPOT p99": lambda score: seconds(score.tpot_s.p99 if score.tpot_s else None),
    "Latency mean": lambda score: seconds(score.latency_s.mean if score.latency_s else None),
    "Latency p99": lambda score: seconds(score.latency_s.p99 if score.latency_s else None),
    "Cache hits": lambda score: percent(score.hit_ratio),
    "Handoffs": lambda score: whole(score.handoffs),
}
"""Each figure's title, and the function that formats it."""

_MAIN_FIGURES = ("Failed", "Refused", "On time", "Slowdown", "TTFT p99", "TPOT p99", "Cache hits")
_CAPACITY_FIGURES = ("On time", "Slowdown", "TTFT p99", "TPOT p99")
_WORKER_FIGURES = ("Requests", "On time", "TPOT p99", "Cache hits")


def _cells(score: Score | None, titles: Iterable[str]) -> list[str]:
    return [FIGURES[title](score) if score else MISSING for title in titles]


# Runs


def runs_table(runs: Sequence[RecordedRun], titles: Iterable[str] = FIGURES) -> Grid:
    """Return a row of figures for each run."""
    return Grid(["", *titles], [[run.setup.name, *_cells(run.score, titles)] for run in runs])


def narrow_runs_table(runs: Sequence[RecordedRun]) -> Grid:
    """Return the runs' figures to fit a terminal: a column for each run or, with many runs, only the main figures."""
    if len(runs) > _MAX_RUNS_AS_COLUMNS:
        return runs_table(runs, _MAIN_FIGURES)
    return runs_table(runs).transposed()


def setups_table(setups: Sequence[RunSetup]) -> Grid:
    """Return how each run or search was made, with a column for each."""
    columns = [
        {
            "source": setup.source,
            "trace": setup.trace,
            **setup.settings,
            "profile": setup.profile.name,
            "made at": setup.made_at,
        }
        for setup in setups
    ]
    keys = dict.fromkeys(key for column in columns for key in column)
    rows = [[key, *(column.get(key, MISSING) for column in columns)] for key in keys]
    return Grid(["", *(setup.name for setup in setups)], rows)


def routing_reasons(run: RecordedRun) -> str:
    """Return the router's commonest reasons for its choices, with their counts."""
    counts = Counter(record.reason for record in run.records if record.reason)
    return ", ".join(f"{reason} {count:,}" for reason, count in counts.most_common(_MAX_REASONS))


# Workers


def workers_table(run: RecordedRun) -> Grid:
    """Return a row for each worker, if there are several, and one for all of them."""
    records_by_worker: dict[str, list[Record]] = defaultdict(list)
    for record in run.admitted:
        records_by_worker[worker_name(record.worker)].append(record)
    handoffs_sent = Counter(
        worker_name(record.prefill_worker) for record in run.records if record.prefill_worker and record.error is None
    )

    limits = run.setup.limits
    names = sorted({*records_by_worker, *handoffs_sent}, key=natural_order)
    rows = []
    if len(names) > 1:
        for name in names[:_MAX_WORKER_ROWS]:
            rows.append(_worker_row(name, records_by_worker[name], handoffs_sent[name], limits))
    rows.append(_worker_row("All", run.records, handoffs_sent.total(), limits))
    header = ["Worker", *_WORKER_FIGURES, "Ideal hits", "Handoffs sent", "Handoffs received", "Their prompt tokens"]
    return Grid(header, rows)


def _worker_row(name: str, records: list[Record], handoffs_sent: int, limits: LatencyLimits) -> list[str]:
    worker_score = score(sample(records, limits))
    served = [record for record in records if record.error is None]
    input_tokens = sum(record.input_tokens for record in served)
    ideal_cached_tokens = sum(record.ideal_cached_tokens for record in served)
    received_tokens = sum(record.input_tokens for record in served if record.prefill_worker)
    return [
        name,
        *_cells(worker_score, _WORKER_FIGURES),
        percent(ideal_cached_tokens / input_tokens if input_tokens else None),
        whole(handoffs_sent),
        whole(worker_score.handoffs),
        whole(received_tokens),
    ]


def worker_name(worker: str | None) -> str:
    return (worker or "unknown worker").removeprefix("http://")


def natural_order(name: str) -> str:
    """Return a sort key that puts worker-2 before worker-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(6), name)


# Searches


def capacity_table(search: SearchResult) -> Grid:
    """Return a row for each deployment, with its capacity and its figures at that load."""
    with_tp = any(result.tp for result in search.contenders)
    rows = []
    for result in search.contenders:
        tp = [str(result.tp)] if with_tp else []
        capacity = [_agents_cell(result), _capacity_cell(result)]
        rows.append([result.policy, *tp, str(result.aggregators), *capacity, *_cells(result.score, _CAPACITY_FIGURES)])
    tp_title = ["TP"] if with_tp else []
    count_title = "Agents" if search.agents_per_load else "Sessions"
    return Grid(["Policy", *tp_title, "Aggre-\ngators", count_title, "Load", *_CAPACITY_FIGURES], rows)


def _agents_cell(result: DeploymentResult) -> str:
    agents = result.concurrent_sessions
    return rounded(agents, digits=2) if agents and agents < 10 else whole(agents)


def _capacity_cell(result: DeploymentResult) -> str:
    if result.capacity is None:
        return MISSING
    return f"~{rounded(result.capacity)}" if result.approximate else rounded(result.capacity)


def capacity_caption(search: SearchResult) -> str:
    caption = f"Each row is at the highest load ({search.load_unit}) with {SLO_IN_WORDS}."
    if any(result.approximate and result.capacity for result in search.contenders):
        caption += " A ~ marks an estimate, whose figures are from the nearest load that was run."
    return caption
