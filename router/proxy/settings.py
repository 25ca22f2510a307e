"""The parts of the configuration that the proxy reads."""

from typing import Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

MIB = 2**20
Priority = Literal["interactive", "batch"]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


def usable_key(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if not text or not text.isascii() or not text.isprintable():
        raise ValueError("a key must be printable ASCII, and not empty")
    return SecretStr(text)


class ApiKey(_Section):
    name: str = Field(min_length=1, description="Stands for the key in logs and metrics")
    key: SecretStr = Field(description="What the client sends, as a Bearer token or in `x-api-key`")
    priority: Priority = Field("interactive", description="`batch` uses what is idle, and yields first")
    max_concurrency: PositiveInt | None = Field(None, description="Most open requests with this key")
    gateway: bool = Field(False, description="Trust the `x-router-priority` header of requests with this key")

    _usable = field_validator("key")(usable_key)


class Limits(_Section):
    max_body_bytes: PositiveInt = Field(64 * MIB, description="Largest request body, after decompression too")
    max_json_depth: int = Field(128, ge=8, le=256, description="Most levels of arrays and objects in a body")
    max_json_values: PositiveInt = Field(4_000_000, description="Most values in a body, counted by `,`, `[` and `{`")
    max_open_requests: PositiveInt = Field(10_000, description="Most requests open at once")
    max_held_bytes: PositiveInt = Field(1024 * MIB, description="Most bytes of request bodies in memory at once")
    header_read_s: PositiveFloat = Field(75, description="Time for a connection to send a request's headers, or idle")
    body_read_s: PositiveFloat = Field(120, description="Time for a client to send its body")
    client_stall_s: PositiveFloat = Field(300, description="Time that a client may read nothing of its reply")

    @model_validator(mode="after")
    def _room_for_one_body(self) -> Self:
        if self.max_held_bytes < self.max_body_bytes:
            raise ValueError(f"max_held_bytes must be at least max_body_bytes ({self.max_body_bytes})")
        return self


class Failures(_Section):
    max_attempts: PositiveInt = Field(3, description="Most workers that one request reaches")
    eject_after: PositiveInt = Field(5, description="Different requests that fail in a row before a worker is ejected")
    probe_interval_s: PositiveFloat = Field(1, description="Time between looks at a worker's health and metrics")
    probe_timeout_s: PositiveFloat = Field(5, description="Time for a worker to answer a probe or take a connection")
    heartbeat_s: PositiveFloat = Field(15, description="Silence on a stream before a heartbeat")
    hang_s: PositiveFloat = Field(150, description="Time that a busy worker may show no progress, past its prefill")
    max_silence_s: PositiveFloat = Field(1800, description="Time that one request may hear nothing from its worker")
    handoff_grace_s: PositiveFloat = Field(20, description="Time that a prefill leg may run past thrice its prediction")
    bar_s: PositiveFloat = Field(60, description="Time without handoffs for a pair whose transfers keep failing")
    shutdown_delay_s: float = Field(0, ge=0, description="Time after SIGTERM in which new requests are still served")
    shutdown_grace_s: float = Field(120, ge=0, description="Time after that for open requests to finish")
