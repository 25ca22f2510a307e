"""Takes the cheapest plan, and has cold work wait while every plan does too much harm. See docs/routing.md."""

from operator import attrgetter

from router.core.cost.speed import SICK
from router.core.job import Job, Plan, Wait
from router.core.policies.scorer import Candidate, Scorer, takes_long
from router.core.policies.weights import Weights, weights_for
from router.core.view import View
from router.core.worker import Worker


def aggregate(job: Job, view: View, weights: Weights | None = None) -> Plan | Wait:
    weights = weights or weights_for(view)
    tokens, heavy, home = job.request.tokens, view.settings.heavy_threshold, view.home_of(job)
    if not job.request.blocks and tokens < heavy:
        # Under a block there is nothing to price, though the engine's own smaller blocks make the home worth keeping.
        if not home or home.backlog_s(view.now) > view.settings.ttft_target_s or home.speed.lag > 1:
            home = min(view.rotated(), key=lambda each: _busyness(each, view.now, weights))
        return view.plan(job, home)
    if home and not job.first_turn and not view.has_pool() and max(home.speed.slowness) <= 1:
        new = tokens - home.cache.lookup(job.request, view.now).tokens
        own_s = view.cost.prefill_s(new, tokens - new) * home.speed.slowness.prefill
        spare_s = view.slack_s(job, own_s) - own_s
        if new < min(heavy, weights.cold_share * tokens) and home.backlog_s(view.now) <= spare_s:
            waits = own_s > weights.brief_s and _gives_way(view, home, weights.grace * own_s, spare_s - weights.brief_s)
            return Wait.NEW_REPLY if waits else view.plan(job, home)
    if view.may_wait and view.now > job.queued_at and view.has_pool() and _is_still_busy(job, view, weights):
        return Wait.BUSY

    scorer = Scorer(job, view, weights)
    if view.may_wait and not view.queue_full and scorer.is_worth_following():
        return Wait.PREFIX
    if not (best := _choose(job, view, scorer, weights)):
        return Wait.BUSY
    spare_s = scorer.slack_s - best.own_s - weights.brief_s - scorer.is_pooled * view.reload_s(job, best.home)
    if not best.aggregator and best.own_s > weights.brief_s and _gives_way(view, best.home, weights.brief_s, spare_s):
        return Wait.NEW_REPLY
    return view.plan(job, best.home, best.aggregator)


def _busyness(worker: Worker, now: float, weights: Weights) -> tuple[bool, float]:
    slowness = worker.slowness(now).decode
    return worker.backlog_s(now) > weights.brief_s or slowness >= SICK, (1 + worker.active) * slowness


def _is_still_busy(job: Job, view: View, weights: Weights) -> bool:
    """Spares pricing a held job that no worker could take, since that is asked after every event."""
    request, cost, pools = job.request, view.cost, {home.kv_pool for home in view.homes}
    cached = max([request.reusable(pool.index.match(request.blocks)) for pool in pools if pool])
    if not takes_long(own_s := cost.prefill_s(request.tokens - cached, cached), view):
        return False
    harm_s = _allowed_harm_s(job, view, weights, on_time=own_s <= view.slack_s(job, own_s))
    return None not in pools and not any(
        weights.stall * own_s * (each.decoding - each.batch_jobs) <= harm_s
        and each.backlog_s(view.now) <= weights.next_up_s
        for each in (*view.homes, *view.aggregators)
    )


def _choose(job: Job, view: View, scorer: Scorer, weights: Weights) -> Candidate | None:
    # A prompt of a block or so can thrash no cache.
    cold = scorer.least_new >= weights.cold_share * job.request.tokens and len(job.request.blocks) > 1
    cold |= scorer.is_pooled and scorer.is_heavy
    plans = scorer.candidates(weights.next_up_s) if cold and view.may_wait else scorer.candidates()
    handoffs = [plan for plan in plans if plan.aggregator and scorer.is_ready(plan.aggregator)]
    if job.first_turn and handoffs and not scorer.is_pooled:
        plans = handoffs
    elif cold and view.may_wait:
        plans = [p for p in plans if p.harm_s <= _allowed_harm_s(job, view, weights, p.ttft_s <= scorer.slack_s)]
    best = min(plans, key=attrgetter("price_s"), default=None)
    if best and job.first_turn and _sessions(best) >= weights.crowd > 0:
        # The price charges a shared prefix to one session, though all that follow would gain from a second copy.
        quietest = min((plan for plan in plans if plan.slow_s <= best.slow_s), key=_sessions)
        extra_s = quietest.own_s - best.own_s
        if extra_s > 0 and _sessions(best) >= 2 * _sessions(quietest) + weights.crowd + extra_s - 1:
            return quietest
    return best


def _allowed_harm_s(job: Job, view: View, weights: Weights, on_time: bool) -> float:
    return weights.ageing * (view.now - job.queued_at) + weights.on_time_s * on_time


def _sessions(plan: Candidate) -> int:
    return plan.home.active + len(plan.home.idle)


def _gives_way(view: View, home: Worker, head_start_s: float, spare_s: float) -> bool:
    """Whether to let the home's newest reply get under way first, which a job does only if it has the time to spare."""
    begins_in_s = home.backlog_s(view.now) if home.prefills else home.reply_began_at - view.now
    return view.may_wait and not view.queue_full and bool(home.jobs) and 0 < begins_in_s + head_start_s < spare_s
