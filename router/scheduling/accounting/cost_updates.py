"""Teaches the cost model, and the workers' speeds, from how long a leg took.

A leg's time is a sum of parts: tokenizing, loading, queueing, prefill, and for a whole reply decoding. Each method here
works out which part a timing can speak for, and ignores a timing that other requests may have disturbed.
"""

from router.request import Usage
from router.scheduling.cost.model import Amounts
from router.scheduling.cost.speed import WorkKind, WorkTiming, compare_speeds
from router.scheduling.jobs.job import Job, Leg, LegKind
from router.scheduling.state.fleet import Fleet
from router.scheduling.state.sent_prefills import PrefillTiming
from router.util.curve import Curve

# Below these, a timing is mostly the network and the engine's bookkeeping.
MIN_PREFILL_TOKENS = 256
MIN_REPLY_TOKENS = 8

MIN_QUEUED_S = 0.5  # a shorter prefill in an engine's queue shares most of its steps with others
MIN_SHARE = 0.25  # of a timing that one part must be, for it to say how fast the worker is at that part
MAX_STALLED_SHARE = 0.25  # of a reply that other requests may take, likewise
MAX_UNREPORTED_HIT_SHARE = 0.25  # of a prompt that may rest on a predicted hit, likewise
MIN_REMAINDER = 0.25  # of its prediction. A quicker load may have been a hit on the GPU, and has only this weight


