"""A worker's address, as an operator writes it in the config."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, field_validator, model_validator
from yarl import URL

RANK_HEADER = "X-Data-Parallel-Rank"
MAX_TEXT_LENGTH = 1000

_API_PATH = re.compile(r"/v1(/(chat/completions|completions|responses|messages|models))?$")
"""What is cut off the end of an address. People give the host, the SDKs' base URL or a whole route."""


def _check_printable(text: str) -> str:
    """Return the text if it is fit for logs, metric labels and the state file. Raises ValueError."""
    if len(text) > MAX_TEXT_LENGTH or not text.isprintable():
        raise ValueError(f"expected at most {MAX_TEXT_LENGTH:,} printable characters")
    return text


Name = Annotated[str, AfterValidator(_check_printable)]
Port = Annotated[int, Field(gt=0, lt=65536)]


class Endpoint(BaseModel, extra="forbid", frozen=True, coerce_numbers_to_str=True):
    """One worker: an engine's address, and which of its data-parallel ranks is meant."""

    url: str = Field(description="The engine's address. An entry can also be just this URL")
    rank: int | None = Field(
        None, ge=0, lt=65536, description="Use only this data-parallel rank. By default, every rank becomes a worker"
    )
    node: Name | None = Field(None, description="A name for the worker's machine, so that handoffs can stay within it")
    profile: Name | None = Field(None, description="The worker's own profile, if its GPUs differ from the rest")
    bootstrap_url: str | None = Field(None, description="An aggregator's Mooncake bootstrap server; default port 8998")
    event_port: Port | None = Field(
        None, description="Port of the engine's KV events, if the engine does not report it. Rank r uses this port + r"
    )
    replay_port: Port | None = Field(
        None, description="Port on which the engine replays missed KV events; goes with `event_port`"
    )

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: Any) -> Any:
        """Accept a plain URL in place of the whole entry."""
        return {"url": value} if isinstance(value, str) else value

    @field_validator("url", "bootstrap_url")
    @classmethod
    def _normalize_url(cls, text: str | None) -> str | None:
        """Return an address with its scheme, and with no API path or closing slash. Raises ValueError."""
        if text is None:
            return None
        text = _check_printable(text.strip())
        if re.fullmatch(r":?\d{1,5}", text):
            raise ValueError(f"a port alone is no address; give the host too, as in 127.0.0.1:{text.lstrip(':')}")
        url = URL(text if "://" in text else f"http://{text}")
        has_extras = url.user or url.password or url.query or url.fragment
        if url.scheme not in ("http", "https") or not url.host or has_extras:
            raise ValueError("expected an address such as http://10.0.0.1:8000, with no password or query")
        url.host.encode("idna")  # raises for a name that could never be looked up
        return _API_PATH.sub("", str(url).rstrip("/"))

    @property
    def id(self) -> str:
        """The worker's name in logs, metrics and the admin API."""
        return self.url if self.rank is None else f"{self.url}#{self.rank}"

    @property
    def headers(self) -> dict[str, str]:
        """The headers that direct a request to this worker's rank."""
        return {} if self.rank is None else {RANK_HEADER: str(self.rank)}
