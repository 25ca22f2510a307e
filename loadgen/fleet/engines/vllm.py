"""All that is particular to vLLM: its quirks, its own routes and its metrics.

Reply shapes and metric names are tested against recordings of vLLM 0.32.0 on a CPU. The rest follows its source. Its
KV connectors are in `server/handoff.py`.
"""

from collections.abc import Iterator, Mapping

from aiohttp import web

from loadgen.fleet.api.encoding import Json
from loadgen.fleet.api.errors import EngineError, invalid_body
from loadgen.fleet.api.options import RequestOptions
from loadgen.fleet.api.quirks import Quirks
from loadgen.fleet.api.replies import CompletionWriter
from loadgen.fleet.api.tokenizer import Tokens, detokenize, tokenize
from loadgen.fleet.model import Counters, EngineModel
from loadgen.fleet.server.embeddings import classify, embed_inputs
from loadgen.fleet.server.generation import generation_route
from loadgen.fleet.server.handlers import Route, RouteTable, check_model, json_response, json_route, read_body
from loadgen.fleet.server.metrics import MetricSample, metrics_route, samples_by_label, samples_of
from loadgen.fleet.server.rank import Rank
from loadgen.fleet.server.routes import (
    ENGINE_ROUTES,
    answer_ok,
    read_ids_to_detokenize,
    reported_token_ids,
    tokenize_request,
    transcribe,
)
from loadgen.fleet.server.worker import SimulatedWorker
from loadgen.fleet.settings import WorkerSettings


class VllmQuirks(Quirks):
    """Where vLLM differs from the defaults. `Quirks` says what each name means."""

    dropped_system_prefix = "x-anthropic-billing-header"
    joins_late_system_to_first = True
    session_header = "x-session-id"
    prompt_logprobs_skip_cache = True
    always_has_kv_transfer_params = True
    reports_lost_kv_as_cached = True  # only a connector's own counters show the failure
    reports_cache_writes = True
    publishes_pool_events = True

    def priority(self, path: str, headers: Mapping[str, str], options: RequestOptions) -> float:
        """A lower number goes first. It may also come in a header."""
        return options.priority or int(headers.get("x-vllm-priority", 0))

    def check_thinking(self, thinking: Json, options: RequestOptions, has_reasoning_parser: bool) -> None:
        """A thinking budget must also be under `max_tokens`, except in a prefill leg."""
        budget = thinking.get("budget_tokens")
        is_prefill_leg = (options.kv_transfer_params or {}).get("do_remote_decode")
        if isinstance(budget, int) and budget >= (options.max_tokens or 0) and not is_prefill_leg:
            raise invalid_body("thinking.budget_tokens must be less than max_tokens")
        super().check_thinking(thinking, options, has_reasoning_parser)

    def requested_reply_id(
        self, path: str, headers: Mapping[str, str], options: RequestOptions, choices: int, prefix: str
    ) -> str | None:
        """The id comes from a header or from `request_id`, and gets the route's prefix, except in /v1/responses."""
        if path == "/v1/responses":
            return options.request_id
        requested = headers.get("x-request-id") or options.request_id
        return prefix + requested if requested else None

    def system_fingerprint(self, version: str) -> str | None:
        return f"vllm-{version}-simulated"


# Routes


class TokenIdsWriter(CompletionWriter):
    """Writes the reply of /inference/v1/generate, which is a completion with token ids in place of text."""

    path = "/inference/v1/generate"
    id_prefix = "generate-tokens-"

    def _whole_content(self) -> Json:
        return {}

    def _delta_content(self, text: str) -> Json:
        return {}

    def _token_ids(self, text: str) -> list[int]:
        return list(tokenize(text).tolist())

    def _envelope(self, object_type: str) -> Json:
        return {"request_id": self.id}

    def _fingerprint_field(self) -> Json:
        return {}


def _needs_scale_out(route: Route) -> Route:
    """Return a route that is served only with --enable-scale-out."""

    async def guarded(worker: SimulatedWorker, request: web.Request) -> web.StreamResponse:
        if not worker.settings.scale_out:
            message = "Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out to enable them."
            raise EngineError(403, message, error_type="PermissionDeniedError")
        return await route(worker, request)

    return guarded


@_needs_scale_out
async def _render(worker: SimulatedWorker, request: web.Request) -> web.Response:
    """Answer `PATH/render` with the token ids that PATH would compute. Completions get a list, one for each prompt."""
    path = request.path.removesuffix("/render")
    body = await read_body(request)
    options = worker.reader.read_options(path, body)
    check_model(worker, path, options.model)
    if options.previous_response_id:
        raise EngineError(400, "previous_response_id is not supported by the stateless render endpoint.")
    generation = worker.reader.read_generation(path, body, options)

    def rendered(tokens: Tokens) -> Json:
        ids = reported_token_ids(worker, tokens)
        return {"token_ids": ids, "features": None, "model": options.model, "cache_salt": options.cache_salt}

    if path == "/v1/completions":
        return json_response([rendered(tokens) for tokens in worker.reader.read_prompts(body["prompt"])])
    return json_response(rendered(generation.tokens))


