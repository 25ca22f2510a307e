"""How a simulated worker was started. The defaults are an engine that is set up rightly."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from router.inputs import InputError, validated

DEFAULT_MODEL = "Qwen/Qwen3-Coder-30B-A3B-Instruct"
VERSIONS = {"vllm": "0.35.0", "sglang": "1.0.1", "plain": ""}


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    engine: Literal["vllm", "sglang", "plain"] = "vllm"
    version: str | None = None
    model: str = Field(DEFAULT_MODEL, min_length=1)
    loras: tuple[str, ...] = ()
    context: int | None = Field(None, gt=1)  # the profile's, unless given
    profile: str | None = None  # its own, where it is not the fleet's
    slowdown: float = Field(1, gt=0, le=1e6)
    ranks: int = Field(1, ge=1, le=64)
    node: str = ""
    api_key: str | None = None
    handoff: Literal["nixl", "mooncake", "store", "none"] | None = None
    pool: Literal["mooncake", "lmcache"] | None = None  # what kind the fleet's is, if the worker uses it
    load_failure: Literal["recompute", "fail"] = "recompute"
    lease_s: float | None = Field(None, gt=0)
    prefix_caching: bool = True
    usage_details: bool = True
    reasoning_parser: bool = True
    hoist_system: bool = False
    priority_scheduling: bool = False
    response_store: bool = False
    kv_events: Literal["map", "array"] | None = None

    @field_validator("loras", mode="before")
    @classmethod
    def _split(cls, names: object) -> object:
        return [name.strip() for name in names.split(",") if name.strip()] if isinstance(names, str) else names

    @field_validator("engine", "handoff", "pool", "load_failure", "kv_events", mode="before")
    @classmethod
    def _lower(cls, word: object) -> object:
        return word.lower() if isinstance(word, str) else word

    @property
    def connector(self) -> str:
        default = "store" if self.pool else {"vllm": "nixl", "sglang": "store", "plain": "none"}[self.engine]
        return self.handoff or default

    @property
    def pool_kind(self) -> str | None:
        return self.pool or ("mooncake" if self.connector == "store" else None)

    @property
    def engine_version(self) -> str:
        return self.version or VERSIONS[self.engine]

    def changed(self, **changes: Any) -> "Settings":
        with validated(Settings, "worker settings"):
            settings = Settings.model_validate(self.model_dump() | changes)
        if settings.engine != "vllm" and settings.connector in ("nixl", "mooncake"):
            raise InputError(
                f"only vLLM has the {settings.connector} handoff; use store or none with {settings.engine}"
            )
        return settings
