"""The base class of the engine adapters: every point at which engines differ, each with its default."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import msgspec

from router.engines.client import EngineClient, Unhealthy
from router.engines.endpoint import Endpoint
from router.engines.identity import Engine
from router.engines.metrics import EngineMetrics
from router.engines.token_ids import RawFields, TokenizingCall
from router.protocols import Body, Dialect, Edits


@dataclass(frozen=True)
class ServerFlags:
    """What the router must know of the flags that one server was started with."""

    known: bool = False  # False until the server has told them; the other fields are then defaults
    interactive_priority: int = 0  # puts a request ahead of those with no priority; 0 if no value does
    cannot_think: bool = False  # it refuses Anthropic's `thinking` field, which Claude Code always sends
    moves_late_system: bool = False  # it moves late system messages to the front of the prompt (late_system.py)
    dialects_reporting_hits: tuple[str, ...] = ()  # in these, a reply with no count of cached tokens means zero

    def after_restart(self) -> "ServerFlags":
        """Return the flags to assume until a restarted server has told its new ones."""
        return ServerFlags(cannot_think=self.cannot_think, moves_late_system=self.moves_late_system)


class Marks(NamedTuple):
    """Headers and body edits that tell an engine something about a request, such as its priority."""

    headers: Mapping[str, str]
    edits: Edits


NO_MARKS = Marks({}, {})


class EventConfig(NamedTuple):
    """How a worker publishes its KV events."""

    settings: dict[str, Any]  # with the keys of the engine's --kv-events-config
    port_offset: int  # what this worker's rank adds to the ports in `settings`


@dataclass(frozen=True)
class CheckAdvice:
    """What `router check` tells an operator to change in an engine. None where the engine has no such setting."""

    enable_prefix_cache: str
    enable_metrics: str | None = None
    report_cached_tokens: str | None = None
    enable_tool_calls: str | None = None
    enable_thinking: str | None = None
    enable_tokenizing: str | None = None
    make_token_ids_stable: str | None = None
    slicing_limit: str | None = None  # which requests can never be sliced, and why


class _Version(msgspec.Struct):
    version: str


class EngineAdapter:
    """All that the router knows about one kind of engine.

    An adapter keeps no state, and one instance serves every worker of its kind. A subclass overrides only what differs
    from the defaults here, which send a request on unchanged and expect nothing beyond OpenAI's API.
    """

    engine: ClassVar[Engine]
    title: ClassVar[str]  # the engine's name in messages
    advice: ClassVar[CheckAdvice]

    # Probes

    health_path: ClassVar[str] = "/health"
    version_path: ClassVar[str | None] = None  # a JSON page with a `version` field
    has_metrics: ClassVar[bool] = False

    info_pages: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """The engine's pages about itself that clients may read through the router, each with the paths to try for it.

    Never add a page that shows the engine's keys, as `/server_info` does.
    """

    async def check_health(self, client: EngineClient, endpoint: Endpoint) -> None:
        """Raise Unhealthy if the worker says that it is not ready. The check is cheap, and a hung engine passes it."""
        status, _ = await client.call(endpoint.url + self.health_path)
        if status not in (200, 404):  # an older version may lack the route
            raise Unhealthy(f"{self.health_path} answered {status}")

    async def read_version(self, client: EngineClient, endpoint: Endpoint) -> str | None:
        """Return the engine's version, or None if it does not say."""
        if self.version_path is None:
            return None
        try:
            page = await client.get_page(endpoint, self.version_path)
            return msgspec.json.decode(page, type=_Version).version
        except (Unhealthy, msgspec.DecodeError):
            return None

    async def read_metrics(self, client: EngineClient, endpoint: Endpoint) -> EngineMetrics:
        """Return the worker's load and counters. They are all None if its `/metrics` is missing or unreadable."""
        if not self.has_metrics:
            return EngineMetrics()
        try:
            page = await client.get_page(endpoint, "/metrics")
            return self.parse_metrics(page.decode(), endpoint.rank)
        except (Unhealthy, ValueError):
            return EngineMetrics()

    def parse_metrics(self, text: str, rank: int | None = None) -> EngineMetrics:
        """Return the figures on a `/metrics` page, for one data-parallel rank or for all. Raises ValueError."""
        return EngineMetrics()

    async def read_write_counters(self, client: EngineClient, endpoint: Endpoint) -> EngineMetrics:
        """Return at least `requests`, `computed_tokens` and `written_tokens`, at the least cost to the engine."""
        return await self.read_metrics(client, endpoint)

    flags_change_prompts: ClassVar[bool] = False
    """Whether `request_edits` changes a prompt by the flags. If so, they are read before a worker takes requests."""

    async def read_flags(self, client: EngineClient, endpoint: Endpoint, model: str) -> ServerFlags:
        """Return the flags that the server of this model was started with. A busy engine may take a step to answer.

        Raises Unhealthy if it cannot say yet.
        """
        return ServerFlags()

    # Requests

    shortens_replies: ClassVar[bool] = True
    """Whether the engine cuts a reply short to fit its context. If not, it refuses the request."""

    cancels_by_request_id: ClassVar[bool] = False
    """Whether a body's `rid` names the request, and an abort stops every request whose `rid` starts with that name."""

    may_have_abort_route: ClassVar[bool] = True
    """Whether to pass `/abort_request` on to the engine."""

    crashes_on_bad_token_ids: ClassVar[bool] = False
    """Whether a token id outside the vocabulary kills the engine, so that the router must check ids first."""

    async def read_vocabulary_size(self, client: EngineClient, endpoint: Endpoint) -> float:
        """Return the number of token ids that the model has, or infinity if the engine does not say."""
        return math.inf

    def usable_context(self, listed_context: int | None, kv_tokens: int | None) -> int | None:
        """Return the length of the longest request that a worker accepts, in tokens."""
        return listed_context

    def request_edits(self, dialect: Dialect, body: Body, endpoint: Endpoint, flags: ServerFlags) -> Edits:
        """Return the changes that a client's body needs for this engine: a new value, or `REMOVE`, for each field.

        They apply to every call that is made from that body: the request itself, a prefill leg, and tokenizing.
        A leg's own edits win over them. The scheduler never sees them: it plans from the client's body.
        """
        return {}

    def priority_marks(self, dialect: Dialect, is_batch: bool, own_fields: Container[str], flags: ServerFlags) -> Marks:
        """Return the marks that make batch work yield to interactive work.

        `own_fields` are the fields of the body that its client was allowed to set. Batch work may not choose its own
        priority. An engine that runs without priority scheduling ignores the marks.
        """
        return NO_MARKS

    # Slices (see slicing.py)

    sliceable_paths: ClassVar[tuple[str, ...]] = ()
    """The routes whose requests can be prefilled in slices."""

    native_generate_path: ClassVar[str | None] = None
    """The engine's own route for token ids, which works even on a server with no tokenizer."""

    optional_paths: ClassVar[tuple[str, ...]] = ()
    """The routes that a healthy server may have switched off."""

    token_id_fields: ClassVar[Mapping[str, str]] = {}
    """The field that takes a prompt as token ids, by route."""

    slice_fields: ClassVar[tuple[str, ...]] = ()
    """What a slice copies from its request: all that chooses the weights, the cache and the place in the queue."""

    def tokenizing_calls(self, path: str, fields: RawFields) -> Iterator[TokenizingCall]:
        """Yield the calls that give the token ids of a request. The next one is tried if a route is switched off."""
        yield from ()

    # KV events (see event_source.py and events.py)

    event_config_path: ClassVar[str | None] = None
    """The JSON page that says where the engine publishes its KV events."""

    publishes_events_only_after_steps: ClassVar[bool] = False
    """Whether an idle engine keeps its events back, so that only a request brings news of a reset of its cache."""

    may_report_pool_as_host_memory: ClassVar[bool] = False
    """Whether an event about host memory may really be about a shared pool."""

    def event_config(self, page: Any, rank: int | None) -> EventConfig:
        """Return a rank's part of the page at `event_config_path`. May raise anything for a page of another shape."""
        raise NotImplementedError

    def session_marks(self, tag: str, own_fields: Container[str]) -> Marks:
        """Return the marks that make the engine put `tag` on the KV events of a request whose body has `own_fields`.

        A client's own session is left alone: an engine may keep state under it, and refuse a body with both fields.
        """
        if "session_id" in own_fields or "session_params" in own_fields:
            return NO_MARKS
        return Marks({}, {"session_id": tag})

    # KV transfers (see handoffs/)

    hands_off_only_through_store: ClassVar[bool] = False
    """Whether the engine can take another worker's KV from a shared store, and in no other way."""

    counts_only_successful_loads: ClassVar[bool] = False
    """Whether `received_tokens` proves that KV arrived. If not, the tokens of a failed load may be counted too."""

    least_trial_tokens: ClassVar[int] = 256
    """The shortest prompt with which `router check` can try the engine's cache and its handoffs."""