async def _detokenize(worker: SimulatedWorker, request: web.Request) -> web.Response:
    ids = await read_ids_to_detokenize(worker, request)
    return json_response({"prompt": detokenize(ids, worker.shared.vocabulary)})


async def _rerank(worker: SimulatedWorker, request: web.Request) -> web.Response:
    embeddings = await embed_inputs(worker, request, "documents")
    results = [{"index": index, "relevance_score": score} for score, index in embeddings.ranking()]
    return json_response({**embeddings.model_and_usage(), "results": results})


async def _score(worker: SimulatedWorker, request: web.Request) -> web.Response:
    embeddings = await embed_inputs(worker, request, "text_2", "documents", "items")
    return embeddings.list_response([{"object": "score", "score": score} for score in embeddings.scores])


async def _pooling(worker: SimulatedWorker, request: web.Request) -> web.Response:
    embeddings = await embed_inputs(worker, request, "input")
    return embeddings.list_response([{"object": "pooling", "data": vector} for vector in embeddings.vectors])


async def _cohere_embed(worker: SimulatedWorker, request: web.Request) -> web.Response:
    embeddings = await embed_inputs(worker, request, "texts")
    billed_units = {"input_tokens": embeddings.prompt_tokens}
    return json_response({"embeddings": {"float": embeddings.vectors}, "meta": {"billed_units": billed_units}})


def _kv_event_sources(worker: SimulatedWorker) -> dict[int, Json]:
    return {publisher.rank: publisher.config for publisher in worker.publishers}


# Metrics


def _rank_samples(worker: SimulatedWorker, rank: Rank) -> Iterator[MetricSample]:
    """Yield one rank's samples, without the `vllm:` before their names."""
    engine = rank.engine
    labels = {"model_name": worker.settings.model, "engine": str(rank.index)}
    yield from _load_samples(worker, engine, labels)
    yield from _token_samples(worker.settings, engine, labels)
    yield from _connector_samples(worker.settings, engine, labels)
    yield from _pool_samples(worker.settings, engine, labels)
    yield from _config_samples(worker, rank)


def _load_samples(worker: SimulatedWorker, engine: EngineModel, labels: dict[str, str]) -> Iterator[MetricSample]:
    values = {
        "num_requests_running": engine.running,
        "num_requests_waiting": len(engine.waiting) + len(engine.loading),
        "kv_cache_usage_perc": engine.kv_usage,
        "num_preemptions_total": engine.counters.preemptions,
    }
    yield from samples_of(labels, values)
    by_reason = {"capacity": len(engine.waiting), "deferred": len(engine.loading)}
    yield from samples_by_label("num_requests_waiting_by_reason", labels, "reason", by_reason)
    by_state = {"awake": not worker.asleep, "weights_offloaded": worker.asleep, "discard_all": False}
    yield from samples_by_label("engine_sleep_state", labels, "sleep_state", by_state)


def _token_samples(settings: WorkerSettings, engine: EngineModel, labels: dict[str, str]) -> Iterator[MetricSample]:
    """Yield the token counts. They show most KV that was lost on its way as if it had arrived."""
    counters = engine.counters
    masked_tokens = counters.masked_tokens
    if settings.connector == "nixl" and _is_release_0_32(settings):
        masked_tokens = _lost_pool_tokens(counters)  # there, a request whose transfer has failed starts afresh
    received_tokens = counters.pulled_tokens + masked_tokens
    external_tokens = received_tokens + counters.reloaded_tokens
    has_external_cache = settings.connector != "none" or engine.host is not None
    gpu_miss_tokens = counters.prompt_tokens - counters.cached_tokens

    values = {
        "prompt_tokens_total": counters.prompt_tokens,
        "prompt_tokens_cached_total": counters.cached_tokens + external_tokens,
        "generation_tokens_total": counters.generated_tokens,
        "prefix_cache_queries_total": counters.prompt_tokens if settings.prefix_caching else 0,
        "prefix_cache_hits_total": counters.cached_tokens,
        "external_prefix_cache_queries_total": gpu_miss_tokens if has_external_cache else 0,
        "external_prefix_cache_hits_total": external_tokens,
    }
    yield from samples_of(labels, values)
    by_source = {
        "local_compute": counters.computed_tokens - masked_tokens,
        "local_cache_hit": counters.cached_tokens,
        "external_kv_transfer": external_tokens,
    }
    yield from samples_by_label("prompt_tokens_by_source_total", labels, "source", by_source)
    cached_by_source = {
        "device": counters.cached_tokens,
        "host": counters.reloaded_tokens,
        "p2p": received_tokens - counters.pooled_tokens,
        "external_unspecified": counters.pooled_tokens,
    }
    yield from samples_by_label("prompt_tokens_cached_by_source_total", labels, "source", cached_by_source)


