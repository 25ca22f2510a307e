"""Simulates what each tuned number of the scheduler is worth: `make bench-ablation TRACES=folder`.

Each row takes one number away, or sets it to the plainest value that it could have, on traffic that it is there for.
"""

import dataclasses
import gc
import math
from enum import StrEnum
from functools import partial
from multiprocessing import Pool
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from bench.isolation import team_traffic
from bench.policy.fleets import Scenario
from bench.policy.runs import DRAIN_S, LIMITS, count_window
from bench.policy.traffic import TRAFFIC
from bench.tables import print_table
from loadgen.report.text import percent, seconds
from loadgen.runs.clients import Crowd
from loadgen.runs.records import Record
from loadgen.runs.score import sample, score
from loadgen.simulate.simulation import Simulation
from router.console import run_cli
from router.scheduling import TUNING, Tuning

SEEDS = (1, 2)
BATCH_AGENTS = 64

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class Variant(StrEnum):
    """How a case differs from its workload at a steady load."""

    STEADY = "steady"
    ONE_SYSTEM_PROMPT = "with one system prompt"
    OVERLOAD = "overload"
    OVERLOAD_KV_UNREPORTED = "overload, KV size unreported"
    BESIDE_BATCH = "beside batch work"


class AblationCase(NamedTuple):
    """Traffic on eight workers."""

    scenario: Scenario
    load: float
    variant: Variant = Variant.STEADY

    @property
    def is_overload(self) -> bool:
        return self.variant in (Variant.OVERLOAD, Variant.OVERLOAD_KV_UNREPORTED)

    def __str__(self) -> str:
        scenario = self.scenario
        return f"{scenario.workload}/{scenario.worker}/{scenario.memory} at {self.load:g}, {self.variant}"


AGENTIC = AblationCase(Scenario("agentic", "h20", "private"), 0.62)
AGENTIC_POOL = AblationCase(Scenario("agentic", "h20", "pool"), 0.68)
CLAUDE_CODE = AblationCase(Scenario("claude-code", "h20", "private"), 0.064)
CLAUDE_CODE_GPU = AblationCase(Scenario("claude-code", "h20", "gpu"), 0.033)
CLAUDE_CODE_POOL = AblationCase(Scenario("claude-code", "h20", "pool"), 0.075)
MOONCAKE = AblationCase(Scenario("mooncake", "h20", "gpu"), 0.78)
PREFIXES = AblationCase(Scenario("prefixes", "roomy", "gpu"), 36)
CHAT = AblationCase(Scenario("chat", "h20", "gpu"), 9.9)
SYSTEM_PROMPT = AblationCase(Scenario("agentic", "h20", "private"), 0.25, Variant.ONE_SYSTEM_PROMPT)
OVERLOAD = AblationCase(Scenario("claude-code", "h20", "private"), 0.2, Variant.OVERLOAD)
FLOOD = AblationCase(Scenario("agentic", "h20", "gpu"), 3, Variant.OVERLOAD_KV_UNREPORTED)
BESIDE_BATCH = AblationCase(Scenario("agentic", "h20", "gpu"), 0.2, Variant.BESIDE_BATCH)

# Each number's value in the ablation, and its traffic.
ABLATIONS = {
    "work": (1, CLAUDE_CODE),
    "stall": (0, MOONCAKE),
    "stalled": (0, AGENTIC_POOL),
    "balance": (0, PREFIXES),
    "full": (0, CLAUDE_CODE_POOL),
    "crowding_power": (0, SYSTEM_PROMPT),
    "headroom": (0, CLAUDE_CODE_GPU),
    "brief_s": (0, CHAT),
    "long_prefill": (math.inf, MOONCAKE),
    "slice_gap": (0, AGENTIC),
    "whole_gap": (0, AGENTIC),
    "queued_prefill_s": (math.inf, FLOOD),
    "late_share": (math.inf, OVERLOAD),
    "late_turns": (1, OVERLOAD),
    "late_power": (1, CLAUDE_CODE),
    "peak": (1, CLAUDE_CODE),
    "overload_share": (math.inf, OVERLOAD),
    "overload_sessions": (1, OVERLOAD),
    "spare_sessions": (math.inf, BESIDE_BATCH),
}


