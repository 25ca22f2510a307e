"""Says in a sentence what a request waits for, why it failed, where its time went, or why it missed its cache."""

from router.admin.misses import EXPLANATIONS
from router.scheduling import Job, Phase, Wait
from router.telemetry import Outcome, RequestRecord

WAITS: dict[str, str] = {
    Wait.ADMISSION: "room for a new session",
    Wait.PREFILL_QUEUE: "its turn to prefill",
    Wait.MEMORY: "a worker with free KV memory",
    Wait.PREFIX: "its prefix, which was being handed off",
    Wait.BUSY: "a worker with fewer replies to stall",
    Wait.NO_SPARE: "a worker that is spare for batch work",
    Wait.MAX_ACTIVE: "a worker under max_active",
    Wait.POLICY: "the policy",
}

# The commonest codes. Any other is shown as it is.
_ERRORS = {
    "fleet_full": "the fleet had no room for a new session",
    "fleet_busy": "the fleet had no room in time",
    "queue_full": "the router's queue was full",
    "no_worker": "no worker could serve it",
    "key_concurrency": "its key had max_concurrency requests open",
    "key_tokens": "its key was over its tokens_per_minute",
    "invalid_api_key": "it had no valid API key",
    "model_not_allowed": "its key may not use that model",
    "model_not_found": "no worker serves the model that it asked for, and none of the model_aliases matches",
    "context_length_exceeded": "its prompt was longer than the model's context",
    "max_tokens_too_large": "its prompt left no room in the context for its max_tokens",
    "worker_unreachable": "the worker could not be reached",
    "worker_error": "the worker answered with an error",
    "worker_failed": "the worker's reply broke off",
    "worker_hung": "the worker stopped making progress",
}

# The parts of `time_s`, which docs/debugging.md explains. `hold` and `prefill` have more to say.
_PARTS = {
    "receive": "sending and parsing its body",
    "admission": f"waiting for {WAITS[Wait.ADMISSION]}",
    "failed": "on attempts that failed",
    "engine_queue": "behind earlier prefills on its worker",
    "load": "loading its KV",
    "stalls": "stalled by other requests' prefills",
    "decode": "generating its reply",
    "engine": "on its worker",
}
_AFTER_FIRST_TOKEN = ("stalls", "decode")

# A part is unexpectedly slow if it took this many times its prediction, and this much longer.
_SLOW_FACTOR = 2
_SLOW_EXCESS_S = 1.0


def describe_open(job: Job | None) -> str:
    """Return what a request that has not ended is doing now."""
    if job is None:
        return "Sending its body."
    if job.waits.reason:
        return f"Waiting for {WAITS[job.waits.reason]}."
    if job.phase is Phase.DECODING:
        return "Generating its reply."
    return "Prefilling."


def describe_ended(record: RequestRecord, reused_tokens: int | None) -> str:
    """Return why a request failed, or else what took most of its time and whether the worker was unexpectedly slow."""
    if record.outcome is Outcome.OK:
        if record.on_time is False:
            summary = f"Late first token: {_largest_part(record, reused_tokens, skip=_AFTER_FIRST_TOKEN)}."
        else:
            summary = f"Spent {_largest_part(record, reused_tokens)}."
        return " ".join([summary, *_unexpectedly_slow(record)])
    if record.outcome is Outcome.CLIENT_LEFT:
        return f"The client left, after {_largest_part(record, reused_tokens)}."
    verb = "Refused" if record.outcome in (Outcome.OVERLOADED, Outcome.BAD_REQUEST) else "Failed"
    return f"{verb}: {describe_error(record)}."


def describe_miss(record: RequestRecord) -> str:
    """Return why a turn missed its cache, and what that cost."""
    assert record.miss_cause
    reason = EXPLANATIONS[record.miss_cause].reason
    if record.changed_message:
        reason = f"the client changed message {record.changed_message:,}"
    loss = f"{record.lost_tokens:,} tokens and {format_duration(record.lost_gpu_s or 0)} of GPU time"
    return f"Cache miss: {reason}. That cost {loss}."


def describe_error(record: RequestRecord) -> str:
    """Return why a request got no reply."""
    if record.outcome is Outcome.CLIENT_LEFT:
        return "the client left"
    if record.error:
        return _ERRORS.get(record.error, record.error)
    return f"the worker answered {record.status}"


def _largest_part(record: RequestRecord, reused_tokens: int | None, skip: tuple[str, ...] = ()) -> str:
    parts = {part: seconds for part, seconds in (record.time_s or {}).items() if part not in skip}
    if not parts:
        return f"{format_duration(record.latency_s or 0)} in all"
    part = max(parts, key=parts.__getitem__)
    if part == "hold":
        doing = f"waiting for {WAITS[record.held_for]}" if record.held_for else "queued in the router"
    elif part == "prefill":
        doing = f"prefilling a prompt of {record.prompt_length:,} tokens"
        if reused_tokens is not None:
            doing += f", with {reused_tokens:,} cached"
    else:
        doing = _PARTS.get(part, part)
    return f"{format_duration(parts[part])} {doing}"


def _unexpectedly_slow(record: RequestRecord) -> list[str]:
    """Return a sentence for the prefill, and one for the decode, if it took far longer than predicted."""
    sentences = []
    for part in "prefill", "decode":
        actual_s = (record.time_s or {}).get(part, 0)
        predicted_s = (record.predicted_s or {}).get(part)
        if predicted_s and actual_s >= max(_SLOW_FACTOR * predicted_s, predicted_s + _SLOW_EXCESS_S):
            sentences.append(f"Its {part} took {actual_s / predicted_s:,.1f} times as long as predicted.")
    return sentences


def format_duration(seconds: float) -> str:
    """Return a duration in seconds, or in milliseconds if it is short."""
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"
