"""The scheduler with a pool, on the engine model."""

import pytest

from loadgen.simulate.deployment import Deployment, Faults
from loadgen.simulate.simulation import Simulation
from loadgen.traces.workload.agentic import agentic
from router.profiles import load_profile
from router.scheduling import SchedulerSettings
from tests.accounts import check_fleet_at_rest

PROFILE = load_profile()
SETTINGS = SchedulerSettings(heavy_threshold=10_000)


def run(seed=1, load=0.6, policy="aggregate", aggregators=0, gb_per_s=10, **options):
    """Return the records and the proxy of a run on four workers. The router is not told the pool's true speed."""
    profile = PROFILE.model_copy(update={"pool_bytes_per_s": gb_per_s * 1e9})
    deployment = Deployment(
        policy, profile, 4, aggregators, SETTINGS, router_profile=PROFILE, pool_tokens=4_000_000, **options
    )
    simulation = Simulation(agentic(load, seed, span_s=150), deployment)
    return list(simulation.records()), simulation.proxy


@pytest.mark.parametrize(("policy", "aggregators"), [("aggregate", 0), ("aggregate", 1), ("threshold", 1)])
@pytest.mark.parametrize("seed", range(2))
def test_through_every_fault_each_request_ends_and_the_accounts_add_up(policy, aggregators, seed):
    faults = Faults(errors=0.1, aborts=0.1, crashes=0.01, lost_loads=0.1, pool_dead_s=(90, 130), seed=seed)
    records, proxy = run(seed, policy=policy, aggregators=aggregators, faults=faults, unstreamed=0.3)
    fleet = proxy.scheduler.fleet
    check_fleet_at_rest(fleet)
    fleet.kv_pools[0].index.check()
    assert any(record.prefill_worker and not record.error for record in records)
    assert not proxy.open_records()


def test_every_load_that_is_expected_of_a_working_pool_arrives():
    records, proxy = run()
    assert any(record.prefill_worker for record in records)
    assert proxy.scheduler.fleet.kv_pools[0].loads.keys() == {"loaded"}


@pytest.mark.parametrize("gb_per_s", [0.3, 3, 42])
def test_the_pools_speed_is_learnt(gb_per_s):
    _, proxy = run(gb_per_s=gb_per_s)
    learnt_s = proxy.scheduler.fleet.kv_pools[0].load_s(30_000)
    load_s = 0.005 + 30_000 * PROFILE.kv_token_bytes / gb_per_s / 1e9
    assert learnt_s == pytest.approx(load_s, rel=0.35)


def test_sessions_move_through_a_fast_pool_and_stay_with_a_slow_or_a_dead_one():
    def later_turns(**options):
        records, _ = run(load=0.2, **options)
        return [record for record in records if record.turn > 0 and record.due_s > 60]

    def moved_share(records):
        return sum(record.reason == "moved" for record in records) / len(records)

    fast = later_turns()
    slow = later_turns(gb_per_s=0.3)
    dead = later_turns(faults=Faults(pool_dead_s=(0, 1e6)))
    assert moved_share(fast) > 2 * moved_share(slow)
    assert moved_share(fast) > 2 * moved_share(dead)
    assert not any(record.error for record in dead)
