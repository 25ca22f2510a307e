"""One worker with 100,000 tokens of KV, of which sessions may fill 75,000. Prompts are in thousands of tokens."""

import random

import pytest

from router.core.admission.arrivals import Arrivals
from router.core.job import Refusal, Wait
from router.core.request import Request, Usage
from tests.accounts import check_fleet
from tests.router.core import desk
from tests.router.core.desk import served
from tests.router.core.policies.test_aggregate import prompt


def fleet(policy="sticky", homes="a", **settings):
    return desk.scheduler(policy, homes, kv_tokens=100_000, **{"admission": True, **settings})


def replying(made, request, now=0):
    job = made.arrive(request, now)
    made.first_token(job, now)
    return job


def full(**settings):
    made = fleet(**settings)
    return made, replying(made, prompt(1, 80))


def waits(made, job, now=0):
    return made.decide(job, now).decision is Wait.ADMISSION


def refused(made, request, now):
    job = made.arrive(request, now)
    made.poll(now + 10)
    assert job.refusal is Refusal.OVERLOADED
    made.finish(job, now + 10)
    return job


@pytest.mark.parametrize(
    ("policy", "setting", "admits"),
    [("aggregate", None, True), ("sticky", None, False), ("sticky", True, True), ("aggregate", False, False)],
)
def test_it_is_on_by_default_only_under_aggregate(policy, setting, admits):
    made, _ = full(policy=policy, admission=setting)
    assert waits(made, made.arrive(prompt(2, 2), 0)) == admits


@pytest.mark.parametrize("thousands", [2, 90])
@pytest.mark.parametrize(("running", "fits"), [(70, True), (80, False)])
def test_room_decides_and_size_does_not(running, fits, thousands):
    made = fleet()
    replying(made, prompt(1, running))
    assert bool(made.arrive(prompt(2, thousands), 0).plan) == fits


def test_a_newcomer_waits_a_little_and_starts_if_room_comes():
    made, running = full()
    job = made.arrive(prompt(2, 2), 0)
    assert made.poll(5) == []
    made.finish(running, 6)
    assert made.poll(6) == [job] and job.plan


@pytest.mark.parametrize(("settings", "after_s"), [({}, 10), ({"max_wait_s": 3}, 3)])
def test_it_is_refused_in_time_and_the_next_at_once(settings, after_s):
    made, _ = full(**settings)
    job = made.arrive(prompt(2, 2), 0)
    assert made.poll(after_s - 0.5) == [] and made.poll(after_s) == [job] and job.refusal is Refusal.OVERLOADED
    assert made.arrive(prompt(3, 2), after_s).refusal is Refusal.OVERLOADED


@pytest.mark.parametrize("settings", [{"max_wait_s": 0}, {"max_queue": 0}])
def test_a_router_that_holds_nothing_refuses_at_once(settings):
    assert full(**settings)[0].arrive(prompt(2, 2), 0).refusal is Refusal.OVERLOADED


@pytest.mark.parametrize("name", ["session-2", None])
def test_a_running_session_goes_on_however_full_the_fleet_is(name):
    made = fleet()
    served(made, desk.prompt(2, 5, name, 1000, opening=True))
    replying(made, prompt(1, 300, pinned_to="a"))
    assert made.arrive(desk.prompt(2, 6, name, 1000, opening=False), 100).plan


def test_one_that_has_paused_long_and_lost_its_cache_competes_again_ahead_of_newcomers():
    made = fleet()
    served(made, prompt(2, 5))
    running = replying(made, prompt(1, 130, pinned_to="a"), 200)
    refused(made, prompt(2, 6), 200)
    newcomer = made.arrive(prompt(3, 80, patient=True), 210)
    returning = made.arrive(prompt(2, 6), 215)
    assert waits(made, returning, 215)
    made.finish(running, 216)
    assert made.poll(216) == [returning, newcomer]


@pytest.mark.parametrize(
    "request_",
    [prompt(2, 2, parent_name="session-1"), desk.prompt(2, 2, "session-1", 1000), Request("m", [], 200, 0.4)],
    ids=["a sub-agent", "a side call", "a tiny chat"],
)
@pytest.mark.parametrize(("running", "fits"), [(80, True), (130, False)])
def test_kin_of_a_running_session_and_tiny_prompts_have_more_room(request_, running, fits):
    made = fleet()
    replying(made, prompt(1, running))
    assert bool(made.arrive(request_, 1).plan) == fits


def test_a_shared_prefix_counts_once():
    made = fleet()
    for story in range(1, 21):
        request = prompt(story, 51, opening=True)
        request.blocks[:50] = range(50)
        if story == 1:
            served(made, request)
        else:
            assert replying(made, request, story).plan


