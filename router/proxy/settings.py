"""The parts of the configuration that the proxy reads."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, PositiveFloat, PositiveInt, SecretStr, model_validator
from yarl import URL

MIB = 2**20
Priority = Literal["interactive", "batch"]


def _usable_key(key: SecretStr) -> SecretStr:
    """Return a key without the spaces around it. Raises ValueError if it cannot be sent in a header."""
    text = key.get_secret_value().strip()
    if not text or not text.isascii() or not text.isprintable():
        raise ValueError("a key must be printable ASCII, and not empty")
    return SecretStr(text)


Secret = Annotated[SecretStr, AfterValidator(_usable_key)]


def browser_origin(text: str) -> str:
    """Return one of `cors_origins` as a browser spells it in the Origin header."""
    text = text.strip()
    if text == "*":
        return text
    url = URL(text)
    if not (url.scheme and url.raw_host) or "*" in text or url.path != "/":
        raise ValueError("expected `*`, or an origin with no path or wildcard, such as https://chat.example.com")
    return str(url.origin())


class ApiKey(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """An API key's name, and what its requests may do. The config adds its secret, and the keys file its hash."""

    name: str = Field(min_length=1, description="Identifies the key in logs and metrics")
    priority: Priority = Field(
        "interactive",
        description="`interactive` or `batch`. Batch work gets idle workers, and at least `batch_share` of GPU time",
    )
    weight: float = Field(
        1, ge=1e-6, le=1e6, description="The key's share of the GPUs under overload, relative to other keys"
    )
    on_overload: Literal["refuse", "wait"] = Field(
        "refuse",
        description="On a full fleet, `refuse` new sessions after 45 s, or let them `wait` up to `batch_max_wait_s`",
    )
    max_concurrency: PositiveInt | None = Field(None, description="Maximum open requests with this key")
    models: list[str] = Field(
        [], description="The only models that the key may use: served names, or patterns with `*`"
    )
    tokens_per_minute: PositiveInt | None = Field(
        None, description="Maximum prompt and output tokens a minute, including cached tokens"
    )
    cache_group: str | None = Field(
        None, min_length=1, description="Keys in one group share a prefix cache; by default each name has its own"
    )
    gateway: bool = Field(False, description="Trust the priority that requests with this key ask for")

    @property
    def cache_owner(self) -> str:
        """The name of the prefix cache that this key uses. A group and a key of the same name do not share one."""
        return f"group {self.cache_group}" if self.cache_group else f"key {self.name}"


class ConfiguredKey(ApiKey):
    """One of the config's `api_keys`."""

    key: Secret = Field(description="What the client sends, as a Bearer token or in `x-api-key`")


class Limits(BaseModel, extra="forbid", allow_inf_nan=False):
    """The `limits` section: how much of the router's memory and time clients may take."""

    max_body_bytes: PositiveInt = Field(
        64 * MIB, description="Maximum size of a request body, before and after decompression"
    )
    max_json_depth: int = Field(128, ge=8, le=256, description="Maximum nesting of arrays and objects in a body")
    max_json_values: PositiveInt = Field(
        4_000_000, description="Maximum JSON values in a body, estimated by counting `,`, `[` and `{`"
    )
    max_media_parts: PositiveInt = Field(10_000, description="Maximum images, audio clips and files in a prompt")
    max_parse_backlog_s: PositiveFloat = Field(
        5, description="A body gets 429 if its client's earlier bodies would take longer than this to parse"
    )
    max_open_requests: PositiveInt = Field(10_000, description="Maximum requests open at once")
    max_held_bytes: PositiveInt = Field(
        1024 * MIB, description="Maximum bytes of request bodies and unread replies in memory"
    )
    header_read_s: PositiveFloat = Field(
        75, description="Time that a connection may sit idle, or take to send a request's headers"
    )
    body_read_s: PositiveFloat = Field(120, description="Time for a client to send its body")
    client_stall_s: PositiveFloat = Field(
        300, description="Time after which a client that reads none of its reply is disconnected"
    )

    @model_validator(mode="after")
    def _check_room_for_one_body(self) -> Self:
        if self.max_held_bytes < self.max_body_bytes:
            raise ValueError(f"max_held_bytes must be at least max_body_bytes ({self.max_body_bytes})")
        return self
