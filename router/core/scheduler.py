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
from router.core.prices import Prices
from router.core.profile import Profile
from router.core.queue import RECHECK_S, Queue
from router.core.request import Request, Usage
from router.core.settings import SchedulerSettings
from router.core.tuner import BatchTuner
from router.core.view import Policy, View
from router.core.worker import Worker


class Scheduler:
    def __init__(self, settings: SchedulerSettings, profile: Profile, policy: Policy) -> None:
        self.settings = settings
        self.policy = policy
        self.cost = CostModel(profile)
        self.fleet = FleetState(settings, self.cost)
        self.tuner = BatchTuner(settings.tuner.window, settings.tuner.table)
        self.queue = Queue(settings)
        self._unseen: dict[Job, float] = {}  # replies that are not streamed, and when their first token is due
        self._displaced: list[Job] = []
        self._turn = 0
        self._recheck_at = 0.0
        self._room_made = False  # since the held jobs were last looked at

    def arrive(self, request: Request, now: float) -> Job:
        """The job has a plan, has a refusal, or is held. In every case, `finish` must follow."""
        job = self.fleet.arrived(request, now)
        self._admit(job, now)
        return job

    def prefilled(self, job: Job, now: float, usage: Usage | None = None) -> None:
        if job.phase is Phase.AGGREGATING:  # where both legs leave at once, the first token can come before this
            self.fleet.prefilled(job, now, usage)
            self._room_made = True
            self._expect_first_token(job)

    def fall_back(self, job: Job, now: float) -> None:
        self.fleet.fell_back(job, now)
        self._room_made = True
        self._expect_first_token(job)

    def first_token(self, job: Job, now: float) -> None:
        job.first_token_at = now
        if job.phase is Phase.AGGREGATING:
            self.fleet.prefilled(job, now)
            job.undisturbed = False
        self._unseen.pop(job, None)
        if job.phase is Phase.PREFILLING:
            self.fleet.first_token(job, now)
            self._room_made = True

    def retry(self, job: Job, now: float) -> None:
        """The home failed before replying. The job is planned again, as by `arrive`."""
        self._unseen.pop(job, None)
        self.fleet.failed(job, now)
        self._admit(job, now)

    def finish(self, job: Job, now: float, usage: Usage | None = None) -> None:
        """The one exit, from any phase. `usage` is None unless the reply was completed."""
        self.queue.discard(job)
        self._room_made = True
        self._unseen.pop(job, None)
        if usage and usage.prompt_tokens is not None and usage.output_tokens is not None and job.request.generates:
            self.tuner.observe(usage.prompt_tokens, usage.output_tokens)
        self.fleet.finished(job, now, usage)

    def poll(self, now: float) -> list[Job]:
        for job in [job for job, due in self._unseen.items() if due <= now] if self._unseen else ():
            del self._unseen[job]
            self.fleet.first_token(job, now)
            self._room_made = True
        decided, self._displaced = self._displaced, []
        if self.queue and (self._room_made or now >= self._recheck_at):
            self._room_made, self._recheck_at = False, now + RECHECK_S
            decided += self.queue.offer(now, lambda job: self._decide(job, now, held=True))
        return [job for job in decided if job.phase is not Phase.DONE]

    @property
    def next_wake(self) -> float | None:
        return self._recheck_at if self.queue else None

    def explain(self, request: Request, now: float) -> dict[str, Any]:
        """What would happen to a request, and the prices that `aggregate` sees. Changes nothing."""
        match = self.fleet.sessions.find(request)
        job = Job(request, match.session, match.first_turn, now)
        choice = self._choose(job, now, held=False)
        plan = choice if isinstance(choice, Plan) else None
        homes = eligibility.homes_for(job, self.fleet.workers.values(), self.settings, now)
        quotes = [] if isinstance(homes, Refusal) else Prices(job, self._view(job, homes, now, False)).quotes()
        return {
            "tokens": request.tokens,
            "first_turn": job.first_turn,
            "decision": choice.name.lower() if isinstance(choice, Refusal) else plan.reason if plan else "wait",
            "worker": plan and plan.home.id,
            "prefill_worker": plan and plan.aggregator and plan.aggregator.id,
            "workers": [
                {
                    "worker": worker.id,
                    "cached_tokens": cached_tokens(worker, request),
                    "price_s": min((round(q.price_s, 3) for q in quotes if q.home is worker), default=None),
                    "plans": [quote.shown() for quote in quotes if quote.home is worker],
                }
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
        if self._decide(job, now, held=False):
            return
        if len(self.queue) >= self.settings.max_queue:
            loser = job if job.request.batch else self.queue.newest_batch_job() or job  # batch work yields first
            loser.refusal = Refusal.QUEUE_FULL
            if loser is job:
                return
            self.queue.discard(loser)
            self._displaced.append(loser)
        if not self.queue:
            self._room_made, self._recheck_at = False, now + RECHECK_S
        cached = max(cached_tokens(worker, job.request) for worker in self.fleet.workers.values())
        self.queue.add(job, self.cost.prefill_s(job.request.tokens - cached, cached))

    def _decide(self, job: Job, now: float, held: bool) -> bool:
        choice = self._choose(job, now, held)
        if isinstance(choice, Plan):
            self._turn += job.request.generates
            self.fleet.dispatched(job, choice, now)
            self._expect_first_token(job)
        else:
            job.refusal = choice
        return choice is not None

    def _choose(self, job: Job, now: float, held: bool) -> Plan | Refusal | None:
        request, may_wait = job.request, now - job.arrived_at < self.settings.max_wait_s
        homes = eligibility.homes_for(job, self.fleet.workers.values(), self.settings, now)
        if isinstance(homes, Refusal):
            return homes
        if request.pinned_to:
            return Plan(homes[0], None, Reason.PINNED)
        if not request.generates:
            return Plan(min(homes, key=lambda worker: worker.active), None, Reason.STATELESS)
        view = self._view(job, homes, now, may_wait)
        if request.tokens > homes[0].context:  # it fits nowhere, and the client needs the engine's error now
            return view.plan(job, view.home_of(job) or min(homes, key=lambda worker: worker.active))
        view.others_wait = self.queue.holds_interactive and len(self.queue) > held
        view.queue_full = not held and len(self.queue) >= self.settings.max_queue
        if request.batch:
            # Finding a spare worker is all the waiting that batch work does. When overdue, it is refused.
            prefill_s = self.cost.prefill_s(request.tokens, 0)
            view.homes = (
                [] if self.queue.holds_interactive else eligibility.spare(homes, request.tokens, prefill_s, now)
            )
            view.may_wait = False
            if not all(eligibility.is_unused(worker, now) for worker in homes):
                view.aggregators = []
        if self.settings.max_active:
            # A session waits for room at home rather than leave its cache.
            own = job.session.home if may_wait else None
            view.homes = [w for w in view.homes if w.id == own or len(w.jobs) < self.max_active(w)]
        plan = self.policy(job, view) if view.homes else None
        if plan and len(plan.home.jobs) < self.max_active(plan.home):
            return plan
        return None if may_wait else Refusal.WAITED_TOO_LONG

    def _view(self, job: Job, homes: list[Worker], now: float, may_wait: bool) -> View:
        aggregators = [] if homes[0].aggregator else eligibility.aggregators_for(job, self.fleet.workers.values())
        return View(now, homes, aggregators, self.fleet.sessions, self.cost, self.settings, self._turn, may_wait)

    def _expect_first_token(self, job: Job) -> None:
        if not job.request.streams and job.phase is Phase.PREFILLING:
            self._unseen[job] = job.leg_started_at + job.predicted_prefill_s
