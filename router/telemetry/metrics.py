"""The metrics that are counted as requests pass. docs/metrics.md describes every metric."""

from collections.abc import Callable, Collection
from itertools import product

from router.scheduling import Job, Reason, Scheduler
from router.telemetry import fleet_metrics
from router.telemetry.observer import Observer
from router.telemetry.record import MissCause, Outcome, RequestRecord, cached_at_home, reused_tokens
from router.telemetry.registry import NO_VALUE, MetricRegistry, ValuesByLabels

LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 30, 60, 120, 300, 600)
TPOT_BUCKETS = (0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1, 5, 30, 120)
OVERHEAD_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1, 5)

MAX_MODELS = 64  # any further models share the label `other`
PATHS = ("local", "offloaded")
LATER_TURN_REASONS = frozenset((Reason.HOME, Reason.MOVED, Reason.COLD))
LIMIT_CODES = (
    "body_too_large",
    "body_timeout",
    "json_too_deep",
    "too_many_values",
    "too_many_fields",
    "too_many_media",
    "parser_busy",
    "memory_full",
    "too_many_requests",
    "key_concurrency",
    "key_tokens",
    "out_of_sockets",
    "client_stalled",
    "unread_replies",
)


class Metrics(MetricRegistry, Observer):
    """Counts each request when it ends, and has the counters that the proxy and the backends add to themselves."""

    def __init__(
        self, scheduler: Scheduler, now: Callable[[], float], on_error: Callable[[str, Exception], None]
    ) -> None:
        super().__init__(on_error)
        self._fleet = scheduler.fleet
        self._known_models: set[str] = set()
        self._known_dialects_and_models: set[tuple[str, str]] = set()
        self._requests_by_worker: dict[str, int] = {}
        self._declare_request_metrics()
        self._declare_cache_metrics()
        self._declare_leg_metrics()
        fleet_metrics.watch_fleet(self, scheduler, now)

    def watch_admission(
        self, scheduler: Scheduler, key_names: Callable[[], Collection[str]], now: Callable[[], float]
    ) -> None:
        """Declare the metrics of admission, which have a series for each configured API key."""
        fleet_metrics.watch_admission(self, scheduler, key_names, now)

    def _declare_request_metrics(self) -> None:
        counter = self.counter
        histogram = self.histogram
        self.requests = counter("requests", "Requests that have ended", "model", "dialect", "reason", "outcome")
        self.tokens = counter("tokens", "Tokens used: prompt or output", "model", "key", "kind")
        self.first_tokens = counter(
            "first_tokens", "Streamed replies that began on_time or late", "model", "priority", "timing"
        )
        self.ttft = histogram(
            "ttft", "Time to the first token of streamed replies", LATENCY_BUCKETS, "model", "path", "priority"
        )
        self.tpot = histogram(
            "tpot", "Mean time for each later token of a stream", TPOT_BUCKETS, "model", "path", "priority"
        )
        self.latency = histogram("latency", "Time to the end of completed replies", LATENCY_BUCKETS, "path", "priority")
        self.queue_time = histogram("queue", "Time queued in the router before dispatch", LATENCY_BUCKETS, "priority")
        self.overhead = histogram("overhead", "Time to read a prompt and decide", OVERHEAD_BUCKETS)
        self.limits = counter(
            "limits_reached", "Requests and connections that were ended by a limit", "code", values=LIMIT_CODES
        )
        self.watch("worker_model", "The base model that a worker serves", self._read_worker_models, "worker", "model")
        self.watch(
            "worker_requests_total", "Requests that had this worker as their home", self._read_worker_requests, "worker"
        )
        # Looking a series up starts it at zero.
        self.queue_time("interactive")
        for path in PATHS:
            self.latency(path, "interactive")

    def _declare_cache_metrics(self) -> None:
        counter = self.counter
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were found cached", "model", "key")
        self.checked_tokens = counter(
            "checked_prompt_tokens", "Prompt tokens of local replies that report their cache hits", "dialect"
        )
        self.predicted_hits = counter("predicted_cached_tokens", "Checked tokens predicted to be cached", "dialect")
        self.reported_hits = counter("reported_cached_tokens", "Checked tokens reported as cached", "dialect")
        self.mispredicted_hits = counter(
            "mispredicted_cached_tokens", "The gap between predicted and reported hits, either way", "dialect"
        )
        self.later_turn_tokens = counter(
            "later_turn_tokens", "Prompt tokens after a session's first turn", "cache", values=("hit", "miss")
        )
        self.session_lookups = counter("session_lookups", "Prompts, by what identified their session", "identified_by")
        self.misses = counter("cache_misses", "Later turns that computed far more than they added", "key", "cause")
        self.miss_time = counter("cache_miss_gpu_seconds", "Predicted GPU time that those turns lost", "key", "cause")
        for cause in MissCause:
            self.misses(NO_VALUE, cause)
            self.miss_time(NO_VALUE, cause)

    def _declare_leg_metrics(self) -> None:
        counter = self.counter
        self.handoffs = counter(
            "handoffs",
            "Handoffs that were begun, by how they ended",
            "outcome",
            values=("completed", "prefill_failed", "prefill_late", "no_loader", "decode_failed", "abandoned"),
        )
        self.handoff_tokens = counter("handoff_tokens", "Tokens that homes lacked in completed handoffs")
        self.handoff_time = self.histogram(
            "handoff", "Time of the prefill leg, the wait for a write, and the decode leg", LATENCY_BUCKETS, "leg"
        )
        self.transfers = counter(
            "transfers",
            "Handoffs, by what the home's counters show",
            "result",
            values=("arrived", "partial", "recomputed", "not_needed", "unverified"),
        )
        self.decode_stall = counter("decode_stall_seconds", "Predicted prefill time, times the replies that it stalled")
        self.slices = counter(
            "slices",
            "Slices of long prefills, and prompts that had no token ids to slice",
            "result",
            values=("done", "failed", "no_ids"),
        )
        self.retries = counter(
            "retries",
            "Attempts that failed before their first token",
            "cause",
            values=("connect", "broken", "status", "hung"),
        )
        self.outages = counter(
            "worker_outages", "Times that a worker was taken out", "state", values=("down", "ejected", "asleep")
        )

    def leg_sent(self, job: Job) -> None:
        leg = job.leg
        if leg and leg.worker.decoding:
            self.decode_stall().inc(leg.prefill_s * leg.worker.decoding)

    def ended(self, record: RequestRecord, job: Job | None) -> None:
        model = NO_VALUE
        if job and job.request.model:
            model = self._model_label(job.statistics.name)
        self._count_request(record, model)
        if not job:
            return
        self._count_tokens(record, job, model)
        if record.identified_by:
            self.session_lookups(record.identified_by).inc()
            self._observe_times(record, model)
            self._count_cache_hits(record, job)
        if record.miss_cause:
            self.misses(record.key or NO_VALUE, record.miss_cause).inc()
            self.miss_time(record.key or NO_VALUE, record.miss_cause).inc(record.lost_gpu_s or 0)

    def _count_request(self, record: RequestRecord, model: str) -> None:
        if (record.dialect, model) not in self._known_dialects_and_models:
            self._start_request_series(record.dialect, model)
        self.requests(model, record.dialect, record.reason or NO_VALUE, record.outcome).inc()
        if record.error and record.error in LIMIT_CODES:
            self.limits(record.error).inc()
        if record.overhead_s is not None:
            self.overhead().observe(record.overhead_s)
        if record.queue_s is not None:
            self.queue_time(record.priority).observe(record.queue_s)
        if record.worker in self._fleet.workers:
            self._requests_by_worker[record.worker] = self._requests_by_worker.get(record.worker, 0) + 1

    def _count_tokens(self, record: RequestRecord, job: Job, model: str) -> None:
        key = record.key or NO_VALUE
        for kind, tokens in record.tokens.items():
            self.tokens(model, key, kind).inc(tokens)
        cached = reused_tokens(record, job)
        if cached is not None:
            self.cached_tokens(model, key).inc(cached)

    def _observe_times(self, record: RequestRecord, model: str) -> None:
        path = "offloaded" if record.prefill_worker else "local"
        priority = record.priority
        if record.outcome is Outcome.OK and record.latency_s is not None:
            self.latency(path, priority).observe(record.latency_s)
        if record.ttft_s is None:
            return
        self.ttft(model, path, priority).observe(record.ttft_s)
        self.first_tokens(model, priority, "on_time" if record.on_time else "late").inc()
        tpot_s = record.tpot_s
        if tpot_s is not None:
            self.tpot(model, path, priority).observe(tpot_s)

    def _count_cache_hits(self, record: RequestRecord, job: Job) -> None:
        """Count a later turn's hits, and compare the hits that the engine reported with the prediction."""
        if record.outcome is Outcome.OK and record.reason in LATER_TURN_REASONS:
            cached = cached_at_home(record, job)
            self.later_turn_tokens("hit").inc(cached)
            self.later_turn_tokens("miss").inc(record.prompt_length - cached)
        predicted = record.predicted_cached_tokens
        reported = record.cached_tokens
        if record.prompt_tokens and predicted is not None and reported is not None:
            self.checked_tokens(record.dialect).inc(record.prompt_tokens)
            self.predicted_hits(record.dialect).inc(predicted)
            self.reported_hits(record.dialect).inc(reported)
            self.mispredicted_hits(record.dialect).inc(abs(predicted - reported))

    def _model_label(self, base_model: str) -> str:
        """Return the label for a base model that a worker lists, and start a new model's series at zero.

        Adapters count under their base model, because a training run makes thousands of them.
        """
        if base_model in self._known_models:
            return base_model
        if len(self._known_models) >= MAX_MODELS:
            return "other"
        self._known_models.add(base_model)
        for timing in "on_time", "late":
            self.first_tokens(base_model, "interactive", timing)
        for path in PATHS:
            self.ttft(base_model, path, "interactive")
            self.tpot(base_model, path, "interactive")
        return base_model

    def _start_request_series(self, dialect: str, model: str) -> None:
        """Start the request counters at zero, so that `rate` shows the first error or the first moved session."""
        self._known_dialects_and_models.add((dialect, model))
        for outcome in Outcome:
            self.requests(NO_VALUE, dialect, NO_VALUE, outcome)
        if model != NO_VALUE:
            for reason, outcome in product((*Reason, NO_VALUE), Outcome):
                self.requests(model, dialect, reason, outcome)

    def _read_worker_models(self) -> ValuesByLabels:
        fleet = self._fleet
        probed = [worker for worker in fleet.workers.values() if worker.models]
        return {(worker.id, self._model_label(fleet.statistics_of(worker).name)): 1 for worker in probed}

    def _read_worker_requests(self) -> ValuesByLabels:
        """Return each worker's requests, and forget the workers that have left, because pods come and go."""
        counts = {worker_id: self._requests_by_worker.get(worker_id, 0) for worker_id in self._fleet.workers}
        self._requests_by_worker = counts
        return {(worker_id,): count for worker_id, count in counts.items()}
