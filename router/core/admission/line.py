"""The sessions that wait to be admitted, and the places of those that were refused and may come back."""

import heapq
import itertools
from bisect import insort
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from router.core.job import Job
from router.core.lru import LruDict
from router.core.request import Request

KNOWN_PLACES = 20_000
PLACE_S = 300.0  # a place is kept for this long after its request was last seen


class Place(NamedTuple):
    since: float
    seen_at: float


class Rank(NamedTuple):
    """Lowest first, among the requests of one key and priority."""

    is_new: bool  # sessions that were admitted before, and their offspring, come first
    since: float


def fingerprint(request: Request) -> int:
    """Equal for a request that is sent again, on any replica."""
    return xxh3_64_intdigest(ascii((request.key, request.session_name, *request.blocks[-1:], request.length)).encode())


class Line:
    """For one model."""

    def __init__(self) -> None:
        self.places: LruDict[int, Place] = LruDict(KNOWN_PLACES)
        self.unpublished: deque[tuple[int, float]] = deque(maxlen=1000)  # the newest of those, for other replicas
        self._ranks: dict[Job, Rank] = {}
        self._lanes: dict[tuple[bool, str], list[Job]] = {}  # by priority and key
        self._deadlines: list[tuple[float, int, Job]] = []
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._ranks)

    def __contains__(self, job: Job) -> bool:
        return job in self._ranks

    def __iter__(self) -> Iterator[Job]:
        return iter(self._ranks)

    def lane(self, request: Request) -> list[Job]:
        return self._lanes.get((request.batch, request.key), [])

    def heads(self) -> list[tuple[Job, Rank]]:
        return [(lane[0], self._ranks[lane[0]]) for lane in self._lanes.values()]

    def since(self, job: Job) -> float:
        """When it first asked."""
        place = self.places.get(fingerprint(job.request)) if self.places else None
        kept = place and job.arrived_at - place.seen_at < PLACE_S
        return min(place.since, job.arrived_at) if place and kept else job.arrived_at

    def add(self, job: Job, rank: Rank, deadline: float) -> None:
        self._ranks[job] = rank
        insort(self._lanes.setdefault((job.request.batch, job.request.key), []), job, key=self._ranks.__getitem__)
        heapq.heappush(self._deadlines, (deadline, next(self._order), job))

    def discard(self, job: Job) -> None:
        if self._ranks.pop(job, None):
            (lane := self.lane(job.request)).remove(job)
            if not lane:
                del self._lanes[job.request.batch, job.request.key]
            if len(self._deadlines) > 2 * len(self._ranks):  # or a deadline an hour off would keep its job in memory
                self._deadlines = sorted(each for each in self._deadlines if each[2] in self._ranks)

    def keep_place(self, job: Job, now: float) -> None:
        """It was refused, or its client gave up. Either may come back."""
        request, since = fingerprint(job.request), self.since(job)
        self.places.put(request, Place(since, now))
        self.unpublished.append((request, since))
        self.discard(job)

    def overdue(self, now: float) -> Iterator[Job]:
        while self._deadlines and self._deadlines[0][0] <= now:
            if (job := heapq.heappop(self._deadlines)[2]) in self._ranks:
                yield job