def records_of(case: AblationCase, tuning: Tuning, seed: int, traces: Path) -> list[Record]:
    """Simulate a case, and return the records of its interactive requests."""
    traffic = TRAFFIC[case.scenario.workload]
    workload = traffic.draw(traces, case.load, seed, traffic.span_s)
    if case.variant is Variant.ONE_SYSTEM_PROMPT:
        workload = team_traffic(case.load, seed, caches=1)
    simulation = Simulation(workload, dataclasses.replace(case.scenario.ours(), tuning=tuning))
    if case.variant is Variant.OVERLOAD_KV_UNREPORTED:
        for worker in simulation.proxy.scheduler.fleet.workers.values():
            worker.reports_kv_size = False
    if case.is_overload:
        return [*simulation.records(traffic.span_s + DRAIN_S), *simulation.proxy.open_records()]
    if case.variant is Variant.BESIDE_BATCH:
        assert traffic.source
        crowd = Crowd(BATCH_AGENTS, traffic.span_s, traffic.source(traces).endless_conversations(seed + len(SEEDS)))
        simulation.start_crowd(workload, crowd, lambda _: None, batch=True)
    return list(simulation.records())


def figures(traces: Path, run: tuple[AblationCase, Tuning]) -> dict[str, str]:
    """Return the figures of a case, pooled over the seeds."""
    gc.set_threshold(100_000)  # at the usual rate, collections would keep walking the traces
    case, tuning = run
    runs = [records_of(case, tuning, seed, traces) for seed in SEEDS]
    cells = {}
    if case.is_overload:
        span_s = TRAFFIC[case.scenario.workload].span_s
        windows = [count_window(records, span_s) for records in runs]
        goodput = sum(window.on_time for window in windows) / sum(window.length_s for window in windows)
        runs = [[record for record in records if not record.refused] for records in runs]
        cells["Goodput"] = f"{goodput:.2f}"
    pooled = score(*(sample(records, LIMITS) for records in runs))
    assert pooled.latency_s
    assert pooled.tpot_s
    return cells | {
        "On time": percent(pooled.on_time_share),
        "Mean latency": f"{pooled.latency_s.mean:.2f} s",
        "TPOT p99": seconds(pooled.tpot_s.p99),
    }


@app.command()
def main(
    traces: Annotated[Path, typer.Option(help="The folder of public traces.")],
    number: Annotated[list[str] | None, typer.Option(help="Only these numbers.")] = None,
) -> None:
    """Print what is lost without each of the scheduler's tuned numbers."""
    if unknown := set(number or ()) - ABLATIONS.keys():
        raise typer.BadParameter(f"{', '.join(sorted(unknown))}: choose from {', '.join(ABLATIONS)}")
    chosen = {name: ABLATIONS[name] for name in number or ABLATIONS}
    changed = {name: (case, dataclasses.replace(TUNING, **{name: value})) for name, (value, case) in chosen.items()}
    unchanged = [(case, TUNING) for _, case in chosen.values()]
    runs = list(dict.fromkeys([*unchanged, *changed.values()]))  # several numbers share a case
    with Pool() as pool:
        results = dict(zip(runs, pool.map(partial(figures, traces), runs, chunksize=1), strict=True))

    columns = ["On time", "Mean latency", "TPOT p99", "Goodput"]
    rows = []
    for name, (value, case) in chosen.items():
        with_it = results[case, TUNING]
        without = results[changed[name]]
        cells = [f"{with_it[column]} → {without[column]}" if column in with_it else "" for column in columns]
        rows.append([f"`{name}`", f"{getattr(TUNING, name):g} → {value:g}", str(case), *cells])
    print_table("Without each tuned number", ["Number", "Value", "Traffic", *columns], rows)


if __name__ == "__main__":
    run_cli(app)
