"""How a simulated worker is started."""

import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from router.inputs import InputError, validated

DEFAULT_MODEL = "Qwen/Qwen3-Coder-30B-A3B-Instruct"
_DEFAULT_VERSIONS = {"vllm": "0.35.0", "sglang": "1.0.1", "plain": ""}
_DEFAULT_CONNECTORS = {"vllm": "nixl", "sglang": "store", "plain": "none"}


class WorkerSettings(BaseModel):
    """A worker's flags. The defaults are a correctly configured engine. `loadgen fleet --help` lists them."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    engine: Literal["vllm", "sglang", "plain"] = Field("vllm", description="`plain` has only the OpenAI routes")
    version: str | None = Field(None, description="Workers whose versions differ cannot transfer KV")
    model: str = Field(DEFAULT_MODEL, min_length=1, description="The model name that the worker serves")
    loras: tuple[str, ...] = Field((), description="Adapter names, separated by commas; each has its own KV blocks")
    context: int | None = Field(None, gt=1, description="Most tokens in a prompt and its reply; default: the profile's")
    profile: str | None = Field(None, description="The worker's profile, where it differs from the fleet's")
    slowdown: float = Field(1, gt=0, le=1e6, description="How many times as long the worker's steps take")
    ranks: int = Field(1, ge=1, le=64, description="Data-parallel ranks behind the port, each with a cache")
    node: str = Field("", description="Transfers between nodes have the profile's `cross_node_bytes_per_s`")
    api_key: str | None = Field(None, description="The Bearer key that clients need")
    handoff: Literal["nixl", "mooncake", "store", "none"] | None = Field(None, description="As `--handoff`")
    pool: Literal["mooncake", "lmcache"] | None = Field(None, description="`mooncake` or `lmcache`: the pool's kind")
    load_failure: Literal["recompute", "fail"] = Field("recompute", description="`recompute` or `fail` for lost KV")
    lease_s: float | None = Field(None, gt=0, description="How long a prefill leg pins its blocks; default: 30 or 480")
    prefix_caching: bool = Field(True, description="Whether the worker caches prompts")
    usage_details: bool = Field(True, description="Whether `usage` has `cached_tokens`")
    scale_out: bool = Field(True, description="Without it, vLLM refuses `PATH/render` and `/inference/v1/generate`")
    reasoning_parser: bool = Field(True, description="Without one, `thinking` is refused as by the real engine")
    hoist_system: bool = Field(False, description="Late system messages move to the front, which defeats the cache")
    system_first: bool = Field(False, description="The chat template takes a system message only at the start")
    priority_scheduling: bool = Field(False, description="Waiting requests start by their priority")
    response_store: bool = Field(False, description="Store responses, for `previous_response_id` and `background`")
    kv_events: Literal["map", "array"] | None = Field(None, description="`map`, or `array` as old engines send them")

    @field_validator("loras", mode="before")
    @classmethod
    def _split_names(cls, names: object) -> object:
        if not isinstance(names, str):
            return names
        return [name.strip() for name in names.split(",") if name.strip()]

    @field_validator("engine", "handoff", "pool", "load_failure", "kv_events", mode="before")
    @classmethod
    def _lower_case(cls, word: object) -> object:
        return word.lower() if isinstance(word, str) else word

    @property
    def connector(self) -> str:
        """The handoff in force: the given one, or else the default for this pool and engine."""
        if self.handoff:
            return self.handoff
        return "store" if self.pool else _DEFAULT_CONNECTORS[self.engine]

    @property
    def pool_kind(self) -> str | None:
        """The kind of pool that the worker uses, if any. The `store` handoff needs one, by default Mooncake."""
        if self.pool:
            return self.pool
        return "mooncake" if self.connector == "store" else None

    @property
    def engine_version(self) -> str:
        return self.version or _DEFAULT_VERSIONS[self.engine]

    def predates(self, *release: int) -> bool:
        """Return whether the engine is older than a release, as in `predates(0, 35)`."""
        numbers = tuple(int(number) for number in re.findall(r"\d+", self.engine_version))
        return numbers < release

    def changed(self, **changes: Any) -> "WorkerSettings":
        """Return a copy with some fields changed. Raise `InputError` if the result is not valid."""
        with validated(WorkerSettings, "worker settings"):
            settings = WorkerSettings.model_validate(self.model_dump() | changes)
        if settings.engine != "vllm" and settings.connector in ("nixl", "mooncake"):
            raise InputError(
                f"only vLLM has the {settings.connector} handoff; use store or none with {settings.engine}"
            )
        return settings
