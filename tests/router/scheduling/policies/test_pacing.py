"""Prefills take turns on a worker, and long ones go in slices. A cold prompt of 64,000 tokens takes about 16 s."""

from itertools import pairwise

import numpy as np
import pytest

from router.request import Usage
from router.scheduling import Cause, LegKind, Wait, events
from router.scheduling.commands import Send, Tokenize
from router.scheduling.state.slices import PAUSE_S
from tests.router.scheduling.driver import (
    aggregate_fleet,
    fail,
    served,
    session_prompt,
    start_replies,
    wait_for_turn,
)
from tests.router.scheduling.traffic import SimulatedRun, session

COLD = session("cold", 20, 64_000)


def neighbour(back_after_s=1000):
    """Return a session whose second turn is warm."""
    return session("warm", 0, 20_000, reply=10, turns=2, think_s=back_after_s)


def test_the_shortest_prefill_goes_first():
    sizes = {"first": 12_000, "long": 30_000, "middle": 12_000, "short": 4000}
    sessions = [session(name, number / 10, size, reply=1) for number, (name, size) in enumerate(sizes.items())]
    run = SimulatedRun(sessions).run()
    assert [record.session for record in run.records] == ["first", "short", "middle", "long"]


def test_a_brief_prefill_never_waits_for_its_turn():
    run = SimulatedRun([neighbour(), COLD, session("brief", 25, 600)]).run()
    assert run.sends("brief")[0].leg.sent_at == 25


@pytest.mark.parametrize("after_s", [0.05, *np.arange(0.5, 15, 0.9).round(1)])
def test_a_warm_turn_behind_a_cold_prefill_has_its_first_token_within_two_seconds(after_s):
    first_turn_s = SimulatedRun([neighbour()]).run().record("warm").end_s
    run = SimulatedRun([neighbour(COLD.start_s + after_s - first_turn_s), COLD]).run()
    warm = run.record("warm", 1)
    assert COLD.start_s < warm.due_s < run.record("cold").first_token_s
    assert warm.ttft_s < 2


@pytest.mark.parametrize("slice_s", [1.2, 3])
def test_slices_are_growing_prefixes_of_about_slice_s_and_cost_little(slice_s):
    run = SimulatedRun([neighbour(), COLD], settings={"slice_s": slice_s}).run()
    *slices, last = [send.leg for send in run.sends("cold")]
    cold = run.record("cold")
    assert {leg.kind for leg in slices} == {LegKind.SLICE}
    assert last.kind is LegKind.REPLY
    assert all(later.cached_tokens == earlier.tokens for earlier, later in pairwise([*slices, last]))
    assert all(end_s - start_s == pytest.approx(slice_s, rel=0.2) for start_s, end_s in cold.slices)
    assert cold.ttft_s < 1.1 * SimulatedRun([COLD]).run().record("cold").ttft_s
    assert cold.cached_tokens == 0


def test_a_running_reply_gets_gaps_and_keeps_its_pace():
    run = SimulatedRun([session("reply", 19, 2000, reply=3000), COLD]).run()
    reply = run.record("reply")
    slices = run.record("cold").slices
    assert max(later[0] - earlier[1] for earlier, later in pairwise(slices)) > 0.2
    assert reply.longest_stall_s < 3
    assert run.on_time == 1


@pytest.mark.parametrize(
    ("sessions", "options"),
    [
        ([COLD], {}),
        ([neighbour(), session("cold", 20, 12_000)], {}),
        ([neighbour(), COLD], {"settings": {"slice_s": 0}}),
        ([neighbour(), COLD], {"settings": {"max_wait_s": 0}}),
        ([neighbour(), COLD], {"policy": "sticky"}),
        ([neighbour(), COLD], {"policy": "cache-aware"}),
    ],
    ids=["no other session", "cheap already", "slice_s is 0", "max_wait_s is 0", "a plain policy", "a rival"],
)
def test_where_a_prompt_goes_at_once_and_in_one_piece(sessions, options):
    [send] = SimulatedRun(sessions, **options).run().sends("cold")
    assert send.leg.sent_at == 20


def test_a_prompt_that_cannot_be_sliced_goes_in_one_piece():
    run = SimulatedRun([neighbour(), COLD])
    run.change_requests(may_slice=False)
    assert len(run.run().sends("cold")) == 1


def test_a_short_prefill_passes_a_long_one_on_an_aggregator():
    driver = aggregate_fleet("a", "x")
    workers = driver.fleet.workers
    served(driver, session_prompt(9, 1), -10)
    driver.placement.policy = lambda job, view: view.plan(job, workers["a"], workers["x"])
    long = first_slice_sent(driver, 1)
    short = driver.arrive(session_prompt(2, 8), 0.5)
    [send] = end_slice(driver, long, 1.2)
    assert send.job == short
    assert send.leg.kind is LegKind.PREFILL
    assert send.leg.worker.id == "x"


@pytest.mark.parametrize("max_wait_s", [1, 5, 20])
def test_max_wait_s_bounds_every_wait_behind_a_stream_of_shorter_prefills(max_wait_s):
    shorter = [session(f"short-{number}", 15 + number * 0.6, 9000, reply=1) for number in range(100)]
    run = SimulatedRun([*shorter, COLD], settings={"max_wait_s": max_wait_s, "admission": False}).run()
    assert not any(record.error for record in run.records)
    waiting_since = {}
    for now, event, commands in run.log:
        if isinstance(event, events.Arrived | events.Prefilled | events.Tokenized):
            waiting_since[event.job] = now
        for command in commands:
            if isinstance(command, Send | Tokenize):
                assert now - waiting_since[command.job] <= max_wait_s + 0.25


