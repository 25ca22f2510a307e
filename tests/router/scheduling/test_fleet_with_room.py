"""On a fleet that has room, the default neither refuses nor does worse than a plain rule."""

import random
import sys
from collections import Counter

import pytest

from router.request import Request, Usage
from router.scheduling.cost.model import CostModel
from router.scheduling.policies.aggregate import aggregate
from tests.router.scheduling.driver import (
    PROFILE,
    ManualDriver,
    aggregate_fleet,
    join,
    served,
    session_prompt,
    start_reply,
    wait_for_turn,
)
from tests.router.scheduling.traffic import SimulatedRun, arrivals, session

TIME_FIELDS = "prefill_token_s", "prefill_pair_s", "step_base_s", "step_experts_s", "step_token_s"


def agents(per_s, span_s, tokens=40_000, turns=8, think_s=20, **shape):
    """Return equal sessions that start at random, `per_s` of them each second."""
    return [session(*start, tokens, turns=turns, think_s=think_s, **shape) for start in arrivals(per_s, span_s)]


@pytest.mark.parametrize(
    "sessions",
    [
        agents(0.22, 300, 15_000, turns=1, reply=7000),
        agents(1, 100, 2000, turns=1, reply=2000),
        agents(0.1, 300, 15_000, turns=3, reply=3000),
        agents(2, 60, 5000, turns=3, think_s=3, shared=3000),
        agents(1, 100, 26_000, turns=3, think_s=3, shared=25_000),
    ],
    ids=[
        "long replies",
        "reasoning",
        "long replies in turns",
        "a system prompt",
        "a long system prompt",
    ],
)
def test_it_keeps_up_with_sticky(sessions):
    plain = SimulatedRun(sessions, 4, "sticky").run()
    ours = SimulatedRun(sessions, 4).run()
    assert plain.on_time > 0.9
    assert not ours.refused
    assert ours.on_time >= plain.on_time - 0.03
    assert ours.mean_latency_s <= 1.1 * plain.mean_latency_s


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("silent_thousands", [0, 12])
@pytest.mark.parametrize("thousands", [2, 12])
def test_a_silent_reply_does_not_close_its_worker(streams, silent_thousands, thousands):
    driver = aggregate_fleet("a")
    driver.arrive(session_prompt(1, silent_thousands, streams=streams), 0)
    driver.run_until(4)
    job = driver.arrive(session_prompt(2, thousands), 4)
    driver.run_until(4.5)
    assert job.leg


@pytest.mark.parametrize("unstreamed", [0, 1])
def test_a_fleet_that_is_faster_than_its_profile_is_learnt_under_load(unstreamed):
    slow = PROFILE.model_copy(update={name: 4 * getattr(PROFILE, name) for name in TIME_FIELDS})
    run = SimulatedRun(agents(1, 400, 12_000, turns=1, reply=200), 2, router_profile=slow, unstreamed=unstreamed).run()
    cost = run.scheduler.fleet.statistics("simulated").cost
    assert not run.refused
    assert cost.prefill_s(12_000, 0) == pytest.approx(PROFILE.prefill_s(12_000), rel=0.5)


@pytest.mark.parametrize(("first_token_s", "token_s"), [(4, 0.007), (0, 0.1)], ids=["first token", "pace"])
def test_lateness_that_load_does_not_cause_refuses_nobody(first_token_s, token_s):
    """A session starts every 2 s on four workers, and half of the later turns are slow in the engine."""
    run = SimulatedRun(agents(0.5, 400, 12_000, turns=4, think_s=3), 4)
    rng = random.Random(1)
    submit = run.proxy._submit
    finish = run.proxy._finish

    def delay_s(job, seconds):
        return seconds if not job.first_turn and rng.random() < 0.5 else 0

    def later(action, seconds):
        return lambda job, *rest: run.timeline.at(run.timeline.now_s + delay_s(job, seconds), action, job, *rest)

    run.proxy._submit = later(submit, first_token_s)
    run.proxy._finish = later(finish, 100 * token_s)
    assert run.run().on_time < 0.8
    assert not run.refused


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("thousands", [1, 3])
def test_a_trainers_whole_batch_is_taken(streams, thousands):
    driver = aggregate_fleet("abcdefgh", kv_tokens=3_000_000, admission=False)
    jobs = [driver.arrive(session_prompt(conversation, thousands, streams=streams), 0) for conversation in range(2048)]
    assert not any(job.refusal for job in jobs)
    assert max(len(worker.jobs) for worker in driver.fleet.workers.values()) < 1.25 * 2048 / 8


@pytest.mark.parametrize("thousands", [2, 100])
def test_an_idle_engine_serves_its_only_users_next_conversation(thousands):
    driver = aggregate_fleet("a", kv_tokens=131_072)
    for turn in range(86):
        served(driver, session_prompt(1, 30 + turn), 20 * turn)
    assert driver.arrive(session_prompt(2, thousands), 1701).leg


def test_small_prompts_are_not_charged_an_earlier_agents_growth():
    driver = aggregate_fleet("a", kv_tokens=131_072)
    for turn in range(86):
        served(driver, session_prompt(1, 30 + turn), 20 * turn)
    assert all(driver.arrive(session_prompt(conversation, 1), 2000).admitted for conversation in range(2, 60))