def _connector_samples(settings: WorkerSettings, engine: EngineModel, labels: dict[str, str]) -> Iterator[MetricSample]:
    """Yield the NIXL or Mooncake connector's own counters. Mooncake's has none in 0.32."""
    counters = engine.counters
    failed_transfers = counters.failed_transfers - counters.failed_pool_loads
    if settings.connector == "nixl":
        transferred_tokens = counters.pulled_tokens - counters.loaded_tokens
        yield MetricSample("nixl_bytes_transferred_sum", labels, transferred_tokens * engine.profile.kv_token_bytes)
        yield MetricSample("nixl_num_failed_transfers_total", labels, failed_transfers)
        yield MetricSample("nixl_num_kv_expired_reqs_total", labels, counters.expired_leases)
    elif settings.connector == "mooncake" and not _is_release_0_32(settings):
        yield MetricSample("mooncake_num_failed_recvs_total", labels, failed_transfers)


def _pool_samples(settings: WorkerSettings, engine: EngineModel, labels: dict[str, str]) -> Iterator[MetricSample]:
    """Yield the pool connector's own counters. LMCache's has none that shows a failed load."""
    counters = engine.counters
    block_size = engine.profile.block_size
    if settings.pool_kind == "lmcache":
        yield MetricSample("lmcache_mp_lookup_duration_seconds_count", labels, counters.requests)
    elif settings.pool_kind == "mooncake":
        for operation, status, calls, tokens in (
            ("lookup_exists", "ok", counters.requests, counters.prompt_tokens),
            ("save_put", "ok", counters.written_tokens // block_size, counters.written_tokens),
            ("load_get", "ok", counters.pool_loads, counters.loaded_tokens),
            ("load_get", "partial_failure", counters.failed_pool_loads, _lost_pool_tokens(counters)),
        ):
            if not calls:
                continue  # a series appears with its first call
            operation_labels = {**labels, "operation": operation, "status": status}
            keys = tokens // block_size
            yield MetricSample("mooncake_store_operation_total", operation_labels, calls)
            yield MetricSample("mooncake_store_operation_keys_total", operation_labels, keys)
            if status != "ok":
                yield MetricSample("mooncake_store_operation_failed_keys_total", operation_labels, keys)


def _config_samples(worker: SimulatedWorker, rank: Rank) -> Iterator[MetricSample]:
    """Yield the `_info` metrics, whose labels give the cache's configuration."""
    profile = worker.profile
    host_gib = profile.host_kv_tokens * profile.kv_token_bytes / 2**30
    config = {
        "engine": rank.index,
        "block_size": profile.block_size,
        "num_gpu_blocks": rank.engine.cache.capacity_blocks,
        "kv_cache_size_tokens": worker.kv_tokens,
        "enable_prefix_caching": worker.settings.prefix_caching,
        "kv_offloading_size": host_gib or None,
        "num_cpu_blocks": None,
    }
    yield MetricSample("cache_config_info", {label: str(value) for label, value in config.items()}, 1)
    if rank.engine.host and not worker.settings.predates(0, 35):
        labels = {"engine": str(rank.index), "cpu_kv_cache_size_tokens": str(rank.engine.host.capacity_tokens)}
        yield MetricSample("kv_offload_config_info", labels, 1)


def _lost_pool_tokens(counters: Counters) -> int:
    return counters.pooled_tokens - counters.loaded_tokens


def _is_release_0_32(settings: WorkerSettings) -> bool:
    return settings.engine_version.startswith("0.32.")


ROUTES: RouteTable = {
    **ENGINE_ROUTES,
    "POST /inference/v1/generate": _needs_scale_out(generation_route(TokenIdsWriter)),
    "POST /v1/chat/completions/render": _render,
    "POST /v1/completions/render": _render,
    "POST /v1/messages/render": _render,
    "POST /v1/responses/render": _render,
    "POST /tokenize": tokenize_request,
    "POST /detokenize": _detokenize,
    "POST /rerank": _rerank,
    "POST /v1/rerank": _rerank,
    "POST /v2/rerank": _rerank,
    "POST /score": _score,
    "POST /v1/score": _score,
    "POST /classify": classify,
    "POST /pooling": _pooling,
    "POST /v2/embed": _cohere_embed,
    "POST /v1/audio/translations": transcribe,
    "GET /health": answer_ok,
    "GET /metrics": metrics_route("vllm:", _rank_samples),
    "GET /version": json_route(lambda worker: {"version": worker.settings.engine_version}),
    "GET /load": json_route(lambda worker: {"server_load": worker.active}),
    "GET /kv_event_sources": json_route(_kv_event_sources),
    "GET /is_sleeping": json_route(lambda worker: {"is_sleeping": worker.asleep}),
    "POST /sleep": json_route(SimulatedWorker.sleep),
    "POST /wake_up": json_route(SimulatedWorker.wake),
    "POST /reset_prefix_cache": json_route(lambda worker: {"success": worker.reset_cache()}),
}
