"""The default policy: where a request goes. docs/routing.md explains it, and pacing.py decides when it is sent."""

from router.scheduling.cost.speed import SLOW_LAG
from router.scheduling.jobs.job import Job, Plan, Wait
from router.scheduling.policies.candidates import Candidate, candidate_plans
from router.scheduling.policies.costs import WorkerEstimate
from router.scheduling.state.worker import Worker
from router.scheduling.view import View


def aggregate(job: Job, view: View) -> Plan | Wait:
    """Return the cheapest plan for a job, or a wait if a better one should soon be possible."""
    # Two common cases need no pricing: a warm turn, and a prompt of under a block.
    if home := _warm_home(job, view):
        return view.plan(job, home)
    if not job.request.blocks and job.request.tokens < view.settings.heavy_threshold:
        return view.plan(job, _least_busy_home(view))

    candidates = candidate_plans(job, view)
    if view.may_wait:
        candidates = [candidate for candidate in candidates if _has_memory(job, view, candidate.home)]
    if not candidates:
        return Wait.MEMORY
    if job.first_turn:
        candidates = _handoffs_from_free_aggregators(candidates) or candidates
    best = min(candidates, key=lambda candidate: candidate.cost_s)

    if view.may_wait and _should_wait_for_prefix(job, view, best.prefiller.worker):
        return Wait.PREFIX
    if view.may_wait and _should_wait_for_quieter_worker(job, view, best.prefiller):
        return Wait.BUSY
    return view.plan(job, best.home.worker, best.prefill_worker)


def _warm_home(job: Job, view: View) -> Worker | None:
    """Return the session's home, if that is plainly the best: it is healthy and free, and has kept the session's KV."""
    request = job.request
    if job.first_turn or not job.session.served.number:
        return None
    home = view.home_of(job) or view.home_of(job, view.aggregator_homes)
    if not home or max(home.speed.slowness) > 1:
        return None
    if not request.blocks:
        # The engine's blocks are smaller than ours, so it may have the prompt. But many short chats can share one name.
        is_next_turn = job.session.active <= 1 and not request.opens_conversation
        return home if is_next_turn else None

    if view.has_pool():
        return None  # every worker can load the session, so every turn is priced
    if home.backlog_s(view.now) >= view.tuning.brief_s or not home.surely_fits(request.tokens):
        return None
    new_tokens = view.new_tokens(job, home)
    evicted_tokens = new_tokens - job.added_tokens
    is_warm = evicted_tokens <= view.settings.block_size and new_tokens < view.settings.heavy_threshold
    return home if is_warm else None


def _least_busy_home(view: View) -> Worker:
    """Return the home with the fewest requests for its speed. One that is prefilling or very slow comes last."""

    def rank(worker: Worker) -> tuple[bool, float]:
        slowness = worker.slowness(view.now).decode
        comes_last = worker.backlog_s(view.now) > view.tuning.brief_s or slowness >= SLOW_LAG
        return comes_last, (1 + worker.active) * slowness

    return min(view.rotated(), key=rank)


def _has_memory(job: Job, view: View, home: WorkerEstimate) -> bool:
    """Return whether a home can take the job and leave its sessions room to grow.

    The longer a prompt has waited, the more of that room it may take. So smaller ones cannot keep a large one out.
    """
    worker = home.worker
    if not home.is_cold or not worker.reports_kv_size or worker.is_idle(view.now):
        return True
    share_of_wait_left = (job.wait_ends_at - view.now) / (job.wait_ends_at - job.arrived_at)
    return home.fill <= 1 - job.statistics.headroom(view.tuning) * share_of_wait_left


def _handoffs_from_free_aggregators(candidates: list[Candidate]) -> list[Candidate]:
    """Return the handoffs from an aggregator that has nothing to do and is not slow. They stall nobody."""
    handoffs = []
    for candidate in candidates:
        worker = candidate.prefill_worker
        is_free_aggregator = worker and worker.aggregator and not worker.active
        if is_free_aggregator and candidate.prefiller.prefill_s < SLOW_LAG * candidate.home.prefill_s:
            handoffs.append(candidate)
    return handoffs


def _should_wait_for_prefix(job: Job, view: View, worker: Worker) -> bool:
    """Return whether a handoff is bringing the job's prefix to this worker, soon enough to be worth waiting for."""
    hit = worker.cache.lookup(job.request, view.now)
    if hit.coming_tokens == hit.after_prefills_tokens or hit.coming_from in worker.queued:
        return False
    saved_s = view.cost.prefill_s(hit.coming_tokens - hit.after_prefills_tokens, hit.after_prefills_tokens)
    # A prefix that is long overdue is no better than one that is far off.
    comes_soon = abs(hit.ready_at - view.now) < view.settings.allowed_ttft_s(saved_s)
    return saved_s >= view.tuning.brief_s and comes_soon


def _should_wait_for_quieter_worker(job: Job, view: View, prefiller: WorkerEstimate) -> bool:
    """Return whether a long, cold prefill should wait for some worker's replies to end, before it gets a worker.

    It waits here for at most its own prefill time, counted from its arrival. Once it has a worker, `Pacer._send_at`
    can make it wait there too. Both limits count from its arrival, so the two waits overlap and do not add up.

    Here every open request counts as a reply, since one that is still prefilling will soon be replying.
    """
    has_time = view.now - job.arrived_at < prefiller.prefill_s
    if not (prefiller.is_cold and has_time):
        return False
    return view.tuning.should_let_replies_end(prefiller.interactive_requests, prefiller.prefill_s, prefiller.reply_s)
