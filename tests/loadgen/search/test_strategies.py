"""The searches, on made-up deployments whose capacities are known."""

import random
from collections import Counter

import pytest

from loadgen.search.advice import verdict
from loadgen.search.candidates import candidate_sweeps
from loadgen.search.ranking import recommended
from loadgen.search.strategies import FullSearch, QuickSearch
from loadgen.search.sweep import HostMemoryUse
from loadgen.simulate.hardware import GpuSplit
from router.scheduling import SchedulerSettings
from tests.loadgen.search.made_up import PROFILE, MadeUpRunner, bisected

POLICIES = ["aggregate", "sticky", "lmetric"]
EIGHT_WORKERS = [GpuSplit(PROFILE, workers=8, tp=1)]
TWO_STEPS = 1.045


def search(strategy_class, runner, splits=EIGHT_WORKERS, aggregators=()):
    splits = [split.with_host_memory(1e6 * split.token_bytes_per_gpu) for split in splits]
    sweeps = candidate_sweeps(splits, POLICIES, aggregators, True, SchedulerSettings(), first_load=1)
    strategy = strategy_class(sweeps, runner)
    strategy.run()
    return strategy


def random_by_deployment(seed, low, high):
    """Return a function that gives each deployment a random value, and always the same one."""

    def value_of(deployment):
        layout = (deployment.policy, deployment.workers, deployment.aggregators)
        memory = (deployment.pool_tokens, deployment.profile.host_kv_tokens)
        return random.Random(str((seed, *layout, *memory))).uniform(low, high)

    return value_of


@pytest.mark.parametrize("capacity", [0.06, 0.5, 0.99, 1, 1.3, 40])
def test_bisection_finds_a_capacity_to_two_percent_from_any_start(capacity):
    sweep = bisected(capacity)
    assert capacity / 1.025 <= sweep.capacity <= capacity
    assert len(sweep.trials) <= 14


@pytest.mark.parametrize("seed", range(40))
def test_the_quick_search_agrees_with_the_full_one_in_far_fewer_runs(seed):
    capacity_of = random_by_deployment(seed, 0.5, 2)
    noise = random_by_deployment(-seed, 0.94, 1.06)
    power = 2 + seed % 7
    full_runner = MadeUpRunner(capacity_of, power, noise)
    quick_runner = MadeUpRunner(capacity_of, power, noise)
    full_choice = recommended(search(FullSearch, full_runner, aggregators=[0, 1, 2]).ranked())
    ranked = search(QuickSearch, quick_runner, aggregators=[0, 1, 2]).ranked()
    choice = recommended(ranked)

    assert len(quick_runner.runs) < len(full_runner.runs) / 2.5
    assert choice.confirmed
    assert choice.trial_at_capacity().passed
    true_capacity = capacity_of(choice.deployment)
    assert true_capacity / TWO_STEPS <= choice.capacity <= true_capacity
    if choice.deployment != full_choice.deployment:  # only a near tie may go the other way
        assert choice.capacity >= full_choice.capacity / TWO_STEPS
    for sweep in ranked:
        assert sweep.capacity == pytest.approx(capacity_of(sweep.deployment), rel=0.15)


def test_the_best_wins_although_its_first_seed_was_a_hard_one():
    runner = MadeUpRunner(
        capacity_of=lambda deployment: 1.1 if deployment.pool_tokens else 1,
        first_seed_factor=lambda deployment: 0.85 if deployment.pool_tokens else 1,
    )
    assert recommended(search(QuickSearch, runner).ranked()).host_memory is HostMemoryUse.POOLED


@pytest.mark.parametrize(("gain", "counts_tried"), [(-0.1, {0, 1}), (0.1, {0, 1, 2})])
def test_more_aggregators_are_tried_only_where_the_first_one_helps(gain, counts_tried):
    runner = MadeUpRunner(lambda deployment: 1 + gain * deployment.aggregators)
    ranked = search(QuickSearch, runner).ranked()
    assert {sweep.deployment.aggregators for sweep in ranked} == counts_tried


def test_a_share_that_stays_just_short_of_the_slo_is_no_capacity():
    ranked = search(QuickSearch, MadeUpRunner(lambda deployment: 0)).ranked()
    assert {sweep.capacity for sweep in ranked} == {None}
    assert "No policy meets" in verdict(ranked, "sessions/s")


def test_only_the_best_tp_size_is_searched_in_full():
    capacity_by_workers = {8: 1, 4: 2, 2: 1.5, 1: 0.5}

    def capacity_of(deployment):
        pool_gain = 1.5 if deployment.pool_tokens else 1
        return capacity_by_workers[deployment.workers] * pool_gain

    splits = [GpuSplit(PROFILE, workers=8 // tp, tp=tp) for tp in (1, 2, 4, 8)]
    strategy = search(QuickSearch, MadeUpRunner(capacity_of), splits)
    assert Counter(sweep.tp for sweep in strategy.ranked()) == {1: 1, 2: 7, 4: 1, 8: 1}
    assert strategy.time_left_s() == 0
    text = verdict(strategy.ranked(), "sessions/s")
    assert text.startswith("Recommended: 4 combined workers, no aggregator, TP 2,")
    assert "At TP 1 it carries roughly 50% less" in text
