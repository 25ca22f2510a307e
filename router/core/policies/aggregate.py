"""Prices every plan in seconds and takes the cheapest. Cold work waits while every plan does too much harm."""

import math

from router.core.cost import RETURN_HORIZON_S
from router.core.job import Job, Plan
from router.core.view import View


def aggregate(job: Job, view: View) -> Plan | None:
    tokens, now, cost = job.request.tokens, view.now, view.cost
    new = {worker: view.new_tokens(job, worker) for worker in (*view.homes, *view.aggregators)}
    own_s = {worker: cost.prefill_s(count, tokens - count) for worker, count in new.items()}
    least_new, least_s = min(new[home] for home in view.homes), min(own_s[home] for home in view.homes)
    heavy, waited_s = least_new >= view.settings.heavy_threshold, now - job.arrived_at
    free = [a for a in view.aggregators if heavy and job.first_turn and not a.backlog_tokens]
    free = [a for a in free if any(a.id not in home.barred for home in view.homes)]
    may_wait = view.may_wait and least_new * 4 >= tokens and not free
    best, lowest = None, math.inf
    for home in view.rotated():
        held = home.active_tokens
        for session in reversed(view.sessions.at(home.id)):
            if now - session.last_seen > RETURN_HORIZON_S:
                break
            if not session.active:
                held += round(session.tokens * cost.return_chance(session.turns, now - session.last_seen))
        fill = (held + tokens) / home.kv_tokens
        if may_wait and fill > 0.7 and home.active:
            continue
        aggregators = view.aggregators_for(home) if heavy else []
        for worker in [a for a in aggregators if a in free] if free else [home, *aggregators]:
            backlog_s, stall_s = worker.backlog_s(now), 0.0
            ttft_s = backlog_s + own_s[worker]
            if worker is home:
                stall_s = own_s[home] * (2 * home.active - home.decoding)
            else:
                ttft_s = max(ttft_s, home.backlog_s(now)) + cost.transfer_s(new[home], worker.is_far_from(home))
            price = ttft_s + 2 * own_s[worker] + stall_s + 2 * fill + 10 * (waited_s + ttft_s > 2 + 2 * least_s)
            if price < lowest and not (may_wait and backlog_s + stall_s > 6 + waited_s / 3):
                best, lowest = (home, None if worker is home else worker), price
    return best and view.plan(job, *best)
