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
    ttft_target_s: float = Field(2, ge=0, description="A first token is late after this plus twice its prefill time")
    max_queue: int = Field(1024, ge=0, description="Most requests held at once for one model")
    max_active: PositiveInt | Literal["auto"] | None = Field(
        None, description="Most requests on one worker at once; `auto` follows the batch tuner"
    )
    max_sessions: PositiveInt = Field(10_000, description="Most sessions remembered")
    session_ttl_s: float = Field(3600, gt=0, description="How long an idle session is remembered")
    drain_moves_per_s: float = Field(0.2, gt=0, description="Sessions that leave a draining worker each second")
    warmup_s: float = Field(30, ge=0, description="Time over which a returning worker's share of requests grows")
    tuner: TunerSettings = TunerSettings()

    def allowed_ttft_s(self, least_prefill_s: float) -> float:
        """The rule for "on time"."""
        return self.ttft_target_s + 2 * least_prefill_s
