"""What each way of serving a job would cost, in seconds of somebody's waiting. docs/routing.md explains the terms."""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from router.core.cache.tiers import Hit
from router.core.cost.speed import SICK, SLOW, Slowness
from router.core.job import Job, Phase
from router.core.policies.weights import Weights, weights_for
from router.core.view import View, through_pool
from router.core.worker import Worker

MOST_HELD = 4  # requests that count toward `backed_up`
SHORT_REPLY = 15  # tokens: a reply that has n goes on to m with a chance of about (15 + n) / (15 + m)
LEAST_SPARE_S = 0.003  # in each step, below the TPOT target


class Candidate(NamedTuple):
    price_s: float  # the sum of the next seven
    ttft_s: float
    work_s: float
    stall_s: float
    memory_s: float
    decode_s: float
    late_s: float
    slow_s: float
    own_s: float
    fill: float
    home: Worker
    aggregator: Worker | None

    @property
    def harm_s(self) -> float:
        """What waiting for a better place could spare."""
        return self.stall_s + self.memory_s + self.slow_s


class _Place(NamedTuple):
    """What one worker would cost the job, to prefill it and to decode it."""

    worker: Worker
    ready_s: float  # until its prefill could begin
    own_s: float
    load_s: float
    stalled: float  # replies, for each second of prefill
    stall_s: float
    memory_s: float
    decode_s: float
    slow_prefill_s: float  # what the job loses there, against the quickest home
    slow_reply_s: float
    fill: float


def takes_long(prefill_s: float, view: View) -> bool:
    """What is heavy with a pool: any turn can be handed off, and a few new tokens after a long context cost as many."""
    return prefill_s >= view.cost.prefill_s(view.settings.heavy_threshold, 0)


