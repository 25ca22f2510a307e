"""The metrics that are read from the scheduler at each scrape: workers, queues and admission."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Literal

from router.scheduling import SLOW_LAG, Fleet, JobLike, Scheduler, Worker
from router.telemetry.registry import NO_VALUE, MetricRegistry, ValuesByLabels


def watch_fleet(metrics: MetricRegistry, scheduler: Scheduler, now: Callable[[], float]) -> None:
    """Declare the metrics of the workers, the sessions and the queues."""
    fleet = scheduler.fleet
    _watch_workers(metrics, fleet, now)
    metrics.watch("sessions", "Sessions remembered", lambda: len(fleet.sessions))
    metrics.watch("queued_requests", "Requests queued in the router", partial(_queued_requests, scheduler), "priority")
    metrics.watch(
        "handoff_barred", "Whether the pair gets no handoffs", partial(_open_circuits, fleet), "aggregator", "worker"
    )


def _watch_workers(metrics: MetricRegistry, fleet: Fleet, now: Callable[[], float]) -> None:
    def gauge(name: str, help: str, read: Callable[[Worker], float | None]) -> None:
        """Declare a gauge with a series for each worker for which `read` has a value."""

        def read_all() -> ValuesByLabels:
            values = {(worker.id, worker.role): read(worker) for worker in fleet.workers.values()}
            return {labels: value for labels, value in values.items() if value is not None}

        metrics.watch(name, help, read_all, "worker", "role")

    gauge("worker_up", "Whether the worker can take requests", lambda w: w.up)
    gauge("worker_draining", "Whether the worker is being drained", lambda w: w.draining)
    gauge("worker_active_requests", "Requests that this router has on the worker", lambda w: len(w.jobs))
    gauge("worker_foreign_requests", "Requests that came another way", lambda w: w.active - len(w.jobs))
    gauge("worker_prefill_backlog_tokens", "Prompt tokens still to prefill", lambda w: w.backlog_tokens)
    gauge("worker_prefill_backlog_seconds", "Predicted time to prefill the backlog", lambda w: w.backlog_s(now()))
    gauge("worker_kv_capacity_tokens", "KV capacity", lambda w: w.kv_tokens)
    gauge("worker_kv_fill_ratio", "Share of KV in open requests", lambda w: w.active_tokens / w.kv_tokens)
    gauge("worker_index_fill_ratio", "Share of KV that is cached", lambda w: w.index.tokens / w.kv_tokens)
    gauge("worker_sessions", "Sessions seen in the last minute", lambda w: fleet.sessions_left(w, now()))
    gauge("worker_prefill_slowness", "Prefill time divided by the usual worker's", lambda w: w.speed.slowness.prefill)
    gauge("worker_decode_slowness", "Step time divided by the usual worker's", lambda w: w.speed.slowness.decode)
    gauge("worker_slow", "Whether the worker is far slower than its peers", lambda w: w.speed.lag >= SLOW_LAG)
    gauge("worker_slices_paused", "Whether slices have failed on the worker", lambda w: w.slices.is_paused(now()))
    gauge("tuner_batch_size", "Advised limit on requests in a batch", partial(_advised, fleet, "batch_size"))
    gauge("tuner_token_budget", "Advised limit on tokens in a step", partial(_advised, fleet, "token_budget"))


def _advised(fleet: Fleet, limit: Literal["batch_size", "token_budget"], worker: Worker) -> int | None:
    """Return one of the limits that the tuner advises for a worker, or None if it has no advice."""
    if not worker.models:
        return None
    advice = fleet.statistics_of(worker).tuner.advise(worker.kv_tokens)
    return getattr(advice, limit) if advice else None


def _queued_requests(scheduler: Scheduler) -> ValuesByLabels:
    """Count the requests that wait for admission, for a worker, or for their turn on a worker."""
    queued: list[JobLike] = []
    for admission in scheduler.admissions.values():
        queued.extend(admission.queue)
    for worker in scheduler.fleet.workers.values():
        queued.extend(job for job in worker.queued if job not in worker.prefills)
    batch = sum(job.request.batch for job in queued)
    return {("interactive",): len(queued) - batch, ("batch",): batch}


def _open_circuits(fleet: Fleet) -> ValuesByLabels:
    """Return 1 for each pair of sender and home that gets no handoffs, and 0 for the aggregators' other pairs.

    A combined worker appears as a sender only while its circuit is open.
    """
    aggregators = [worker for worker in fleet.workers.values() if worker.aggregator]
    homes = [worker for worker in fleet.workers.values() if not worker.aggregator]
    pairs: dict[tuple[str, ...], float] = {(sender.id, home.id): 0 for sender in aggregators for home in homes}
    for home in homes:
        for sender_id in home.open_circuits:
            pairs[sender_id, home.id] = 1
    return pairs


def watch_admission(
    metrics: MetricRegistry, scheduler: Scheduler, key_names: Callable[[], Collection[str]], now: Callable[[], float]
) -> None:
    """Declare the metrics of admission. `key_names` is called at each scrape, because a reload changes the keys."""
    admissions = scheduler.admissions.values()

    def each_key() -> list[tuple[str]]:
        return [(key,) for key in key_names() or [NO_VALUE]]

    def each_key_and_result() -> list[tuple[str, str]]:
        return [(key, result) for (key,) in each_key() for result in ("admitted", "refused")]

    def decisions() -> ValuesByLabels:
        return _add_up((labels, count) for admission in admissions for labels, count in admission.counts.items())

    def waiting_sessions() -> ValuesByLabels:
        jobs = (job for admission in admissions for job in admission.queue)
        return _add_up(((job.request.key,), 1) for job in jobs if not job.admitted)

    def gpu_seconds() -> ValuesByLabels:
        return _add_up(((key,), gpu_s) for admission in admissions for key, gpu_s in admission.gpu_s.items())

    decisions_help = "New sessions that were admitted or refused"
    metrics.watch("admissions_total", decisions_help, decisions, "key", "result", zeros=each_key_and_result)
    metrics.watch("waiting_sessions", "Sessions that wait to be admitted", waiting_sessions, "key", zeros=each_key)
    metrics.watch("gpu_seconds_total", "Estimated GPU time", gpu_seconds, "key", zeros=each_key)
    metrics.watch("saturation", "Demand divided by capacity", lambda: _saturation(scheduler, now()), "model")


def _add_up(values: Iterable[tuple[tuple[str, ...], float]]) -> ValuesByLabels:
    """Add up values whose first label is an API key's name. With no keys, every request has the empty name."""
    sums: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for (key, *other_labels), value in values:
        sums[key or NO_VALUE, *other_labels] += value
    return sums


def _saturation(scheduler: Scheduler, now: float) -> ValuesByLabels:
    """Return the saturation of each model that some worker serves."""
    fleet = scheduler.fleet
    served = {fleet.statistics_of(worker) for worker in fleet.workers.values() if worker.models}
    return {
        (model,): scheduler.admission(statistics).saturation(now)
        for model, statistics in fleet.models.items()
        if statistics in served
    }
