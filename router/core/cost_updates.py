"""Updates the cost model from a job's timings. Only uncontended work is timed."""

from router.core.cost.model import CostModel
from router.core.job import Job
from router.core.request import Usage

LEAST_PREFILL_TOKENS = 256
LEAST_REPLY_TOKENS = 8  # below these, a timing is mostly the network and the engine's bookkeeping
LEAST_LOAD = 0.25  # of its prediction; a quicker load may have been a hit on the GPU, and has only this weight
MOST_STALLED = 0.25  # a reply is timed if its worker had prefills outstanding for at most this share of it


def from_reply(job: Job, now: float, usage: Usage) -> None:
    """Call it while the job is still on its home's ledger."""
    assert job.plan
    (home, aggregator, _), cost = job.plan, job.statistics.cost
    if usage.output_tokens is not None:
        cost.saw_reply(usage.output_tokens)
        if usage.prompt_tokens is not None:
            job.statistics.tuner.observe(usage.prompt_tokens, usage.output_tokens)
    if job.request.streams and job.first_token_at is not None:
        took_s = job.first_token_at - job.leg_started_at
        if job.uncontended and aggregator and job.receives:
            moved = (usage.prompt_tokens or job.request.tokens) - job.predicted_cached
            amounts = cost.transfer_amounts(max(0, moved), aggregator.is_far_from(home))
            cost.transfer.learn(amounts, took_s / (cost.transfer.seconds(amounts) + cost.step_s(1, 0)))
        elif job.uncontended:
            from_prefill(job, usage, took_s)
        if decode := _decode_amounts(cost, job, usage, now, now - job.first_token_at):
            running_s = now - job.first_token_at - job.stalled_s(now)
            cost.decode.learn(decode, running_s / cost.decode.seconds(decode))
    elif job.uncontended and not job.receives:
        _learn_whole(cost, job, usage, now)


def from_prefill(job: Job, usage: Usage, took_s: float) -> None:
    amounts = _prefill_amounts(cost := job.statistics.cost, job, usage)
    prefill_s = cost.prefill.seconds(amounts)
    if job.leg_load:
        _learn_load(job, amounts[0], took_s, prefill_s)
    elif amounts[0] >= LEAST_PREFILL_TOKENS:
        cost.prefill.learn(amounts, took_s / prefill_s)


def _learn_load(job: Job, computed_tokens: float, took_s: float, computing_s: float) -> None:
    """A load is the time that computing leaves unexplained, so it counts for as much as it was of the whole."""
    load = job.leg_load
    assert load and load.tier.load
    if computed_tokens >= job.request.tokens - job.leg_cached + load.tokens / 2:
        return  # it missed
    predicted_s, load_s = load.tier.load_s(load.tokens), took_s - computing_s - load.nearer_s
    share = 1 - computing_s / (computing_s + max(load_s, predicted_s))
    if load_s < LEAST_LOAD * predicted_s:
        load_s, share = LEAST_LOAD * predicted_s, LEAST_LOAD * share
    load.tier.load.learn((1, load.tokens), load_s / predicted_s, share)


def _learn_whole(cost: CostModel, job: Job, usage: Usage, now: float) -> None:
    """A reply that is not streamed has one timing, and each curve answers for its share of it."""
    took_s = now - job.leg_started_at
    if usage.output_tokens is None or job.stalled_s(now) > MOST_STALLED * took_s:
        return
    prefill = _prefill_amounts(cost, job, usage)
    decode = _decode_amounts(cost, job, usage, now, took_s) or (0, 0, 0)
    prefill_s, decode_s = cost.prefill.seconds(prefill), cost.decode.seconds(decode)
    if job.leg_load:
        _learn_load(job, prefill[0], took_s - job.stalled_s(now), prefill_s + decode_s)
        return
    ratio, share = (took_s - job.stalled_s(now)) / (prefill_s + decode_s), prefill_s / (prefill_s + decode_s)
    if prefill[0] >= LEAST_PREFILL_TOKENS:
        cost.prefill.learn(prefill, ratio, share)
    cost.decode.learn(decode, ratio, 1 - share)


def _prefill_amounts(cost: CostModel, job: Job, usage: Usage) -> tuple[float, ...]:
    tokens = usage.prompt_tokens or job.request.tokens
    predicted = job.leg_cached * tokens / max(1, job.request.tokens)
    cached = predicted if usage.cached_tokens is None else usage.cached_tokens
    return cost.prefill_amounts(max(0, tokens - cached), cached)


def _decode_amounts(cost: CostModel, job: Job, usage: Usage, now: float, took_s: float) -> tuple[float, ...] | None:
    assert job.plan
    if (usage.output_tokens or 0) < LEAST_REPLY_TOKENS or job.stalled_s(now) > MOST_STALLED * took_s:
        return None
    home, start = job.plan.home, job.decode_start
    # The batch size is taken as the mean of the reply's two ends.
    batch, tokens = (start.batch + max(1, home.decoding)) / 2, (start.tokens + home.active_tokens) / 2
    return cost.decode_amounts((usage.output_tokens or 1) - 1, batch, tokens)
