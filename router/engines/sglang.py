"""The adapter for SGLang. base.py says what each member means."""

import math
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import msgspec

from router.engines.base import NO_MARKS, CheckAdvice, EngineAdapter, EventConfig, Marks, ServerFlags
from router.engines.client import BUSY_STATUSES, EngineClient, Unhealthy
from router.engines.endpoint import Endpoint
from router.engines.identity import Engine
from router.engines.metrics import EngineMetrics, MetricsPage, as_size
from router.engines.token_ids import RawFields, TokenizingCall, single_prompt
from router.protocols import CHAT_PATH, COMPLETIONS_PATH, REMOVE, Body, Dialect, Edits, is_billing_block

GENERATE_PATH = "/generate"
LOADS_PATH = "/v1/loads"  # always on, and answered at once
SERVER_INFO_PATH = "/server_info"  # answered only when the scheduler has ended its step

_NOT_FOR_TOKENIZE = ("stream", "stream_options", "prompt", "add_generation_prompt")
"""`/tokenize` refuses to stream, and acts on the last two fields, which the chat route ignores."""

METRIC_NAMES = (  # only these lines of `/metrics` are parsed
    "sglang:backuped_tokens_total",
    "sglang:cached_tokens_total",
    "sglang:generation_tokens_total",
    "sglang:hicache_host_total_tokens",
    "sglang:max_total_num_tokens",
    "sglang:num_queue_reqs",
    "sglang:num_running_reqs",
    "sglang:page_size",
    "sglang:prefetched_tokens_total",
    "sglang:prompt_tokens_total",
    "sglang:realtime_tokens_total",
    "sglang:token_usage",
)
_FILED_UNDER_FIRST_RANK = ("sglang:prefetched_tokens_total", "sglang:backuped_tokens_total")
"""These are filed under rank 0 whichever data-parallel rank did the work, unless attention is data-parallel too."""

_TOKEN_COUNTERS = ("computed_tokens", "hit_tokens", "host_hit_tokens", "pool_hit_tokens", "received_tokens")
_VALID_ID_RANGE = re.compile(rb"valid range is \[0, (\d{1,12})\)")


