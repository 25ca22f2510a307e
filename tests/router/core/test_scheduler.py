import random

import pytest

from router.core.job import Phase, Refusal
from router.core.policies import POLICIES
from router.core.request import Usage
from router.core.worker import Observation
from tests.router.core.desk import prompt, scheduler, served, where


def always_waits(job, view):
    return None if view.may_wait else view.plan(job, view.homes[0])


def test_load_counts_from_dispatch_on_both_workers_of_a_handoff():
    made = scheduler("threshold", "a", "x")
    aggregator, home = made.fleet.workers.values()
    job = made.arrive(prompt(1, 20), 0)
    assert (aggregator.active, aggregator.backlog_tokens, home.active, home.backlog_tokens) == (1, 201, 1, 0)
    made.fall_back(job, 1)
    assert (aggregator.active, aggregator.backlog_tokens, home.active, home.backlog_tokens) == (0, 0, 1, 201)
    made.first_token(job, 2)
    assert (home.decoding, home.backlog_tokens, home.active_tokens) == (1, 0, 201)


def test_an_engines_own_figures_add_to_the_ledger_and_never_replace_it():
    made = scheduler(homes="a")
    worker = made.arrive(prompt(1, 5), 0).plan.home
    for reported, active in (0, 1), (4, 4), (1, 1):
        worker.observe(Observation(frozenset({"m"}), requests=reported))
        assert worker.active == active


def test_a_prompt_that_was_never_computed_leaves_the_index():
    made = scheduler(homes="a")
    index = served(made, prompt(1, 3)).plan.home.index
    made.finish(made.arrive(prompt(1, 9), 0), 1)
    assert index.match(prompt(1, 9).blocks) == 3


@pytest.mark.parametrize(("aggregators", "left"), [("", 0), ("x", 5)])
def test_only_a_plain_requests_cache_miss_corrects_the_index(aggregators, left):
    made = scheduler("threshold", "a", aggregators)
    index = served(made, prompt(1, 5)).plan.home.index
    served(made, prompt(2, 9, "s"))
    served(made, prompt(2, 30, "t", opening=True), cached=0)
    assert index.match(prompt(1, 5).blocks) == left


@pytest.mark.parametrize("home_is_up", [True, False])
def test_a_retry_goes_elsewhere_and_moves_the_session_only_if_its_home_is_down(home_is_up):
    made = scheduler()
    home = served(made, prompt(1, 5, "s")).plan.home
    job = made.arrive(prompt(1, 6, "s"), 0)
    home.up = home_is_up
    made.retry(job, 0)
    assert job.plan.home is not home and job.plan.reason == "retry"
    assert (job.session.home == home.id) == home_is_up


def test_an_aggregator_serves_only_when_no_combined_worker_can():
    made = scheduler("threshold", "a", "x")
    made.fleet.workers["a"].up = False
    assert where(served(made, prompt(1, 20)))[:2] == ("x", None)
    made.fleet.workers["x"].up = False
    assert made.arrive(prompt(2, 1), 0).refusal is Refusal.NO_WORKER


def test_a_held_job_goes_when_its_longest_wait_is_over():
    made = scheduler(always_waits, max_wait_s=10)
    job = made.arrive(prompt(1, 5), 0)
    while not made.poll(now := made.next_wake):
        assert now < 10
    assert job.plan and 10 <= now < 11 and made.next_wake is None
    assert scheduler(always_waits, max_wait_s=0).arrive(prompt(1, 5), 0).plan


def test_a_full_queue_refuses_batch_work_first():
    made = scheduler(always_waits, max_queue=2)
    person, batch = made.arrive(prompt(1, 1), 0), made.arrive(prompt(2, 1, batch=True), 0)
    second = made.arrive(prompt(3, 1), 0)
    assert made.poll(0) == [batch] and batch.refusal is Refusal.QUEUE_FULL
    assert made.arrive(prompt(4, 1), 0).refusal is Refusal.QUEUE_FULL
    assert list(made.queue) == [person, second]


def test_max_active_auto_caps_a_worker_at_the_tuners_advice():
    made = scheduler(homes="a", max_active="auto")
    served(made, prompt(1, 45))  # 1,000 tokens of KV hold two requests of 456
    jobs = [made.arrive(prompt(n, 1), 0) for n in range(3)]
    assert [bool(job.plan) for job in jobs] == [True, True, False]
    made.finish(jobs[0], 1)
    assert made.poll(1) == [jobs[2]] and jobs[2].plan


def test_explaining_changes_nothing():
    made = scheduler("aggregate", "ab", "x")
    explained = made.explain(prompt(1, 20, "s"), 0)
    assert not len(made.fleet.sessions) and not any(w.active or len(w.index) for w in made.fleet.workers.values())
    assert where(made.arrive(prompt(1, 20, "s"), 0)) == (explained["worker"], "x", explained["decision"])


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(3))
def test_whatever_happens_the_accounts_add_up_and_end_at_zero(policy, seed):
    draw, now, jobs = random.Random(seed), 0.0, []
    made = scheduler(policy, "abc", "x", 200_000, block_size=512, heavy_threshold=20_000, max_queue=5, max_sessions=8)
    workers = list(made.fleet.workers.values())
    for _ in range(1200):
        now += draw.expovariate(3)
        event, job = draw.random(), draw.choice(jobs) if jobs else None
        if event < 0.3 or not job:
            story, flags = draw.randrange(20), {"streams": draw.random() < 0.7, "batch": draw.random() < 0.1}
            jobs.append(
                made.arrive(prompt(story, draw.randrange(150), story % 2 * str(story) or None, 512, **flags), now)
            )
        elif event < 0.32:
            worker = draw.choice(workers)
            worker.up, worker.draining = draw.random() < 0.8, draw.random() < 0.2
        elif event < 0.4 or job.refusal or job.first_token_at is not None:
            usage = Usage(*(draw.choice([None, 0, 1, 30_000]) for _ in range(3)))
            made.finish(job, now, usage if job.phase is Phase.DECODING else None)
            jobs.remove(job)
        elif job.phase is Phase.AGGREGATING:
            draw.choice([made.prefilled, made.fall_back])(job, now)
        elif job.plan:
            (made.retry if event < 0.5 else made.first_token)(job, now)
        made.poll(now)
        made.fleet.check()
        assert len(made.queue) <= 5 and len(made.fleet.sessions) <= 8
        assert all(worker.index.tokens <= worker.kv_tokens for worker in workers)
    for job in jobs:
        made.finish(job, now)
    assert not made.queue and not any(any(worker.own_load(now)) for worker in workers)
