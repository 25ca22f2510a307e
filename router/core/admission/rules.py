"""Which of its eligible workers an admitted job may use now: room for batch work, and `max_active`."""

import math

from router.core.admission.eligibility import Eligible
from router.core.admission.queue import Queues
from router.core.job import Job, Wait
from router.core.settings import SchedulerSettings
from router.core.worker import Worker

SPARE_SESSIONS = 0.25  # a worker is spare while fewer interactive sessions than this are expected back soon
WARM = 0.75  # of a prompt; batch work queues for a worker that has this much, rather than compute it again
SPARE_BACKLOG_S = 0.25  # batch work queues at an engine only this deep, since nothing can overtake it there


def narrow(
    job: Job, workers: Eligible, queues: Queues, settings: SchedulerSettings, owed: bool, now: float
) -> Eligible | Wait:
    """`owed` is whether batch work has had less than its guaranteed share."""
    sender = job.first_plan and job.first_plan.aggregator  # it has prefilled the job, and written to its pool
    if job.request.batch and not sender:
        spare = _spare(job, workers, queues.interactive_models(), now)
        if not spare.homes and not owed:
            return Wait.NO_SPARE
        workers = spare if spare.homes else workers
    if settings.max_active:
        # It waits for room rather than leave its cache.
        own = job.session.home if queues.may_wait(job, now) and not sender else None
        workers = workers._replace(homes=[w for w in workers.homes if w.id == own or has_room(job, w, settings)])
    if sender:
        loaders = [home for home in workers.homes if home.can_load_from(sender) and sender.id not in home.barred]
        workers = workers._replace(homes=loaders or workers.homes)
    return workers if workers.homes else Wait.MAX_ACTIVE


def has_room(job: Job, worker: Worker, settings: SchedulerSettings) -> bool:
    if settings.max_active == "auto":
        advice = job.statistics.tuner.advise(worker.kv_tokens)
        return not advice or len(worker.jobs) < advice.batch_size
    return len(worker.jobs) < (settings.max_active or math.inf)


def _spare(job: Job, workers: Eligible, wanted_models: set[str], now: float) -> Eligible:
    """The workers that no interactive request is using, is waiting for, or is about to need."""
    tokens, homes = job.request.tokens, [home for home in workers.homes if home.models.isdisjoint(wanted_models)]
    unused = [w for w in homes if w.active == w.batch_jobs and w.idle.expected(now)[1] < SPARE_SESSIONS]
    ready = [worker for worker in unused if worker.backlog_s(now) <= SPARE_BACKLOG_S]
    shared = len(unused) < len(workers.homes)
    if shared and len(ready) <= len(workers.homes) // 4:
        ready = []  # the next interactive request must not find a batch prefill in its way
    ready = [worker for worker in ready if not worker.active or worker.active_tokens + tokens <= worker.kv_tokens / 2]
    ready += [w for w in unused if w not in ready and w.cache.lookup(job.request, now).coming_tokens > WARM * tokens]
    if not ready and job.statistics.cost.prefill_s(tokens, 0) <= SPARE_BACKLOG_S:
        ready = [worker for worker in homes if not worker.active]  # one small job at a time delays nobody
    return Eligible(ready, [] if shared else workers.aggregators)
