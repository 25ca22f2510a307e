"""What a policy is, and what it may look at.

A policy is a function of a job and a `View`. It returns `view.plan(...)`. While `view.may_wait` it may instead return a
`Wait` or None, and is then asked again later. policies/plain.py has short examples.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from router.scheduling.cost.model import CostModel
from router.scheduling.jobs.job import Job, Plan, Reason, Wait
from router.scheduling.settings import SchedulerSettings
from router.scheduling.state.worker import Worker
from router.scheduling.tuning import Tuning


@dataclass(slots=True)
class View:
    """The fleet at one moment, narrowed to the workers that one job may use. Policies only read it."""

    now: float
    homes: Sequence[Worker]  # the workers that could decode it. Never empty
    aggregators: Sequence[Worker]  # those that could prefill it for a home
    aggregator_homes: Sequence[Worker]  # the aggregators that could also be its home
    cost: CostModel
    settings: SchedulerSettings
    tuning: Tuning
    plans_made: int  # for its model so far
    may_wait: bool  # when False, the policy must return a plan: the job has no time left, or must not be queued

    def rotated(self, workers: Sequence[Worker] | None = None) -> list[Worker]:
        """Return the homes, or these workers, starting one further on for each plan, so that `min` rotates its ties."""
        if workers is None:
            workers = self.homes
        start = self.plans_made % len(workers) if workers else 0
        return [*workers[start:], *workers[:start]]

    def home_of(self, job: Job, workers: Sequence[Worker] | None = None) -> Worker | None:
        """Return the home of the job's session, if it is among the homes, or among these workers."""
        for worker in self.homes if workers is None else workers:
            if worker.id == job.session.home:
                return worker
        return None

    def has_pool(self) -> bool:
        """Return whether some home has a KV pool that works."""
        return bool(self.settings.kv_pool) and any(home.kv_pool and home.kv_pool.usable for home in self.homes)

    def new_tokens(self, job: Job, worker: Worker) -> int:
        """Return the prompt tokens that the worker has not cached, and is not computing for an earlier request."""
        return job.request.tokens - worker.cache.lookup(job.request, self.now).after_prefills_tokens

    def is_heavy(self, job: Job, worker: Worker) -> bool:
        """Return whether the job has `heavy_threshold` new tokens on this worker, whatever the others have cached."""
        return self.new_tokens(job, worker) >= self.settings.heavy_threshold

    def aggregators_for(self, home: Worker) -> list[Worker]:
        """Return the aggregators that can hand off to this home."""
        return [aggregator for aggregator in self.aggregators if self.can_hand_off(aggregator, home)]

    def can_hand_off(self, prefill_worker: Worker, home: Worker) -> bool:
        """Return whether one worker can prefill for another.

        An aggregator can, by the configured handoff. So can any worker that shares a working pool with the home.
        """
        if prefill_worker is home or prefill_worker.id in home.open_circuits:
            return False
        handoff_needs_pool = self.settings.kv_pool and self.settings.handoff == "store"
        if prefill_worker.aggregator and not handoff_needs_pool:
            return True
        return home.can_load_from(prefill_worker)

    def plan(self, job: Job, home: Worker, prefill_worker: Worker | None = None) -> Plan:
        """Return the plan for a choice of workers, with its reason."""
        if prefill_worker:
            return Plan(home, prefill_worker, Reason.HEAVY if job.first_turn else Reason.COLD)
        if job.first_turn and self.aggregators and self.is_heavy(job, home):
            return Plan(home, None, Reason.OVERFLOW)
        return Plan(home, None, job.reason_for(home))


Policy = Callable[[Job, View], Plan | Wait | None]


def hands_off_through_pool(prefill_worker: Worker, home: Worker, settings: SchedulerSettings) -> bool:
    """Return whether a handoff between these workers goes through their pool, and not by a direct transfer."""
    return prefill_worker.shares_pool_with(home) and (settings.handoff == "store" or not prefill_worker.aggregator)
