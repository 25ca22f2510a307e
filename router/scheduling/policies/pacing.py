"""Decides what a worker prefills next, and when. docs/slices.md explains the rules.

An engine takes prefills in the order in which they come, and its replies stand still meanwhile. So prefills queue in
the router, where a short one can pass a long one, and a long one goes in slices with gaps for the replies.
"""

import math
from typing import NamedTuple, cast

from router.scheduling.jobs.job import Job, Leg, LegKind, Phase
from router.scheduling.jobs.next_leg import first_slice, whole_leg
from router.scheduling.state.fleet import Fleet
from router.scheduling.state.worker import QueuedPrefill, Worker
from router.scheduling.tuning import Tuning

MAX_QUEUED = 64  # on one worker, which bounds the cost of choosing. The rest of a flood queues in the engine
STARVING_S = 15.0  # a late job that has waited this long for a leg goes ahead of shorter ones
TIMER_RESOLUTION_S = 0.001
LAST_LEG_SLICES = 1.25  # this many slices' worth of prefill goes with the request itself, so that no slice is tiny


class ReadyLeg(NamedTuple):
    """A leg to send now."""

    job: Job
    leg: Leg


class NeedsTokenIds(NamedTuple):
    """A job whose turn has come, and which must be tokenized before it can be sliced."""

    job: Job


class NothingUntil(NamedTuple):
    """Nothing can be sent before this moment, unless an event comes first."""

    moment: float


class Pacer:
    """Chooses the next leg from a worker's queue, and leaves the worker's replies a gap between legs."""

    def __init__(self, fleet: Fleet, tuning: Tuning) -> None:
        self._fleet = fleet
        self._tuning = tuning

    def skips_queue(self, job: Job, leg: Leg) -> bool:
        """Return whether a leg goes at once, without waiting for its turn."""
        is_paced = job.settings.paces_prefills and job.request.generates
        return not is_paced or leg.prefill_s < self._tuning.brief_s or len(leg.worker.queued) >= MAX_QUEUED

    def record_sent(self, leg: Leg) -> None:
        """Start the replies' next gap at this leg's predicted end."""
        if leg.prefill_s >= self._tuning.brief_s:
            leg.worker.gap_starts_at = leg.worker.prefills.busy_until

    def record_ended(self, leg: Leg, now: float) -> None:
        """Start the replies' gap at this leg's real end instead, unless another leg follows it."""
        brief_s = self._tuning.brief_s
        if leg.prefill_s < brief_s or leg.worker.prefills.backlog_s(now) >= brief_s:
            return
        was_cached = now - leg.sent_at < brief_s  # if so, the prediction was wrong and no reply was stalled
        leg.worker.gap_starts_at = -math.inf if was_cached else now

    def next_step(self, worker: Worker, now: float) -> ReadyLeg | NeedsTokenIds | NothingUntil:
        """Return what to do now for the worker's queue, or else when to ask again."""
        waiting = [job for job in _queue_of(worker) if job.waits.reason]  # the rest are being tokenized or sliced
        if not waiting:
            return NothingUntil(math.inf)

        # A job that has used up its longest wait goes whole. So does one on a dead worker, to fail and go elsewhere.
        most_urgent = min(waiting, key=_wait_limit_at)
        if now >= _wait_limit_at(most_urgent) or not worker.up:
            return ReadyLeg(most_urgent, whole_leg(most_urgent, worker, now))

        # Otherwise it is the turn of a job that is starving, or else of the shortest.
        first_to_starve = min(waiting, key=_starves_at)
        is_starving = now >= _starves_at(first_to_starve)
        look_again_at = min(_wait_limit_at(most_urgent), _starves_at(first_to_starve))
        job = first_to_starve if is_starving else _shortest(worker, waiting)
        if job is None:
            return NothingUntil(look_again_at)

        leg = whole_leg(job, worker, now)
        if self._is_worth_slicing(job, leg, now):
            if not job.slicing:
                return NeedsTokenIds(job)
            leg = first_slice(job, leg, job.settings.slice_s)
        send_at = now if is_starving else self._send_at(job, leg, len(waiting), now)
        if send_at <= now + TIMER_RESOLUTION_S:
            return ReadyLeg(job, leg)
        return NothingUntil(min(send_at, look_again_at))

    def _is_worth_slicing(self, job: Job, leg: Leg, now: float) -> bool:
        """Return whether a leg is long and can be sliced, and some other session could gain from that."""
        slice_s = job.settings.slice_s
        if not (slice_s and job.request.may_slice and leg.prefill_s > LAST_LEG_SLICES * slice_s):
            return False
        if job.slicing:
            return not job.slicing.stopped
        worker = leg.worker
        # An aggregator prefills for every session of the fleet.
        sessions = self._fleet.sessions if worker.aggregator else self._fleet.sessions.at(worker.id)
        others_could_gain = worker.active > 1 or any(session is not job.session for session in sessions)
        return others_could_gain and worker.slices.allows(job.request, now)

    def _send_at(self, job: Job, leg: Leg, jobs_waiting: int, now: float) -> float:
        """Return when to send a leg, so that it reaches the GPU as soon as the replies there allow."""
        tuning = self._tuning
        worker = leg.worker
        if leg.prefill_s < tuning.brief_s:
            return now
        replies = [other for other in cast(set[Job], worker.jobs) if _is_replying(other, worker)]

        # The leg starts after the replies' gap, or sooner if they are all far enough ahead of their pace.
        gap_ratio = tuning.slice_gap if leg.kind is LegKind.SLICE else tuning.whole_gap / jobs_waiting
        start_at = worker.gap_starts_at + gap_ratio * leg.prefill_s
        if start_at > now:
            start_at = min(start_at, _replies_can_afford_at(job, leg, replies, now))

        # A long prefill also lets the replies end first, until the last moment at which it could be on time with no
        # more gaps. It may have spent part of that wait with no worker (`_should_wait_for_quieter_worker`).
        prefill_left_s = worker.queued[job].seconds
        interactive_replies = sum(1 for other in replies if not other.request.batch)
        reply_s = job.statistics.cost.reply_s(job.request.tokens)
        if tuning.should_let_replies_end(interactive_replies, prefill_left_s, reply_s):
            margin_s = job.settings.ttft_target_s / 2  # for tokenizing and sending its legs
            start_at = max(start_at, job.first_token_due_at - prefill_left_s - margin_s)
        return max(start_at, worker.prefills.busy_until) - leg.tokenize_s - leg.load_s


