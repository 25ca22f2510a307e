"""Fills in a request's record for the access log and the metrics: the tokens that it used, and where its time went."""

from collections import defaultdict

from router.proxy.parsing.parser import ParsedRequest
from router.request import Usage
from router.scheduling import Job, Leg, LegKind, Wait
from router.telemetry import Outcome, RequestRecord, is_on_time

_CHARGED_OUTCOMES = (Outcome.OK, Outcome.CLIENT_LEFT, Outcome.CUT)


def record_usage(record: RequestRecord, parsed: ParsedRequest, job: Job, usage: Usage) -> None:
    """Record the tokens that the engine reported, beside those that the router predicted."""
    request = job.request
    record.model = request.model
    if parsed.computes:
        record.prompt_tokens = usage.prompt_tokens
        if request.generates or usage.output_tokens:  # an embedding reports an output of 0
            record.output_tokens = usage.output_tokens
    if not request.generates:
        return
    record.session = job.session.key
    record.estimated_tokens = request.tokens
    record.identified_by = "none" if job.first_turn and not request.session_name else parsed.named_by
    # After a handoff, engines count transferred tokens, or the aggregator's hits, as cached.
    if record.worker and not record.prefill_worker:
        record.cached_tokens = usage.cached_tokens
        if usage.cached_tokens and job.found_cached is not None:  # the engine counts the request's own slices
            record.cached_tokens = min(usage.cached_tokens, job.found_cached)
        record.predicted_cached_tokens = None if request.pinned_to else job.predicted_cached
    record.on_time = is_on_time(record, job)


def tokens_to_charge(record: RequestRecord, parsed: ParsedRequest, job: Job, streamed_events: int, now: float) -> int:
    """Return the tokens that a request costs its API key. Call it after `record_usage`.

    A reply that is abandoned or cut has no usage. Its tokens are estimated and added to the record, so that hanging up
    early gains nothing.
    """
    if not parsed.computes or record.worker is None or record.outcome not in _CHARGED_OUTCOMES:
        return 0
    unreported = {}
    if record.prompt_tokens is None:
        unreported["prompt"] = parsed.input_tokens
    if record.output_tokens is None and job.request.generates:
        unreported["output"] = _estimated_output(job, parsed.samples, streamed_events, now)
    record.unreported_tokens = unreported or None
    return (record.prompt_tokens or 0) + (record.output_tokens or 0) + sum(unreported.values())


def _estimated_output(job: Job, samples: int, streamed_events: int, now: float) -> int:
    """Return a token for each event of the stream, or for each decode step in its time, whichever is more."""
    tokens = max(streamed_events, samples * job.steps_by_time(now))
    if job.request.max_reply_tokens:
        return min(tokens, samples * job.request.max_reply_tokens)
    return tokens


class RequestTimeline:
    """Divides one request's latency into named parts, like a stopwatch's laps, and keeps what was predicted for each.

    docs/debugging.md explains the parts.
    """

    def __init__(self, began: float) -> None:
        self._actual_s: defaultdict[str, float] = defaultdict(float)
        self._predicted_s: defaultdict[str, float] = defaultdict(float)
        self._lap_began = began

    def lap(self, part: str, until: float) -> None:
        """Count the time from the last lap to `until` as this part. A moment before the last lap counts nothing."""
        if until > self._lap_began:
            self._actual_s[part] += until - self._lap_began
            self._lap_began = until

    def on_wait_ended(self, job: Job, now: float) -> None:
        """Count the time up to now as spent in the router."""
        self.lap("receive", job.arrived_at)
        self.lap("admission", now if job.admitted_at is None else job.admitted_at)
        self.lap("hold", now)

    def on_leg_sent(self, job: Job, leg: Leg, now: float) -> None:
        is_retry = "failed" in self._actual_s  # whose leg may have been planned before the failure
        self.on_wait_ended(job, now if is_retry else leg.sent_at)
        if job.request.generates:
            self._predicted_s["engine_queue"] += leg.queue_s
            self._predicted_s["load"] += leg.load_s
            self._predicted_s["prefill"] += leg.tokenize_s + leg.prefill_s

    def on_prefilled(self, job: Job, leg: Leg, now: float) -> None:
        """Divide a leg's time into queueing, loading and prefill. Call it before the scheduler hears of the prefill.

        No engine times a load of KV, so the load gets the time that the predicted prefill leaves over.
        """
        prefills = leg.worker.prefills
        if prefills.is_first(job):
            self.lap("engine_queue", prefills.front_since)
        if leg.load_s:
            self.lap("load", now - leg.tokenize_s - leg.prefill_s)
        self.lap("prefill", now)

    def on_kv_written(self, predicted_s: float, now: float) -> None:
        self._predicted_s["load"] += predicted_s
        self.lap("load", now)

    def on_first_token(self, job: Job, now: float) -> None:
        """Predict the reply's stalls. Call it after the scheduler has heard of the first token."""
        assert job.plan
        self._predicted_s["stalls"] = job.plan.home.engine_backlog_s(now)

    def on_attempt_failed(self, now: float) -> None:
        self.lap("failed", now)
        self._predicted_s.clear()

    def write_to(self, record: RequestRecord, job: Job, usage: Usage, stalled_s: float, now: float) -> None:
        """Count the last lap, and put all the parts into the record."""
        if job.reply and job.reply.is_seen:
            self.lap("stalls", min(now, self._lap_began + stalled_s))
            self.lap("decode", now)
        elif job.leg and (job.leg.kind is LegKind.REPLY or job.leg.sent_at >= self._lap_began):
            self.lap("engine", now)  # no first token was seen, so prefill and decode cannot be told apart
        else:
            self.on_wait_ended(job, now)
        if job.plan and usage.output_tokens:
            self._predicted_s["decode"] = (usage.output_tokens - 1) * _predicted_step_s(job)
        record.time_s = _in_whole_milliseconds(self._actual_s)
        record.predicted_s = _in_whole_milliseconds(self._predicted_s)
        record.held_for = _longest_wait(job)


def _predicted_step_s(job: Job) -> float:
    """Return the time of one decode step on the job's home, with the batch that the reply began in."""
    assert job.plan
    if job.reply:
        step_s = job.statistics.cost.step_s(job.reply.batch_size, job.reply.engine_tokens)
    else:
        step_s = job.statistics.cost.step_s(1, job.request.tokens)
    return step_s * job.plan.home.speed.slowness.decode


def _longest_wait(job: Job) -> Wait | None:
    """Return what the job waited longest for in the router, apart from admission."""
    waits = {wait: seconds for wait, seconds in job.waits.seconds.items() if seconds and wait is not Wait.ADMISSION}
    return max(waits, key=waits.__getitem__, default=None)


def _in_whole_milliseconds(parts: dict[str, float]) -> dict[str, float] | None:
    """Return the parts rounded to milliseconds, without those that round to zero. Return None if none is left."""
    return {part: round(seconds, 3) for part, seconds in parts.items() if seconds >= 0.0005} or None
