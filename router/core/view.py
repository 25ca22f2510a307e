"""What a policy may look at, and the type of a policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from router.core.cost import CostModel
from router.core.fleet import cached_tokens, reload_s
from router.core.job import Job, Plan, Reason
from router.core.sessions import SessionTable
from router.core.settings import SchedulerSettings
from router.core.worker import Worker


@dataclass(slots=True)
class View:
    """The fleet at one moment, narrowed to the workers that this job may use. Policies only read it."""

    now: float
    homes: Sequence[Worker]
    """Never empty."""
    aggregators: Sequence[Worker]
    sessions: SessionTable
    cost: CostModel
    settings: SchedulerSettings
    turn: int
    """Plans made so far, for rotating ties."""
    may_wait: bool
    """When false, the policy must return a plan."""
    others_wait: bool = False
    """Whether other interactive jobs are being held."""
    queue_full: bool = False
    """When true, a job that is told to wait is refused."""

    def rotated(self) -> list[Worker]:
        """The homes, starting from a different one each turn, so that `min` rotates its ties."""
        start = self.turn % len(self.homes)
        return [*self.homes[start:], *self.homes[:start]]

    def home_of(self, job: Job) -> Worker | None:
        home = job.session.home
        return next((worker for worker in self.homes if worker.id == home), None) if home else None

    def busy_share(self) -> float:
        return sum([bool(home.active) for home in self.homes]) / len(self.homes)

    def slack_s(self, job: Job, least_prefill_s: float) -> float:
        """How long from now its first token may take and still be on time."""
        return self.settings.ttft_target_s + 2 * least_prefill_s - (self.now - job.arrived_at)

    def new_tokens(self, job: Job, worker: Worker) -> int:
        return job.request.tokens - cached_tokens(worker, job.request)

    def own_s(self, job: Job, worker: Worker) -> float:
        """Time to prefill it there."""
        cached = cached_tokens(worker, job.request)
        return self.cost.prefill_s(job.request.tokens - cached, cached)

    def reload_s(self, job: Job, worker: Worker) -> float:
        return reload_s(worker, job.request, self.cost)

    def is_heavy(self, job: Job, worker: Worker) -> bool:
        return self.new_tokens(job, worker) >= self.settings.heavy_threshold

    def aggregators_for(self, home: Worker) -> list[Worker]:
        return [aggregator for aggregator in self.aggregators if aggregator.id not in home.barred]

    def plan(self, job: Job, home: Worker, aggregator: Worker | None = None) -> Plan:
        """Adds the reason to a choice."""
        if aggregator:
            reason = Reason.HEAVY if job.first_turn else Reason.COLD
        elif job.failed_on:
            reason = Reason.RETRY
        elif job.first_turn:
            reason = Reason.OVERFLOW if self.aggregators and self.is_heavy(job, home) else Reason.NEW
        else:
            reason = Reason.HOME if job.session.home in (home.id, None) else Reason.MOVED
        return Plan(home, aggregator, reason)


Policy = Callable[[Job, View], Plan | None]
"""Returns a plan, or None to have the job wait."""
