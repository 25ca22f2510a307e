"""The jobs that the router holds, and the order in which they are offered to the policy again."""

from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterator

from router.core.job import Job
from router.core.settings import SchedulerSettings

RECHECK_S = 0.2
"""Held jobs are looked at this often even when nothing happens, since backlogs shrink and jobs age."""
AGEING = 0.03
"""Shortest first keeps the mean wait low. Each second of waiting counts as this much less prefill."""
TRIES = 4
"""A pass gives up on a kind of job after this many have been turned away, so its cost does not grow with the queue."""


class Queue:
    def __init__(self, settings: SchedulerSettings) -> None:
        self._settings = settings
        self._ranks: dict[Job, tuple[bool, float]] = {}  # in the order of arrival
        self._ranked: list[Job] = []

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._ranks)

    def add(self, job: Job, prefill_s: float) -> None:
        self._ranks[job] = job.request.batch, prefill_s + AGEING * job.arrived_at
        insort(self._ranked, job, key=self._ranks.__getitem__)

    def discard(self, job: Job) -> None:
        if self._ranks.pop(job, None):
            self._ranked.remove(job)

    def newest_batch_job(self) -> Job | None:
        return next((job for job in reversed(self._ranks) if job.request.batch), None)

    @property
    def holds_interactive(self) -> bool:
        return bool(self._ranked) and not self._ranked[0].request.batch

    def offer(self, now: float, decide: Callable[[Job], bool]) -> list[Job]:
        """One pass. Removes and returns the jobs that `decide` has settled."""
        overdue_at, decided = now - self._settings.max_wait_s, []
        misses: Counter[object] = Counter()
        for job in list(self._ranked):
            # Jobs that wait for different workers, or for an aggregator, say nothing about each other.
            request = job.request
            kind = request.model, request.batch or job.session.home, request.tokens >= self._settings.heavy_threshold
            if misses[kind] >= TRIES and job.arrived_at > overdue_at:
                continue
            if decide(job):
                self.discard(job)
                decided.append(job)
            else:
                misses[kind] += 1
        return decided
