"""Builds the document of `/status`, which the page and `router status` show. Users read its field names."""

from collections import Counter, deque
from itertools import count
from typing import NamedTuple

import msgspec

from router.admin.misses import MISS_COUNTERS, CacheMisses, read_misses
from router.admin.problems import barred_pairs, find_problems, slowness
from router.admin.readings import Reading
from router.runtime import Clock
from router.telemetry import NO_VALUE, KeyView, MetricRegistry

RECENT_S = 60  # of wall time
READING_INTERVAL_S = 5
RECENT_MISSES_S = 3600  # misses are too rare for a minute to rank them
MISS_READING_INTERVAL_S = 300

# Only these metrics are read, since reading all would take several times as long.
_COUNTERS = """
    requests_total handoffs_total transfers_total kv_pool_loads_total admissions_total first_tokens_total
    ttft_seconds tpot_seconds tokens_total cached_tokens_total later_turn_tokens_total
    checked_prompt_tokens_total reported_cached_tokens_total predicted_cached_tokens_total
    limits_reached_total dropped_lines_total task_failures_total lag_seconds_total
""".split()
_WORKER_GAUGES = """
    worker_up worker_draining worker_model worker_active_requests worker_foreign_requests
    worker_prefill_backlog_seconds worker_kv_fill_ratio worker_index_fill_ratio worker_sessions
    worker_slow worker_prefill_slowness worker_decode_slowness worker_slices_paused
""".split()
_POOL_GAUGES = "kv_pool_up kv_pool_capacity_tokens kv_pool_used_tokens kv_pool_load_tokens_per_second".split()
_ROUTER_GAUGES = "queued_requests waiting_sessions saturation handoff_barred config_applied".split()


class WorkerStatus(msgspec.Struct):
    worker: str
    role: str
    state: str  # up, draining or down
    active_requests: int
    prefill_backlog_s: float
    kv_fill_ratio: float
    index_fill_ratio: float
    sessions: int
    model: str | None
    slowness: float


class PoolStatus(msgspec.Struct):
    pool: str
    state: str  # up or down
    capacity_tokens: int
    used_tokens: int
    load_tokens_per_second: int


class Speeds(msgspec.Struct):
    """How many requests reached the scheduler, and how fast the interactive streams among them were served."""

    requests: int
    on_time_share: float | None  # the share of first tokens that met their target
    ttft_s: dict[str, float]  # by percentile, as is `tpot_s`
    tpot_s: dict[str, float]


class TrafficSummary(msgspec.Struct):
    """What happened to the requests that ended in one period."""

    requests: dict[str, int]  # by outcome
    handoffs: dict[str, int]  # by outcome
    transfers: dict[str, int]  # by result
    pool_loads: dict[str, int]  # by result
    mean_ttft_s: float | None
    hit_ratio: float | None
    predicted_hit_ratio: float | None
    admitted: dict[str, int]  # new sessions, by key, as is `refused`
    refused: dict[str, int]
    overall: Speeds
    models: dict[str, Speeds]
    tokens: dict[str, dict[str, int]]  # by key, and then by kind: prompt, cached or output


class Status(msgspec.Struct):
    """A router's fleet now, and its traffic in one period."""

    healthy: bool
    workers: list[WorkerStatus]
    barred: list[tuple[str, str]]  # pairs of sender and home that get no handoffs
    queued_requests: int
    traffic: TrafficSummary
    saturation: float | None  # that of the fullest model
    waiting_sessions: dict[str, int]  # by key
    kv_pools: list[PoolStatus]
    problems: list[str]
    period_s: float  # that `traffic` covers, in router time
    cache_misses: CacheMisses


class _PastCounters(NamedTuple):
    read_at: float
    counters: Reading


