"""The record of one request, from which the access log, the metrics and the spans are all made."""

from enum import StrEnum, auto

import msgspec

from router.scheduling import Job


class Outcome(StrEnum):
    """How a request ended."""

    OK = "ok"
    CLIENT_LEFT = "client_left"
    BAD_REQUEST = "bad_request"
    OVERLOADED = "overloaded"
    ERROR = "error"
    CUT = "cut"  # it failed after its first token

    @classmethod
    def of_status(cls, status: int) -> "Outcome":
        """Return the outcome of a request that was answered with this HTTP status."""
        if status < 400:
            return cls.OK
        if status in (429, 503):
            return cls.OVERLOADED
        if status < 500:
            return cls.BAD_REQUEST
        return cls.ERROR


FAILED_OUTCOMES = (Outcome.ERROR, Outcome.CUT)


class MissCause(StrEnum):
    """Why a later turn computed far more than it added. docs/debugging.md explains each."""

    # The client changed the prompt.
    SYSTEM_CHANGED = auto()
    TOOLS_CHANGED = auto()
    MESSAGE_CHANGED = auto()
    OPTIONS_CHANGED = auto()
    # It did not.
    TEMPLATE = auto()
    EVICTED = auto()
    MOVED = auto()
    RESTARTED = auto()
    UNKNOWN = auto()


class RequestRecord(msgspec.Struct, omit_defaults=True):
    """One line of the access log. The proxy fills it in as the request goes, and users read its field names."""

    time: float
    request_id: str
    dialect: str
    outcome: Outcome
    status: int | None = None
    error: str | None = None  # only a code, because an engine's message can quote the prompt
    key: str | None = None  # the API key's name
    priority: str | None = None
    model: str | None = None
    session: str | None = None
    client_session: str | None = None  # a digest of the client's own session id, which its sub-agents may share
    client_parent: str | None = None  # the same of its parent's id, for a sub-agent that has an id of its own
    identified_by: str | None = None  # what named the session; set only for requests that generate
    reason: str | None = None  # why the request went to its worker
    worker: str | None = None
    prefill_worker: str | None = None  # set after a handoff
    engine_request_id: str | None = None  # the last leg's id, where that differs from `request_id`
    retries: int = 0
    slices: int = 0  # how many slices its prefill was cut into
    estimated_tokens: int | None = None
    predicted_cached_tokens: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    unreported_tokens: dict[str, int] | None = None  # `prompt` and `output` tokens charged to its key by estimate
    miss_cause: MissCause | None = None  # set, with the next three, if it computed far more than it added
    changed_message: int | None = None  # the first message that the client changed, counted from 1
    lost_tokens: int | None = None  # that were computed, though the turn before had them too
    lost_gpu_s: float | None = None  # the predicted time of computing those
    overhead_s: float | None = None
    queue_s: float | None = None
    ttft_s: float | None = None
    latency_s: float | None = None
    on_time: bool | None = None  # whether its first token met the target
    held_for: str | None = None  # what it was queued for longest
    time_s: dict[str, float] | None = None  # where its time went, part by part
    predicted_s: dict[str, float] | None = None  # what was predicted for those parts

    @property
    def tokens(self) -> dict[str, int]:
        """The `prompt` and `output` tokens used: the estimate that was charged, or else what the engine reported."""
        tokens = {}
        if self.prompt_tokens is not None:
            tokens["prompt"] = self.prompt_tokens
        if self.output_tokens is not None:
            tokens["output"] = self.output_tokens
        if self.unreported_tokens:
            tokens.update(self.unreported_tokens)
        return tokens

    @property
    def prompt_length(self) -> int:
        """The prompt's tokens, as the engine reported them or else as the router estimated them."""
        return self.prompt_tokens or self.estimated_tokens or 0

    @property
    def tpot_s(self) -> float | None:
        """The mean time for each token after the first, if a stream of two or more tokens completed."""
        if self.outcome is not Outcome.OK or self.ttft_s is None or self.latency_s is None:
            return None
        later_tokens = (self.output_tokens or 0) - 1
        if later_tokens < 1:
            return None
        return (self.latency_s - self.ttft_s) / later_tokens


def cached_at_home(record: RequestRecord, job: Job) -> int:
    """Return how many of the prompt's tokens the home had cached, as it reported or else as the router predicted."""
    cached: int | None
    if record.prefill_worker:
        cached = job.predicted_cached  # the home's own count would include what was handed off to it
    elif record.cached_tokens is None:
        cached = record.predicted_cached_tokens
    else:
        cached = record.cached_tokens
    return min(record.prompt_length, cached or 0)


def reused_tokens(record: RequestRecord, job: Job) -> int | None:
    """Return the cache hits that saved a prefill, if they are known. After a handoff, they are the prefill worker's."""
    return job.found_cached if record.prefill_worker else record.cached_tokens


def is_on_time(record: RequestRecord, job: Job) -> bool | None:
    """Return whether the first token came within the target for this prompt, or None if it was not timed."""
    if record.ttft_s is None:
        return None
    cached = cached_at_home(record, job)
    prefill_s = job.statistics.cost.prefill_s(record.prompt_length - cached, cached)
    return record.ttft_s <= job.settings.allowed_ttft_s(prefill_s)