def shared_worker(homes="a", **settings):
    """Return a driver whose workers each have another session, so that slices are worth while."""
    driver = aggregate_fleet(homes, **settings)
    for conversation, name in enumerate(homes, 90):
        served(driver, session_prompt(conversation, 2, pinned_to=name), -200)
    return driver


def first_slice_sent(driver, conversation, now=0):
    """Return the job of a long, cold prompt whose first slice has just been sent."""
    job = driver.arrive(session_prompt(conversation, 64, may_slice=True), now)
    assert isinstance(driver.commands[-1], Tokenize)
    driver.tokenized(job, now)
    assert job.leg.kind is LegKind.SLICE
    return job


def end_slice(driver, job, now, is_cached=True):
    """End the job's slice, and return the commands that follow. Its made-up time teaches nothing."""
    driver.report(events.TimingSpoiled(job), now)
    return driver.prefilled(job, now, Usage(job.leg.tokens, 1, job.leg.cached_tokens if is_cached else 0))


def sliced_without_a_cache(driver, conversation, now):
    """Serve a long prompt on an engine that caches no slices, and return the leg that follows the first miss."""
    job = first_slice_sent(driver, conversation, now)
    end_slice(driver, job, now + 1.2, is_cached=False)
    [send] = end_slice(driver, job, now + 3, is_cached=False)
    driver.first_token(job, now + 19)
    driver.finish(job, now + 20, Usage(64_001, 5, 0))
    return send.leg


def test_slices_that_are_not_cached_fall_back_to_one_piece_and_then_pause():
    driver = shared_worker()
    assert sliced_without_a_cache(driver, 1, 0).kind is LegKind.REPLY
    assert sliced_without_a_cache(driver, 2, 30).kind is LegKind.REPLY
    paused = driver.arrive(session_prompt(3, 64, may_slice=True), 60)
    assert paused.leg.kind is LegKind.REPLY
    driver.finish(paused, 61)
    first_slice_sent(driver, 4, 60 + PAUSE_S)


def test_a_prompt_with_no_token_ids_goes_in_one_piece():
    driver = shared_worker()
    job = driver.arrive(session_prompt(1, 64, may_slice=True), 0)
    [send] = driver.report(events.Tokenized(job, None), 0.1)
    assert send.leg.kind is LegKind.REPLY


def test_a_slice_that_is_refused_uses_no_attempt_and_the_request_goes_in_one_piece():
    driver = shared_worker("ab")
    job = first_slice_sent(driver, 1)
    home = job.plan.home
    fail(driver, job, 0.1, status=400)
    wait_for_turn(driver, job, 0.1)
    assert job.leg.kind is LegKind.REPLY
    assert job.leg.worker == home
    assert job.attempts.used == 0


def test_when_a_worker_dies_in_mid_slice_the_request_starts_again_elsewhere():
    driver = shared_worker("ab")
    job = first_slice_sent(driver, 1)
    dead = job.plan.home
    end_slice(driver, job, 1.2)
    driver.set_healthy(dead, False)
    [tokenize] = fail(driver, job, 2, Cause.BROKEN)
    [send] = driver.tokenized(job, 2.1)
    assert tokenize.worker is not dead
    assert send.leg.worker is tokenize.worker
    assert send.leg.cached_tokens == 0
    assert not any(dead.own_load(2.1))


@pytest.mark.parametrize("slice_ends", [True, False], ids=["its leg fails", "its leg hangs"])
def test_jobs_that_wait_for_their_turn_leave_a_dead_worker_at_once(slice_ends):
    driver = shared_worker("a")
    running = first_slice_sent(driver, 1)
    waiting = driver.arrive(session_prompt(2, 12), 0.5)
    assert waiting.waits.reason is Wait.PREFILL_QUEUE
    driver.set_healthy(running.plan.home, False)
    if slice_ends:
        fail(driver, running, 1, Cause.BROKEN)
    driver.run_until(5)
    assert waiting.waits.reason is not Wait.PREFILL_QUEUE


def test_a_client_that_leaves_stops_its_slices_and_the_next_prefill_goes():
    driver = shared_worker()
    job = first_slice_sent(driver, 1)
    waiting = driver.arrive(session_prompt(2, 12), 0.5)
    driver.commands.clear()
    driver.finish(job, 0.6)
    driver.run_until(0.7)
    assert [command.job for command in driver.commands] == [waiting]


def test_what_a_client_left_behind_is_found_by_its_retry():
    driver = shared_worker()
    job = first_slice_sent(driver, 1)
    done_tokens = job.leg.tokens
    end_slice(driver, job, 1.2)
    driver.finish(job, 1.5)
    assert first_slice_sent(driver, 1, 2).leg.cached_tokens == pytest.approx(done_tokens, abs=1000)


def test_a_person_passes_batch_work_that_has_less_left():
    driver = shared_worker(batch_share=1)
    first = driver.arrive(session_prompt(1, 12), 0)
    batch = driver.arrive(session_prompt(2, 4, batch=True), 0.1)
    person = driver.arrive(session_prompt(3, 12), 0.2)
    driver.finish(first, 0.3)
    wait_for_turn(driver, person, 0.3)
    assert batch.waits.reason is Wait.PREFILL_QUEUE


def test_a_brief_prefill_never_waits_for_a_quieter_worker():
    driver = aggregate_fleet("a")
    driver.fleet.statistics("m").cost.reply_tokens = 5
    start_replies(driver, "a", 30)
    assert driver.arrive(session_prompt(1, 1), 0).leg
