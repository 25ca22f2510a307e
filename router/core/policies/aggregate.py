"""Takes the cheapest plan, and has cold work wait while every plan does too much harm. See docs/routing.md."""

from operator import attrgetter

from router.core.job import Job, Plan
from router.core.prices import STALL, Prices, Quote
from router.core.view import View
from router.core.worker import Worker

COLD_SHARE = 0.25
"""A prompt with this much new on every worker has little cache to lose by waiting."""
NEXT_UP_S = 0.25
"""Cold work waits here and not in an engine's queue, where nothing can overtake it; this much keeps the engine fed."""
PATIENCE_S = 3.0
"""Harm that is not worth waiting to avoid, since a better place takes a few seconds to come free."""
ON_TIME_S = 6.0
"""Further harm that a job may do to be on time."""
AGEING = 0.25
"""Further harm that it may do for each second that it has waited."""
BRIEF_S = 0.25
"""A stall this short goes unnoticed. It is also time enough for the shortest replies to end."""
GRACE = 0.5
"""A later turn lets a new reply run for this share of its prefill, after which the reply can absorb the stall."""
CROWD = 4
"""Sessions that a common prefix may pull to one worker before it is computed on another too."""


def aggregate(job: Job, view: View) -> Plan | None:
    tokens, waited_s, home = job.request.tokens, view.now - job.arrived_at, view.home_of(job)
    if not job.request.blocks and tokens < view.settings.heavy_threshold:
        return view.plan(job, _home_for_short(view, home))
    patience_s = PATIENCE_S + AGEING * waited_s
    new = view.new_tokens(job, home) if home else tokens
    if home and not job.first_turn and (new < COLD_SHARE * tokens or (not home.active and view.busy_share() < 0.5)):
        own_s = view.cost.prefill_s(new, tokens - new)
        slack_s = view.slack_s(job, own_s)
        if new < view.settings.heavy_threshold and home.backlog_s(view.now) + own_s <= slack_s:
            return None if _gives_way(view, home, own_s, GRACE * own_s, slack_s) else view.plan(job, home)
    elif waited_s and view.may_wait and _is_hopeless(job, view, patience_s):
        return None

    prices = Prices(job, view)
    # A prompt of a block or so can thrash no cache.
    is_cold = prices.least_new >= COLD_SHARE * tokens and len(job.request.blocks) > 1
    best = _cheapest(job, prices, patience_s if is_cold and view.may_wait else None)
    if not best or (not best.aggregator and _gives_way(view, best.home, best.own_s, BRIEF_S, prices.slack_s)):
        return None
    return view.plan(job, best.home, best.aggregator)


def _home_for_short(view: View, home: Worker | None) -> Worker:
    """Under a block there is nothing to price, though the engine's own smaller blocks make the home worth keeping."""
    if home and home.backlog_s(view.now) <= view.settings.ttft_target_s:
        return home
    return min(view.rotated(), key=lambda worker: (worker.backlog_s(view.now) > BRIEF_S, worker.active))


def _cheapest(job: Job, prices: Prices, patience_s: float | None) -> Quote | None:
    """Among the plans that are bearable, or among all of them for a job that has no patience because it cannot wait."""
    quotes = prices.quotes() if patience_s is None else prices.quotes(NEXT_UP_S)
    if job.first_turn and (promised := [quote for quote in quotes if quote.aggregator and quote.aggregator.is_free]):
        quotes = promised
    elif patience_s is not None:
        quotes = [each for each in quotes if each.stall_s + each.memory_s <= patience_s + ON_TIME_S * (not each.late_s)]
    best = min(quotes, key=attrgetter("price_s"), default=None)
    if best and job.first_turn and _sessions(best) >= CROWD:
        # The price charges a shared prefix to one session, though all that follow would gain from a second copy.
        quietest = min(quotes, key=_sessions)
        extra_s = quietest.own_s - best.own_s
        if extra_s > 0 and _sessions(best) >= 2 * _sessions(quietest) + CROWD + extra_s - 1:
            return quietest
    return best


def _sessions(quote: Quote) -> int:
    return quote.home.active + len(quote.home.resting)


def _is_hopeless(job: Job, view: View, patience_s: float) -> bool:
    """Whether backlogs and stalls alone rule out every plan. This spares pricing a held job again and again."""
    if job.request.tokens >= view.settings.heavy_threshold:
        for aggregator in view.aggregators:
            if aggregator.backlog_s(view.now) <= NEXT_UP_S:
                return False
    for home in view.homes:
        if home.backlog_s(view.now) <= NEXT_UP_S:
            own_s = view.own_s(job, home)
            allowed_s = patience_s + ON_TIME_S * (own_s <= view.slack_s(job, own_s))
            if STALL * own_s * (home.active - home.batch_jobs) <= allowed_s:
                return False
    return True


def _gives_way(view: View, home: Worker, own_s: float, grace_s: float, slack_s: float) -> bool:
    """Whether to let the home's newest reply get under way first, which a job does only if it is still on time."""
    if own_s <= BRIEF_S or not view.may_wait or view.queue_full or not home.jobs:
        return False
    starts_in_s = home.backlog_s(view.now) if home.prefills else home.reply_began_at - view.now
    wait_s = starts_in_s + grace_s
    return 0 < wait_s < slack_s - own_s - BRIEF_S
