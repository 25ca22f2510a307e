"""What each way of serving a job would cost, in seconds of somebody's waiting. docs/routing.md explains the terms."""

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
PACKING = 6
"""While others are held, a reply that keeps a worker from emptying delays them too, and about this many in all."""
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
    backlog_s: float
    """Ahead of the job on the worker that would prefill it."""
    fill: float
    home: Worker
    aggregator: Worker | None

    def shown(self) -> dict[str, object]:
        figures = {name: round(value, 3) for name, value in self._asdict().items() if isinstance(value, int | float)}
        return {"prefill_worker": self.aggregator and self.aggregator.id, **figures}


class Prices:
    """For one job at one moment."""

    def __init__(self, job: Job, view: View) -> None:
        self._job, self._view = job, view
        self.new_tokens = {home: view.new_tokens(job, home) for home in view.rotated()}
        self.least_new = min(self.new_tokens.values())
        self.least_s = view.cost.prefill_s(self.least_new, job.request.tokens - self.least_new)
        self.slack_s = view.slack_s(job, self.least_s)

    def quotes(self) -> list[Quote]:
        """Prefill at each home, and for a heavy job a handoff to it from the aggregator that would be done first."""
        view, cost, now, tokens = self._view, self._view.cost, self._view.now, self._job.request.tokens
        heavy_threshold = view.settings.heavy_threshold
        offers = self._offers() if self.least_new >= heavy_threshold else []
        alone_s = PACKING * cost.step_s(1, 0) if view.others_wait else 0.0
        quotes = []
        for home, new in self.new_tokens.items():
            own_s, backlog_s, active = cost.prefill_s(new, tokens - new), home.backlog_s(now), home.active
            resting_tokens, returning = home.resting.expected(now)
            needed, kv_tokens, host_tokens = (
                home.active_tokens + tokens,
                home.kv_tokens,
                home.host_index.capacity_tokens,
            )
            fill, ready_s = (needed + resting_tokens) / kv_tokens, backlog_s
            if host_tokens > kv_tokens:  # resting sessions are safe there, at the cost of a reload
                fill = max(needed / kv_tokens, (needed + resting_tokens) / host_tokens)
                ready_s = max(backlog_s, view.reload_s(self._job, home))
            memory_s = EVICTION * (fill - SAFE_FILL) ** 2 * own_s if fill > SAFE_FILL else 0.0
            step_s = cost.step_s(active + 1, home.active_tokens)
            decode_s = cost.reply_tokens * (BATCH * step_s + alone_s / (1 + (active + returning) / 2))
            stall_s = STALL * own_s * (active - home.batch_jobs + RETURNING * returning)
            ways: list[tuple[float, float, float, float, Worker | None]]
            ways = [(ready_s + own_s, own_s, stall_s, backlog_s, None)]
            for done_s, its_s, aggregator in offers:
                if self._may_hand_off(aggregator, home):
                    ttft_s = max(ready_s, done_s + cost.transfer_s(new, aggregator.is_far_from(home)))
                    ways.append((ttft_s, its_s, 0.0, done_s - its_s, aggregator))
                    break
            for ttft_s, prefill_s, stall_s, ahead_s, via in ways:
                terms = ttft_s, WORK * prefill_s, stall_s, memory_s, decode_s, LATE_S * (ttft_s > self.slack_s)
                quotes.append(Quote(sum(terms), *terms, ahead_s, fill, home, via))
        return quotes

    def _offers(self) -> list[tuple[float, float, Worker]]:
        view, offers = self._view, []
        for aggregator in view.aggregators:
            new = view.new_tokens(self._job, aggregator)
            own_s = view.cost.prefill_s(new, self._job.request.tokens - new)
            offers.append((aggregator.backlog_s(view.now) + own_s, own_s, aggregator))
        return sorted(offers, key=lambda offer: (not offer[2].is_free, offer[0]))

    def _may_hand_off(self, aggregator: Worker, home: Worker) -> bool:
        """KV leaves a labelled node only when the node has no home for it."""
        if aggregator.id in home.barred:
            return False
        return not aggregator.is_far_from(home) or aggregator.node not in self._nodes

    @cached_property
    def _nodes(self) -> set[str | None]:
        return {home.node for home in self._view.homes}