class SglangAdapter(EngineAdapter):
    """SGLang's HTTP server."""

    engine = Engine.SGLANG
    title = "SGLang"
    advice = CheckAdvice(
        enable_prefix_cache="Start it without --disable-radix-cache.",
        enable_metrics="Start it with --enable-metrics.",
        report_cached_tokens="Start it with --enable-cache-report.",
        enable_tool_calls="For agents, start it with the model's --tool-call-parser.",
        enable_tokenizing="Use SGLang 1.0 or later, without --skip-tokenizer-init, and let the router reach /tokenize.",
        make_token_ids_stable="Give it a --chat-template that prints no time or random text.",
        slicing_limit="SGLang cannot tokenize messages or responses, so those go in one piece",
    )

    # Probes

    health_path = "/ready"  # its `/health` would generate a token, and take a second
    version_path = LOADS_PATH
    has_metrics = True
    info_pages: ClassVar[Mapping[str, tuple[str, ...]]] = {  # versions differ in which name they have
        "/get_model_info": ("/get_model_info", "/model_info"),
        "/model_info": ("/model_info", "/get_model_info"),
    }

    async def read_metrics(self, client: EngineClient, endpoint: Endpoint) -> EngineMetrics:
        metrics = await super().read_metrics(client, endpoint)
        metrics_are_on = metrics.requests is not None or metrics.kv_tokens
        if metrics_are_on:  # a counter appears only with its first count
            zeros: dict[str, Any] = {name: 0 for name in _TOKEN_COUNTERS if getattr(metrics, name) is None}
            metrics = replace(metrics, **zeros)
        return await _add_loads(client, endpoint, metrics)

    def parse_metrics(self, text: str, rank: int | None = None) -> EngineMetrics:
        page = MetricsPage(text, METRIC_NAMES, rank, of_any_rank=_FILED_UNDER_FIRST_RANK)
        prompt_tokens = page.total("sglang:prompt_tokens_total")
        hit_tokens = page.total("sglang:cached_tokens_total")  # from every tier, a store included
        return EngineMetrics(
            ranks=page.ranks,
            started_at=page.started_at,
            requests=page.sum_of_gauges("sglang:num_running_reqs", "sglang:num_queue_reqs"),
            kv_usage=page.gauge("sglang:token_usage"),
            kv_tokens=as_size(page.gauge("sglang:max_total_num_tokens")),
            host_kv_tokens=as_size(page.gauge("sglang:hicache_host_total_tokens")),
            block_size=as_size(page.gauge("sglang:page_size")),
            progress=page.total(
                "sglang:prompt_tokens_total", "sglang:generation_tokens_total", "sglang:realtime_tokens_total"
            ),
            computed_tokens=None if prompt_tokens is None else prompt_tokens - (hit_tokens or 0),
            hit_tokens=hit_tokens,
            host_hit_tokens=page.total("sglang:cached_tokens_total", cache_source="host"),
            pool_hit_tokens=page.total("sglang:cached_tokens_total", cache_source="storage"),
            # Each tensor-parallel rank counts the same tokens in these two.
            received_tokens=page.total("sglang:prefetched_tokens_total", tp_rank="0"),
            written_tokens=page.total("sglang:backuped_tokens_total", tp_rank="0"),
        )

    async def read_write_counters(self, client: EngineClient, endpoint: Endpoint) -> EngineMetrics:
        return await _add_loads(client, endpoint, EngineMetrics())

    async def read_flags(self, client: EngineClient, endpoint: Endpoint, model: str) -> ServerFlags:
        status, page = await client.call(endpoint.url + SERVER_INFO_PATH)
        if status in BUSY_STATUSES:
            raise Unhealthy(f"{SERVER_INFO_PATH} answered {status}")
        try:
            info = msgspec.json.decode(page, type=_ServerInfo)
        except (msgspec.DecodeError, ValueError):
            info = _ServerInfo()
        # Versions before 1.0 may not report hits on `/v1/messages`.
        reports_hits = info.enable_cache_report and not info.version.startswith("0")
        return ServerFlags(
            known=True,
            interactive_priority=_interactive_priority(info),
            cannot_think=not info.reasoning_parser,
            dialects_reporting_hits=("chat", "completions", "messages") if reports_hits else (),
        )

    # Requests

    shortens_replies = False
    cancels_by_request_id = True
    crashes_on_bad_token_ids = True

    async def read_vocabulary_size(self, client: EngineClient, endpoint: Endpoint) -> float:
        """Only the refusal to detokenize a bad id gives the size. That call never reaches the model."""
        _, refusal = await client.call(endpoint.url + "/detokenize", b'{"tokens":[-1]}')
        match = _VALID_ID_RANGE.search(refusal)
        return int(match[1]) if match else math.inf

    def usable_context(self, listed_context: int | None, kv_tokens: int | None) -> int | None:
        """SGLang lists its model's context even when its KV cache is too small for a request of that length."""
        if listed_context and kv_tokens:
            return min(listed_context, kv_tokens)
        return listed_context

    def request_edits(self, dialect: Dialect, body: Body, endpoint: Endpoint, flags: ServerFlags) -> Edits:
        edits: dict[str, object] = {}
        if dialect.name in ("messages", "count_tokens"):
            edits |= _drop_billing_block(body)
        if dialect.name == "messages" and flags.cannot_think and "thinking" in body.fields:
            edits["thinking"] = REMOVE
        if dialect.name == "generate" and endpoint.rank is not None:  # this route ignores the rank's header
            edits["routed_dp_rank"] = endpoint.rank
        return edits

    def priority_marks(self, dialect: Dialect, is_batch: bool, own_fields: Container[str], flags: ServerFlags) -> Marks:
        """Raise the priority of interactive work, and leave batch work with none.

        SGLang serves a request with no priority last, and its `/v1/messages` takes no priority. So batch work with even
        the lowest priority would overtake Claude Code.
        """
        if not flags.interactive_priority or dialect.name == "messages":
            return NO_MARKS
        if is_batch:
            return Marks({}, {"priority": REMOVE})
        if "priority" in own_fields:
            return NO_MARKS
        return Marks({}, {"priority": flags.interactive_priority})

    # Slices

    # SGLang turns Messages and Responses into chat by rules that depend on its model and its flags. No route shows the
    # result, so those two cannot be sliced.
    sliceable_paths = (CHAT_PATH, COMPLETIONS_PATH, GENERATE_PATH)
    native_generate_path = GENERATE_PATH
    token_id_fields: ClassVar[Mapping[str, str]] = {
        CHAT_PATH: "input_ids",
        COMPLETIONS_PATH: "prompt",
        GENERATE_PATH: "input_ids",
    }
    slice_fields = ("model", "cache_salt", "priority", "session_id", "extra_key", "lora_path", "routed_dp_rank")

    def tokenizing_calls(self, path: str, fields: RawFields) -> Iterator[TokenizingCall]:
        if path == CHAT_PATH:
            chat = {name: value for name, value in fields.items() if name not in _NOT_FOR_TOKENIZE}
            yield TokenizingCall("/tokenize", chat)
            return
        text_field = "prompt" if path == COMPLETIONS_PATH else "text"
        if text_field in fields:
            prompt = msgspec.Raw(single_prompt(fields[text_field]))
            yield TokenizingCall("/tokenize", {"prompt": prompt})

    # KV events

    event_config_path = SERVER_INFO_PATH

    def event_config(self, page: Any, rank: int | None) -> EventConfig:
        """The page gives the first rank's ports. Older versions name the replay socket only in the flag's own text."""
        summary = page.get("kv_events") or {}
        flag = msgspec.json.decode(page.get("kv_events_config") or "{}")
        return EventConfig(summary | flag, port_offset=rank or 0)

    # KV transfers

    hands_off_only_through_store = True
    counts_only_successful_loads = True
    least_trial_tokens = 768  # it asks a store for no fewer than 256 tokens


