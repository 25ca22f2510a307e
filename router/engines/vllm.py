"""The adapter for vLLM. base.py says what each member means."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import msgspec

from router.engines.base import NO_MARKS, CheckAdvice, EngineAdapter, EventConfig, Marks, ServerFlags
from router.engines.client import EngineClient
from router.engines.endpoint import Endpoint
from router.engines.identity import Engine
from router.engines.late_system import keep_late_system_messages_in_place, moves_late_system_messages
from router.engines.metrics import EngineMetrics, MetricsPage, as_size
from router.engines.token_ids import RawFields, TokenizingCall, pick_fields, single_prompt
from router.protocols import CHAT_PATH, COMPLETIONS_PATH, MESSAGES_PATH, RESPONSES_PATH, Body, Dialect, Edits

GENERATE_PATH = "/inference/v1/generate"
PRIORITY_HEADER = "X-Vllm-Priority"
BATCH_PRIORITY = 1  # the lower value goes first, and the default is 0

_IGNORED_BY_TOKENIZE = ("reasoning_effort", "documents")  # as of 0.32, though a chat template may print them

METRIC_NAMES = (  # only these lines of `/metrics` are parsed
    "vllm:cache_config_info",
    "vllm:engine_sleep_state",
    "vllm:external_prefix_cache_hits_total",
    "vllm:generation_tokens_total",
    "vllm:iteration_tokens_total_count",
    "vllm:kv_cache_usage_perc",
    "vllm:kv_offload_config_info",
    "vllm:lmcache_mp_lookup_duration_seconds_count",
    "vllm:mooncake_num_failed_recvs_total",
    "vllm:mooncake_store_operation_keys_total",
    "vllm:mooncake_store_operation_total",
    "vllm:nixl_bytes_transferred_sum",
    "vllm:nixl_num_declined_expired_reads_total",
    "vllm:nixl_num_failed_transfers_total",
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:prefix_cache_hits_total",
    "vllm:prompt_tokens_by_source_total",
    "vllm:prompt_tokens_cached_by_source_total",
    "vllm:prompt_tokens_total",
)


class VllmAdapter(EngineAdapter):
    """vLLM's OpenAI-compatible server."""

    engine = Engine.VLLM
    title = "vLLM"
    advice = CheckAdvice(
        enable_prefix_cache="Start it with --enable-prefix-caching.",
        enable_metrics="Start it without --disable-log-stats.",
        report_cached_tokens="Start it with --enable-prompt-tokens-details.",
        enable_tool_calls="For agents, start it with --enable-auto-tool-choice and the model's --tool-call-parser.",
        enable_thinking=(
            "For Claude Code, start it with the model's --reasoning-parser or, for a model that does not think, "
            """with --reasoning-config '{"reasoning_start_str":"<think>","reasoning_end_str":"</think>"}'."""
        ),
        enable_tokenizing=(
            "Start it with --enable-scale-out, on vLLM 0.32 or later, and let the router reach PATH/render."
        ),
        make_token_ids_stable=(
            "Start it with --enable-scale-out, and give it a --chat-template that prints no time or random text."
        ),
    )

    # Probes

    version_path = "/version"
    has_metrics = True
    info_pages: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "/tokenizer_info": ("/tokenizer_info",),
        "/version": ("/version",),
    }

    def parse_metrics(self, text: str, rank: int | None = None) -> EngineMetrics:
        page = MetricsPage(text, METRIC_NAMES, rank)
        cache_config = page.info("vllm:cache_config_info")
        block_size = as_size(cache_config.get("block_size"))
        host_hit_tokens = page.total("vllm:prompt_tokens_cached_by_source_total", source="host")
        metrics = EngineMetrics(
            ranks=page.ranks,
            started_at=page.started_at,
            requests=page.sum_of_gauges("vllm:num_requests_running", "vllm:num_requests_waiting"),
            kv_usage=page.gauge("vllm:kv_cache_usage_perc"),
            kv_tokens=_kv_tokens(cache_config, block_size),
            host_kv_tokens=as_size(page.info("vllm:kv_offload_config_info").get("cpu_kv_cache_size_tokens")),
            block_size=block_size,
            prefix_caching={"True": True, "False": False}.get(cache_config.get("enable_prefix_caching", "")),
            progress=page.total(
                "vllm:prompt_tokens_total", "vllm:generation_tokens_total", "vllm:iteration_tokens_total_count"
            ),
            asleep=page.total("vllm:engine_sleep_state", sleep_state="awake") == 0,
            computed_tokens=_computed_tokens(page),
            hit_tokens=page.total("vllm:prefix_cache_hits_total"),
            host_hit_tokens=host_hit_tokens,
            pool_hit_tokens=page.total("vllm:prompt_tokens_cached_by_source_total", source="external_unspecified"),
            received_tokens=_received_tokens(page, host_hit_tokens),
            transferred_bytes=page.total("vllm:nixl_bytes_transferred_sum"),
            failed_transfers=page.total(
                "vllm:nixl_num_failed_transfers_total",
                "vllm:nixl_num_declined_expired_reads_total",
                "vllm:mooncake_num_failed_recvs_total",
            ),
            uses_lmcache=page.has("vllm:lmcache_mp_lookup_duration_seconds_count"),
        )
        return _add_mooncake_store(page, metrics)

    flags_change_prompts = True

    async def read_flags(self, client: EngineClient, endpoint: Endpoint, model: str) -> ServerFlags:
        return ServerFlags(known=True, moves_late_system=await moves_late_system_messages(client, endpoint, model))

    # Requests

    may_have_abort_route = False  # only closing its connection stops a request

    def request_edits(self, dialect: Dialect, body: Body, endpoint: Endpoint, flags: ServerFlags) -> Edits:
        if flags.moves_late_system and dialect.name in ("messages", "count_tokens"):
            return keep_late_system_messages_in_place(body)
        return {}

    def priority_marks(self, dialect: Dialect, is_batch: bool, own_fields: Container[str], flags: ServerFlags) -> Marks:
        """Give batch work a lower priority in a header, and overwrite any priority in its body."""
        if not is_batch:
            return NO_MARKS
        headers = {PRIORITY_HEADER: str(BATCH_PRIORITY)}
        if "priority" in own_fields and dialect.name != "messages":  # that route has only the header
            return Marks(headers, {"priority": BATCH_PRIORITY})
        return Marks(headers, {})

    # Slices

    sliceable_paths = (CHAT_PATH, COMPLETIONS_PATH, MESSAGES_PATH, RESPONSES_PATH, GENERATE_PATH)
    native_generate_path = GENERATE_PATH
    optional_paths = (GENERATE_PATH,)  # without --enable-scale-out
    token_id_fields: ClassVar[Mapping[str, str]] = {COMPLETIONS_PATH: "prompt", GENERATE_PATH: "token_ids"}
    slice_fields = ("model", "cache_salt", "priority", "session_id")

    def tokenizing_calls(self, path: str, fields: RawFields) -> Iterator[TokenizingCall]:
        """Ask `PATH/render`, which needs --enable-scale-out, and then `/tokenize` if that gives the same ids."""
        if path == GENERATE_PATH:
            return  # it takes nothing but token ids
        yield TokenizingCall(f"{path}/render", fields)
        if path == CHAT_PATH and not pick_fields(fields, _IGNORED_BY_TOKENIZE):
            yield TokenizingCall("/tokenize", fields)
        elif path == COMPLETIONS_PATH and "prompt" in fields:
            options = pick_fields(fields, ("model", "add_special_tokens"))
            prompt = msgspec.Raw(single_prompt(fields["prompt"]))
            yield TokenizingCall("/tokenize", options | {"prompt": prompt})

    # KV events

    event_config_path = "/kv_event_sources"
    publishes_events_only_after_steps = True
    may_report_pool_as_host_memory = True  # LMCache's connector writes `CPU`, as a private host tier does

    def event_config(self, page: Any, rank: int | None) -> EventConfig:
        """The page has an entry for each rank, with that rank's own ports."""
        key = min(page) if rank is None else str(rank)
        return EventConfig(page[key], port_offset=0)

    def session_marks(self, tag: str, own_fields: Container[str]) -> Marks:
        """Tag with a header, which every route reads. A `session_id` in the body would win, so it is overwritten."""
        edits = {"session_id": tag} if "session_id" in own_fields else {}
        return Marks({"X-Session-ID": tag}, edits)