class StatusReader:
    """Reads a router's status from its metrics. It keeps past readings, to tell the recent traffic."""

    def __init__(self, metrics: MetricRegistry, clock: Clock) -> None:
        self._metrics = metrics
        self._clock = clock
        self._start = _PastCounters(clock.now(), Reading({}))
        self._past = deque([self._start], maxlen=RECENT_S // READING_INTERVAL_S)
        self._past_misses = deque([self._start], maxlen=RECENT_MISSES_S // MISS_READING_INTERVAL_S)

    async def keep_reading(self) -> None:
        for readings in count(1):
            await self._clock.sleep(READING_INTERVAL_S)
            self._past.append(_PastCounters(self._clock.now(), Reading(self._metrics.read(_COUNTERS))))
            if readings % (MISS_READING_INTERVAL_S // READING_INTERVAL_S) == 0:
                self._past_misses.append(_PastCounters(self._clock.now(), Reading(self._metrics.read(MISS_COUNTERS))))

    def read(self, view: KeyView, recent: bool) -> Status:
        """Return the status, since the start or, if `recent`, with a minute's traffic and an hour's misses."""
        before = self._past[0] if recent else self._start
        now = Reading(self._metrics.read([*_WORKER_GAUGES, *_POOL_GAUGES, *_ROUTER_GAUGES]))
        period = Reading(self._metrics.read(_COUNTERS)).since(before.counters)
        period_s = self._clock.now() - before.read_at
        misses = self._read_misses(view, self._past_misses[0] if recent else self._start)
        return build_status(now.seen_by(view), period.seen_by(view), period_s, misses)

    def _read_misses(self, view: KeyView, before: _PastCounters) -> CacheMisses:
        period = Reading(self._metrics.read(MISS_COUNTERS)).since(before.counters)
        return read_misses(period.seen_by(view), self._clock.now() - before.read_at)


def build_status(now: Reading, period: Reading, period_s: float, cache_misses: CacheMisses) -> Status:
    """Return the status for the gauges as they are `now`, and the counters' rise in a period."""
    gauges_by_worker = now.split("worker", *_WORKER_GAUGES)
    workers = [_read_worker(worker, gauges) for worker, gauges in gauges_by_worker.items()]
    pools = [_read_pool(pool, gauges) for pool, gauges in now.split("pool", *_POOL_GAUGES).items()]
    barred = barred_pairs(now)
    has_combined_worker = any(worker.role == "combined" for worker in workers)
    states = [worker.state for worker in workers] + [pool.state for pool in pools]
    return Status(
        healthy=has_combined_worker and not barred and "down" not in states,
        workers=sorted(workers, key=lambda worker: (worker.role, worker.worker)),
        barred=barred,
        queued_requests=round(now.total("queued_requests")),
        traffic=_read_traffic(period),
        saturation=max((sample.value for sample in now.samples("saturation")), default=None),
        waiting_sessions=now.by("waiting_sessions", "key"),
        kv_pools=pools,
        problems=find_problems(now, gauges_by_worker, period),
        period_s=round(period_s, 1),
        cache_misses=cache_misses,
    )


def _read_traffic(period: Reading) -> TrafficSummary:
    requests_by_model = period.by("requests_total", "model")
    requests_by_model.pop(NO_VALUE, None)  # those never reached the scheduler
    return TrafficSummary(
        requests=period.by("requests_total", "outcome"),
        handoffs=period.by("handoffs_total", "outcome"),
        transfers=period.by("transfers_total", "result"),
        pool_loads=period.by("kv_pool_loads_total", "result"),
        mean_ttft_s=period.ratio("ttft_seconds_sum", "ttft_seconds_count"),
        hit_ratio=period.ratio("reported_cached_tokens_total", "checked_prompt_tokens_total"),
        predicted_hit_ratio=period.ratio("predicted_cached_tokens_total", "checked_prompt_tokens_total"),
        admitted=period.by("admissions_total", "key", result="admitted"),
        refused=period.by("admissions_total", "key", result="refused"),
        overall=_read_speeds(period, sum(requests_by_model.values())),
        models={model: _read_speeds(period, total, model=model) for model, total in requests_by_model.items()},
        tokens=_read_tokens(period),
    )


def _read_speeds(period: Reading, requests: int, **labels: str) -> Speeds:
    labels["priority"] = "interactive"
    timings = Counter(period.by("first_tokens_total", "timing", **labels))
    return Speeds(
        requests=requests,
        on_time_share=timings["on_time"] / timings.total() if timings else None,
        ttft_s=period.percentiles("ttft_seconds", **labels),
        tpot_s=period.percentiles("tpot_seconds", **labels),
    )


def _read_tokens(period: Reading) -> dict[str, dict[str, int]]:
    """Return each key's tokens by kind, with the key that used most first."""
    counters_by_key = period.split("key", "tokens_total")
    cached_by_key = period.by("cached_tokens_total", "key")
    tokens_by_key = {}
    for key in period.by("tokens_total", "key"):
        tokens = counters_by_key[key].by("tokens_total", "kind")
        if key in cached_by_key:
            tokens["cached"] = cached_by_key[key]
        tokens_by_key[key] = tokens
    return tokens_by_key


def _read_worker(worker: str, gauges: Reading) -> WorkerStatus:
    (up,) = gauges.samples("worker_up")
    if not up.value:
        state = "down"
    elif gauges.total("worker_draining"):
        state = "draining"
    else:
        state = "up"
    models = gauges.samples("worker_model")
    return WorkerStatus(
        worker=worker,
        role=up.labels["role"],
        state=state,
        active_requests=round(gauges.total("worker_active_requests") + gauges.total("worker_foreign_requests")),
        prefill_backlog_s=float(gauges.total("worker_prefill_backlog_seconds")),
        kv_fill_ratio=float(gauges.total("worker_kv_fill_ratio")),
        index_fill_ratio=float(gauges.total("worker_index_fill_ratio")),
        sessions=round(gauges.total("worker_sessions")),
        model=models[0].labels["model"] if models else None,
        slowness=round(slowness(gauges) or 1.0, 2),
    )


def _read_pool(pool: str, gauges: Reading) -> PoolStatus:
    return PoolStatus(
        pool=pool,
        state="up" if gauges.total("kv_pool_up") else "down",
        capacity_tokens=round(gauges.total("kv_pool_capacity_tokens")),
        used_tokens=round(gauges.total("kv_pool_used_tokens")),
        load_tokens_per_second=round(gauges.total("kv_pool_load_tokens_per_second")),
    )
