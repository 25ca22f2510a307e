"""What each of the policy's weights earns: the same runs, with that one set to zero and nobody refused."""

import random
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from bench.policy.bench import PROFILE, Bench, print_table
from bench.policy.host_memory import HOST_KV_TOKENS, pooled
from bench.policy.yardsticks import YARDSTICKS
from loadgen.report.tables import FIGURES
from loadgen.runs.results.score import Limits, Sample, Score, sample, score
from loadgen.runs.simulated.deployment import Deployment
from loadgen.runs.simulated.simulation import Simulation
from loadgen.traces.agentic import BLOCK_SIZE, CONTEXT, agentic
from loadgen.traces.trace import Session, Trace, Turn
from router.core.policies.aggregate import aggregate
from router.core.policies.weights import POOLED, WEIGHTS, Weights
from router.core.settings import SchedulerSettings

TUNING_SEEDS = range(4, 8)
SHARING_SPAN_S = 600
GROUP, SYSTEM_BLOCKS = 8, 64


class Case(NamedTuple):
    workload: str
    load: float  # near capacity
    aggregators: int = 0
    host_kv_tokens: int = 0
    pool_gb_per_s: int = 0


CASES = [
    Case("agentic", 0.56, 1),
    Case("claude-code", 0.032),
    Case("claude-code", 0.048, host_kv_tokens=HOST_KV_TOKENS),
    Case("mooncake", 0.82),
    Case("fan-out", 0.5, 1),
    Case("one-prefix", 0.5),
]
POOL_CASES = [Case("agentic", 0.7, pool_gb_per_s=10), Case("claude-code", 0.04, pool_gb_per_s=1)]
OF_POOLS = ("load", "full", "pace", "backed_up", "batching", "company", "reloading")
OF_MIXED_FLEETS = ("slow_turns",)


def ablation(bench: Bench) -> None:
    names = [weight.name for weight in fields(Weights) if weight.name not in OF_POOLS + OF_MIXED_FLEETS]
    _ablate(bench, CASES, WEIGHTS, names, TUNING_SEEDS)


def pool_ablation(bench: Bench) -> None:
    _ablate(bench, POOL_CASES, POOLED, OF_POOLS, TUNING_SEEDS[:2])


def _ablate(bench: Bench, cases: list[Case], whole: Weights, zeroed: Sequence[str], seeds: Sequence[int]) -> None:
    cases = [case for case in cases if case.workload in bench.workloads or case.workload not in YARDSTICKS]
    for workload in bench.usual_workloads:
        bench.source(workload)
    with ProcessPoolExecutor(bench.processes) as pool:

        def scores(weights: Weights) -> list[Score]:
            return [score(*pool.map(partial(run, bench.traces, case, weights), seeds)) for case in cases]

        rows = [["None", *map(shown, scores(whole))]]
        rows += [[f"`{name}`", *map(shown, scores(replace(whole, **{name: 0})))] for name in zeroed]
    print_table("On time, slowdown and TPOT p99", ["Set to zero", *map(_named, cases)], rows)


def _named(case: Case) -> str:
    memory = f", pool at {case.pool_gb_per_s} GB/s" if case.pool_gb_per_s else ", host KV" * bool(case.host_kv_tokens)
    return f"{case.workload} at {case.load}{memory}"


def shown(result: Score) -> str:
    return f"{result.on_time_share or 0:.1%}, {result.slowdown:.2f}×, {FIGURES['TPOT p99'](result)}"


def run(traces: Path, case: Case, weights: Weights, seed: int) -> Sample:
    if case.workload in YARDSTICKS:
        trace = YARDSTICKS[case.workload].open(traces).workload(case.load, seed, YARDSTICKS[case.workload].span_s)
    else:
        trace = {"fan-out": _fan_out, "one-prefix": _one_prefix}[case.workload](case.load, seed)
    profile = PROFILE.model_copy(update={"host_kv_tokens": case.host_kv_tokens})
    deployment = Deployment("aggregate", profile, 8, case.aggregators)
    deployment = pooled(gb_per_s=case.pool_gb_per_s) if case.pool_gb_per_s else deployment
    simulation = Simulation(trace, replace(deployment, settings=SchedulerSettings(admission=False)))
    simulation.proxy.scheduler.policy = partial(aggregate, weights=weights)
    return sample(list(simulation.records()), Limits())


def _fan_out(load: float, seed: int) -> Trace:
    """`agentic`, with each first prompt sent by a group of sessions within a second, as sub-agents and rollouts do."""
    trace, rng, sessions = agentic(load / GROUP, seed, SHARING_SPAN_S), random.Random(seed), []
    for first in trace.sessions:
        shared = first.turns[0].input_tokens // BLOCK_SIZE
        turns = tuple(msgspec.structs.replace(turn, shared_blocks=shared) for turn in first.turns)
        for number in range(GROUP):
            start_s = first.start_s + rng.random()
            sessions.append(Session(f"{first.id}-{number}", True, start_s, turns, salt=rng.getrandbits(63)))
    return msgspec.structs.replace(trace, sessions=tuple(sorted(sessions, key=lambda session: session.start_s)))


def _one_prefix(load: float, seed: int) -> Trace:
    """`agentic`, behind one long system prompt."""
    system, tokens = np.arange(1000, 1000 + SYSTEM_BLOCKS, dtype=np.uint64), SYSTEM_BLOCKS * BLOCK_SIZE
    trace = agentic(load, seed, SHARING_SPAN_S, CONTEXT - tokens)

    def behind(turn: Turn) -> Turn:
        ids = np.concatenate([system, turn.block_ids])
        return msgspec.structs.replace(turn, input_tokens=turn.input_tokens + tokens, block_ids=ids)

    sessions = (msgspec.structs.replace(each, turns=tuple(map(behind, each.turns))) for each in trace.sessions)
    return msgspec.structs.replace(trace, sessions=tuple(sessions))
