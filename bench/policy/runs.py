"""One simulated run: what to simulate, and what is kept of it."""

import math
import random
import sys
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np

from bench.policy.traffic import TRAFFIC
from loadgen.runs.clients import Clients, Crowd
from loadgen.runs.records import Record
from loadgen.runs.score import Column, LatencyLimits, Sample, sample
from loadgen.simulate.deployment import Deployment
from loadgen.simulate.simulation import Simulation
from loadgen.traces.trace import Trace

HOPELESS_SHARE = 0.25  # of a run's requests. With so many late, two more seeds would need 97.5% on time to meet the SLO
DRAIN_S = 300  # after an overloaded run's span. A request that is still open then counts as late
BIG_PROMPT_TOKENS = 48_000
LIMITS = LatencyLimits()


@dataclass(frozen=True)
class RunSpec:
    """All that a run depends on, apart from the code."""

    workload: str
    deployment: Deployment
    load: float
    seed: int
    span_s: float
    may_stop: bool = False  # once it is hopeless
    keys: int = 1  # API keys, among which the conversations are dealt at random
    crowd: int = 0  # agents that each start a conversation when their last has ended, in place of the load


class SteadyRun(msgspec.Struct):
    """A run that went on until every request had ended, or until it was hopeless."""

    sample: Sample
    stalls_s: Column  # the longest gap between two tokens of each reply
    ever_refused: int  # requests, with those that got in on a retry and the turns that a refused session never sent
    last_reply_s: float
    stopped: bool


class OverloadCounts(msgspec.Struct):
    """Counts of the requests that fell due in the last two thirds of an overloaded run's span."""

    length_s: float
    served: int  # these ended in the window, whenever they fell due
    on_time: int
    later_turns: int
    later_turns_on_time: int
    sessions: int
    sessions_admitted: int
    big_sessions: int
    big_sessions_admitted: int


def run_to_the_end(spec: RunSpec, traces: Path) -> SteadyRun:
    """Simulate the workload at a steady load."""
    workload = _draw(spec.workload, traces, spec.load, spec.seed, spec.span_s)
    clients = Clients(retries=sys.maxsize if TRAFFIC[spec.workload].is_batch else 0)
    max_late = HOPELESS_SHARE * workload.requests if spec.may_stop else math.inf
    records: list[Record] = []
    late = 0
    for record in Simulation(workload, spec.deployment, clients).records():
        records.append(record)
        if not LIMITS.on_time(record):
            late += 1
        if late > max_late:
            break
    stalls_s = [record.longest_stall_s for record in records if record.longest_stall_s is not None]
    return SteadyRun(
        sample=sample(records, LIMITS),
        stalls_s=np.array(stalls_s, dtype=np.float64),
        ever_refused=sum(record.refused or record.retries > 0 for record in records),
        last_reply_s=max(record.end_s for record in records),
        stopped=late > max_late,
    )


def run_overloaded(spec: RunSpec, traces: Path) -> OverloadCounts:
    """Simulate more traffic than the fleet carries. A crowd retries after a refusal; any other session leaves."""
    open_source = TRAFFIC[spec.workload].source
    assert open_source
    source = open_source(traces)
    workload = source.workload(None if spec.crowd else spec.load, spec.seed, spec.span_s)
    no_sessions = msgspec.structs.replace(workload, sessions=())
    simulation = Simulation(no_sessions, spec.deployment, Clients(retries=sys.maxsize if spec.crowd else 0))
    records: list[Record] = []
    if spec.crowd:
        crowd = Crowd(spec.crowd, spec.span_s, source.endless_conversations(spec.seed))
        simulation.start_crowd(workload, crowd, records.append)
    else:
        rng = random.Random(spec.seed)
        for conversation in workload.conversations():
            key = f"key-{rng.randrange(spec.keys)}"
            for session in conversation:
                simulation.start(workload, session, records.append, key=key)
    simulation.timeline.run(spec.span_s + DRAIN_S)
    return count_window([*records, *simulation.proxy.open_records()], spec.span_s)


def count_window(records: list[Record], span_s: float) -> OverloadCounts:
    """Count what happened once the fleet had had a third of the span to fill."""
    start_s = span_s / 3
    due = [record for record in records if start_s <= record.due_s < span_s and not record.unsent]
    later_turns = [record for record in due if record.turn > 0]
    first_turns = [record for record in due if record.turn == 0]
    big_turns = [record for record in first_turns if record.input_tokens > BIG_PROMPT_TOKENS]
    return OverloadCounts(
        length_s=span_s - start_s,
        served=sum(start_s <= record.end_s < span_s for record in records if record.error is None),
        on_time=sum(map(LIMITS.on_time, due)),
        later_turns=len(later_turns),
        later_turns_on_time=sum(map(LIMITS.on_time, later_turns)),
        sessions=len(first_turns),
        sessions_admitted=sum(not record.refused for record in first_turns),
        big_sessions=len(big_turns),
        big_sessions_admitted=sum(not record.refused for record in big_turns),
    )


@lru_cache(maxsize=3)
def _draw(workload: str, traces: Path, load: float, seed: int, span_s: float) -> Trace:
    return TRAFFIC[workload].draw(traces, load, seed, span_s)
