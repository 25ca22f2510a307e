"""Which workers a job may use, whatever the policy: models, failures, drains, warm-up and caps."""

from collections.abc import Callable, Iterable

from router.core.job import Job, Refusal
from router.core.settings import SchedulerSettings
from router.core.worker import Worker

WARMED_UP_ACTIVE = 16
"""A returning worker's allowance of requests grows from one to this, and is then lifted."""


def homes_for(job: Job, workers: Iterable[Worker], settings: SchedulerSettings, now: float) -> list[Worker] | Refusal:
    request, workers = job.request, list(workers)
    if request.pinned_to:
        return [worker for worker in workers if worker.id == request.pinned_to and worker.up] or Refusal.NO_WORKER
    serving = [worker for worker in workers if request.model in worker.models]
    if not serving and any(worker.up for worker in workers):
        return Refusal.UNKNOWN_MODEL
    serving = [worker for worker in serving if worker.up]
    homes = [worker for worker in serving if not worker.draining]

    own = next((worker for worker in serving if worker.id == job.session.home), None)
    if own and own.draining and not job.failed_on and (now < own.next_move_at or not homes):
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


def aggregators_for(job: Job, workers: Iterable[Worker]) -> list[Worker]:
    request = job.request
    if not request.may_hand_off or job.failed_on:
        return []
    return [
        worker
        for worker in workers
        if worker.aggregator and worker.up and not worker.draining
        if request.model in worker.models and request.tokens <= worker.context
    ]


def _prefer(workers: list[Worker], wish: Callable[[Worker], bool]) -> list[Worker]:
    return [worker for worker in workers if wish(worker)] or workers