def test_room_is_kept_for_idle_sessions():
    made = fleet()
    for turn in range(37):
        for story in 1, 2:
            served(made, prompt(story, 16 + turn), now=20 + turn * 5)
    assert waits(made, made.arrive(prompt(3, 2), 200), 200)
    assert made.arrive(prompt(4, 2, parent_name="session-1"), 800).plan


def test_host_memory_counts_as_room_but_not_as_compute():
    made = fleet()
    made.fleet.workers["a"].host_index.capacity_tokens = 10**7
    replying(made, prompt(1, 80))
    assert made.arrive(prompt(2, 2), 0).plan
    made = fleet("aggregate")
    made.fleet.workers["a"].host_index.capacity_tokens = 10**7
    jobs = [made.arrive(prompt(story, 60), 0) for story in range(1, 9)]  # 14 s each, and 72 s may be outstanding
    assert [job.admitted for job in jobs] == [True] * 6 + [False] * 2


def test_a_retry_keeps_its_place_and_so_does_a_client_that_gave_up():
    made, running = full()
    gave_up = made.arrive(prompt(4, 80), 0)
    made.finish(gave_up, 0.5)
    for story in 2, 3:
        refused(made, prompt(story, 80), 10 * story)
    later, earlier, first = (made.arrive(prompt(story, 80), 100) for story in (3, 2, 4))
    newcomer = made.arrive(prompt(5, 80), 100)
    for now, job in enumerate((first, earlier, later, newcomer), 101):
        made.finish(running, now)
        assert made.poll(now) == [job]
        running = job


@pytest.mark.parametrize(("away_s", "kept"), [(290, True), (320, False)])
def test_a_place_is_kept_for_five_minutes(away_s, kept):
    made, running = full()
    refused(made, prompt(2, 80), 0)
    newcomer = made.arrive(prompt(3, 80), away_s)
    returning = made.arrive(prompt(2, 80), away_s + 1)
    made.finish(running, away_s + 2)
    assert made.poll(away_s + 2) == [returning if kept else newcomer]


@pytest.mark.parametrize(("one_in", "allowed"), [(1, 2.1), (2, 1)])
def test_a_peak_may_pass_the_limit_only_while_demand_is_near_what_fits(one_in, allowed):
    arrivals = Arrivals()
    for number in range(200):
        arrivals.add(0.9, 5 * number)
        arrivals.admitted += number % one_in == 0
    assert arrivals.allowed_load(1000, retrying=False) == pytest.approx(allowed)


def test_retry_after_is_spread_and_grows_with_the_line():
    made, told = fleet(max_wait_s=0), []
    for story in range(10, 40):  # thirty were admitted in the last minute
        made.finish(made.arrive(prompt(story, 1), 0), 0)
    replying(made, prompt(1, 80))
    for now in 1, 2:
        jobs = [made.arrive(prompt(story, 2), now) for story in range(50, 150)]
        told.append([job.retry_after_s for job in jobs])
        for job in jobs:
            made.finish(job, now)
    assert min(told[0]) >= 1 and max(told[0]) < 3 and len(set(told[0])) > 50
    assert 36 <= min(told[1][-20:]) < max(told[1]) <= 60


@pytest.mark.parametrize("fields", [{"patient": True}, {"batch": True}])
def test_work_that_would_rather_wait_waits_in_order_until_its_own_deadline(fields):
    made, running = full(batch_share=0, batch_max_wait_s=1000)
    jobs = [made.arrive(prompt(story, 80, **fields), story) for story in (2, 3, 4)]
    assert made.poll(500) == [] and all(job.may_be_refused for job in jobs)
    made.finish(running, 1000)
    assert made.poll(1000) == jobs[:1] and jobs[0].plan
    assert made.poll(1003) == jobs[1:2] and jobs[1].refusal is Refusal.OVERLOADED


@pytest.mark.parametrize(("settings", "deadline_s"), [({}, 3600), ({"max_wait_s": 30}, 30)])
def test_a_config_that_bounds_every_wait_bounds_that_of_batch_work(settings, deadline_s):
    assert fleet(**settings).settings.patience_s == deadline_s


def test_the_key_that_has_had_least_goes_first():
    made = fleet()
    running = replying(made, prompt(1, 130, key="large"))
    large = made.arrive(prompt(2, 99, key="large", patient=True), 0)
    small = made.arrive(prompt(3, 99, key="small", patient=True), 1)
    made.finish(running, 2)
    assert made.poll(2) == [small] and not large.plan


def test_batch_work_beyond_its_share_keeps_no_person_out():
    made = fleet()
    replying(made, prompt(1, 90, batch=True))
    assert made.arrive(prompt(2, 2), 1).plan


