"""Which workers a job may use, whatever the policy: models, failures, drains, warm-up and priority."""

from collections.abc import Callable, Collection, Sequence

from router.core.job import Job, Refusal
from router.core.settings import SchedulerSettings
from router.core.worker import Worker

WARMED_UP_ACTIVE = 16
"""A returning worker's allowance of requests grows from one to this, and is then lifted."""
SPARE_SESSIONS = 0.25
"""A worker is spare while fewer interactive sessions than this are expected back soon."""
SPARE_BACKLOG_S = 0.25
"""Batch work queues at an engine only this deep, since nothing can overtake it there."""


def homes_for(job: Job, workers: Collection[Worker], settings: SchedulerSettings, now: float) -> list[Worker] | Refusal:
    request, warm_since = job.request, now - settings.warmup_s
    if request.pinned_to:
        return [worker for worker in workers if worker.id == request.pinned_to and worker.up] or Refusal.NO_WORKER
    model, tokens = request.model, request.tokens
    combined = [worker for worker in workers if not worker.aggregator and worker.up and model in worker.models]
    unusual = [w for w in combined if w.draining or w.returned_at > warm_since or w.context < tokens]
    return _homes_in_trouble(job, workers, settings, now) if unusual or job.failed_on or not combined else combined


def _homes_in_trouble(
    job: Job, workers: Collection[Worker], settings: SchedulerSettings, now: float
) -> list[Worker] | Refusal:
    request = job.request
    serving = [worker for worker in workers if request.model in worker.models]
    if not serving and any(worker.up for worker in workers):
        return Refusal.UNKNOWN_MODEL
    serving = [worker for worker in serving if worker.up]
    homes = [worker for worker in serving if not worker.draining]

    own = next((worker for worker in serving if worker.id == job.session.home), None)
    moving = own and own.draining and job.session.turns > 1 and not job.failed_on
    if own and moving and (now < own.next_move_at or not homes):
        return [own]

    def warming_up(worker: Worker) -> bool:
        share = (now - worker.returned_at) / settings.warmup_s if settings.warmup_s else 1
        return share < 1 and worker.active >= 1 + share * WARMED_UP_ACTIVE

    # Each wish gives way rather than leave no worker, so an aggregator serves when nothing else can.
    homes = _prefer(homes, lambda worker: not worker.aggregator)
    homes = _prefer(homes, lambda worker: worker.id not in job.failed_on)
    homes = _prefer(homes, lambda worker: request.tokens <= worker.context)
    homes = _prefer(homes, lambda worker: worker is own or not warming_up(worker))
    return homes or Refusal.NO_WORKER


def aggregators_for(job: Job, workers: Collection[Worker]) -> list[Worker]:
    request = job.request
    if not request.may_hand_off or job.failed_on:
        return []
    return [
        worker
        for worker in workers
        if worker.aggregator and worker.up and not worker.draining
        if request.model in worker.models and request.tokens <= worker.context
    ]


def spare(homes: Sequence[Worker], tokens: int, prefill_s: float, now: float) -> list[Worker]:
    """The homes that a batch job may use: those that no person is using or is about to."""
    unused = [worker for worker in homes if is_unused(worker, now)]
    ready = [worker for worker in unused if worker.backlog_s(now) <= SPARE_BACKLOG_S]
    if len(unused) < len(homes) and len(ready) <= len(homes) // 4:
        ready = []  # people are about, and the next one must not find a batch prefill in the way
    ready = [worker for worker in ready if not worker.active or worker.active_tokens + tokens <= worker.kv_tokens / 2]
    if not ready and prefill_s <= SPARE_BACKLOG_S:  # one small job at a time is in nobody's way
        return [worker for worker in homes if not worker.active]
    return ready


def is_unused(worker: Worker, now: float) -> bool:
    return worker.active == worker.batch_jobs and worker.resting.expected(now)[1] < SPARE_SESSIONS


def _prefer(workers: list[Worker], wish: Callable[[Worker], bool]) -> list[Worker]:
    return [worker for worker in workers if wish(worker)] or workers
