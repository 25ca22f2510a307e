"""Which workers a job may use, whatever the policy.

`eligible_workers` goes by models, contexts, failures, drains and warm-up. For a job that has been admitted,
`spare_workers` and `usable_now` narrow those further, by batch priority and by `max_active`.
"""

from collections.abc import Callable, Collection, Sequence, Set

import msgspec

from router.request import Request
from router.scheduling.cost.tokens import TEXT_NOISE
from router.scheduling.jobs.job import Job, Plan, Reason, Refusal, Wait
from router.scheduling.state.worker import Worker
from router.scheduling.tuning import Tuning

WARMED_UP_ACTIVE = 16  # a returning worker's allowance of requests grows from one to this, and is then lifted
OPEN_REPLY_SHARE = 1 / 8  # of a context: the room that is wanted for a reply on which the client set no limit
INTERACTIVE_RESERVE = 0.25  # the share of the workers that batch work leaves free, while people use the fleet


class Eligible(msgspec.Struct, frozen=True):
    """The workers that a job may use."""

    homes: list[Worker]  # that could decode it
    aggregators: list[Worker]  # that could prefill it for a home
    aggregator_homes: list[Worker]  # aggregators that could also be its home


def eligible_workers(job: Job, workers: Collection[Worker], now: float) -> Eligible | Plan | Refusal:
    """Return the workers that can serve a job. Return a plan instead where there is nothing to choose or wait for."""
    request = job.request
    if request.pinned_to:
        return _pinned_plan(job, workers)

    serving = [worker for worker in workers if worker.up and request.model in worker.models]
    aggregators = [worker for worker in serving if worker.aggregator]
    wanted_context = _wanted_context(request)
    may_not_fit = job.attempts.refused_context > 0 or any(worker.context < wanted_context for worker in serving)
    if may_not_fit:
        serving = _accepting_length(job, [worker for worker in workers if request.model in worker.models])

    homes = [worker for worker in serving if not worker.aggregator]
    if job.attempts.failed_on or may_not_fit or not homes or _any_is_impaired(homes, job.settings.warmup_s, now):
        homes = _best_available(job, serving, now) or _draining_as_last_resort(job, serving, workers)
    if not homes:
        return _refusal(job, serving, workers)

    if not request.generates:
        return Plan(min(homes, key=lambda worker: worker.active), None, Reason.STATELESS)
    if all(request.tokens > home.context for home in homes):  # the client needs an engine's error, and needs it now
        home = min(homes, key=lambda worker: (worker.id != job.session.home, worker.active))
        return Plan(home, None, job.reason_for(home))
    if not aggregators or homes[0].aggregator or job.attempts.failed_on:
        return Eligible(homes, aggregators=[], aggregator_homes=[])
    return _with_aggregators(job, homes, aggregators, now)


def _pinned_plan(job: Job, workers: Collection[Worker]) -> Plan | Refusal:
    """Return the plan for a job that only one worker can serve."""
    for worker in workers:
        if worker.id == job.request.pinned_to and worker.up:
            return Refusal.TRIED_ALL if job.attempts.failed_on else Plan(worker, None, Reason.PINNED)
    return Refusal.NO_WORKER


def _any_is_impaired(workers: list[Worker], warmup_s: float, now: float) -> bool:
    """Return whether any of these workers is draining, warming up or being avoided."""
    warm_since = now - warmup_s
    return any(worker.draining or worker.returned_at > warm_since or worker.avoided_until > now for worker in workers)


def _best_available(job: Job, serving: list[Worker], now: float) -> list[Worker]:
    """Return the homes for a job when some workers are less fit than others.

    Most of the rules are preferences, which give way rather than leave no worker. So an aggregator serves when no
    combined worker is up.
    """
    homes = [worker for worker in serving if not worker.draining]
    own_home = next((worker for worker in serving if worker.id == job.session.home), None)
    if own_home and _stays_on_draining_home(job, own_home, homes, now):
        return [own_home]

    homes = _prefer(homes, lambda worker: not worker.aggregator)
    homes = [worker for worker in homes if worker.id not in job.attempts.failed_on]
    homes = _best_fitting(job.request, homes)
    homes = _prefer(homes, lambda worker: worker.retry_at <= now)
    homes = _prefer(homes, lambda worker: worker is own_home or worker.avoided_until <= now)
    return _prefer(homes, lambda worker: worker is own_home or not _is_at_warmup_limit(job, worker, now))