def _kv_tokens(cache_config: Mapping[str, str], block_size: int | None) -> int | None:
    """Return the capacity of the KV cache. Older versions give it only in blocks."""
    if tokens := as_size(cache_config.get("kv_cache_size_tokens")):
        return tokens
    blocks = as_size(cache_config.get("num_gpu_blocks"))
    return blocks * block_size if blocks and block_size else None


def _computed_tokens(page: MetricsPage) -> float | None:
    """Return the prompt tokens that the engine has computed. Older versions count only all of them, and the hits."""
    computed = page.total("vllm:prompt_tokens_by_source_total", source="local_compute")
    if computed is not None:
        return computed
    prompt_tokens = page.total("vllm:prompt_tokens_total")
    if prompt_tokens is None:
        return None
    hits = page.total("vllm:prefix_cache_hits_total", "vllm:external_prefix_cache_hits_total")
    return prompt_tokens - (hits or 0)


def _received_tokens(page: MetricsPage, host_hit_tokens: float | None) -> float | None:
    """Return the prompt tokens that came from another worker or a pool, and not from the engine's own host memory."""
    through_connectors = page.total("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")
    if through_connectors is None:  # an older version
        return page.total("vllm:external_prefix_cache_hits_total")
    return through_connectors - (host_hit_tokens or 0)


def _add_mooncake_store(page: MetricsPage, metrics: EngineMetrics) -> EngineMetrics:
    """Return `metrics` with the counters of the MooncakeStoreConnector, if the engine has that."""
    calls = "vllm:mooncake_store_operation_total"
    if not page.has(calls):
        return metrics
    # Each operation's series appears with its first call.
    written_blocks = page.total("vllm:mooncake_store_operation_keys_total", operation="save_put", status="ok") or 0
    all_loads = page.total(calls, operation="load_get") or 0
    good_loads = page.total(calls, operation="load_get", status="ok") or 0
    return replace(
        metrics,
        written_tokens=written_blocks * (metrics.block_size or 0),
        pool_loads=good_loads,
        failed_pool_loads=all_loads - good_loads,
    )
