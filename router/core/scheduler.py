"""Wires the fleet state, the cost model and a policy together, and owns the queue.

A driver (the proxy, or the simulator) reports what happened, with the time. After any report, and at `next_wake`,
it calls `poll` for the held jobs that now have a plan or a refusal.
"""

import math
from typing import Any

from router.core import eligibility
from router.core.cost import CostModel
from router.core.fleet import FleetState, cached_tokens
from router.core.job import Job, Phase, Plan, Reason, Refusal
from router.core.profile import Profile
from router.core.request import Request, Usage
from router.core.settings import SchedulerSettings
from router.core.tuner import BatchTuner
from router.core.view import Policy, View
from router.core.worker import Worker

RECHECK_S = 0.5
"""Held jobs are looked at this often even when nothing happens, since backlogs shrink and jobs age."""


class Scheduler:
    def __init__(self, settings: SchedulerSettings, profile: Profile, policy: Policy) -> None:
        self.settings = settings
        self.policy = policy
        self.cost = CostModel(profile)
        self.fleet = FleetState(settings, self.cost)
        self.tuner = BatchTuner(settings.tuner.window, settings.tuner.table)
        self.queue: dict[Job, None] = {}
        self._unseen: dict[Job, float] = {}  # replies that are not streamed, and when their first token is due
        self._displaced: list[Job] = []
        self._turn = 0
        self._polled_at = 0.0

    def arrive(self, request: Request, now: float) -> Job:
        """The job has a plan, has a refusal, or is held. In every case, `finish` must follow."""
        job = self.fleet.arrived(request, now)
        self._admit(job, now)
        return job

    def prefilled(self, job: Job, now: float, usage: Usage | None = None) -> None:
        if job.phase is Phase.AGGREGATING:  # where both legs leave at once, the first token can come before this
            self.fleet.prefilled(job, now, usage)
            self._expect_first_token(job)

    def fall_back(self, job: Job, now: float) -> None:
        self.fleet.fell_back(job, now)
        self._expect_first_token(job)

    def first_token(self, job: Job, now: float) -> None:
        job.first_token_at = now
        if job.phase is Phase.AGGREGATING:
            self.fleet.prefilled(job, now)
            job.undisturbed = False
        self._unseen.pop(job, None)
        if job.phase is Phase.PREFILLING:
            self.fleet.first_token(job, now)

    def retry(self, job: Job, now: float) -> None:
        """The home failed before replying. The job is planned again, as by `arrive`."""
        self._unseen.pop(job, None)
        self.fleet.failed(job, now)
        self._admit(job, now)

    def finish(self, job: Job, now: float, usage: Usage | None = None) -> None:
        """The one exit, from any phase. `usage` is None unless the reply was completed."""
        self.queue.pop(job, None)
        self._unseen.pop(job, None)
        if usage and usage.prompt_tokens is not None and usage.output_tokens is not None and job.request.generates:
            self.tuner.observe(usage.prompt_tokens, usage.output_tokens)
        self.fleet.finished(job, now, usage)

    def poll(self, now: float) -> list[Job]:
        self._polled_at = now
        for job in [job for job, due in self._unseen.items() if due <= now]:
            del self._unseen[job]
            self.fleet.first_token(job, now)
        decided, self._displaced = self._displaced, []
        for job in sorted(self.queue, key=lambda job: job.request.batch):
            if self._decide(job, now, self._may_wait(job, now)):
                del self.queue[job]
                decided.append(job)
        return decided

    @property
    def next_wake(self) -> float | None:
        return self._polled_at + RECHECK_S if self.queue else None

    def explain(self, request: Request, now: float) -> dict[str, Any]:
        """What would happen to a request, and each worker's part in that. Changes nothing."""
        match = self.fleet.sessions.find(request)
        job = Job(request, match.session, match.first_turn, now)
        choice = self._choose(job, now, self._may_wait(job, now))
        plan = choice if isinstance(choice, Plan) else None
        return {
            "tokens": request.tokens,
            "first_turn": job.first_turn,
            "decision": choice.name.lower() if isinstance(choice, Refusal) else plan.reason if plan else "wait",
            "worker": plan and plan.home.id,
            "prefill_worker": plan and plan.aggregator and plan.aggregator.id,
            "workers": [
                {"worker": worker.id, "cached_tokens": cached_tokens(worker, request)}
                for worker in self.fleet.workers.values()
            ],
        }

    def max_active(self, worker: Worker) -> float:
        cap = self.settings.max_active
        if cap == "auto":
            advice = self.tuner.advise(worker.kv_tokens)
            return advice.batch_size if advice else math.inf
        return cap or math.inf

    def _admit(self, job: Job, now: float) -> None:
        if self._decide(job, now, self._may_wait(job, now)):
            return
        if len(self.queue) >= self.settings.max_queue:
            # Batch work yields first.
            loser = (
                job if job.request.batch else next((held for held in reversed(self.queue) if held.request.batch), job)
            )
            loser.refusal = Refusal.QUEUE_FULL
            if loser is job:
                return
            del self.queue[loser]
            self._displaced.append(loser)
        if not self.queue:
            self._polled_at = now
        self.queue[job] = None

    def _may_wait(self, job: Job, now: float) -> bool:
        return now - job.arrived_at < self.settings.max_wait_s

    def _decide(self, job: Job, now: float, may_wait: bool) -> bool:
        choice = self._choose(job, now, may_wait)
        if isinstance(choice, Plan):
            self._turn += job.request.generates
            self.fleet.dispatched(job, choice, now)
            self._expect_first_token(job)
        else:
            job.refusal = choice
        return choice is not None

    def _choose(self, job: Job, now: float, may_wait: bool) -> Plan | Refusal | None:
        workers = self.fleet.workers.values()
        homes = eligibility.homes_for(job, workers, self.settings, now)
        if isinstance(homes, Refusal):
            return homes
        if job.request.pinned_to:
            return Plan(homes[0], None, Reason.PINNED)
        if not job.request.generates:
            return Plan(min(homes, key=lambda worker: worker.active), None, Reason.STATELESS)
        aggregators = [] if homes[0].aggregator else eligibility.aggregators_for(job, workers)
        # A session waits for room at home rather than leave its cache.
        own = job.session.home if may_wait else None
        homes = [worker for worker in homes if worker.id == own or len(worker.jobs) < self.max_active(worker)]
        view = View(now, homes, aggregators, self.fleet.sessions, self.cost, self.settings, self._turn, may_wait)
        plan = self.policy(job, view) if homes else None
        if plan and len(plan.home.jobs) < self.max_active(plan.home):
            return plan
        return None if may_wait else Refusal.WAITED_TOO_LONG

    def _expect_first_token(self, job: Job) -> None:
        if not job.request.streams and job.phase is Phase.PREFILLING:
            self._unseen[job] = job.leg_started_at + job.predicted_prefill_s
