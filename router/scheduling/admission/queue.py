"""The jobs that have no plan yet: new sessions that wait to be admitted, and admitted jobs that wait for a worker.

The queue has three levels. A higher *priority class* goes first. A class has *subqueues* that do not hold each other
up: one for each API key among new sessions, and one for each model name and home among admitted jobs. A subqueue is
sorted by its entries' `order`.
"""

import heapq
import itertools
from bisect import insort
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from router.request import Request
from router.scheduling.jobs.job import Job, SessionStatus
from router.util.lru import LruDict

MAX_SAVED_POSITIONS = 20_000
MAX_UNPUBLISHED_POSITIONS = 1000
POSITION_TTL_S = 300.0  # a position is kept for this long after its request was last seen


class PriorityClass(NamedTuple):
    """Jobs with an equal claim. The class that sorts lower goes first."""

    batch: bool
    session_status: SessionStatus

    @classmethod
    def of(cls, job: Job) -> "PriorityClass":
        """Return the class in which a job waits to be admitted.

        Any client can make a prompt look like a returning one. So such a job waits in the class of new sessions, where
        it overtakes only those of its own key.
        """
        return cls(
            job.request.batch,
            SessionStatus.NEW if job.session_status is SessionStatus.RETURNING else job.session_status,
        )


PRIORITY_CLASSES = [
    PriorityClass(batch, session_status)
    for batch in (False, True)
    for session_status in (SessionStatus.ADMITTED, SessionStatus.RELATED, SessionStatus.NEW)
]
UNADMITTED_CLASSES = [
    priority for priority in PRIORITY_CLASSES if priority.session_status is not SessionStatus.ADMITTED
]


class QueueEntry(NamedTuple):
    """Where a job stands in the queue."""

    priority: PriorityClass
    subqueue: str
    order: tuple[float, ...]
    deadline: float  # when the job is looked at again, wherever it stands

    @property
    def is_admitted(self) -> bool:
        return self.priority.session_status is SessionStatus.ADMITTED


