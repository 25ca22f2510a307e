"""Measures how full one model's workers are, by the evidence that more sessions would hurt those that run.

*Live* tokens are those of open requests, and of idle sessions by their chance of coming back.
"""

import math
from collections.abc import Sequence

from router.request import Usage
from router.scheduling.admission.queue import WaitQueue
from router.scheduling.jobs.job import Job
from router.scheduling.state.fleet import capacity_tokens
from router.scheduling.state.models import ModelStatistics
from router.scheduling.state.worker import Worker
from router.scheduling.tuning import Tuning

# A late reply counts as a sign of overload only if it was this many times slower than with its worker to itself.
MIN_LATE_SLOWDOWN = 2


class LoadMeter:
    """Gives one model's load: the greatest of three ratios, for memory, prefill and lateness. 1 is a full fleet."""

    def __init__(self, statistics: ModelStatistics, queue: WaitQueue, tuning: Tuning) -> None:
        self.remote_prefill_s = 0.0  # of the jobs that other replicas have admitted, and not yet placed
        self._statistics = statistics
        self._queue = queue
        self._tuning = tuning
        # Moving means over recent turns. They start at 0, and `_weight` is how far from that start they have come.
        self._late_share = 0.0
        self._mean_live_tokens = 0.0
        self._weight = 0.0

    def measure(self, workers: Sequence[Worker], now: float, with_batch: bool) -> float:
        """Return the load. Batch work yields to interactive work, and so counts only against other batch work."""
        open_tokens, idle_tokens = self._interactive_tokens(workers, now)
        lateness = self._lateness_load(live_tokens=open_tokens + idle_tokens)
        if with_batch:
            open_tokens += self._queue.admitted_batch_tokens + sum([worker.batch_tokens for worker in workers])
            idle_tokens += sum([worker.idle_batch.expected(now).tokens for worker in workers])
        return max(self._memory_load(workers, open_tokens, idle_tokens), self._prefill_load(workers, now), lateness)

    def record_turn(self, was_late: bool, workers: Sequence[Worker], now: float) -> None:
        """Record whether load made a turn late, and how much was live on the fleet at that time."""
        open_tokens, idle_tokens = self._interactive_tokens(workers, now)
        live_tokens = open_tokens + idle_tokens
        turns = self._tuning.late_turns
        self._late_share += (float(was_late) - self._late_share) / turns
        self._mean_live_tokens += (live_tokens - self._mean_live_tokens) / turns
        self._weight += (1 - self._weight) / turns

    def _interactive_tokens(self, workers: Sequence[Worker], now: float) -> tuple[float, float]:
        """Return the live tokens of interactive work: those of open requests, and those of idle sessions."""
        open_tokens = float(self._queue.admitted_interactive_tokens)
        idle_tokens = 0.0
        for worker in workers:
            open_tokens += max(0, worker.open_tokens - worker.batch_tokens)
            idle_tokens += worker.idle.expected(now).tokens
        return open_tokens, idle_tokens

    def _memory_load(self, workers: Sequence[Worker], open_tokens: float, idle_tokens: float) -> float:
        """Return how full the caches are. Open requests must fit the GPUs, and all sessions the largest tier."""
        if not all(worker.reports_kv_size for worker in workers):
            return 0.0  # a guessed size is no evidence
        gpu_fill = open_tokens / sum([worker.kv_tokens for worker in workers])
        largest_tier_fill = (open_tokens + idle_tokens) / capacity_tokens(workers)
        return max(gpu_fill, largest_tier_fill) / (1 - self._statistics.headroom(self._tuning))

    def _prefill_load(self, workers: Sequence[Worker], now: float) -> float:
        """Return the prefill that interactive requests wait for, over what a full fleet has."""
        prefill_s = self.remote_prefill_s + admitted_prefill_s(self._queue)
        for worker in workers:
            has_interactive_requests = worker.batch_jobs < worker.active
            if has_interactive_requests:
                prefill_s += worker.backlog_s(now)
        return prefill_s / (self._tuning.queued_prefill_s * len(workers))

    def _lateness_load(self, live_tokens: float) -> float:
        """Return the load that recent late turns show, scaled by how much more is live now than was then.

        A few late turns may be chance, and say little about a busier fleet, so they are hardly scaled.
        """
        if not self._late_share or self._mean_live_tokens <= 0:
            return 0.0
        lateness = self._late_share / self._tuning.late_share
        load_then = math.pow(lateness, 1 / self._tuning.late_power)
        growth = max(0.0, live_tokens) * self._weight / self._mean_live_tokens
        return load_then * math.pow(growth, min(1.0, lateness))


def admitted_prefill_s(queue: WaitQueue) -> float:
    """Return the prefill time of the interactive jobs that have been admitted, and wait for a plan."""
    return sum([job.ideal_prefill_s for job in queue.admitted_jobs(batch=False)])


def was_late_by_load(job: Job, usage: Usage, now: float) -> bool:
    """Return whether other requests made a turn late, going by what the router knows that they cost it.

    A turn that the engine delayed for reasons of its own does not count, since refusing sessions would not help it.
    """
    return _had_late_first_token(job, usage) or _had_slow_reply(job, usage, now)


def _had_late_first_token(job: Job, usage: Usage) -> bool:
    """Return whether a turn's waits, its loads and what it had to compute again add up to a late first token."""
    leg = job.leg
    assert leg
    assert job.admitted_at is not None
    first_token_s = leg.sent_at - job.admitted_at + leg.predicted_s
    if usage.prompt_tokens and usage.cached_tokens is not None and not job.receives_transfer:
        true_prefill_s = job.statistics.cost.prefill_s(usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens)
        first_token_s += true_prefill_s - leg.prefill_s
    ideal_s = job.ideal_prefill_s * leg.worker.speed.slowness.prefill + leg.tokenize_s
    return first_token_s > job.settings.allowed_ttft_s(ideal_s)


def _had_slow_reply(job: Job, usage: Usage, now: float) -> bool:
    """Return whether a reply's batch and its stalls add up to a slow pace, and it really was that slow."""
    reply = job.reply
    steps = (usage.output_tokens or 0) - 1
    if steps < 1 or not reply:
        return False
    cost = job.statistics.cost
    explained_step_s = cost.step_s(reply.batch_size, reply.engine_tokens) + job.stalled_s(now) / steps
    measured_step_s = (now - reply.at) / steps
    allowed_step_s = max(job.settings.tpot_target_s, MIN_LATE_SLOWDOWN * cost.step_s(1, job.request.tokens))
    return min(explained_step_s, measured_step_s) > allowed_step_s
