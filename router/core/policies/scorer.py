"""What each way of serving a job would cost, in seconds of somebody's waiting. docs/routing.md explains the terms."""

import math
from typing import NamedTuple

from router.core.job import Job
from router.core.policies.weights import WEIGHTS, Weights
from router.core.view import View
from router.core.worker import Worker


class Candidate(NamedTuple):
    price_s: float  # the sum of the next six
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


class Scorer:
    """For one job at one moment."""

    def __init__(self, job: Job, view: View, weights: Weights = WEIGHTS) -> None:
        self._job, self._view, self._weights, self._tokens = job, view, weights, job.request.tokens
        self._hits = {home: home.cache.lookup(job.request, view.now) for home in view.rotated()}
        self.least_new = self._tokens - max([hit.tokens for hit in self._hits.values()])
        self.least_s = view.cost.prefill_s(self.least_new, self._tokens - self.least_new)
        self.slack_s = view.slack_s(job, self.least_s)

    def is_worth_following(self) -> bool:
        """Whether a prefix in flight saves enough to wait for. One that is long overdue is given up."""
        view, weights = self._view, self._weights
        for hit in self._hits.values():
            if hit.coming_tokens > hit.tokens:
                saved_s = self.least_s - view.cost.prefill_s(self._tokens - hit.coming_tokens, hit.coming_tokens)
                if saved_s > weights.brief_s and abs(hit.ready_at - view.now) < weights.follow * saved_s:
                    return True
        return False

    def candidates(self, most_backlog_s: float = math.inf) -> list[Candidate]:
        """A prefill on each home, and for a heavy job a handoff to it from the aggregator that would be done first."""
        view, cost, tokens, weights = self._view, self._view.cost, self._tokens, self._weights
        senders = view.aggregators if self.least_new >= view.settings.heavy_threshold else ()
        sent_s = {each: view.own_s(self._job, each) for each in senders if each.backlog_s(view.now) <= most_backlog_s}
        senders = sorted(sent_s, key=lambda each: (not each.is_free, each.backlog_s(view.now) + sent_s[each]))
        alone_s = weights.packing * view.busy_share() ** 4 * cost.reply_tokens * cost.step_s(1, 0)
        plans = []
        for home, hit in self._hits.items():
            new, backlog_s = tokens - hit.tokens, home.backlog_s(view.now)
            sender = next((each for each in senders if self._may_hand_off(each, home)), None) if senders else None
            if backlog_s > most_backlog_s and not sender:
                continue
            own_s, ready_s = cost.prefill_s(new, hit.tokens), max(backlog_s, hit.load_s)
            idle_tokens, returning = home.idle.expected(view.now)
            needed = home.active_tokens + tokens  # on the GPU; idle sessions are safe in any tier
            fill = max(needed / home.kv_tokens, (needed + idle_tokens) / home.cache.capacity_tokens)
            excess = fill - max(weights.safe_fill, tokens / home.kv_tokens)  # a prompt cannot crowd itself out
            memory_s = weights.eviction * excess**2 * own_s if excess > 0 else 0.0
            decode_s = alone_s / (1 + (home.active + returning) / 2)
            stalled: float = home.active - home.batch_jobs
            if home.cache.capacity_tokens > home.kv_tokens:  # then `fill` no longer keeps prefills from idle sessions
                stalled += weights.returning * returning
            ways: list[tuple[float, float, float, Worker | None]] = []
            if backlog_s <= most_backlog_s:
                ways.append((ready_s + own_s, own_s, weights.stall * own_s * stalled, None))
            if sender:
                done_s = sender.backlog_s(view.now) + sent_s[sender] + cost.transfer_s(new, sender.is_far_from(home))
                ways.append((max(ready_s, done_s), sent_s[sender], 0.0, sender))
            for ttft_s, gpu_s, stall_s, via in ways:
                late_s = weights.late_s * (ttft_s > self.slack_s)
                terms = ttft_s, weights.work * gpu_s, stall_s, memory_s, decode_s, late_s
                plans.append(Candidate(sum(terms), *terms, gpu_s, fill, home, via))
        return plans

    def _may_hand_off(self, aggregator: Worker, home: Worker) -> bool:
        """KV leaves a labelled node only when the node has no home for it."""
        nearer = aggregator.is_far_from(home) and any(each.node == aggregator.node for each in self._hits)
        return not nearer and self._view.can_hand_off(aggregator, home)
