"""The record of one request. Live and simulated runs keep the same record, and every figure derives from it."""

import msgspec

UNSENT = "not sent"  # how the error begins for a turn whose session had given up
CUT_OFF = "it was still open when the run ended"


class Record(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """What happened to one request: a line of records.jsonl.

    Times are the trace's seconds since the run began, whatever the clock's speed. None means unknown, never zero.
    """

    session: str
    turn: int  # from 0
    due_s: float
    sent_s: float
    first_token_s: float | None = None
    end_s: float
    longest_stall_s: float | None = None  # between two tokens of the reply
    slices: tuple[tuple[float, float], ...] = ()  # each slice's start and end. Only the simulator knows them
    input_tokens: int
    output_tokens: int
    cached_tokens: int | None = None
    ideal_cached_tokens: int = 0
    ideal_prefill_s: float
    ideal_latency_s: float
    worker: str | None = None
    prefill_worker: str | None = None  # only after a handoff
    reason: str | None = None  # why the router chose that worker
    error: str | None = None
    retries: int = 0  # after a refusal
    refused: bool = False  # its last attempt was refused, or it was never sent because an earlier turn was

    @property
    def unsent(self) -> bool:
        return self.error is not None and self.error.startswith(UNSENT)

    @property
    def ttft_s(self) -> float | None:
        """The time to the first token, counted from when the request was due."""
        return None if self.first_token_s is None else self.first_token_s - self.due_s

    @property
    def tpot_s(self) -> float | None:
        """The mean time for each output token after the first."""
        if self.first_token_s is None or self.output_tokens < 2:
            return None
        return (self.end_s - self.first_token_s) / (self.output_tokens - 1)

    @property
    def latency_s(self) -> float:
        return self.end_s - self.due_s

    @property
    def hit_tokens(self) -> int | None:
        """The prompt tokens that no worker computed again."""
        if self.cached_tokens is None or self.prefill_worker is None:
            return self.cached_tokens
        # After a handoff some engines count the transferred tokens as cached.
        return min(self.cached_tokens, self.ideal_cached_tokens)

    @property
    def likely_hit_tokens(self) -> int:
        """`hit_tokens`, or the ideal worker's hits if the server did not report its own."""
        return self.ideal_cached_tokens if self.hit_tokens is None else self.hit_tokens
