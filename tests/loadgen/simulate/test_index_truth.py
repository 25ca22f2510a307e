"""The router's index against the engines' true caches, after every event, through faults and aborts."""

import math
from collections import Counter, defaultdict

import pytest
from msgspec.structs import replace

from loadgen.simulate.deployment import Deployment, Faults
from loadgen.simulate.simulation import Simulation
from loadgen.traces.workload.agentic import BLOCK_SIZE, agentic
from router.profiles import load_profile
from router.scheduling import events
from tests.accounts import check_fleet_at_rest

PROFILE = load_profile().model_copy(update={"block_size": 2048})


def workload_with_twins(seed):
    """Return agent traffic in which every fourth session has no name.

    Every third session has a twin that opens with the same prompt a moment later, as sub-agents do.
    """
    workload = agentic(0.3, seed, span_s=150)
    twins = [replace(first, id=f"{first.id}-twin", start_s=first.start_s + 0.5) for first in workload.sessions[::3]]
    sessions = [replace(session, named=n % 4 != 0) for n, session in enumerate([*workload.sessions, *twins])]
    return replace(workload, sessions=tuple(sessions))


class WatchedRun:
    """A simulated run with faults, which notes the blocks that each worker has served."""

    def __init__(self, policy, seed, kv_tokens, aborts=0.15):
        faults = Faults(errors=0.12, aborts=aborts, crashes=0.02, seed=seed)
        profile = PROFILE.model_copy(update={"kv_tokens": kv_tokens})
        deployment = Deployment(policy, profile, workers=4, aggregators=1, unstreamed=0.3, faults=faults)
        self._simulation = Simulation(workload_with_twins(seed), deployment)
        self._served = defaultdict(set)
        self._outcomes = Counter()
        self._router_hashes = {}  # by the token at which a block ends, and the engines' name for it

        proxy = self._simulation.proxy
        self._serve = proxy.serve
        self._handle = proxy.scheduler.handle
        proxy.serve = self._note_request
        proxy.scheduler.handle = self._note_event

    def snapshots(self):
        """Yield, for each moment and healthy worker: the worker, its engine's blocks, and those that it has served."""
        timeline = self._simulation.timeline
        proxy = self._simulation.proxy
        fleet = proxy.scheduler.fleet
        while timeline.next_s < math.inf:
            timeline.run(timeline.next_s)
            for name, engine in proxy.engines.items():
                worker = fleet.workers[name]
                if worker.up:
                    yield worker, self._cached_blocks(engine.cache), self._served[name]
                else:
                    self._served[name].clear()

        for outcome in "failed", "retry", "home":
            assert self._outcomes[outcome] > 0, self._outcomes
        check_fleet_at_rest(fleet)

    def _cached_blocks(self, cache):
        """Return the router's hashes of the blocks that an engine has."""
        size = PROFILE.block_size
        blocks = set()
        for run in [*cache.shared, *cache.evictable.runs]:
            first_end = (run.start // size + 1) * size
            for end in range(first_end, run.stop + 1, size):
                blocks.add(self._router_hashes.get((end, run.blocks[end // BLOCK_SIZE - 1])))
        return blocks - {None}

    def _note_request(self, request, names, *rest):
        for number, block in enumerate(request.blocks, 1):
            end = number * PROFILE.block_size
            self._router_hashes[end, names[end // BLOCK_SIZE - 1]] = block
        self._serve(request, names, *rest)

    def _note_event(self, event, now):
        if isinstance(event, events.Finished):
            job = event.job
            if event.usage:
                self._served[job.plan.home.id].update(job.request.blocks)
                self._outcomes[job.plan.reason] += 1
            else:
                self._outcomes["failed"] += 1
        return self._handle(event, now)


@pytest.mark.parametrize("policy", ["aggregate", "threshold"])
@pytest.mark.parametrize("seed", range(3))
def test_with_memory_to_spare_the_index_has_all_that_was_served_and_nothing_that_the_engine_lacks(policy, seed):
    for worker, cached, served in WatchedRun(policy, seed, kv_tokens=10**8).snapshots():
        indexed = worker.index._blocks.keys()
        assert served <= indexed
        assert indexed <= cached


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("aborts", "max_stale_share"), [(0, 0.05), (0.15, 0.35)])
def test_under_pressure_the_index_stays_near_the_truth(seed, aborts, max_stale_share):
    """It cannot be exact. Replies take memory too, and nothing tells whether an aborted prompt had evicted others."""
    blocks = Counter()
    for worker, cached, served in WatchedRun("aggregate", seed, kv_tokens=200_000, aborts=aborts).snapshots():
        if not worker.jobs:
            indexed = worker.index._blocks.keys()
            expected = served & cached
            blocks["indexed"] += len(indexed)
            blocks["stale"] += len(indexed - cached)
            blocks["expected"] += len(expected)
            blocks["missing"] += len(expected - indexed)
    assert blocks["stale"] / blocks["indexed"] < max_stale_share
    assert blocks["missing"] / blocks["expected"] < 0.02