class Scorer:
    """For one job at one moment."""

    def __init__(self, job: Job, view: View, weights: Weights | None = None) -> None:
        self._job, self._view, self._tokens = job, view, job.request.tokens
        self._weights = weights or weights_for(view)
        self._hits = {home: home.cache.lookup(job.request, view.now) for home in view.rotated()}
        self._slowness = {worker: worker.slowness(view.now) for worker in (*view.homes, *view.aggregators)}
        self._quickest = Slowness(*map(min, zip(*(self._slowness[home] for home in view.homes), strict=True)))
        self.least_new = self._tokens - max([hit.tokens for hit in self._hits.values()])
        self.least_s = view.cost.prefill_s(self.least_new, self._tokens - self.least_new)
        self.slack_s = view.slack_s(job, self.least_s)
        self.is_pooled = view.has_pool()
        heavy = view.settings.heavy_threshold
        self.is_heavy = takes_long(self.least_s, view) if self.is_pooled else self.least_new >= heavy

    def is_worth_following(self) -> bool:
        """Whether a prefix in flight saves enough to wait for. One that is long overdue is given up."""
        view, weights = self._view, self._weights
        senders = [each for each in view.aggregators if each.kv_pool]  # their jobs have no home yet
        for hit in [*self._hits.values(), *(each.cache.lookup(self._job.request, view.now) for each in senders)]:
            if hit.coming_tokens > hit.tokens:
                saved_s = self.least_s - view.cost.prefill_s(self._tokens - hit.coming_tokens, hit.coming_tokens)
                if saved_s > weights.brief_s and abs(hit.ready_at - view.now) < weights.follow * saved_s:
                    return True
        return False

    def is_ready(self, aggregator: Worker) -> bool:
        """Whether it would start at once, and be about as quick as a home."""
        return aggregator.is_free and self._slowness[aggregator].prefill < SLOW * self._quickest.prefill

    def candidates(self, most_backlog_s: float = math.inf) -> list[Candidate]:
        """A prefill on each home. For a heavy job, also the handoffs that are worth a look."""
        view, cost, weights = self._view, self._view.cost, self._weights
        aggregators = view.aggregators if self.is_heavy else ()
        aggregators = [each for each in aggregators if each.backlog_s(view.now) <= most_backlog_s]
        free = [home for home in self._hits if home.backlog_s(view.now) <= most_backlog_s]
        if not (free or aggregators):
            return []
        packing = weights.packing * view.busy_share() ** 4 + weights.backed_up * min(MOST_HELD, view.held)
        alone_s = packing * cost.reply_tokens * cost.step_s(1, 0)
        pools = self.is_pooled and self.is_heavy and self._job.may_hand_off
        homes = [self._place(w, hit, alone_s) for w, hit in self._hits.items() if aggregators or pools or w in free]
        senders = [self._place(each, each.cache.lookup(self._job.request, view.now), 0) for each in aggregators]
        plans = list(self._prefills_and_transfers(homes, free, senders))
        if pools:
            plans += self._through_pools(homes, senders + [home for home in homes if home.worker in free])
        return plans

    def _prefills_and_transfers(
        self, homes: list[_Place], free: list[Worker], senders: list[_Place]
    ) -> Iterator[Candidate]:
        """A home's transfer comes from the aggregator that would be done first."""
        view, job = self._view, self._job
        sent_s = {each.worker: view.own_s(job, each.worker) for each in senders}
        senders = sorted(senders, key=lambda s: (not self.is_ready(s.worker), s.ready_s + sent_s[s.worker]))
        for home in homes:
            worker = home.worker
            if worker in free:
                yield self._priced(home, home.ready_s + home.own_s, home.own_s, home.load_s, home.stall_s, home)
            if sender := next((each for each in senders if self._can_transfer(each.worker, worker)), None):
                via, new = sender.worker, self._tokens - self._hits[worker].tokens
                done_s = sender.ready_s + sent_s[via] + view.cost.transfer_s(new, via.is_far_from(worker))
                yield self._priced(home, max(home.ready_s, done_s), sent_s[via], home.load_s, 0.0, sender)

    def _through_pools(self, homes: list[_Place], senders: list[_Place]) -> Iterator[Candidate]:
        """From each worker that could prefill. The home is chosen again later, so today's best only stands for it."""
        view, weights = self._view, self._weights
        tail_s = view.cost.prefill_s(view.settings.block_size / 2, self._tokens)  # no pool has a prompt's last block
        arrivals = []
        for home in homes:
            if (pool := home.worker.kv_pool) and pool.usable:
                hit = self._hits[home.worker]
                load_s = pool.load_s(self._tokens - hit.tokens + hit.load_tokens * (hit.tier is pool))
                wait_s = max(0.0, home.worker.backlog_s(view.now) - self.least_s) + self._memory_wait_s(home.worker)
                after_s = pool.write_s + wait_s + load_s + tail_s
                stall_s = weights.stall * tail_s * home.stalled
                arrivals.append(self._priced(home, after_s, tail_s, load_s, stall_s, None))
        arrivals.sort(key=attrgetter("price_s"))
        for sender in senders:
            if leg := next((each for each in arrivals if self._can_write_for(sender.worker, each.home)), None):
                ttft_s, own_s = sender.ready_s + sender.own_s + leg.ttft_s, sender.own_s
                work_s = weights.work * own_s + weights.load * sender.load_s + leg.work_s
                stall_s, late_s = sender.stall_s + leg.stall_s, weights.late_s * (ttft_s > self.slack_s)
                slow_s = sender.slow_prefill_s + leg.slow_s
                terms = ttft_s, work_s, stall_s, sender.memory_s, leg.decode_s, late_s, slow_s
                yield Candidate(sum(terms), *terms, own_s, leg.fill, leg.home, sender.worker)

    def _priced(
        self, home: _Place, ttft_s: float, gpu_s: float, load_s: float, stall_s: float, prefiller: _Place | None
    ) -> Candidate:
        weights, via = self._weights, prefiller.worker if prefiller and prefiller is not home else None
        work_s, late_s = weights.work * gpu_s + weights.load * load_s, weights.late_s * (ttft_s > self.slack_s)
        slow_s = home.slow_reply_s + (prefiller.slow_prefill_s if prefiller else 0.0)
        terms = ttft_s, work_s, stall_s, home.memory_s, home.decode_s, late_s, slow_s
        return Candidate(sum(terms), *terms, gpu_s, home.fill, home.worker, via)

    def _place(self, worker: Worker, hit: Hit, alone_s: float) -> _Place:
        view, cost, tokens, weights = self._view, self._view.cost, self._tokens, self._weights
        slowness, ready_s = self._slowness[worker], max(worker.backlog_s(view.now), hit.load_s)
        own_s = cost.prefill_s(tokens - hit.tokens, hit.tokens) * slowness.prefill
        idle_tokens, returning = worker.idle.expected(view.now)
        needed, kv_tokens, capacity = worker.active_tokens + tokens, worker.kv_tokens, worker.cache.capacity_tokens
        fill = max(needed / kv_tokens, (needed + idle_tokens) / capacity)  # idle sessions are safe in any tier
        safe_fill = max(weights.safe_fill, tokens / kv_tokens)  # a prompt cannot crowd itself out
        memory_s = weights.eviction * (fill - safe_fill) ** 2 * own_s if fill > safe_fill else 0.0
        replies, decode_s, pace_s = worker.active, 0.0, 0.0
        if self.is_pooled:
            own_replies = [job for job in worker.jobs if isinstance(job, Job) and job.phase is not Phase.AGGREGATING]
            replies -= len(worker.jobs) - len(own_replies)
            ready_s += self._memory_wait_s(worker)
            step_s = cost.step_s(replies + 1, needed)
            steps_s = (replies + 1) * step_s - replies * cost.step_s(replies, needed - tokens)
            decode_s = weights.batching * cost.reply_tokens * steps_s
            if worker.kv_pool and (crowding := (needed + idle_tokens) / kv_tokens - safe_fill) > 0:
                slow_s = worker.kv_pool.load_s(tokens) - view.settings.ttft_target_s / 2
                decode_s += weights.reloading * crowding * max(0.0, slow_s)
            pace_s = weights.pace * self._made_late(worker, own_replies, step_s * slowness.decode, own_s)
        decode_s += alone_s / (1 + (replies + weights.company * returning) / 2)
        stalled = max(0.0, replies - worker.batch_jobs)
        if capacity > kv_tokens:  # then `fill` no longer keeps prefills from idle sessions
            stalled += weights.returning * returning
        stall_s = weights.stall * own_s * stalled + pace_s
        slow = self._lost(slowness, own_s, replies + 1, needed) if slowness != self._quickest else (0.0, 0.0)
        return _Place(worker, ready_s, own_s, hit.load_s, stalled, stall_s, memory_s, decode_s, *slow, fill)

    def _lost(self, slowness: Slowness, own_s: float, batch: int, tokens: int) -> tuple[float, float]:
        """To a slower worker, in the prefill and in its session's replies."""
        cost, weights, quickest = self._view.cost, self._weights, self._quickest
        step_s = cost.step_s(batch, tokens)
        reply_s = cost.reply_tokens * step_s * max(0.0, slowness.decode - quickest.decode)
        too_slow = slowness.decode > quickest.decode and step_s * slowness.decode > self._view.settings.tpot_target_s
        is_sick = slowness.prefill >= SICK * quickest.prefill  # else work that would wait is better off there
        return own_s * is_sick, weights.slow_turns * (reply_s + weights.late_s * too_slow)

    def _made_late(self, worker: Worker, replies: list[Job], step_s: float, own_s: float) -> float:
        """How many of them this prefill is expected to make miss the TPOT target: those that end too soon after it."""
        now, late = self._view.now, 0.0
        spare_s, backlog_s = max(LEAST_SPARE_S, self._view.settings.tpot_target_s - step_s), worker.backlog_s(now)
        for job in replies:
            if job.request.batch:
                continue
            tokens = stalled_s = 0.0
            if job.phase is Phase.DECODING:
                stalled_s = job.stalled_s(now)
                tokens = max(0.0, now - job.decoding_since - stalled_s) / step_s
                stalled_s += backlog_s
            needed, needed_then = max(tokens, stalled_s / spare_s), max(tokens, (stalled_s + own_s) / spare_s)
            late += (SHORT_REPLY + tokens) * (1 / (SHORT_REPLY + needed) - 1 / (SHORT_REPLY + needed_then))
        return late

    def _memory_wait_s(self, worker: Worker) -> float:
        """An engine starts a request only when it fits beside those that run, and their replies."""
        cost, active = self._view.cost, worker.active
        spare = (active + 1) * (cost.reply_tokens + self._view.settings.block_size)
        if not active or worker.active_tokens + self._tokens + spare <= worker.kv_tokens:
            return 0.0
        return self._weights.full * cost.reply_tokens * cost.step_s(active, worker.active_tokens)

    def _can_write_for(self, sender: Worker, home: Worker) -> bool:
        return through_pool(sender, home, self._view.settings) and self._view.can_hand_off(sender, home)

    def _can_transfer(self, aggregator: Worker, home: Worker) -> bool:
        """KV leaves a labelled node only when the node has no home for it."""
        view = self._view
        nearer = aggregator.is_far_from(home) and any(each.node == aggregator.node for each in self._hits)
        return not nearer and view.can_hand_off(aggregator, home) and not through_pool(aggregator, home, view.settings)
