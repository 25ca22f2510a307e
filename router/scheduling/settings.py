"""The part of the configuration that the scheduler reads."""

import json
import re
from collections import Counter
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AnyHttpUrl, BaseModel, BeforeValidator, Field, PositiveInt, model_validator
from pydantic_settings import NoDecode

from router.scheduling.cost.tuner import DEFAULT_TABLE, DEFAULT_WINDOW, BatchTuner

DEFAULT_POLICY = "aggregate"
UNSET = ""  # stands for a default that depends on other keys, until validation has chosen it
DEFAULT_BATCH_MAX_WAIT_S = 3600
TTFT_PREFILL_FACTOR = 2  # a first token may take this many times its ideal prefill, on top of `ttft_target_s`


class TunerSettings(BaseModel, extra="forbid"):
    """The `tuner` section, for the batch tuner."""

    window: PositiveInt = Field(
        DEFAULT_WINDOW, description="Number of recent requests whose lengths the batch tuner averages"
    )
    table: list[tuple[PositiveInt, PositiveInt]] = Field(
        list(DEFAULT_TABLE),
        description=(
            "Rows of `[limit, batch size]`, by rising limit. "
            "The tuner uses the first row whose limit exceeds the number of requests that fit in a worker's KV"
        ),
    )

    @model_validator(mode="after")
    def _check_table(self) -> Self:
        limits = [limit for limit, _ in self.table]
        if not limits or any(lower >= higher for lower, higher in pairwise(limits)):
            raise ValueError("the tuner's table needs a row or more, sorted by limit, with no limit repeated")
        return self

    def build(self) -> BatchTuner:
        """Return a new tuner with these settings."""
        return BatchTuner(self.window, self.table)


