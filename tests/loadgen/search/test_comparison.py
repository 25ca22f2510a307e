"""The search, on made-up deployments whose capacities are known."""

import random

import pytest

from loadgen.search.configs import host_gb_per_gpu
from loadgen.search.sweep import HostMemoryUse
from tests.loadgen.search.made_up import PROFILE, MadeUpRunner, comparison_of

ONE_GRID_STEP = 1.05  # 4%, and the rounding of two loads


def random_capacities(seed):
    """Return a function that gives each deployment a random capacity, and always the same one."""

    def capacity_of(deployment):
        layout = (deployment.policy, deployment.workers, deployment.aggregators)
        memory = (deployment.pool_tokens, deployment.profile.host_kv_tokens)
        return random.Random(str((seed, *layout, *memory))).uniform(0.5, 2)

    return capacity_of


@pytest.mark.parametrize(("full", "precision"), [(False, ONE_GRID_STEP), (True, 1.025)])
@pytest.mark.parametrize("power", [1, 4, 200])
@pytest.mark.parametrize("capacity", [0.06, 0.5, 0.99, 1, 1.3, 40])
def test_a_capacity_is_found_from_any_start(capacity, power, full, precision):
    runner = MadeUpRunner(lambda _: capacity, power)
    findings = comparison_of(runner, ["aggregate"], host_gb=0, full=full).run()
    assert capacity / precision <= findings.choice.capacity <= capacity
    assert runner.trials <= 15


@pytest.mark.parametrize("seed", range(30))
def test_every_figure_has_the_same_precision_and_no_better_deployment_is_missed(seed):
    capacity_of = random_capacities(seed)
    options = {"tp_sizes": (1, 2), "aggregators": (0, 1), "rdma": True}
    quick_runner = MadeUpRunner(capacity_of, power=2 + seed % 7)
    full_runner = MadeUpRunner(capacity_of, power=2 + seed % 7)
    comparison = comparison_of(quick_runner, **options)
    findings = comparison.run()
    comparison_of(full_runner, full=True, **options).run()

    assert quick_runner.trials < 0.6 * full_runner.trials
    for sweep in comparison.ranked():
        true_capacity = capacity_of(sweep.deployment)
        assert true_capacity / ONE_GRID_STEP <= sweep.capacity <= true_capacity
    best_layout = max(capacity_of(sweep.deployment) for sweep in comparison.layouts)
    assert findings.choice.capacity >= best_layout / ONE_GRID_STEP
    best_rule = max(capacity_of(sweep.deployment) for sweep in comparison.sweeps if sweep.policy != "aggregate")
    assert findings.best_rule.capacity >= best_rule / ONE_GRID_STEP

    ours = findings.main.deployment
    theirs = findings.best_rule.deployment
    assert theirs.profile.kv_tokens == ours.profile.kv_tokens
    assert theirs.workers == ours.workers
    assert host_gb_per_gpu(theirs, 1) == host_gb_per_gpu(ours, 1)


@pytest.mark.parametrize("full", [False, True])
def test_a_tie_goes_to_the_simplest_layout_with_host_memory(full):
    comparison = comparison_of(MadeUpRunner(lambda _: 1.01), tp_sizes=(1, 2), aggregators=(0, 1), rdma=True, full=full)
    choice = comparison.run().choice
    assert choice.policy == "aggregate"
    assert choice.tp == 1
    assert choice.aggregators == 0
    assert choice.host_memory is HostMemoryUse.PRIVATE


def pool_pays_from(gb_per_s):
    def capacity_of(deployment):
        is_fast_pool = deployment.pool_tokens and deployment.profile.pool_bytes_per_s >= gb_per_s * 1e9
        return 2 if is_fast_pool else 1

    return MadeUpRunner(capacity_of)


def test_no_pool_is_tried_without_rdma():
    comparison = comparison_of(pool_pays_from(0))
    comparison.run()
    assert not any(sweep.deployment.pool_tokens for sweep in comparison.sweeps)


def test_a_pool_that_pays_only_at_an_unmeasured_speed_is_not_recommended():
    findings = comparison_of(pool_pays_from(5), rdma=True).run()
    assert findings.choice.host_memory is HostMemoryUse.PRIVATE
    assert findings.fast_pool.capacity == pytest.approx(2, rel=0.05)


def test_a_pool_that_pays_at_the_pessimistic_speed_is_recommended():
    assert comparison_of(pool_pays_from(3), rdma=True).run().choice.host_memory is HostMemoryUse.POOLED


def test_a_pool_that_pays_at_its_measured_speed_is_recommended():
    measured = PROFILE.model_copy(update={"pool_bytes_per_s": 6.2e9})
    findings = comparison_of(pool_pays_from(5), profile=measured, rdma=True).run()
    assert findings.choice.host_memory is HostMemoryUse.POOLED
    assert findings.fast_pool is None


@pytest.mark.parametrize("full", [False, True])
def test_a_better_policy_of_our_own_is_recommended_even_if_another_routers_rule_leads(full):
    capacities = {"aggregate": 1, "lmetric": 2, "sticky": 1.5}
    runner = MadeUpRunner(lambda deployment: capacities[deployment.policy])
    findings = comparison_of(runner, list(capacities), full=full).run()
    assert findings.best_rule.policy == "lmetric"
    assert findings.choice.policy == "sticky"
