"""What each of the policy's weights earns: the same runs, with that one set to zero and nobody refused."""

import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from bench.policy.bench import PROFILE, Bench, print_table
from bench.policy.host_memory import HOST_KV_TOKENS
from bench.policy.yardsticks import YARDSTICKS
from loadgen.report.tables import FIGURES
from loadgen.runs.results.score import Limits, Sample, Score, sample, score
from loadgen.runs.simulated.deployment import Deployment
from loadgen.runs.simulated.simulation import Simulation
from loadgen.traces.agentic import BLOCK_SIZE, CONTEXT, agentic
from loadgen.traces.trace import Session, Trace, Turn
from router.core.policies.aggregate import aggregate
from router.core.policies.weights import Weights
from router.core.settings import SchedulerSettings

TUNING_SEEDS = range(4, 8)
SHARING_SPAN_S = 600
GROUP, SYSTEM_BLOCKS = 8, 64


class Case(NamedTuple):
    workload: str
    load: float  # near capacity
    aggregators: int = 0
    host_kv_tokens: int = 0


CASES = [
    Case("agentic", 0.56, 1),
    Case("claude-code", 0.032),
    Case("claude-code", 0.048, host_kv_tokens=HOST_KV_TOKENS),
    Case("mooncake", 0.82),
    Case("fan-out", 0.5, 1),
    Case("one-prefix", 0.5),
]


def ablation(bench: Bench) -> None:
    cases = [case for case in CASES if case.workload in bench.workloads or case.workload not in YARDSTICKS]
    for workload in bench.usual_workloads:
        bench.source(workload)
    with ProcessPoolExecutor(bench.processes) as pool:

        def scores(weights: Weights) -> list[Score]:
            return [score(*pool.map(partial(run, bench.traces, case, weights), TUNING_SEEDS)) for case in cases]

        rows = [["None", *map(shown, scores(Weights()))]]
        for weight in fields(Weights):
            rows.append([f"`{weight.name}`", *map(shown, scores(replace(Weights(), **{weight.name: 0})))])
    names = [f"{case.workload} at {case.load}" + ", host KV" * bool(case.host_kv_tokens) for case in cases]
    print_table("On time, slowdown and TPOT p99", ["Set to zero", *names], rows)


def shown(result: Score) -> str:
    return f"{result.on_time_share or 0:.1%}, {result.slowdown:.2f}×, {FIGURES['TPOT p99'](result)}"


def run(traces: Path, case: Case, weights: Weights, seed: int) -> Sample:
    if case.workload in YARDSTICKS:
        trace = YARDSTICKS[case.workload].open(traces).workload(case.load, seed, YARDSTICKS[case.workload].span_s)
    else:
        trace = {"fan-out": _fan_out, "one-prefix": _one_prefix}[case.workload](case.load, seed)
    profile = PROFILE.model_copy(update={"host_kv_tokens": case.host_kv_tokens})
    simulation = Simulation(
        trace, Deployment("aggregate", profile, 8, case.aggregators, SchedulerSettings(admission=False))
    )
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