def _queue_of(worker: Worker) -> dict[Job, QueuedPrefill]:
    """Return a worker's queue with its true type, which worker.py cannot name."""
    return cast("dict[Job, QueuedPrefill]", worker.queued)


def _replies_can_afford_at(job: Job, leg: Leg, replies: list[Job], now: float) -> float:
    """Return when every reply on the worker will be far enough ahead of `tpot_target_s` to stand still for a leg."""
    worker = leg.worker
    if worker.decoding > len(worker.replying):
        return math.inf  # nothing is known of the replies that came another way
    interactive = [other for other in replies if not other.request.batch]
    if not interactive:
        return now

    step_s = job.statistics.cost.step_s(len(replies), sum([other.request.tokens for other in replies]))
    step_s *= worker.speed.slowness.decode
    lead_per_s = job.settings.tpot_target_s / step_s - 1  # how far a reply gets ahead in each second of decoding
    if lead_per_s <= 0:
        return math.inf

    free_at = max(now, worker.prefills.busy_until)
    clock_s = worker.prefills.clock_s(free_at)
    smallest_lead_s = math.inf
    for other in interactive:
        lead_s = 0.0
        if other.reply:
            stalled_s = clock_s - other.reply.prefill_clock_s
            decoding_s = free_at - other.reply.at - stalled_s
            lead_s = lead_per_s * decoding_s - stalled_s
        smallest_lead_s = min(smallest_lead_s, lead_s)
    return free_at + (leg.prefill_s - smallest_lead_s) / lead_per_s


def _shortest(worker: Worker, waiting: list[Job]) -> Job | None:
    """Return the job with the least prefill left, which keeps the mean wait low. Return None while its slice runs.

    Batch work comes last. A job that does not fit the GPU is passed over, since it would block the engine's queue.
    """
    queue = _queue_of(worker)
    free_tokens = _free_tokens(worker, waiting)
    contenders = [job for job in waiting if job.request.tokens <= free_tokens]
    contenders += [job for job in queue if job in worker.prefills]
    shortest = min(contenders, key=lambda job: (job.request.batch, queue[job].seconds), default=None)
    return None if shortest in worker.prefills else shortest


def _starves_at(job: Job) -> float:
    """Return when a late job has been passed over for so long that its next leg goes at once."""
    if job.request.batch:
        return math.inf
    return max(job.first_token_due_at, job.waits.since + STARVING_S)


def _wait_limit_at(job: Job) -> float:
    """Return when a waiting job's prefill is sent in one piece, whatever else runs. Each slice resets the wait."""
    if not job.leg:
        return job.wait_ends_at
    max_wait_s = job.settings.batch_wait_limit_s if job.request.batch else job.settings.max_wait_s
    return job.waits.since + max_wait_s


def _free_tokens(worker: Worker, waiting: list[Job]) -> float:
    """Return the longest prompt that could fit on the GPU now. The jobs that wait have no KV there yet."""
    if not worker.reports_kv_size or len(waiting) == len(worker.jobs):
        return math.inf
    return worker.kv_tokens - worker.open_tokens + sum([job.request.tokens for job in waiting])


def _is_replying(job: Job, worker: Worker) -> bool:
    """Return whether a job is decoding on the worker, or will be once the legs that were sent there have ended."""
    leg = job.leg
    if job.phase is Phase.DECODING:
        return True
    return leg is not None and leg.kind is LegKind.REPLY and leg.worker is worker and job not in worker.queued
