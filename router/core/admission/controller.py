"""Admission by session. Running sessions always pass; a new one starts only while the fleet has room for it to grow.

docs/overload.md gives the rules and their reasons.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from router.core.admission.arrivals import Arrivals
from router.core.admission.line import Line, Rank, fingerprint
from router.core.admission.memory import RUNNING_LIMIT, Memory
from router.core.admission.queue import HEAVIEST_S, Queues
from router.core.admission.shares import Shares
from router.core.cost.model import ModelStatistics
from router.core.fleet import Fleet
from router.core.job import Job, Refusal, Wait
from router.core.request import Usage
from router.core.sessions.think_times import HORIZON_S, LONGEST_S
from router.core.settings import SchedulerSettings
from router.core.worker import Worker

PREFILL_S, BURST_S = 12.0, 60.0  # prefill that may be outstanding: for each worker, and besides for the whole fleet
HOLD_S = 10.0  # that an interactive session waits for room before it is refused
CALM_S = 30.0  # after a refusal, newcomers are refused at once for this long: waiting would only make them late too
KNOWN_ROOM = 0.4  # past the allowed load, for returning sessions and their kin, and for prompts of under a block
FAIR_ROOM, FAIR_WITHIN = 0.5, 0.1  # more, for a key that is at least this far behind the one that has had most
LEAST_LATE_S, PACE = 2.0, 2  # whatever the targets, a shorter delay or a smaller slowdown shows no overload
SOONEST_S, LATEST_S = 1.0, 60.0  # for Retry-After; the SDKs ignore a longer one
JITTER = 0.25
RATE_MEMORY_S = 60.0
FRESH_S = 0.2  # figures of this age will do where a request would cost less than working them out


@dataclass(slots=True)
class _Rate:
    """Events in about the last minute."""

    count: float = 0.0
    as_of: float = 0.0

    def at(self, now: float) -> float:
        return self.count * math.exp(min(0, self.as_of - now) / RATE_MEMORY_S)

    def add(self, now: float) -> None:
        self.count, self.as_of = self.at(now) + 1, now


@dataclass(eq=False)
class Admission:
    """For one model and its adapters."""

    statistics: ModelStatistics
    fleet: Fleet
    queue: Queues
    settings: SchedulerSettings
    enabled: bool
    line: Line = field(default_factory=Line)
    shares: Shares = field(default_factory=Shares)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # sessions, by key and result
    gpu_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # of ended requests, by key
    replicas: int = 1
    held_elsewhere_s: float = 0.0  # prefill that other replicas have admitted, and hold

    def __post_init__(self) -> None:
        self._memory, self._arrivals = Memory(self.statistics), Arrivals()
        self._admitted, self._newcomers, self._retries = _Rate(), _Rate(), _Rate()
        self._refused_at = self._roomy_at = -math.inf

    def load(self, now: float, batch: bool = True) -> float:
        """The fullest of the fleet's cache, GPUs and prefill queue. Without `batch`, only its guarantee counts."""
        if not (workers := self._workers()):
            return 0.0
        if (memory := self._memory).is_stale(now):
            held = (job for job in self.queue if job.statistics is self.statistics)
            memory.measure([w for w in workers if not w.aggregator] or workers, self.fleet.sessions, held, now)
        fill = memory.interactive + min(
            memory.batch, math.inf if batch else self.settings.guaranteed_share * memory.limit
        )
        prefill_s = self.queue.prefill_s(self.statistics, batch) + self.held_elsewhere_s
        prefill_s += sum([min(HEAVIEST_S, worker.backlog_s(now)) for worker in workers])
        load = max(
            fill / memory.limit, memory.running / RUNNING_LIMIT, prefill_s / (BURST_S + PREFILL_S * len(workers))
        )
        self._roomy_at = now if load < 1 else -math.inf
        return load

    def saturation(self, now: float) -> float:
        """The fleet that the demand needs, over the fleet that there is: the load, scaled up for those kept out."""
        if not self._workers():
            return 1.0
        load, waiting = self.load(now), len(self.line) / max(1.0, self._memory.sessions)
        return load * max(1 + waiting, (self._newcomers.at(now) + 1) / (self._admitted.at(now) + 1))

    def check(self, job: Job, now: float) -> Wait | Refusal | None:
        """None if it may start. Changes nothing."""
        request = job.request
        if job.admitted or not self.enabled or self._is_running(job):
            return None
        if not request.blocks and not self.line and now - self._roomy_at < FRESH_S and not self._memory.is_full:
            return None
        rank = self._rank(job)
        if self._has_room(job, rank, now):
            return None
        if now >= self._deadline(job):
            return Refusal.OVERLOADED
        if job in self.line:
            return Wait.ADMISSION
        has_claim = rank < (True, job.arrived_at) or self.shares.shortfall(request) > 0
        waits = request.batch or request.patient or has_claim or now - self._refused_at > CALM_S
        fits = len(self.line.lane(request)) < self.settings.max_queue
        return Wait.ADMISSION if waits and fits else Refusal.OVERLOADED

    def advance(self, now: float) -> None:
        if now - self.shares.as_of >= FRESH_S:
            self.shares.advance(now, self.settings.guaranteed_share * len(self._workers()) / self.replicas)

    def arrived(self, job: Job, now: float) -> None:
        self.advance(now)
        job.running = self._is_running(job)
        if self.enabled and not job.running and job.request.blocks:
            rank = self._rank(job)
            (self._retries if rank.since < job.arrived_at else self._newcomers).add(now)
            job.is_new = rank.is_new and not job.request.batch
            if job.is_new:
                self._arrivals.add(self.load(now, batch=False), now)

    def hold(self, job: Job) -> None:
        job.match = None
        self.line.add(job, self._rank(job), self._deadline(job))

    def admitted(self, job: Job, now: float) -> None:
        self.line.discard(job)
        if job.running or not (request := job.request).generates:
            return
        if request.patient or request.batch:
            job.queued_at = now
        self.counts[request.key, "admitted"] += 1
        self._memory.admit(job)
        if self.enabled and request.blocks:
            self._arrivals.admitted += job.is_new
            self.line.places.pop(fingerprint(request), None)
            self._admitted.add(now)

    def refuse(self, job: Job, now: float) -> None:
        """`Retry-After` is the time for those ahead of it, waiting or retrying, to be admitted at the recent pace."""
        request = job.request
        ahead = len(self.line.lane(request)) + self._retries.at(now)
        expected_s = min(LATEST_S / (1 + JITTER), (ahead + 1) * RATE_MEMORY_S / max(1.0, self._admitted.at(now)))
        chance = hash((fingerprint(request), now)) % 1000 / 1000
        job.retry_after_s = max(SOONEST_S / (1 - JITTER), expected_s) * (1 + JITTER * (2 * chance - 1))
        self.counts[request.key, "refused"] += 1
        self.line.keep_place(job, now)
        if not (request.batch or request.patient):
            self._refused_at = now

    def offer(self, now: float, leaves: Callable[[Job], bool]) -> Iterator[Job]:
        """Tries the head of each key's line, fairest first, and then the overdue. Yields the jobs that leave it."""
        while head := next(filter(leaves, [job for job, _ in sorted(self.line.heads(), key=self._turn)]), None):
            yield head
        yield from filter(leaves, self.line.overdue(now))

    def dispatched(self, job: Job) -> None:
        """Charges the prefill, and a reply of the usual length."""
        job.charged_steps = self.statistics.cost.reply_tokens
        job.gpu_s += self.shares.charge(job, job.request.tokens - job.leg_cached, job.charged_steps)

    def finished(self, job: Job, usage: Usage | None, now: float) -> None:
        """A reply that broke off, or has no usage, is charged by its time, so that hanging up early earns nothing."""
        cost, request, steps = self.statistics.cost, job.request, usage.output_tokens if usage else None
        if steps is None:
            replying_s = max(0.0, now - job.leg_started_at - job.predicted_prefill_s)
            steps = round(replying_s / cost.step_s(job.decode_start.batch, job.decode_start.tokens))
        job.gpu_s += self.shares.charge(job, 0, steps - job.charged_steps)
        self.gpu_s[request.key] += max(0.0, job.gpu_s)
        if self.enabled and usage and job.idle_s < LONGEST_S and not request.batch:
            if late := _was_late(job, steps, self.settings, now):
                self.load(now)  # the limit falls toward the fill
            self._memory.saw_turn(late)

    def _workers(self) -> list[Worker]:
        serving = [worker for worker in self.fleet.workers.values() if worker.up and not worker.draining]
        return [worker for worker in serving if self.statistics in map(self.fleet.statistics, worker.models)]

    def _is_running(self, job: Job) -> bool:
        """One that has paused for long, and has lost its cache meanwhile, must be admitted again."""
        if not (blocks := len(job.session.served.blocks)):
            return False
        return job.idle_s < HORIZON_S or 2 * self.fleet.cached_blocks(job.session.served) > blocks + job.session.shared

    def _rank(self, job: Job) -> Rank:
        request, table = job.request, self.fleet.sessions
        kin = [*table.named(request.session_name or ""), *table.named(request.parent_name or "")]
        known = job.session.served.number or request.opening is False or any(each.served.blocks for each in kin)
        return Rank(not known, self.line.since(job))

    def _turn(self, waiting: tuple[Job, Rank]) -> tuple[bool, float, Rank]:
        job, rank = waiting
        return job.request.batch, self.shares.used(job.request), rank

    def _has_room(self, job: Job, rank: Rank, now: float) -> bool:
        request, turn = job.request, self._turn((job, rank))
        ahead = [other for other, its in self.line.heads() if other is not job and self._turn((other, its)) < turn]
        if request.batch and self.shares.batch_is_owed and not self.queue.holds_batch(self.statistics):
            return not any(other.request.batch for other in ahead)
        tiny = not (request.blocks or request.batch or request.patient)
        if ahead and not tiny:
            return False
        allowed = 1.0 if request.batch else self._arrivals.allowed_load(now, rank < (True, job.arrived_at))
        allowed += KNOWN_ROOM * (tiny or not rank.is_new)
        allowed += FAIR_ROOM * min(1.0, self.shares.shortfall(request) / FAIR_WITHIN)
        return self.load(now, request.batch) < allowed

    def _deadline(self, job: Job) -> float:
        patient = job.request.batch or job.request.patient
        return job.arrived_at + (self.settings.patience_s if patient else min(HOLD_S, self.settings.max_wait_s))


def _was_late(job: Job, steps: int, settings: SchedulerSettings, now: float) -> bool:
    """Since it was admitted, and with no allowance for a cache that was lost."""
    cost, tokens = job.statistics.cost, job.request.tokens
    prefill_s = cost.prefill_s(job.added_tokens, tokens - job.added_tokens)
    first_s = max(settings.allowed_ttft_s(prefill_s), prefill_s + LEAST_LATE_S)
    rest_s = steps * max(settings.tpot_target_s, PACE * cost.step_s(1, tokens))
    if job.first_token_at is None:
        return now - job.admitted_at > first_s + rest_s
    return job.first_token_at - job.admitted_at > first_s or now - job.first_token_at > rest_s