class _ServerInfo(msgspec.Struct):
    """The fields of `/server_info` that the router reads."""

    enable_priority_scheduling: bool = False
    schedule_low_priority_values_first: bool = False
    default_priority_value: int | None = None
    enable_cache_report: bool = False
    version: str = "0"
    reasoning_parser: str | None = "unknown"  # a server that does not say is taken to have one


class _RankLoad(msgspec.Struct):
    """One data-parallel rank's entry in `/v1/loads`."""

    dp_rank: int = 0
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    num_unreceived_reqs: int = 0  # sent to the scheduler, which is in the middle of a step
    num_used_tokens: int = 0
    max_total_num_tokens: int = 0
    total_prefill_uncached_tokens: int | None = None
    total_backuped_tokens: int | None = None


class _Loads(msgspec.Struct):
    loads: list[_RankLoad]
    process_start_time: float | None = None


async def _add_loads(client: EngineClient, endpoint: Endpoint, metrics: EngineMetrics) -> EngineMetrics:
    """Return `metrics`, overwritten with what `/v1/loads` says.

    That page works without --enable-metrics, is the only one with the start time, and counts a prompt before its reply
    has ended.
    """
    try:
        page = msgspec.json.decode(await client.get_page(endpoint, LOADS_PATH), type=_Loads)
    except (Unhealthy, ValueError, msgspec.DecodeError):
        return metrics
    own_loads = (load for load in page.loads if endpoint.rank in (None, load.dp_rank))
    load = next(own_loads, _RankLoad())
    capacity = load.max_total_num_tokens
    computed = load.total_prefill_uncached_tokens
    written = load.total_backuped_tokens
    return replace(
        metrics,
        ranks=tuple(sorted({entry.dp_rank for entry in page.loads})),
        started_at=page.process_start_time or metrics.started_at,
        requests=load.num_running_reqs + load.num_waiting_reqs + load.num_unreceived_reqs,
        kv_usage=load.num_used_tokens / capacity if capacity else None,
        kv_tokens=capacity if capacity > 0 else metrics.kv_tokens,
        computed_tokens=metrics.computed_tokens if computed is None else computed,
        written_tokens=metrics.written_tokens if written is None else written,
    )


def _interactive_priority(info: _ServerInfo) -> int:
    """Return a priority just ahead of the server's default, or 0 if the server does not schedule by priority."""
    if not info.enable_priority_scheduling:
        return 0
    step = -1 if info.schedule_low_priority_values_first else 1
    priority = (info.default_priority_value or 0) + step
    return priority or step  # skip 0, which stands for "no priority scheduling"


def _drop_billing_block(body: Body) -> Edits:
    """Return the edit that takes Claude Code's billing block out of the system prompt.

    The block differs in every request. SGLang would keep it in the prompt, and miss its own cache from there on.
    """
    system = body.get("system")
    if not isinstance(system, list) or not any(map(is_billing_block, system)):
        return {}
    other_blocks = [block for block in system if not is_billing_block(block)]
    return {"system": other_blocks or REMOVE}
