"""A decision as `/admin/explain` shows it: what each real step returned, and the prices that `aggregate` sees."""

from dataclasses import replace
from typing import Any

from router.core.admission.eligibility import Eligible
from router.core.job import Decision, Plan, Wait
from router.core.ledger import Ledger
from router.core.policies.scorer import Candidate, Scorer
from router.core.request import Request
from router.core.scheduler import Scheduler
from router.core.view import View


def explain(scheduler: Scheduler, request: Request, now: float) -> dict[str, Any]:
    """Changes nothing."""
    fleet = scheduler.fleet
    job = Ledger(fleet, scheduler.settings).arrived(request, now)
    job.session = replace(job.session, pending=[*job.session.pending, job.turn], active=job.session.active + 1)
    job.session.refresh()
    steps = scheduler.decide(job, now)
    plan = steps.decision if isinstance(steps.decision, Plan) else None
    priced = Scorer(job, steps.admission).candidates() if isinstance(steps.admission, View) else []
    return {
        "tokens": request.tokens,
        "first_turn": job.first_turn,
        "decision": plan.reason if plan else "wait" if isinstance(steps.decision, Wait) else steps.decision,
        "worker": plan and plan.home.id,
        "prefill_worker": plan and plan.aggregator and plan.aggregator.id,
        "steps": dict(zip(("eligible", "admission", "policy", "commit"), map(_shown, steps), strict=True)),
        "workers": [
            {
                "worker": worker.id,
                "cached_tokens": (hit := worker.cache.lookup(request, now)).tokens,
                "in_flight_tokens": hit.coming_tokens - hit.tokens,
                "price_s": min((round(each.price_s, 3) for each in priced if each.home is worker), default=None),
                "plans": [_shown(each) for each in priced if each.home is worker],
            }
            for worker in fleet.workers.values()
        ],
    }


def _shown(result: Eligible | View | Decision | Candidate | None) -> dict[str, Any] | None:
    if isinstance(result, Candidate):
        figures = {name: round(value, 3) for name, value in result._asdict().items() if isinstance(value, int | float)}
        return {"prefill_worker": result.aggregator and result.aggregator.id, **figures}
    if isinstance(result, Eligible | View):
        return {"homes": [each.id for each in result.homes], "aggregators": [each.id for each in result.aggregators]}
    if isinstance(result, Plan):
        return {"worker": result.home.id, "prefill_worker": result.aggregator and result.aggregator.id}
    return {"wait" if isinstance(result, Wait) else "refusal": result} if result else None
