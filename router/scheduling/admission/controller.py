"""Admission by session. A session that has started always goes on, and a new one starts only while there is room.

docs/admission.md gives the rules and their reasons.
"""

from collections import Counter, defaultdict

from router.request import Usage
from router.scheduling.admission.load import LoadMeter, was_late_by_load
from router.scheduling.admission.queue import (
    UNADMITTED_CLASSES,
    PriorityClass,
    QueueEntry,
    SavedPositions,
    WaitQueue,
    fingerprint,
)
from router.scheduling.admission.shares import Shares
from router.scheduling.jobs.job import Job, Refusal, SessionStatus, Wait
from router.scheduling.state.fleet import Fleet
from router.scheduling.state.models import ModelStatistics
from router.scheduling.state.worker import Worker
from router.scheduling.tuning import Tuning

NEW_SESSION_WAIT_S = 45.0  # under the 60 s read timeout of common proxies
RETRY_AFTER_S = 10.0  # short, since a retry waits in the queue anyway
RETRY_JITTER = 0.25  # as a share of that, so that retries do not come together
# `saturation` assumes that at least this share of the demand is served, so a flood cannot make an autoscaler run away.
MIN_SERVED_SHARE = 0.1

# The two parts of an API key's subqueue.
OLDEST_FIRST = 0
NEWEST_FIRST = 1