@pytest.mark.parametrize(("share", "least", "most"), [(0, 0, 0), (0.1, 20, 30), (0.3, 60, 85)])
def test_batch_work_gets_its_share_beside_a_persons_reply(share, least, most):
    """Each job takes 1 s of prefill, over 200 s, and 30 s of the share can be saved up."""
    made, done, now = fleet(batch_share=share), 0, 0
    made.fleet.statistics("m").cost.reply_tokens = 1
    replying(made, prompt(1, 1))
    job = made.arrive(prompt(2, 12, batch=True), now)
    while (now := now + 1) < 200:
        made.poll(now)
        if job.plan:
            made.finish(job, now, Usage(12_001, 1))
            job, done = made.arrive(prompt(3 + now, 12, batch=True), now), done + 1
    assert least <= done <= most


def test_those_who_are_kept_out_take_no_room_and_push_no_session_out_of_the_table():
    made = fleet()
    for story in range(2, 8):
        served(made, prompt(story, 60))
    made.cache_lost(made.fleet.workers["a"])
    running, sessions = replying(made, prompt(1, 150, pinned_to="a"), 1000), len(made.fleet.sessions)
    returning = [made.arrive(prompt(story, 61, patient=True), 1001) for story in range(2, 8)]
    for story in range(10, 100):
        made.arrive(prompt(story, 60, patient=True), 1001)
    assert len(made.fleet.sessions) == sessions and made.waiting() == 96
    made.finish(running, 1002)
    assert made.poll(2000)[0] is returning[0]


@pytest.mark.parametrize(("reply_tokens", "admitted"), [(200, 150), (None, 250)])
def test_tiny_prompts_count_with_their_replies_once_one_has_been_seen(reply_tokens, admitted):
    made = fleet()
    if reply_tokens:
        made.fleet.statistics("m").cost.saw_reply(reply_tokens)
    jobs = [made.arrive(Request("m", [], 300, 0.6, patient=True), 0) for _ in range(400)]
    assert sum(job.admitted for job in jobs) == admitted  # 75,000 tokens, at 300 each and any reply


def test_a_second_name_of_the_model_has_the_same_workers():
    made = fleet(homes="")
    desk.join(made, "a", models="mn", kv_tokens=100_000)
    replying(made, prompt(1, 80))
    assert waits(made, made.arrive(prompt(2, 2, model="n"), 0))


def test_late_turns_lower_the_limit_and_a_quiet_time_restores_it():
    made = fleet()
    for turn in range(100):
        for job in [replying(made, prompt(story, 10), turn * 10) for story in range(1, 5)]:
            made.finish(job, turn * 10 + 9, Usage(10_001, 5))
    job = made.arrive(prompt(9, 2), 1000)
    assert waits(made, job, 1000)
    made.finish(job, 1000)
    replying(made, prompt(10, 70), 9000)
    assert made.arrive(prompt(11, 2), 9001).plan


def test_turning_admission_off_takes_batch_works_share_and_deadline_with_it():
    settings = fleet(admission=False).settings
    assert (settings.guaranteed_share, settings.patience_s) == (0, 120)
    assert fleet(admission=False, batch_share=0.2).settings.guaranteed_share == 0.2


def test_each_model_is_admitted_by_its_own_workers():
    made, _ = full()
    desk.join(made, "b", models="x", kv_tokens=100_000)
    assert made.arrive(prompt(2, 2, model="x"), 0).plan and waits(made, made.arrive(prompt(3, 2), 0))


@pytest.mark.parametrize("seed", range(8))
def test_whatever_happens_nobody_waits_past_a_deadline_and_the_line_empties(seed):
    made, dice, now, jobs = fleet("aggregate", "ab", batch_max_wait_s=200), random.Random(seed), 0.0, []
    outcomes = set()
    for _ in range(400):
        made.poll(now := now + dice.random())
        for job in list(jobs):
            patient = job.request.batch or job.request.patient
            assert (
                job.plan or job.refusal or now - job.arrived_at < (320 if patient else 120 if job.admitted else 10) + 1
            )
            if job.refusal or dice.random() < (0.05 if job.plan else 0.005):
                outcomes.add(job.refusal or bool(job.plan))
                made.finish(job, now, Usage(job.request.tokens, 5) if job.plan else None)
                jobs.remove(job)
        kind = dice.choice([{}, {}, {"batch": True}, {"patient": True, "key": "evals"}, {"key": "other", "weight": 2}])
        jobs.append(made.arrive(prompt(dice.randrange(1, 300), dice.randrange(40), **kind), now))
        if dice.random() < 0.02:
            made.set_up(worker := made.fleet.workers[dice.choice("ab")], not worker.up or dice.random() < 0.5)
    for job in jobs:
        made.finish(job, now)
    check_fleet(made.fleet)
    assert {Refusal.OVERLOADED, True} <= outcomes and not made.waiting() and not made.queue
