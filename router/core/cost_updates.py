"""Updates the cost model and the workers' speeds from a job's timings."""

from router.core.cost.model import Amounts, CostModel
from router.core.cost.speed import Kind, Timing, compare
from router.core.fleet import Fleet
from router.core.job import Job
from router.core.request import Usage
from router.core.worker import Worker

LEAST_PREFILL_TOKENS = 256
LEAST_REPLY_TOKENS = 8  # below these, a timing is mostly the network and the engine's bookkeeping
LEAST_LOAD = 0.25  # of its prediction; a quicker load may have been a hit on the GPU, and has only this weight
MOST_STALLED = 0.25  # a reply is timed if its worker had prefills outstanding for at most this share of it
LEAST_QUEUED_S = 0.5  # a shorter prefill in a queue shares most of its steps with others
LEAST_SHARE = 0.25  # of a reply that is not streamed, for its one timing to say how fast the worker is at that part


class CostUpdate:
    """What one leg teaches. Make it while the job is still on the worker's ledger."""

    def __init__(self, fleet: Fleet, job: Job, worker: Worker, now: float) -> None:
        self._fleet, self._job, self._worker, self._now = fleet, job, worker, now
        self._cost: CostModel = job.statistics.cost

    def from_reply(self, usage: Usage) -> None:
        job, cost, now = self._job, self._cost, self._now
        assert job.plan
        if usage.output_tokens is not None:
            cost.saw_reply(usage.output_tokens)
            if usage.prompt_tokens is not None:
                job.statistics.tuner.observe(usage.prompt_tokens, usage.output_tokens)
        if not job.is_timed:
            return
        if job.request.streams and job.first_token_at is not None:
            took_s = job.first_token_at - job.leg_started_at
            if job.uncontended and job.plan.aggregator and job.receives:
                moved = (usage.prompt_tokens or job.request.tokens) - job.predicted_cached
                amounts = cost.transfer_amounts(max(0, moved), job.plan.aggregator.is_far_from(self._worker))
                cost.transfer.learn(amounts, took_s / (cost.transfer.seconds(amounts) + cost.step_s(1, 0)))
            elif not job.receives:
                self.from_prefill(usage, took_s)
            if decode := self._decode_amounts(usage, now - job.first_token_at):
                self._learn("decode", decode, now - job.first_token_at - job.stalled_s(now))
        elif job.uncontended and not job.receives:
            self._from_whole(usage)

    def from_prefill(self, usage: Usage, took_s: float) -> None:
        amounts = self._prefill_amounts(usage)
        if not self._job.uncontended:
            self._from_its_turn(usage)
        elif self._job.leg_load:
            computing_s = self._cost.prefill.seconds(amounts) * self._worker.speed.slowness.prefill
            self._learn_load(amounts[0], took_s, computing_s)
        elif amounts[0] >= LEAST_PREFILL_TOKENS:
            self._learn("prefill", amounts, took_s, is_sure=self._knows_hits(usage))

    def from_late_prefill(self) -> None:
        """A leg that was given up shows only how slow its worker is at least."""
        self._from_its_turn(Usage())

    def _from_its_turn(self, usage: Usage) -> None:
        """A prefill's time at the front of a queue is too rough for the curves, but a slow worker has few others."""
        job, amounts = self._job, self._prefill_amounts(usage)
        is_long = self._cost.prefill.seconds(amounts) >= LEAST_QUEUED_S
        if job.front_s and is_long and not job.leg_load and self._knows_hits(usage):
            self._time_worker("prefill", amounts, job.front_s)

    def _from_whole(self, usage: Usage) -> None:
        """A reply that is not streamed has one timing, and each curve answers for its share of it."""
        job, cost, slowness = self._job, self._cost, self._worker.speed.slowness
        took_s, stalled_s = self._now - job.leg_started_at, job.stalled_s(self._now)
        if usage.output_tokens is None or stalled_s > MOST_STALLED * took_s:
            return
        prefill, decode = self._prefill_amounts(usage), self._decode_amounts(usage, took_s) or (0, 0, 0)
        prefill_s = cost.prefill.seconds(prefill) * slowness.prefill
        whole_s, took_s = prefill_s + cost.decode.seconds(decode) * slowness.decode, took_s - stalled_s
        if job.leg_load:
            self._learn_load(prefill[0], took_s, whole_s)
            return
        share, is_sure = prefill_s / whole_s, self._knows_hits(usage)
        if prefill[0] >= LEAST_PREFILL_TOKENS:
            self._learn("prefill", prefill, share * took_s, share, is_sure)
        if share < 1:
            self._learn("decode", decode, (1 - share) * took_s, 1 - share, is_sure)

    def _learn(self, kind: Kind, amounts: Amounts, took_s: float, share: float = 1.0, is_sure: bool = True) -> None:
        if is_sure and share >= LEAST_SHARE:
            self._time_worker(kind, amounts, took_s)
        curve, slowness = getattr(self._cost, kind), getattr(self._worker.speed.slowness, kind)
        curve.learn(amounts, took_s / (curve.seconds(amounts) * slowness), share)

    def _time_worker(self, kind: Kind, amounts: Amounts, took_s: float) -> None:
        fleet, curve = self._fleet, getattr(self._cost, kind)
        if took_s > 0 and self._worker.speed.timed(kind, Timing(amounts, took_s, self._now), curve):
            peers = [w for w in fleet.workers.values() if w.up and fleet.statistics_of(w) is self._job.statistics]
            compare([w.speed for w in peers if not w.aggregator], [w.speed for w in peers if w.aggregator], kind, curve)

    def _learn_load(self, computed_tokens: float, took_s: float, computing_s: float) -> None:
        """A load is the time that computing leaves unexplained, so it counts for as much as it was of the whole."""
        job, load = self._job, self._job.leg_load
        assert load and load.tier.load
        if computed_tokens >= job.request.tokens - job.leg_cached + load.tokens / 2:
            return  # it missed
        predicted_s, load_s = load.tier.load_s(load.tokens), took_s - computing_s - load.nearer_s
        share = 1 - computing_s / (computing_s + max(load_s, predicted_s))
        if load_s < LEAST_LOAD * predicted_s:
            load_s, share = LEAST_LOAD * predicted_s, LEAST_LOAD * share
        load.tier.load.learn((1, load.tokens), load_s / predicted_s, share)

    def _knows_hits(self, usage: Usage) -> bool:
        """Where an engine does not report them, a miss would pass for slowness."""
        return usage.cached_tokens is not None or self._job.leg_cached < self._job.request.tokens / 4

    def _prefill_amounts(self, usage: Usage) -> Amounts:
        request = self._job.request
        tokens = usage.prompt_tokens or request.tokens
        predicted = self._job.leg_cached * tokens / max(1, request.tokens)
        cached = predicted if usage.cached_tokens is None else usage.cached_tokens
        return self._cost.prefill_amounts(max(0, tokens - cached), cached)

    def _decode_amounts(self, usage: Usage, took_s: float) -> Amounts | None:
        if (usage.output_tokens or 0) < LEAST_REPLY_TOKENS or self._job.stalled_s(self._now) > MOST_STALLED * took_s:
            return None
        home, start = self._worker, self._job.decode_start
        # The batch size is taken as the mean of the reply's two ends.
        batch, tokens = (start.batch + max(1, home.decoding)) / 2, (start.tokens + home.active_tokens) / 2
        return self._cost.decode_amounts((usage.output_tokens or 1) - 1, batch, tokens)