class Admission:
    """Decides which sessions of one model and its adapters may start, and in which order."""

    def __init__(self, statistics: ModelStatistics, fleet: Fleet, tuning: Tuning) -> None:
        self.statistics = statistics
        self.queue = WaitQueue()
        self.meter = LoadMeter(statistics, self.queue, tuning)
        self.saved_positions = SavedPositions()
        self.shares = Shares()
        self.counts: Counter[tuple[str, str]] = Counter()  # of new sessions, by API key and "admitted" or "refused"
        self.gpu_s: defaultdict[str, float] = defaultdict(float)  # of ended requests, by API key
        self.replicas = 1  # routers that share the fleet
        self._fleet = fleet
        self._tuning = tuning
        self._refused_share = 0.0  # a moving mean over new interactive sessions

    # Questions, which change nothing

    def session_status(self, job: Job) -> SessionStatus:
        """Return whether a job's session is running, related to one that is, returning or new."""
        request = job.request
        if job.session.served.blocks:
            return SessionStatus.ADMITTED
        sessions = self._fleet.sessions
        related = [*sessions.named(request.session_name or ""), *sessions.named(request.parent_name or "")]
        if any(session.served.blocks for session in related):
            return SessionStatus.RELATED
        holds_a_reply = request.opens_conversation is False
        if holds_a_reply or not request.blocks:
            return SessionStatus.RETURNING
        return SessionStatus.NEW

    def check(self, job: Job, now: float) -> Wait | Refusal | None:
        """Return None if the job may start now, or else what happens to it."""
        settings = job.settings
        if job.admitted or job.session_status is SessionStatus.ADMITTED or not settings.admits_sessions:
            return None
        if self._has_room(job.request.batch, job.session_status, now) and self._is_next(job):
            return None
        same_key = self.queue.subqueues(PriorityClass.of(job)).get(job.request.key, [])
        is_full = job not in self.queue and len(same_key) >= settings.max_queue
        if is_full or now >= self._deadline(job):
            return Refusal.OVERLOADED
        return Wait.ADMISSION

    def next_to_admit(self, now: float) -> Job | None:
        """Return the first waiting session, if there is room for it."""
        for priority in UNADMITTED_CLASSES:
            if not self.queue.subqueues(priority) or self._is_behind_another_class(priority):
                continue
            # Finding the first costs more with many keys, so see first whether any job of the class could start.
            best_status = priority.session_status
            if self.queue.returning_jobs:
                best_status = min(best_status, SessionStatus.RETURNING)
            if not self._has_room(priority.batch, best_status, now):
                continue
            first = self._first_of(priority)
            if first.session_status is best_status or self._has_room(priority.batch, first.session_status, now):
                return first
        return None

    def load(self, now: float) -> float:
        """Return how full the model's workers are, batch work included. 1 is full."""
        workers = self._workers()
        return self.meter.measure(workers, now, with_batch=True) if workers else 0.0

    def saturation(self, now: float) -> float:
        """Return demand over capacity: the load, scaled up for the sessions that are kept out."""
        workers = self._workers()
        if not workers:
            return 1.0
        running = sum([worker.active + worker.idle.expected(now).sessions for worker in workers])
        waiting = sum(1 for job in self.queue if not job.admitted)
        kept_out_share = max(waiting / (waiting + max(1.0, running)), self._refused_share)
        return self.load(now) / max(MIN_SERVED_SHARE, 1 - kept_out_share)

    def queue_entry(self, job: Job) -> QueueEntry:
        """Return where a session that must wait to be admitted stands in the queue.

        Those that have asked before, or would rather wait than be refused, go in order. Of the others the newest goes
        first, since it can still be on time. In an overload, first come first served would make every one late.
        """
        request = job.request
        asked_at = self.saved_positions.first_asked_at(job)
        is_retry = asked_at < job.arrived_at
        if is_retry or request.batch or request.queue_on_overload or job.session_status is not SessionStatus.NEW:
            order = (job.session_status, OLDEST_FIRST, asked_at)
        else:
            order = (job.session_status, NEWEST_FIRST, -asked_at)
        return QueueEntry(PriorityClass.of(job), request.key, order, self._deadline(job))

    # Changes

    def advance(self, now: float) -> None:
        """Bring up to date what changes with time alone."""
        if self.shares.is_stale(now):
            batch_rate = self.statistics.settings.batch_share * len(self._workers()) / self.replicas
            self.shares.advance(now, batch_rate)

    def admitted(self, job: Job, now: float) -> None:
        """Record that a job has been admitted."""
        if job.session_status is not SessionStatus.ADMITTED and job.request.generates:
            self._count(job, was_refused=False)
            self.saved_positions.forget(job)

    def refused(self, job: Job, now: float) -> None:
        """Record that a new session has been refused. Say when to retry, and keep its position until then."""
        fraction = hash((fingerprint(job.request), now)) % 1000 / 1000  # as good as random, and repeatable
        job.retry_after_s = RETRY_AFTER_S * (1 + RETRY_JITTER * (2 * fraction - 1))
        self._count(job, was_refused=True)
        self.saved_positions.save(job, now)

    def charge_in_advance(self, job: Job, new_tokens: int) -> None:
        """Charge a placed job's key for its prefill, and for a reply of the usual length."""
        job.charge.steps = self.statistics.cost.reply_tokens
        job.charge.gpu_s += self.shares.charge(job, new_tokens, job.charge.steps)

    def finished(self, job: Job, usage: Usage | None, now: float) -> None:
        """Correct the charge for the reply's real length, and record whether the turn was late.

        A reply with no usage is charged by its time, so that hanging up early earns nothing.
        """
        steps = usage.output_tokens if usage else None
        if steps is None:
            steps = job.steps_by_time(now)
        job.charge.gpu_s += self.shares.charge(job, new_tokens=0, steps=steps - job.charge.steps)
        self.gpu_s[job.request.key] += max(0.0, job.charge.gpu_s)
        if usage and job.leg and job.request.blocks and job.settings.admits_sessions and not job.request.batch:
            self.meter.record_turn(was_late_by_load(job, usage, now), self._workers(), now)

    def _count(self, job: Job, was_refused: bool) -> None:
        self.counts[job.request.key, "refused" if was_refused else "admitted"] += 1
        if job.session_status is SessionStatus.NEW and not job.request.batch:
            self._refused_share += (float(was_refused) - self._refused_share) / self._tuning.overload_sessions

    # Room

    def _has_room(self, batch: bool, session_status: SessionStatus, now: float) -> bool:
        """Return whether the fleet can take one more session of this kind."""
        if not self.statistics.settings.admits_sessions:
            return True
        if batch and self._batch_is_starved():
            return True
        workers = self._workers()
        if not workers:
            return True  # waiting would not help, and the job gets a better error
        if not batch and any(worker.is_idle(now) for worker in workers):
            return True
        return self.meter.measure(workers, now, with_batch=batch) < self._allowed_load(batch, session_status)

    def _allowed_load(self, batch: bool, session_status: SessionStatus) -> float:
        """Return the load below which a session is admitted.

        A refusal costs all of a session's turns, so a brief peak is let in. As refusals show that the overload
        lasts, the limit comes down to a load that the fleet can keep on time.
        """
        tuning = self._tuning
        if batch:
            return 1.0
        if session_status is not SessionStatus.NEW:
            return tuning.peak
        chance_that_peak_is_brief = max(0.0, 1 - self._refused_share / tuning.overload_share)
        return 1 + (tuning.peak - 1) * chance_that_peak_is_brief

    def _batch_is_starved(self) -> bool:
        """Return whether batch work is owed GPU time, and has no admitted job waiting to use it."""
        return self.shares.batch_is_owed and not any(self.queue.admitted_jobs(batch=True))

    def _workers(self) -> list[Worker]:
        """Return the workers that can take this model's new sessions."""
        serving = [worker for worker in self._fleet.workers.values() if worker.up and not worker.draining]
        if len(self._fleet.models) == 1:
            return serving
        return [worker for worker in serving if self.statistics in map(self._fleet.statistics, worker.models)]

    # Order

    def _is_next(self, job: Job) -> bool:
        """Return whether no waiting session goes ahead of this one."""
        if not self.queue:
            return True
        priority = PriorityClass.of(job)
        if self._is_behind_another_class(priority):
            return False
        if not self.queue.subqueues(priority):
            return True
        first = self._first_of(priority)
        if first is job:
            return True
        rank = (self.shares.used(job.request), self.queue_entry(job).order)
        return rank < self._rank(first)

    def _is_behind_another_class(self, priority: PriorityClass) -> bool:
        """Return whether sessions of a higher class wait. Batch work that is starved passes interactive ones."""
        ahead = [other for other in UNADMITTED_CLASSES if other < priority and self.queue.subqueues(other)]
        if priority.batch and self._batch_is_starved():
            return any(other.batch for other in ahead)
        return bool(ahead)

    def _first_of(self, priority: PriorityClass) -> Job:
        return min([jobs[0] for jobs in self.queue.subqueues(priority).values()], key=self._rank)

    def _rank(self, job: Job) -> tuple[float, tuple[float, ...]]:
        """Return a queued job's sort key in its class. The API key with the least use for its weight goes first."""
        return self.shares.used(job.request), self.queue.order(job)

    def _deadline(self, job: Job) -> float:
        """Return when a session that is still waiting to be admitted is refused."""
        settings = job.settings
        if job.request.batch or job.request.queue_on_overload:
            return job.arrived_at + settings.batch_wait_limit_s
        if job.session_status is not SessionStatus.NEW:
            return job.arrived_at + settings.max_wait_s
        return job.arrived_at + min(NEW_SESSION_WAIT_S, settings.max_wait_s)