class CostUpdate:
    """Learns from one leg. Use it while the job still counts toward its worker's load."""

    def __init__(self, fleet: Fleet, job: Job, leg: Leg, now: float) -> None:
        self._fleet = fleet
        self._job = job
        self._leg = leg
        self._worker = leg.worker
        self._now = now
        self._cost = job.statistics.cost

    def learn_from_reply(self, usage: Usage) -> None:
        """Learn from a completed reply: its length, and the times before and after its first token."""
        job = self._job
        if usage.output_tokens is not None:
            self._cost.record_reply(usage.output_tokens)
            if usage.prompt_tokens is not None:
                job.statistics.tuner.observe(usage.prompt_tokens, usage.output_tokens)
        if not job.is_timed:
            return
        reply = job.reply
        if not (reply and reply.is_seen):
            if not job.receives_transfer:
                self._learn_from_unstreamed_reply(usage)
            return
        first_token_s = reply.at - self._leg.sent_at
        if not job.receives_transfer:
            self.learn_from_prefill(usage, first_token_s, reply.timing)
        elif reply.timing.alone:
            self._learn_from_transfer(usage, first_token_s)
        self._learn_from_stream(usage, self._now - reply.at)

    def learn_from_prefill(self, usage: Usage, took_s: float, timing: PrefillTiming) -> None:
        """Learn from the time to a leg's first token. It teaches whichever part it mostly was."""
        leg = self._leg
        amounts = self._prefill_amounts(usage)
        new_tokens = amounts[0]
        prefill_s = self._cost.prefill.seconds(amounts) * self._worker.speed.slowness.prefill
        is_warm = leg.kind is not LegKind.SLICE and 2 * new_tokens < leg.tokens
        if leg.tier_load and (timing.alone or timing.fits):
            self._learn_from_load(new_tokens, took_s, other_s=prefill_s + leg.tokenize_s + leg.queue_s)
        elif not timing.alone:
            self._learn_from_queued_prefill(usage, timing)
        elif is_warm:
            # An engine tokenizes all of a warm turn, on a CPU that may be busy. That says nothing of its GPU.
            _learn_remainder(self._cost.tokenize, (leg.tokens,), took_s, other_s=prefill_s)
        elif new_tokens >= MIN_PREFILL_TOKENS:
            gpu_s = max(took_s - leg.tokenize_s, took_s / 2)
            self._learn("prefill", amounts, gpu_s, times_worker=self._knows_cached_tokens(usage))

    def learn_from_timeout(self, timing: PrefillTiming) -> None:
        """Learn from a prefill leg that was given up. It shows only how slow its worker is at least."""
        self._learn_from_queued_prefill(Usage(), timing)

    def _learn_from_queued_prefill(self, usage: Usage, timing: PrefillTiming) -> None:
        """Time the worker by a prefill's time at the front of its queue.

        That is too rough for the curves. But a slow worker always has a queue, and so gives few other timings.
        """
        amounts = self._prefill_amounts(usage)
        min_prefill_s = max(MIN_QUEUED_S, self._leg.tokenize_s / MIN_SHARE**2)
        is_long = self._cost.prefill.seconds(amounts) >= min_prefill_s
        if timing.front_s and is_long and not self._leg.tier_load and self._knows_cached_tokens(usage):
            self._time_worker("prefill", amounts, timing.front_s)

    def _learn_from_transfer(self, usage: Usage, took_s: float) -> None:
        """Teach the transfer curve from the time to a decode leg's first token."""
        job = self._job
        cost = self._cost
        assert job.plan
        assert job.plan.prefill_worker
        moved_tokens = max(0, (usage.prompt_tokens or job.request.tokens) - job.predicted_cached)
        amounts = cost.transfer_amounts(moved_tokens, job.plan.prefill_worker.is_on_other_node(self._worker))
        other_s = cost.step_s(1, 0) + cost.tokenize_s(job.request.tokens)
        cost.transfer.learn(amounts, took_s / (cost.transfer.seconds(amounts) + other_s))

    def _learn_from_stream(self, usage: Usage, took_s: float) -> None:
        """Teach the decode curve from the time after a first token, less the time that prefills stalled the reply."""
        amounts = self._decode_amounts(usage)
        stalled_s = self._job.stalled_s(self._now)
        if amounts and stalled_s < (1 - MIN_SHARE) * took_s:
            was_undisturbed = stalled_s <= MAX_STALLED_SHARE * took_s
            self._learn("decode", amounts, took_s - stalled_s, 1 - stalled_s / took_s, times_worker=was_undisturbed)

    def _learn_from_unstreamed_reply(self, usage: Usage) -> None:
        """Learn from a reply that has only its total time. Each curve answers for its share of the prediction.

        The prefills of other requests that it waited for were predicted by the same curve as its own. So they count
        toward that curve's share, and a busy worker teaches as much as an idle one.
        """
        leg = self._leg
        cost = self._cost
        if usage.output_tokens is None:
            return
        if not self._worker.is_predictable:
            return  # the request may have waited in the engine for any length of time

        slowness = self._worker.speed.slowness
        prefill = self._prefill_amounts(usage)
        decode = self._decode_amounts(usage)
        new_tokens = prefill[0]
        prefill_s = cost.prefill.seconds(prefill) * slowness.prefill
        decode_s = cost.decode.seconds(decode) * slowness.decode if decode else 0.0
        other_prefills_s = leg.queue_s + self._job.stalled_s(self._now)
        predicted_s = leg.tokenize_s + prefill_s + decode_s + other_prefills_s
        took_s = self._now - leg.sent_at
        was_undisturbed = other_prefills_s <= MAX_STALLED_SHARE * took_s
        if leg.tier_load:
            if was_undisturbed:
                self._learn_from_load(new_tokens, took_s, other_s=predicted_s)
            return

        ratio = took_s / predicted_s
        times_worker = was_undisturbed and self._knows_cached_tokens(usage)
        if new_tokens >= MIN_PREFILL_TOKENS:
            prefill_share = (prefill_s + other_prefills_s) / predicted_s
            self._learn("prefill", prefill, ratio * prefill_s, prefill_share, times_worker)
        if decode:
            self._learn("decode", decode, ratio * decode_s, decode_s / predicted_s, times_worker)

    def _learn_from_load(self, computed_tokens: float, took_s: float, other_s: float) -> None:
        """Teach a tier's load curve, unless the engine computed half or more of what it should have loaded."""
        load = self._leg.tier_load
        assert load
        assert load.tier.load
        missed = computed_tokens >= self._leg.new_tokens + load.tokens / 2
        if not missed:
            _learn_remainder(load.tier.load, (1, load.tokens), took_s - load.nearer_s, other_s)

    def _learn(
        self, kind: WorkKind, amounts: Amounts, took_s: float, share: float = 1, times_worker: bool = True
    ) -> None:
        """Teach the prefill or the decode curve from a time that was `share` of a timing, and maybe time the worker."""
        if times_worker and share >= MIN_SHARE:
            self._time_worker(kind, amounts, took_s)
        curve = self._curve(kind)
        slowness = getattr(self._worker.speed.slowness, kind)
        curve.learn(amounts, took_s / (curve.seconds(amounts) * slowness), share)

    def _time_worker(self, kind: WorkKind, amounts: Amounts, took_s: float) -> None:
        """Add a timing to the worker's own, and compare the model's workers again if this one seems to differ."""
        if took_s <= 0:
            return
        curve = self._curve(kind)
        needs_comparing = self._worker.speed.record_timing(kind, WorkTiming(amounts, took_s, self._now), curve)
        if not needs_comparing:
            return
        up = [worker for worker in self._fleet.workers.values() if worker.up]
        peers = [worker for worker in up if self._fleet.statistics_of(worker) is self._job.statistics]
        combined = [worker.speed for worker in peers if not worker.aggregator]
        aggregators = [worker.speed for worker in peers if worker.aggregator]
        compare_speeds(combined, aggregators, kind, curve)

    def _curve(self, kind: WorkKind) -> Curve:
        return self._cost.prefill if kind == "prefill" else self._cost.decode

    def _knows_cached_tokens(self, usage: Usage) -> bool:
        """Return whether the cached tokens are reported, or few. If not, a cache miss would pass for slowness."""
        return usage.cached_tokens is not None or self._leg.cached_tokens < MAX_UNREPORTED_HIT_SHARE * self._leg.tokens

    def _prefill_amounts(self, usage: Usage) -> Amounts:
        """Return the leg's prefill work, by the engine's counts where it gives them. The first amount is new tokens."""
        leg = self._leg
        tokens = usage.prompt_tokens or leg.tokens
        cached_tokens: float | None = usage.cached_tokens
        if cached_tokens is None:
            cached_tokens = leg.cached_tokens * tokens / max(1, leg.tokens)
        return self._cost.prefill_amounts(max(0, tokens - cached_tokens), cached_tokens)

    def _decode_amounts(self, usage: Usage) -> Amounts | None:
        """Return the reply's decode work, or None if it is too short to learn from."""
        if not usage.output_tokens or usage.output_tokens < MIN_REPLY_TOKENS:
            return None
        batch_size: float = max(1, self._worker.decoding)
        engine_tokens: float = self._worker.engine_tokens
        if start := self._job.reply:  # take the mean of the reply's two ends
            batch_size = (start.batch_size + batch_size) / 2
            engine_tokens = (start.engine_tokens + engine_tokens) / 2
        return self._cost.decode_amounts(usage.output_tokens - 1, batch_size, engine_tokens)


def _learn_remainder(curve: Curve, amounts: Amounts, took_s: float, other_s: float) -> None:
    """Teach a curve the time that the other parts leave unexplained. It weighs as much as its share of the whole."""
    predicted_s = curve.seconds(amounts)
    if not predicted_s:
        return
    remainder_s = took_s - other_s
    share = 1 - other_s / (other_s + max(remainder_s, predicted_s))
    if remainder_s < MIN_REMAINDER * predicted_s:
        remainder_s = MIN_REMAINDER * predicted_s
        share *= MIN_REMAINDER
    curve.learn(amounts, remainder_s / predicted_s, share)