def _prefer(workers: list[Worker], is_preferred: Callable[[Worker], bool]) -> list[Worker]:
    """Return the preferred workers or, if there is none, all of them."""
    return [worker for worker in workers if is_preferred(worker)] or workers


def _stays_on_draining_home(job: Job, home: Worker, other_homes: list[Worker], now: float) -> bool:
    """Return whether a session's turn stays on its home, though that drains. Sessions leave it one at a time."""
    if not home.draining or not job.session.served.number or job.attempts.failed_on:
        return False
    may_leave = other_homes and now >= home.next_move_at
    return not may_leave and home in _best_fitting(job.request, [home, *other_homes])


def _is_at_warmup_limit(job: Job, worker: Worker, now: float) -> bool:
    """Return whether a worker that has just come back has all the requests that it may have so far."""
    warmup_s = job.settings.warmup_s
    if not warmup_s:
        return False
    progress = (now - worker.returned_at) / warmup_s
    return progress < 1 and worker.active >= 1 + progress * WARMED_UP_ACTIVE


def _draining_as_last_resort(job: Job, serving: list[Worker], workers: Collection[Worker]) -> list[Worker]:
    """Return a model's workers if they all drain while the rest of the fleet goes on. A drain must not end a model."""
    fleet_goes_on = any(worker.up and not worker.draining for worker in workers)
    if fleet_goes_on and all(worker.draining for worker in serving):
        return [worker for worker in serving if worker.id not in job.attempts.failed_on]
    return []


def _refusal(job: Job, serving: list[Worker], workers: Collection[Worker]) -> Refusal:
    """Return why a job has no home."""
    if any(worker.id in job.attempts.failed_on for worker in serving):
        return Refusal.TRIED_ALL
    is_listed = any(job.request.model in worker.models for worker in workers)
    if not is_listed and any(worker.up for worker in workers):
        return Refusal.UNKNOWN_MODEL
    return Refusal.NO_WORKER


def _with_aggregators(job: Job, homes: list[Worker], aggregators: list[Worker], now: float) -> Eligible:
    """Return these homes, with the aggregators that could prefill the job and those that could be its home."""
    available = [worker for worker in aggregators if not worker.draining and worker.avoided_until <= now]
    wanted_context = _wanted_context(job.request)
    aggregator_homes = [worker for worker in available if wanted_context <= worker.context]
    if not job.may_hand_off:
        return Eligible(homes, [], aggregator_homes)
    # A prefill leg needs no room for the reply. If the prompt fits its home, it fits an aggregator of that context.
    prefill_context = min(_max_prompt_tokens(job.request), *(home.context for home in homes))
    return Eligible(homes, [worker for worker in available if prefill_context <= worker.context], aggregator_homes)


# Context lengths


def _max_prompt_tokens(request: Request) -> float:
    """Return how long the prompt may turn out to be. The part that no engine has counted is only estimated."""
    _, counted_tokens = request.known
    return request.tokens + TEXT_NOISE * (request.tokens - counted_tokens)


def _wanted_context(request: Request) -> float:
    """Return the context in which the request is surely neither refused nor cut short."""
    prompt_tokens = _max_prompt_tokens(request)
    if not request.generates:
        return prompt_tokens
    if request.max_reply_tokens is None:
        return prompt_tokens / (1 - OPEN_REPLY_SHARE)
    return prompt_tokens + request.max_reply_tokens


def _accepting_length(job: Job, workers: Sequence[Worker]) -> list[Worker]:
    """Return the workers that are up, and are not expected to refuse the request for its length.

    If no worker would take it, up or down, return those with the longest context: the client needs an engine's error.
    """
    accepting = [worker for worker in workers if _accepts_length(job, worker)]
    # The tokens of a request that generates nothing may be those of many inputs, each of which fits.
    if job.request.generates and any(not worker.aggregator for worker in accepting):
        return [worker for worker in accepting if worker.up]
    up = [worker for worker in workers if worker.up]
    homes = [worker for worker in up if not worker.aggregator and not worker.draining]
    longest = max((worker.context for worker in homes), default=0)
    return [worker for worker in up if worker.context >= longest or worker in accepting]