def test_the_number_of_keys_does_not_change_how_much_is_admitted():
    runs = []
    for keys in 1, 50:
        run = SimulatedRun(workers=2)
        for number, agent in enumerate(agents(0.2, 600)):
            run.start(agent, key=f"user-{number % keys}")
        runs.append(run.run())
    one, many = runs
    assert one.refused > len(one.records) / 4
    assert many.refused == pytest.approx(one.refused, rel=0.1)
    assert many.on_time == pytest.approx(one.on_time, abs=0.05)


def calls_while_waiting(keys):
    """Return the function calls that 300 newcomers cost a full fleet, from their arrival to their refusal."""
    driver = aggregate_fleet("a")
    start_reply(driver, session_prompt(1, 600, pinned_to="a"))
    calls = Counter()
    sys.setprofile(lambda frame, event, argument: calls.update([event]))
    try:
        jobs = [
            driver.arrive(session_prompt(conversation, 2, key=f"user-{conversation % keys}"), 0)
            for conversation in range(2, 302)
        ]
        driver.run_until(46)
    finally:
        sys.setprofile(None)
    assert all(job.refusal for job in jobs)
    return calls["call"]


def test_many_waiting_keys_cost_about_what_one_does():
    assert calls_while_waiting(300) < 2 * calls_while_waiting(1)


def test_losing_a_pools_metrics_refuses_nobody():
    run = SimulatedRun(agents(0.04, 900, turns=15, think_s=45), 2, pool_tokens=4_000_000)
    run.timeline.at(400, run.scheduler.observe_pool, run.scheduler.fleet.kv_pools[0], False)
    assert not run.run().refused


def test_a_kv_size_that_is_only_guessed_delays_and_refuses_nothing():
    driver = aggregate_fleet("a", kv_tokens=None)
    for conversation in range(1, 9):
        start_reply(driver, session_prompt(conversation, 100, pinned_to="a"), -100)
    job = driver.arrive(session_prompt(9, 2), 0)
    assert wait_for_turn(driver, job, 0) < 1


@pytest.mark.parametrize("opens_conversation", [True, False, None])
@pytest.mark.parametrize("blocks", [0, 2])
def test_short_chats_under_one_fixed_name_are_spread(opens_conversation, blocks):
    driver = aggregate_fleet("abcd")
    homes = Counter()
    for conversation in range(100):
        hashes = [conversation * 10 + position for position in range(blocks)]
        request = Request(
            "m", hashes, 300 + 512 * blocks, blocks + 0.6, session_name="app", opens_conversation=opens_conversation
        )
        homes[start_reply(driver, request, conversation).plan.home] += 1
    assert max(homes.values()) <= 35


@pytest.mark.parametrize("tokens", [1200, 3000, 8000])
@pytest.mark.parametrize("name", ["app", None, "own"])
def test_later_turns_keep_their_cache_at_a_low_concurrency(tokens, name):
    run = SimulatedRun([session(f"chat-{n}", n / 10, tokens, turns=5, think_s=0, growth=300) for n in range(3)], 2)
    if name != "own":
        run.change_requests(session_name=name)
    homes = {(record.session, record.worker) for record in run.run().records}
    assert len(homes) == 3


@pytest.mark.parametrize("token_s", [2e-6, 2e-5], ids=["as the profile says", "on a busy host"])
def test_tokenizing_is_not_learnt_as_prefill_or_as_a_slow_worker(token_s):
    """One worker has long, warm turns, and the other has cold prompts."""
    driver = aggregate_fleet("ab")
    now = 0.0
    for turn in range(60):
        for request in session_prompt(1, 100 + turn, pinned_to="a"), session_prompt(2 + turn, 8, pinned_to="b"):
            job = driver.arrive(request, now)
            cached = job.leg.cached_tokens
            now += token_s * request.tokens + PROFILE.prefill_s(request.tokens - cached, cached)
            driver.first_token(job, now)
            driver.finish(job, now, Usage(request.tokens, 1, cached))
            now += 5
    cost = driver.fleet.statistics("m").cost
    assert cost.prefill_s(128_000, 0) == pytest.approx(PROFILE.prefill_s(128_000), rel=0.2)
    assert max(worker.speed.lag for worker in driver.fleet.workers.values()) < 1.5


def test_the_cost_model_has_every_term_of_the_profile():
    profile = PROFILE.model_copy(update={"step_request_s": 1e-4, "prefill_step_s": 0.02})
    cost = CostModel(profile)
    assert cost.step_s(128, 200_000) == pytest.approx(profile.step_s(128, 200_000))
    three_steps = 3 * profile.step_budget
    assert cost.prefill_s(three_steps, 0) == pytest.approx(profile.prefill_s(three_steps) + 3 * 0.02)


def test_wrapping_the_default_policy_keeps_admission_and_turns():
    driver = ManualDriver(aggregate_fleet().settings, PROFILE, lambda job, view: aggregate(job, view))
    join(driver, "a", kv_tokens=100_000)
    start_reply(driver, session_prompt(1, 10))
    driver.arrive(session_prompt(2, 12), 0)
    assert driver.arrive(session_prompt(3, 12), 0).waits.reason == "prefill_queue"
    driver.arrive(session_prompt(4, 200, pinned_to="a"), 0)
    assert driver.arrive(session_prompt(5, 2), 0).waits.reason == "admission"