class WaitQueue:
    """The waiting jobs of one model and its adapters."""

    def __init__(self) -> None:
        self.admitted_interactive_tokens = 0  # the KV that the admitted jobs will add
        self.admitted_batch_tokens = 0
        self.returning_jobs = 0
        self._entries: dict[Job, QueueEntry] = {}
        self._subqueues: dict[PriorityClass, dict[str, list[Job]]] = {priority: {} for priority in PRIORITY_CLASSES}
        self._admitted_counts: Counter[str] = Counter()  # by `Job.queue_name`
        self._deadlines: list[tuple[float, int, Job]] = []  # a heap, which may still list jobs that have left
        self._tie_breaker = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, job: Job) -> bool:
        return job in self._entries

    def __iter__(self) -> Iterator[Job]:
        return iter(self._entries)

    def subqueues(self, priority: PriorityClass) -> dict[str, list[Job]]:
        """Return one class's subqueues, by name. Every one of them has at least one job."""
        return self._subqueues[priority]

    def order(self, job: Job) -> tuple[float, ...]:
        """Return a job's sort key in its subqueue."""
        return self._entries[job].order

    def admitted_jobs(self, batch: bool) -> Iterator[Job]:
        """Return the admitted batch jobs, or the admitted interactive ones."""
        return itertools.chain.from_iterable(self._subqueues[PriorityClass(batch, SessionStatus.ADMITTED)].values())

    def has_admitted_jobs(self) -> bool:
        return bool(self._admitted_counts)

    def has_room_for(self, job: Job) -> bool:
        """Return whether `max_queue` lets an admitted job wait."""
        return not self._is_full_for(job) or self.displaced_by(job) is not None

    def displaced_by(self, job: Job) -> Job | None:
        """Return the newest batch job, if it must make way for this interactive one in a full queue."""
        if job.request.batch or not self._is_full_for(job):
            return None
        batch_jobs = [other for other in self.admitted_jobs(batch=True) if other.queue_name == job.queue_name]
        return max(batch_jobs, key=lambda other: other.arrived_at, default=None)

    def add(self, job: Job, entry: QueueEntry) -> None:
        """Add a job that is not in the queue."""
        self._entries[job] = entry
        insort(self._subqueues[entry.priority].setdefault(entry.subqueue, []), job, key=self.order)
        heapq.heappush(self._deadlines, (entry.deadline, next(self._tie_breaker), job))
        self._adjust_totals(job, entry, sign=1)

    def discard(self, job: Job) -> None:
        """Take a job out, if it is in the queue."""
        entry = self._entries.pop(job, None)
        if entry is None:
            return
        subqueues = self._subqueues[entry.priority]
        subqueues[entry.subqueue].remove(job)
        if not subqueues[entry.subqueue]:
            del subqueues[entry.subqueue]
        self._adjust_totals(job, entry, sign=-1)
        if len(self._deadlines) > 2 * len(self._entries):  # or a deadline an hour off would keep its job in memory
            self._deadlines = sorted((at, tie, other) for at, tie, other in self._deadlines if other in self._entries)

    def pop_overdue(self, now: float) -> list[Job]:
        """Return the jobs whose deadlines have passed since the last call. They stay in the queue."""
        overdue = []
        while self._deadlines and self._deadlines[0][0] <= now:
            deadline, _, job = heapq.heappop(self._deadlines)
            if job in self._entries and self._entries[job].deadline == deadline:
                overdue.append(job)
        return overdue

    def _is_full_for(self, job: Job) -> bool:
        if job in self._entries and self._entries[job].is_admitted:
            return False  # it has its room already
        return self._admitted_counts.get(job.queue_name, 0) >= job.settings.max_queue

    def _adjust_totals(self, job: Job, entry: QueueEntry, sign: int) -> None:
        if job.session_status is SessionStatus.RETURNING:
            self.returning_jobs += sign
        if not entry.is_admitted:
            return
        self._admitted_counts[job.queue_name] += sign
        if not self._admitted_counts[job.queue_name]:
            del self._admitted_counts[job.queue_name]
        if job.request.batch:
            self.admitted_batch_tokens += sign * job.added_tokens
        else:
            self.admitted_interactive_tokens += sign * job.added_tokens


class QueuePosition(NamedTuple):
    """The position in the queue of a request that has left, and may be sent again."""

    first_asked_at: float
    last_seen_at: float


class SavedPositions:
    """The queue positions of one model's new sessions that were refused, or whose clients gave up."""

    def __init__(self) -> None:
        self.known: LruDict[int, QueuePosition] = LruDict(MAX_SAVED_POSITIONS)  # by fingerprint
        # The newest fingerprints, each with when it first asked, until the other replicas have been told.
        self.unpublished: deque[tuple[int, float]] = deque(maxlen=MAX_UNPUBLISHED_POSITIONS)

    def first_asked_at(self, job: Job) -> float:
        """Return when this request was first sent. That is its arrival, unless it is a retry with a saved position."""
        position = self.known.get(fingerprint(job.request)) if self.known else None
        if position and job.arrived_at - position.last_seen_at < POSITION_TTL_S:
            return min(position.first_asked_at, job.arrived_at)
        return job.arrived_at

    def save(self, job: Job, now: float) -> None:
        """Keep a job's position for its retry."""
        key = fingerprint(job.request)
        first_asked_at = self.first_asked_at(job)
        self.known.put(key, QueuePosition(first_asked_at, last_seen_at=now))
        self.unpublished.append((key, first_asked_at))

    def forget(self, job: Job) -> None:
        if self.known:
            self.known.pop(fingerprint(job.request), None)


def fingerprint(request: Request) -> int:
    """Return a hash that is equal for a request that is sent again, on any replica."""
    identity = (request.key, request.session_name, *request.blocks[-1:], request.length)
    return xxh3_64_intdigest(ascii(identity).encode())