def _accepts_length(job: Job, worker: Worker) -> bool:
    if worker.context <= job.attempts.refused_context:
        return False
    needed_tokens = job.request.tokens
    if not worker.shortens_replies:
        needed_tokens += job.request.max_reply_tokens or 0
    return needed_tokens <= worker.context


def _best_fitting(request: Request, workers: list[Worker]) -> list[Worker]:
    """Return the workers on which the request surely fits or, if there is none, those that come closest."""
    longest = max((worker.context for worker in workers), default=0)
    wanted_context = min(_wanted_context(request), longest)
    return [worker for worker in workers if worker.context >= wanted_context]


# Batch work


def spare_workers(job: Job, workers: Eligible, awaited_models: Set[str], tuning: Tuning, now: float) -> Eligible:
    """Return the workers for a batch job: those that no interactive request is using, waiting for or about to need.

    `awaited_models` are the models for which an interactive job is waiting.
    """
    not_awaited = [home for home in workers.homes if home.models.isdisjoint(awaited_models)]
    unused = [home for home in not_awaited if home.active == home.batch_jobs]
    spare = [home for home in unused if home.idle.expected(now).sessions_soon < tuning.spare_sessions]
    people_use_the_fleet = len(spare) < len(workers.homes)

    homes = [home for home in spare if _has_room_for_batch(job, home, tuning, now)]
    if people_use_the_fleet and len(homes) <= int(INTERACTIVE_RESERVE * len(workers.homes)):
        homes = []
    # Batch work queues for a worker that has its prompt, rather than compute that again.
    homes += [home for home in spare if home not in homes and _has_most_of_prompt(job, home, now)]
    if not homes and job.statistics.cost.prefill_s(job.request.tokens, 0) < tuning.brief_s:
        homes = [home for home in unused if not home.active]  # one small job at a time delays nobody
    aggregators = [] if people_use_the_fleet else workers.aggregators
    return Eligible(homes, aggregators, aggregator_homes=[])


def _has_room_for_batch(job: Job, worker: Worker, tuning: Tuning, now: float) -> bool:
    if not worker.active:
        return True
    return worker.backlog_s(now) <= tuning.brief_s and worker.fill(now, job.request.tokens) <= 1 - tuning.headroom


def _has_most_of_prompt(job: Job, worker: Worker, now: float) -> bool:
    return 2 * worker.cache.lookup(job.request, now).coming_tokens > job.request.tokens


# max_active, and the second leg of a handoff through a pool


def usable_now(job: Job, workers: Eligible, now: float) -> Eligible | Wait:
    """Return the workers that are under `max_active`. After a write to a pool, prefer the homes that can load it."""
    prefilled_by = job.first_plan.prefill_worker if job.first_plan else None
    if job.settings.max_active:
        # A session's own home stays in, so that the job can wait for room there rather than leave its cache.
        may_wait_for_home = now < job.wait_ends_at and not prefilled_by
        own_home_id = job.session.home if may_wait_for_home else None

        def with_room(homes: list[Worker]) -> list[Worker]:
            return [home for home in homes if home.id == own_home_id or is_under_max_active(job, home)]

        workers = Eligible(with_room(workers.homes), workers.aggregators, with_room(workers.aggregator_homes))
    if prefilled_by:
        reachable = [home for home in workers.homes if prefilled_by.id not in home.open_circuits]
        loaders = [home for home in reachable if home.can_load_from(prefilled_by)]
        workers = Eligible(loaders or workers.homes, aggregators=[], aggregator_homes=[])
    return workers if workers.homes else Wait.MAX_ACTIVE


def is_under_max_active(job: Job, worker: Worker) -> bool:
    """Return whether `max_active` lets the worker take another request."""
    max_active = job.settings.max_active
    if max_active is None:
        return True
    if max_active == "auto":
        advice = job.statistics.tuner.advise(worker.kv_tokens)
        return not advice or len(worker.jobs) < advice.batch_size
    return len(worker.jobs) < max_active