class KvPoolSettings(BaseModel, extra="forbid", frozen=True, coerce_numbers_to_str=True):
    """One entry of `kv_pool`."""

    tokens: PositiveInt | None = Field(
        None, description="The pool's size in tokens. An entry can also be just this number"
    )
    metrics_url: AnyHttpUrl | None = Field(
        None,
        description="Mooncake's `/metrics` or LMCache's `/status`, for size and health. An entry can be just this URL",
    )
    nodes: list[str] = Field(
        [], description="The `node` names of the workers that share this pool. Default: all that have no other pool"
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        """Accept a plain number for the pool's size, or a plain URL for its metrics."""
        if isinstance(value, int | float) and value is not True:
            return {"tokens": value}
        if not isinstance(value, str):
            return value
        if ":" in value:
            url = value.strip()
            return {"metrics_url": url if "://" in url else f"http://{url}"}
        digits = re.sub(r"[,_\s]", "", value)
        if not digits.isdecimal():
            raise ValueError("give the pool's size in tokens, as in 8000000, or the URL of its metrics")
        return {"tokens": digits}

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if not (self.tokens or self.metrics_url):
            raise ValueError("a pool needs `tokens`, or a `metrics_url` to read its size from")
        return self

    @property
    def name(self) -> str:
        """The pool's label in metrics, which no other pool has."""
        return "+".join(self.nodes) or "default"


def _as_list(value: Any) -> Any:
    """Return `kv_pool` as a list, whether it was given as none, one pool, a list, or JSON in a flag or variable."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ValueError(f"a list of pools must be JSON, and this is not: {error}") from None
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _check_pools(pools: list[KvPoolSettings]) -> list[KvPoolSettings]:
    """Check that each node is in one pool at most, and that each pool has a name of its own."""
    if sum(1 for pool in pools if not pool.nodes) > 1:
        raise ValueError("all pools but one must list their `nodes`")
    pools_by_node = Counter(node for pool in pools for node in set(pool.nodes))
    for node, count in pools_by_node.items():
        if count > 1:
            raise ValueError(f"node {node!r} is in two pools")
    if len({pool.name for pool in pools}) < len(pools):
        raise ValueError("two pools would have one name in the metrics; list the `nodes` of each")
    return pools


KvPools = Annotated[list[KvPoolSettings], NoDecode, BeforeValidator(_as_list), AfterValidator(_check_pools)]


class ModelSettings(BaseModel, extra="forbid", allow_inf_nan=False):
    """One entry of `models`. Each key that is set replaces the router's, for one model and its adapters."""

    profile: str | None = Field(None, description="Overrides `profile` for this model and its LoRA adapters")
    policy: str | None = Field(None, description="Overrides `policy` for this model")
    heavy_threshold: PositiveInt | None = Field(None, description="Overrides `heavy_threshold` for this model")
    ttft_target_s: float | None = Field(None, ge=0, description="Overrides `ttft_target_s` for this model")
    tpot_target_s: float | None = Field(None, ge=0, description="Overrides `tpot_target_s` for this model")
    max_wait_s: float | None = Field(None, ge=0, description="Overrides `max_wait_s` for this model")
    max_queue: int | None = Field(None, ge=0, description="Overrides `max_queue` for this model")
    max_active: PositiveInt | Literal["auto"] | None = Field(None, description="Overrides `max_active` for this model")
    admission: bool | None = Field(None, description="Overrides `admission` for this model")


class SchedulerSettings(BaseModel, extra="forbid", allow_inf_nan=False):
    """The config keys that the scheduler reads. The router's `Config` extends this, and the simulator uses it alone."""

    policy: str = Field(DEFAULT_POLICY, description="`aggregate`, `threshold`, `sticky` or `round-robin`")
    slice_s: float = Field(
        1.2, ge=0, description="Target duration of one slice of a long prefill, under `aggregate`; 0 turns slices off"
    )
    heavy_threshold: PositiveInt = Field(
        20_000, description="A request with at least this many uncached tokens is heavy, and may be handed off"
    )
    handoff: str = Field(
        UNSET,
        validate_default=False,
        description="How a handoff moves KV: `nixl`, `mooncake` or `store`. Default: `store` with a pool, else `nixl`",
    )
    kv_pool: KvPools = Field([], description="The KV pool that workers share, or a list of them")
    block_size: PositiveInt = Field(512, description="Tokens in a block of the router's cache index")
    max_wait_s: float = Field(
        120, ge=0, description="Longest wait in the router for a worker or for the next slice; 0 turns queueing off"
    )
    admission: bool | None = Field(
        None, description="Make new sessions wait when the fleet is full. Default: on under `aggregate` only"
    )
    batch_share: float = Field(0.1, ge=0, le=1, description="Share of GPU time that batch work is guaranteed")
    batch_max_wait_s: float | None = Field(
        DEFAULT_BATCH_MAX_WAIT_S, ge=0, description="Longest wait for batch work, and for keys with `on_overload: wait`"
    )
    ttft_target_s: float = Field(2, ge=0, description="A first token is late after this plus twice its prefill time")
    tpot_target_s: float = Field(0.03, ge=0, description="A reply is late if its mean time per token is over this")
    max_queue: int = Field(1024, ge=0, description="Maximum requests that wait for a worker, for each model")
    max_active: PositiveInt | Literal["auto"] | None = Field(
        None, description="Maximum open requests on one worker; `auto` uses the batch tuner's batch size"
    )
    max_sessions: PositiveInt = Field(10_000, description="Maximum sessions that the router remembers")
    session_ttl_s: float = Field(3600, gt=0, description="How long an idle session is remembered")
    drain_moves_per_s: float = Field(0.2, gt=0, description="Sessions moved off a draining worker each second")
    warmup_s: float = Field(
        30, ge=0, description="Time over which a recovered worker returns to its full share of requests"
    )
    tuner: TunerSettings = TunerSettings()
    models: dict[str, ModelSettings] = {}

    @model_validator(mode="after")
    def _choose_default_handoff(self) -> Self:
        if self.handoff == UNSET:
            self.handoff = "store" if self.kv_pool else "nixl"
        return self

    @property
    def batch_wait_limit_s(self) -> float:
        """The longest that batch work, or a key with `on_overload: wait`, waits. A config may give null for it."""
        return DEFAULT_BATCH_MAX_WAIT_S if self.batch_max_wait_s is None else self.batch_max_wait_s

    @property
    def admits_sessions(self) -> bool:
        """Whether admission is on, so that a new session starts only while there is room."""
        if self.admission is None:
            return self.policy == DEFAULT_POLICY
        return self.admission

    @property
    def paces_prefills(self) -> bool:
        """Whether prefills take turns on each worker. The plain policies send every request at once."""
        return self.policy == DEFAULT_POLICY and self.max_wait_s > 0

    def for_model(self, model: str) -> ModelSettings:
        """Return a model's entry in `models`, or an empty one."""
        return self.models.get(model) or ModelSettings()

    def with_model(self, model: str) -> Self:
        """Return these settings with a model's own in their place."""
        overrides = self.for_model(model).model_dump(exclude_none=True, exclude={"profile"})
        return self.model_copy(update=overrides) if overrides else self

    def pool_of(self, node: str | None) -> KvPoolSettings | None:
        """Return the pool that lists this node, or else the one that lists no nodes, if there is one."""
        for pool in self.kv_pool:
            if node in pool.nodes:
                return pool
        return next((pool for pool in self.kv_pool if not pool.nodes), None)

    def allowed_ttft_s(self, ideal_prefill_s: float) -> float:
        """Return the longest time to first token that is still on time."""
        return self.ttft_target_s + TTFT_PREFILL_FACTOR * ideal_prefill_s
