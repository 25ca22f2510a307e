"""The part of the configuration that the scheduler reads."""

from itertools import pairwise
from typing import Literal, Self

from pydantic import BaseModel, Field, PositiveInt, model_validator

from router.core.cost.tuner import DEFAULT_TABLE, DEFAULT_WINDOW, BatchTuner


class TunerSettings(BaseModel, extra="forbid"):
    window: PositiveInt = Field(DEFAULT_WINDOW, description="Requests in the moving means of input and output length")
    table: list[tuple[PositiveInt, PositiveInt]] = Field(
        list(DEFAULT_TABLE),
        description="Rising `[limit, batch size]` rows; a capacity takes the first that it is under",
    )

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if not self.table or any(low[0] >= high[0] for low, high in pairwise(self.table)):
            raise ValueError("the tuner's table needs a row or more, sorted by limit, with no limit repeated")
        return self

    def build(self) -> BatchTuner:
        return BatchTuner(self.window, self.table)


class SchedulerSettings(BaseModel, extra="forbid", allow_inf_nan=False):
    heavy_threshold: PositiveInt = Field(20_000, description="New tokens that make a prefill heavy")
    block_size: PositiveInt = Field(512, description="Tokens in a block of the prefix index")
    max_wait_s: float = Field(120, ge=0, description="Longest that a request is held in the router; 0 never holds")
    admission: bool | None = Field(None, description="Admit only the sessions that fit; default: under `aggregate`")
    batch_share: float = Field(0.1, ge=0, le=1, description="Share of GPU time that batch work is guaranteed")
    batch_max_wait_s: float | None = Field(
        None,
        ge=0,
        description="Longest that batch work or a waiting key waits; default: `max_wait_s` if set, else 3600",
    )
    ttft_target_s: float = Field(2, ge=0, description="A first token is late after this plus twice its prefill time")
    tpot_target_s: float = Field(0.03, ge=0, description="A reply is late if its mean time for a token is over this")
    max_queue: int = Field(1024, ge=0, description="Most requests held at once for one model")
    max_active: PositiveInt | Literal["auto"] | None = Field(
        None, description="Most requests on one worker at once; `auto` follows the batch tuner"
    )
    max_sessions: PositiveInt = Field(10_000, description="Most sessions remembered")
    session_ttl_s: float = Field(3600, gt=0, description="How long an idle session is remembered")
    drain_moves_per_s: float = Field(0.2, gt=0, description="Sessions that leave a draining worker each second")
    warmup_s: float = Field(30, ge=0, description="Time over which a returning worker's share of requests grows")
    tuner: TunerSettings = TunerSettings()

    @property
    def patience_s(self) -> float:
        if self.batch_max_wait_s is not None:
            return self.batch_max_wait_s
        return self.max_wait_s if self.admission is False or "max_wait_s" in self.model_fields_set else 3600

    @property
    def guaranteed_share(self) -> float:
        return 0 if self.admission is False and "batch_share" not in self.model_fields_set else self.batch_share

    def allowed_ttft_s(self, least_prefill_s: float) -> float:
        """The rule for "on time"."""
        return self.ttft_target_s + 2 * least_prefill_s
