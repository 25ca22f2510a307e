"""What each way of serving a job would cost, in seconds of somebody's waiting. docs/routing.md explains the terms."""

import math
from functools import cached_property
from typing import NamedTuple

from router.core.job import Job
from router.core.view import View
from router.core.worker import Worker

WORK = 6
"""A second of prefill is a second that the GPU lacks for everyone else. This keeps sessions with their cache."""
STALL = 1.5
"""A stalled reply loses the time, and may miss its pace as well."""
RETURNING = 0.1
"""A session that is due back is only stalled if it returns in time, and then only by the rest of the prefill."""
SAFE_FILL = 0.6
"""Up to this share of its KV in use or expected back, a worker evicts only what nobody returns for."""
EVICTION = 18
"""On a full worker this makes the memory term three times the prefill: others must compute as much again, or more."""
BATCH = 0.3
"""The weight of the slower steps in a larger batch, which is small because the GPU also gets more done."""
PACKING = 2
"""A reply that keeps a worker from emptying delays the next heavy prefills, once few are empty or work is held."""
LATE_S = 10
"""What a first token that misses `ttft_target_s` counts for: about one heavy prefill."""


class Quote(NamedTuple):
    price_s: float
    """The sum of the next six."""
    ttft_s: float
    work_s: float
    stall_s: float
    memory_s: float
    decode_s: float
    late_s: float
    own_s: float
    fill: float
    home: Worker
    aggregator: Worker | None

    def shown(self) -> dict[str, object]:
        figures = {name: round(value, 3) for name, value in self._asdict().items() if isinstance(value, int | float)}
        return {"prefill_worker": self.aggregator and self.aggregator.id, **figures}


class _Offer(NamedTuple):
    backlog_s: float
    own_s: float
    aggregator: Worker


class Prices:
    """For one job at one moment."""

    def __init__(self, job: Job, view: View) -> None:
        self._job, self._view = job, view
        self.new_tokens = {home: view.new_tokens(job, home) for home in view.rotated()}
        self.least_new = min(self.new_tokens.values())
        self.least_s = view.cost.prefill_s(self.least_new, job.request.tokens - self.least_new)
        self.slack_s = view.slack_s(job, self.least_s)

    def quotes(self, most_backlog_s: float = math.inf) -> list[Quote]:
        """A prefill on each home, and for a heavy job a handoff to it from the aggregator that would be done first."""
        view, cost, tokens = self._view, self._view.cost, self._job.request.tokens
        heavy = self.least_new >= view.settings.heavy_threshold
        offers = [offer for offer in self._offers() if offer.backlog_s <= most_backlog_s] if heavy else []
        alone_s = PACKING * cost.step_s(1, 0) * (view.busy_share() ** 4 + 2 * view.others_wait)
        quotes = []
        for home, new in self.new_tokens.items():
            backlog_s = ready_s = home.backlog_s(view.now)
            offer = (
                next((each for each in offers if self._may_hand_off(each.aggregator, home)), None) if offers else None
            )
            if backlog_s > most_backlog_s and not offer:
                continue
            own_s, active, active_tokens = cost.prefill_s(new, tokens - new), home.active, home.active_tokens
            resting_tokens, returning = home.resting.expected(view.now)
            needed = active_tokens + tokens
            fill = (needed + resting_tokens) / home.kv_tokens
            if (host_tokens := home.host_index.capacity_tokens) > home.kv_tokens:  # resting sessions are safe there
                fill = max(needed / home.kv_tokens, (needed + resting_tokens) / host_tokens)
                ready_s = max(backlog_s, view.reload_s(self._job, home))
            memory_s = EVICTION * (fill - SAFE_FILL) ** 2 * own_s if fill > SAFE_FILL else 0.0
            step_s = BATCH * cost.step_s(active + 1, active_tokens) + alone_s / (1 + (active + returning) / 2)
            decode_s = cost.reply_tokens * step_s
            if backlog_s <= most_backlog_s:
                ttft_s, stall_s = ready_s + own_s, STALL * own_s * (active - home.batch_jobs + RETURNING * returning)
                terms = ttft_s, WORK * own_s, stall_s, memory_s, decode_s, LATE_S * (ttft_s > self.slack_s)
                quotes.append(Quote(sum(terms), *terms, own_s, fill, home, None))
            if offer:
                transfer_s = cost.transfer_s(new, offer.aggregator.is_far_from(home))
                ttft_s = max(ready_s, offer.backlog_s + offer.own_s + transfer_s)
                terms = ttft_s, WORK * offer.own_s, 0.0, memory_s, decode_s, LATE_S * (ttft_s > self.slack_s)
                quotes.append(Quote(sum(terms), *terms, offer.own_s, fill, home, offer.aggregator))
        return quotes

    def _offers(self) -> list[_Offer]:
        view = self._view
        offers = [_Offer(each.backlog_s(view.now), view.own_s(self._job, each), each) for each in view.aggregators]
        return sorted(offers, key=lambda offer: (not offer.aggregator.is_free, offer.backlog_s + offer.own_s))

    def _may_hand_off(self, aggregator: Worker, home: Worker) -> bool:
        """KV leaves a labelled node only when the node has no home for it."""
        if aggregator.id in home.barred:
            return False
        return not aggregator.is_far_from(home) or aggregator.node not in self._nodes

    @cached_property
    def _nodes(self) -> set[str | None]:
        return {home.node for home in self._view.homes}
