"""Workloads that are at their full load throughout, from conversations that last ten times as long as a run."""

from collections import Counter

import numpy as np
import pytest

from loadgen.runs.score import LatencyLimits
from loadgen.search.steady_state import steady_workload
from loadgen.search.traffic import AWAY_AFTER_S, measure_traffic
from loadgen.simulate.deployment import Deployment
from loadgen.simulate.simulation import simulate
from loadgen.traces.trace import Session, Trace, Turn
from loadgen.traces.workload import Cuts, TraceSource, open_source
from tests.loadgen.search.made_up import PROFILE

SPAN_S = 200
TURNS = 21
DEPLOYMENT = Deployment("sticky", PROFILE, workers=2)


def traffic_of(pause_s, inferred=False):
    """Return the traffic of a log in which a conversation starts every second. Each turn adds a block."""
    sessions = []
    for number in range(10):
        block_ids = np.arange(TURNS, dtype=np.uint64) + np.uint64(100 * number)
        turns = tuple(
            Turn(index * pause_s, None, 512 * (index + 1), 2, block_ids[: index + 1]) for index in range(TURNS)
        )
        sessions.append(Session(str(number), named=True, start_s=number, turns=turns))
    source = TraceSource(Trace("log", tuple(sessions), 512, sessions_inferred=inferred))
    return measure_traffic(source, PROFILE, 2, LatencyLimits(), seeds=(1,))


@pytest.mark.parametrize(("pause_s", "counted_s"), [(100, 100), (5000, AWAY_AFTER_S)])
def test_an_agent_counts_as_working_until_it_has_paused_for_long(pause_s, counted_s):
    assert traffic_of(pause_s).agents == pytest.approx((TURNS - 1) * counted_s, rel=0.01)


@pytest.mark.parametrize("inferred", [False, True])
def test_a_short_run_has_the_rate_and_the_cache_hits_of_an_endless_one(inferred):
    workload = steady_workload(traffic_of(100, inferred), DEPLOYMENT, load=0.1, seed=1, span_s=SPAN_S)
    records = [record for record in simulate(workload.trace, DEPLOYMENT) if record.due_s >= workload.warm_up_s]

    assert len(records) == workload.scored_requests
    assert len(records) == 0.1 * TURNS * SPAN_S
    requests_by_half = Counter((record.due_s - workload.warm_up_s) // (SPAN_S / 2) for record in records)
    assert requests_by_half == pytest.approx({0: 210, 1: 210}, rel=0.1)
    assert {record.input_tokens - record.ideal_cached_tokens for record in records} == {512}


def test_a_workload_that_is_cut_short_keeps_its_load():
    source = open_source("agentic", Cuts(sessions=100, max_turns=1))
    traffic = measure_traffic(source, PROFILE, 2, LatencyLimits(), seeds=(1,))
    workload = steady_workload(traffic, DEPLOYMENT, load=2, seed=1, span_s=1000)
    assert workload.scored_requests == 100
    assert workload.trace.duration_s == pytest.approx(50, rel=0.1)


def test_a_seed_gives_the_same_requests_at_every_load():
    traffic = traffic_of(100)

    def scored_prompts(load):
        workload = steady_workload(traffic, DEPLOYMENT, load, 1, traffic.span_at(load))
        scored = (session for session in workload.trace.sessions if session.start_s >= workload.warm_up_s)
        return Counter(int(turn.block_ids[-1]) for session in scored for turn in session.turns)

    assert scored_prompts(0.1) == scored_prompts(0.3)
