"""The few figures that the router reads from vLLM's and SGLang's `/metrics`."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

_REQUESTS = ("num_requests_running", "num_requests_waiting", "num_running_reqs", "num_queue_reqs")
_KV_USAGE = ("kv_cache_usage_perc", "token_usage")
_PROGRESS = ("prompt_tokens_total", "generation_tokens_total", "iteration_tokens_total_count", "realtime_tokens_total")
_PREFETCHED = "prefetched_tokens_total"
"""SGLang files it under rank 0 whichever data-parallel rank fetched, unless attention is data-parallel too."""
_SIZES = ("cache_config_info", "max_total_num_tokens", "page_size", "hicache_host_total_tokens")
_HITS = ("prefix_cache_hits_total", "cached_tokens_total")
_OTHERS = ("prompt_tokens_by_source_total", "external_prefix_cache_hits_total", _PREFETCHED, "engine_sleep_state")
# Picking lines first makes the parse about twenty times cheaper, and it runs for every worker every second.
_WANTED = re.compile(
    rf"\n((?:(?:vllm|sglang):(?:{'|'.join(_REQUESTS + _KV_USAGE + _PROGRESS + _SIZES + _HITS + _OTHERS)})"
    r"|process_start_time_seconds)[ {][^\n]*)"
)


@dataclass(frozen=True)
class EngineMetrics:
    """None where the engine does not say."""

    ranks: tuple[int, ...] = ()
    started_at: float | None = None
    requests: int | None = None  # running and waiting
    kv_usage: float | None = None  # leaves out cached blocks that no request uses
    kv_tokens: int | None = None
    host_kv_tokens: int | None = None
    block_size: int | None = None
    prefix_caching: bool | None = None
    progress: float | None = None  # a sum of counters that move while the engine works
    received_tokens: float | None = None  # prompt tokens that came from another worker or a shared store
    computed_tokens: float | None = None  # prompt tokens that it prefilled itself
    hit_tokens: float | None = None  # prompt tokens that it found cached
    asleep: bool = False


def read_metrics(text: str, rank: int | None = None) -> EngineMetrics:
    """Of one data-parallel rank, or of all. Raises ValueError."""
    found: defaultdict[str, list[Sample]] = defaultdict(list)
    ranks = set()
    for family in text_string_to_metric_families("\n".join(_WANTED.findall("\n" + text))):
        for sample in family.samples:
            own = sample.labels.get("dp_rank") or sample.labels.get("engine")
            ranks.add(own)
            name = sample.name.rpartition(":")[2]
            if (rank is None or own in (None, str(rank)) or name == _PREFETCHED) and math.isfinite(sample.value):
                found[name].append(sample)

    def total(*names: str, **labels: str) -> float | None:
        values = [s.value for name in names for s in found[name] if labels.items() <= s.labels.items()]
        return sum(values) if values else None

    def most(*names: str) -> float | None:
        """Tensor-parallel ranks can each repeat the same gauge."""
        return max((sample.value for name in names for sample in found[name]), default=None)

    config = next((sample.labels for sample in found["cache_config_info"]), {})
    block_size = _number(config.get("block_size")) or _number(most("page_size"))
    in_blocks = (_number(config.get("num_gpu_blocks")) or 0) * (block_size or 0)
    requests = [count for name in _REQUESTS if (count := most(name)) is not None]
    received = total("prompt_tokens_by_source_total", source="external_kv_transfer")
    if received is None:
        received = total("external_prefix_cache_hits_total") if config else total(_PREFETCHED, tp_rank="0")
    hits = total(*_HITS)  # SGLang's include what it received
    computed = total("prompt_tokens_by_source_total", source="local_compute")
    if computed is None and (prompts := total("prompt_tokens_total")) is not None:
        computed = prompts - (hits or 0) - (total("external_prefix_cache_hits_total") or 0)
    return EngineMetrics(
        ranks=tuple(sorted(int(own) for own in ranks if own and own.isdecimal())),
        started_at=most("process_start_time_seconds"),
        requests=int(sum(requests)) if requests else None,
        kv_usage=most(*_KV_USAGE),
        kv_tokens=_number(config.get("kv_cache_size_tokens")) or in_blocks or _number(most("max_total_num_tokens")),
        host_kv_tokens=_number(most("hicache_host_total_tokens")),
        block_size=block_size,
        prefix_caching={"True": True, "False": False}.get(config.get("enable_prefix_caching", "")),
        progress=total(*_PROGRESS),
        received_tokens=received,
        computed_tokens=computed,
        hit_tokens=hits,
        asleep=total("engine_sleep_state", sleep_state="awake") == 0,
    )


def _number(value: str | float | None) -> int | None:
    """A size, so never below 1."""
    if isinstance(value, str):
        value = int(value) if value.isdecimal() else None
    return int(value) if value and value >= 1 else None
