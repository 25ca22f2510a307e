"""Decides where a job goes. Deciding changes nothing: lifecycle.py acts on the result, and explain.py shows it.

A decision has four steps, and any of them can end it:

1. Eligibility: which workers can serve the job at all.
2. Admission: whether its session may start, and which of those workers it may use now.
3. The policy: a plan on those workers, or a wait.
4. Limits: `max_active` can turn a plan into a wait, and `max_wait_s` or `max_queue` a wait into a refusal.
   `/admin/explain` calls this step `commit`.

Before it asks for a decision, lifecycle.py admits a job for which there is room, so that the policy sees it as part of
its session. So step 2 stops only the jobs that could not be admitted.
"""

import operator
from collections.abc import Callable

import msgspec

from router.scheduling.admission.controller import Admission
from router.scheduling.admission.eligibility import (
    Eligible,
    eligible_workers,
    is_under_max_active,
    spare_workers,
    usable_now,
)
from router.scheduling.jobs.job import Decision, Job, Plan, Refusal, Wait
from router.scheduling.policies import POLICIES
from router.scheduling.settings import SchedulerSettings
from router.scheduling.state.fleet import Fleet
from router.scheduling.state.models import ModelStatistics
from router.scheduling.tuning import Tuning
from router.scheduling.view import Policy, View


class DecisionSteps(msgspec.Struct, frozen=True):
    """A decision, and what each step on the way returned. A step that was not reached is None."""

    decision: Decision
    eligible: Eligible | Plan | Refusal
    admission: View | Wait | Refusal | None = None
    policy: Decision | None = None
    policy_error: Exception | None = None


class Placement:
    """Runs the steps of a decision. It owns the policy, and each model's admission controller."""

    def __init__(self, settings: SchedulerSettings, fleet: Fleet, policy: Policy, tuning: Tuning) -> None:
        self.policy = policy  # for the models that name none of their own
        self.consult: Callable[[Policy, Job, View], Plan | Wait | None] = operator.call
        """Calls the policy. A replica that has lost touch with the others puts its own rule here."""
        self.admissions: dict[ModelStatistics, Admission] = {}
        self._settings = settings
        self._fleet = fleet
        self._tuning = tuning

    def admission(self, statistics: ModelStatistics) -> Admission:
        """Return a model's admission controller, which is made on first use."""
        if statistics not in self.admissions:
            self.admissions[statistics] = Admission(statistics, self._fleet, self._tuning)
        return self.admissions[statistics]

    def decide(self, job: Job, now: float) -> DecisionSteps:
        """Return a plan, a wait or a refusal for a job, with the steps that led to it."""
        # 1. Eligibility
        eligible = eligible_workers(job, self._fleet.workers.values(), now)
        if not isinstance(eligible, Eligible):
            return DecisionSteps(decision=eligible, eligible=eligible)

        # 2. Admission
        admission = self.admission(job.statistics)
        if not_admitted := admission.check(job, now):
            return DecisionSteps(decision=not_admitted, eligible=eligible, admission=not_admitted)
        usable = self._usable_workers(job, eligible, admission, now)
        if isinstance(usable, Wait):
            return DecisionSteps(_wait_or_refuse(job, usable, admission, now), eligible, admission=usable)

        # 3. The policy
        view = self._view(job, usable, admission, now)
        try:
            choice = self._ask_policy(job, view)
        except Exception as error:  # a policy may be the user's own, and its faults are those of this job alone
            refusal = Refusal.POLICY_FAILED
            return DecisionSteps(refusal, eligible, admission=view, policy=refusal, policy_error=error)

        # 4. Limits
        decision: Decision = choice
        if isinstance(choice, Wait):
            decision = _wait_or_refuse(job, choice, admission, now)
        elif not is_under_max_active(job, choice.home):
            decision = _wait_or_refuse(job, Wait.MAX_ACTIVE, admission, now)
        return DecisionSteps(decision, eligible, admission=view, policy=choice)

    def _usable_workers(self, job: Job, workers: Eligible, admission: Admission, now: float) -> Eligible | Wait:
        """Return the eligible workers that an admitted job may use now. Batch work past its share gets spare ones."""
        if job.request.batch and not job.first_plan:
            spare = spare_workers(job, workers, self._models_with_interactive_jobs_waiting(), self._tuning, now)
            if spare.homes:
                workers = spare
            elif not admission.shares.batch_is_owed:
                return Wait.NO_SPARE
        return usable_now(job, workers, now)

    def _models_with_interactive_jobs_waiting(self) -> set[str]:
        queues = [admission.queue for admission in self.admissions.values()]
        return {job.request.model for queue in queues for job in queue.admitted_jobs(batch=False)}

    def _view(self, job: Job, workers: Eligible, admission: Admission, now: float) -> View:
        statistics = job.statistics
        is_prefilled = job.first_plan and job.first_plan.prefill_worker
        return View(
            now=now,
            homes=workers.homes,
            aggregators=workers.aggregators,
            aggregator_homes=workers.aggregator_homes,
            cost=statistics.cost,
            settings=statistics.settings,
            tuning=self._tuning,
            plans_made=statistics.plans_made,
            may_wait=now < job.wait_ends_at and not is_prefilled and admission.queue.has_room_for(job),
        )

    def _ask_policy(self, job: Job, view: View) -> Plan | Wait:
        """Return the policy's choice. Raise an error if that is not a plan that can be carried out, or a wait."""
        choice = self.consult(self._policy_for(job), job, view) or Wait.POLICY
        if isinstance(choice, Wait):
            return choice
        home, prefill_worker, _ = choice
        workers = self._fleet.workers
        if workers.get(home.id) is not home:
            raise ValueError("a plan's home must be one of the fleet's workers")
        if prefill_worker and (prefill_worker is home or workers.get(prefill_worker.id) is not prefill_worker):
            raise ValueError("a plan's prefill worker must be one of the fleet's workers, and not its home")
        return choice

    def _policy_for(self, job: Job) -> Policy:
        """Return the policy that the job's model names, or else the router's."""
        models = self._settings.models
        if not models:
            return self.policy
        model_settings = models.get(self._fleet.names.key_in(models, job.statistics.name))
        if model_settings and model_settings.policy:
            return POLICIES[model_settings.policy]
        return self.policy


def _wait_or_refuse(job: Job, wait: Wait, admission: Admission, now: float) -> Wait | Refusal:
    """Return the wait, or a refusal if the job has no time left or the queue has no room."""
    if now >= job.wait_ends_at:
        return Refusal.WAITED_TOO_LONG
    return wait if admission.queue.has_room_for(job) else Refusal.QUEUE_FULL
