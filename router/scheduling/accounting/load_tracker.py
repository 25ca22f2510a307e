"""What each step of a job's life does to the workers' load, to its session and to the cache indexes.

A plan adds load, a pending turn and blocks in flight, all of which end with the job. Only an engine's reply writes to
an index or to a session's served turn, so a failure has nothing to undo.
"""

import math

import msgspec

from router.kvcache import PRESUMED_MARGIN, InFlight, KvPool, common_blocks
from router.request import Request, Usage
from router.scheduling.accounting.cost_updates import CostUpdate
from router.scheduling.jobs.job import Job, Leg, LegKind, Phase, Plan, Reason, ReplyStart
from router.scheduling.sessions.table import Turn
from router.scheduling.settings import SchedulerSettings
from router.scheduling.state.fleet import Fleet
from router.scheduling.state.sent_prefills import SentPrefill
from router.scheduling.state.worker import QueuedPrefill, Worker
from router.scheduling.view import hands_off_through_pool

WRITE_TIME_WINDOW = 8  # handoffs in the moving mean of a pool's write time
MIN_HIT_SHARE = 0.75  # of the expected cached tokens. Text blocks are estimates, so a smaller shortfall proves nothing


class LoadTracker:
    """Records each step that `Lifecycle` takes. It decides nothing. The methods are in the order of a job's life."""

    def __init__(self, fleet: Fleet, settings: SchedulerSettings) -> None:
        self._fleet = fleet
        self._settings = settings

    # Before a leg is sent

    def new_job(self, request: Request, now: float) -> Job:
        """Return a request's job. This changes nothing, so a job that is kept out leaves no mark on any session."""
        match = self._fleet.sessions.find(request)
        session = match.session
        is_between_turns = session.turns and not session.active
        return Job(
            request=request,
            statistics=self._fleet.statistics(request.model),
            queue_name=self._fleet.names.main(request.model),
            arrived_at=now,
            session=session,
            turn=Turn(session.turns + 1, request.blocks, request.tokens, request.length),
            first_turn=match.first_turn,
            idle_s=now - session.last_seen if is_between_turns else 0.0,
            session_match=match,
            added_tokens=request.tokens - request.tokens_in(common_blocks(session.blocks, request.blocks)),
        )

    def join_session(self, job: Job, now: float) -> None:
        """Make a job that has been admitted a pending turn of its session."""
        fleet = self._fleet
        request = job.request
        match = job.session_match or fleet.sessions.find(request)
        session = match.session
        shared_blocks = 0  # of a new session's prompt, that the fleet already has from other sessions
        if session.turns:
            fleet.leave_idle(session)
            if not session.active:
                job.statistics.think_times_of(session).record_return(job.idle_s)
        elif request.blocks:
            caches = [worker.cache for worker in fleet.workers.values() if not worker.aggregator]
            shared_blocks = max([cache.lookup(request, now).coming_blocks for cache in caches], default=0)

        seen_blocks = shared_blocks or common_blocks(session.blocks, request.blocks)
        job.added_tokens = request.tokens - request.tokens_in(seen_blocks)
        job.session = session
        job.first_turn = match.first_turn
        job.turn = fleet.sessions.add_turn(match, request, shared_blocks, now)
        job.admitted_at = now
        job.session_match = None
        fleet.trim_sessions(now)

    def assign(self, job: Job, plan: Plan, now: float) -> Worker:
        """Give a job its plan, and add it to those workers' load. Return the worker that its next leg goes to."""
        if job.first_plan:
            plan = _plan_after_pool_write(job.first_plan, plan.home)
            job.through_pool = plan.prefill_worker is not None
            next_worker = plan.home
        else:
            next_worker = plan.prefill_worker or plan.home
            is_handoff = next_worker is not plan.home
            job.through_pool = is_handoff and hands_off_through_pool(next_worker, plan.home, self._settings)
            if job.request.generates:
                job.statistics.plans_made += 1
        job.plan = plan
        job.phase = Phase.PREFILLING if next_worker is plan.home else Phase.PREFILLING_FOR_HANDOFF
        job.leg = None
        job.slicing = None
        _add_load(job, next_worker)
        if job.receives_transfer:
            _add_load(job, plan.home)
        self._move_session(job, plan.home, now)
        return next_worker

    def predict_cached(self, job: Job, whole: Leg, now: float) -> None:
        """Record what the job should find cached on its home, before any of its prefill has been done."""
        assert job.plan
        home = job.plan.home
        job.predicted_cached = whole.cached_tokens
        if job.receives_transfer:
            job.predicted_cached = home.cache.lookup(job.request, now).after_prefills_tokens
            moved_tokens = job.request.tokens - job.predicted_cached
            transfer_s = job.statistics.cost.transfer_s(moved_tokens, whole.worker.is_on_other_node(home))
            ready_at = now + whole.worker.backlog_s(now) + whole.prefill_s + transfer_s
            _mark_in_flight(job, home, job.request.tokens, ready_at, can_be_passed=True)
        elif job.first_plan and whole.tier_load and whole.tier_load.tier is home.kv_pool:
            job.predicted_cached -= whole.tier_load.tokens  # its own prefill leg put those in the pool

    def enqueue(self, job: Job, whole: Leg, now: float) -> None:
        """Record that a job waits for its turn on a worker. `whole` is what is left of its prefill."""
        worker = whole.worker
        worker.queued[job] = QueuedPrefill(whole.new_tokens, whole.prefill_s)
        _mark_in_flight(job, worker, 0, now + whole.predicted_s, can_be_passed=True)

    # A leg

    def record_sent(self, job: Job, leg: Leg, now: float) -> None:
        """Record that a leg leaves for its worker."""
        worker = leg.worker
        job.leg = leg
        job.reply = None
        if job.receives_transfer and leg.kind is LegKind.REPLY:  # it prefills nothing
            _mark_in_flight(job, worker, job.request.tokens, now + leg.predicted_s, can_be_passed=True)
            return

        queued = worker.queued.pop(job, None)
        if queued and leg.kind is LegKind.SLICE:
            worker.queued[job] = QueuedPrefill(
                tokens=max(0, queued.tokens - leg.new_tokens),
                seconds=max(0, queued.seconds - leg.prefill_s),
            )
        else:
            _mark_in_flight(job, worker, job.request.tokens, now + leg.predicted_s, can_be_passed=False)
        has_unexplained_load = leg.load_s and not leg.tier_load
        prefill = SentPrefill(
            tokens=leg.new_tokens,
            seconds=leg.prefill_s,
            ready_at=now + leg.tokenize_s + leg.load_s,
            alone=worker.starts_at_once and not has_unexplained_load,
            fits=worker.is_predictable,
        )
        worker.replying.discard(job)
        worker.prefills.add(job, prefill, now)

    def record_prefilled(self, job: Job, usage: Usage, now: float) -> None:
        """Record that a slice or a handoff's prefill leg has ended, and that its KV is on its worker."""
        leg = job.leg
        assert leg
        worker = leg.worker
        timing = worker.prefills.end(job, now)
        if job.is_timed:
            CostUpdate(self._fleet, job, leg, now).learn_from_prefill(usage, now - leg.sent_at, timing)
        _correct_indexes(job, leg, usage, now)
        if leg.kind is LegKind.SLICE:
            assert job.slicing
            assert job.slicing.prompt_tokens
            _store_prefix(job, worker, now, share=leg.tokens / job.slicing.prompt_tokens)
            return
        _store_prefix(job, worker, now)
        _remove_load(job, worker, now)
        job.phase = Phase.PREFILLING

    def record_pool_write(self, job: Job, now: float) -> None:
        """Record that the pool should have the prefill leg's KV. The job now needs a plan again, as a warm one."""
        assert job.plan
        assert job.plan.prefill_worker
        pool = job.plan.prefill_worker.kv_pool
        blocks = job.request.blocks
        if pool and pool.usable:
            write_s = now - job.waits.since
            pool.write_s += (write_s - pool.write_s) / WRITE_TIME_WINDOW
            pool.index.store(blocks, job.request.tokens_in(len(blocks)))
        job.first_plan = job.plan
        job.phase = Phase.WAITING
        job.plan = None
        job.leg = None

    def start_decoding(self, job: Job, at: float, is_seen: bool) -> None:
        """Record that the job's first token has come or, if that cannot be seen, was due."""
        assert job.plan
        home = job.plan.home
        timing = home.prefills.end(job, at)
        if job.receives_transfer:
            was_queued = job.leg and job.leg.queue_s
            timing = msgspec.structs.replace(timing, alone=home.starts_at_once and not was_queued)
        home.replying.add(job)
        job.phase = Phase.DECODING
        job.reply = ReplyStart(
            at=at,
            is_seen=is_seen,
            batch_size=home.decoding,
            engine_tokens=home.engine_tokens,
            prefill_clock_s=home.prefills.clock_s(at),
            timing=timing,
        )

    def record_served(self, job: Job, now: float) -> None:
        """Record that the home has shown that it has the prompt. This is what indexes it, and advances its session."""
        assert job.plan
        _store_prefix(job, job.plan.home, now)
        session = job.session
        if job.turn in session.pending:
            session.pending.remove(job.turn)
            if job.turn.number >= session.served.number:
                session.served = job.turn

    # Failures

    def record_prefill_timeout(self, job: Job, now: float) -> None:
        """Record that a handoff's prefill leg has been given up, which shows that its worker is slow."""
        assert job.leg
        timing = job.leg.worker.prefills.end(job, now)
        if job.is_timed:
            CostUpdate(self._fleet, job, job.leg, now).learn_from_timeout(timing)

    def cancel_pool_handoff(self, job: Job, now: float) -> None:
        """Undo a handoff through a pool whose prefill leg has failed. The job now needs a plan with no handoff."""
        assert job.plan
        assert job.plan.prefill_worker
        job.attempts.failed_on.add(job.plan.prefill_worker.id)
        fallback = Plan(job.plan.home, None, Reason.FALLBACK)
        self._unassign(job, now)
        job.first_plan = fallback

    def cancel_transfer(self, job: Job, now: float) -> None:
        """Undo a direct handoff. The job keeps its home, which will prefill the plain request."""
        assert job.plan
        home, prefill_worker, _ = job.plan
        assert prefill_worker
        if prefill_worker in job.workers:
            _remove_load(job, prefill_worker, now)
        home.cache.in_flight.pop(job, None)
        home.replying.discard(job)
        job.plan = Plan(home, None, Reason.FALLBACK)
        job.phase = Phase.PREFILLING
        _forget_progress(job)

    def unassign_after_failure(self, job: Job, now: float) -> None:
        """Undo a plan whose home has failed. The job now needs another."""
        assert job.plan
        job.attempts.failed_on.add(job.plan.home.id)
        job.attempts.reroutes += 1
        self._unassign(job, now)

    # The end

    def finish(self, job: Job, usage: Usage | None, now: float) -> None:
        """Learn from a reply that was completed. However the job ended, take it off its workers and its session."""
        if usage and job.leg and job.plan and job.request.generates:
            CostUpdate(self._fleet, job, job.leg, now).learn_from_reply(usage)
            if not job.receives_transfer:
                _correct_indexes(job, job.leg, usage, now)
            # A stream is recorded again: an engine frees blocks, and so starts to age them, when the request ends.
            self.record_served(job, now)
        for worker in list(job.workers):
            _remove_load(job, worker, now)
        job.phase = Phase.DONE
        if job.admitted:
            self._leave_session(job, now)

    def _leave_session(self, job: Job, now: float) -> None:
        """Close the job's turn. One that was never served leaves its session as it was before."""
        session = job.session
        session.active -= 1
        if job.turn in session.pending:
            session.pending.remove(job.turn)
            self._fleet.sessions.add(session)
        self._fleet.sessions.touch(session, now, session.home)
        if not session.active and session.turns:
            job.statistics.think_times_of(session).record_reply()
            self._fleet.enter_idle(session)

    def _unassign(self, job: Job, now: float) -> None:
        """Undo `assign`."""
        for worker in list(job.workers):
            _remove_load(job, worker, now)
        job.phase = Phase.WAITING
        job.plan = None
        job.first_plan = None
        _forget_progress(job)
        job.turn.home = None
        self._fleet.sessions.add(job.session)

    def _move_session(self, job: Job, home: Worker, now: float) -> None:
        """Make this worker the home of the job's session, unless the job is only a retry."""
        session = job.session
        old_home = self._fleet.home_of(session)
        if old_home and old_home.draining and old_home is not home:
            old_home.next_move_at = now + 1 / self._settings.drain_moves_per_s
        # One failed request does not show that the home is lost, and its cache is worth coming back to.
        stays = job.attempts.failed_on and session.served.number and old_home and old_home.up
        job.turn.home = session.home if stays else home.id
        self._fleet.sessions.touch(session, now, job.turn.home)


def _plan_after_pool_write(first_plan: Plan, home: Worker) -> Plan:
    """Return the plan for the second leg of a handoff through a pool. It is a fallback if the home cannot load."""
    if first_plan.prefill_worker and home.can_load_from(first_plan.prefill_worker):
        return Plan(home, first_plan.prefill_worker, first_plan.reason)
    return Plan(home, None, Reason.FALLBACK)


def _add_load(job: Job, worker: Worker) -> None:
    worker.add_job(job, shared_blocks=min(job.session.shared, len(job.request.blocks)))
    job.workers.append(worker)


def _remove_load(job: Job, worker: Worker, now: float) -> None:
    worker.remove_job(job, now)
    job.workers.remove(worker)


def _forget_progress(job: Job) -> None:
    """Make a job's prefill start again from nothing."""
    job.leg = None
    job.slicing = None
    job.reply = None
    job.found_cached = None


# The cache indexes


def _mark_in_flight(job: Job, worker: Worker, reserved_tokens: int, ready_at: float, can_be_passed: bool) -> None:
    """Mark the prompt as on its way into a cache. The engine makes room now for its first `reserved_tokens`."""
    request = job.request
    gpu_blocks = worker.index.match(request.blocks)
    if gpu_blocks == len(request.blocks):
        return
    presumed_at = math.inf
    if not request.streams and job.leg and job.leg.kind is LegKind.REPLY and job.leg.worker is worker:
        presumed_at = ready_at + PRESUMED_MARGIN * job.statistics.cost.prefill_s(request.tokens, 0)
    new_tokens = max(0, reserved_tokens - request.tokens_in(gpu_blocks))
    worker.cache.in_flight[job] = InFlight(request.blocks, new_tokens, ready_at, presumed_at, can_be_passed)


def _store_prefix(job: Job, worker: Worker, now: float, share: float = 1.0) -> None:
    """Record that the worker has the job's prompt, or this leading share of it."""
    request = job.request
    blocks = request.blocks
    if share < 1:
        blocks = blocks[: int(share * request.length)]
    else:
        worker.cache.in_flight.pop(job, None)
    if not blocks:
        return
    tokens = request.tokens_in(len(blocks))
    worker.cache.store(blocks, tokens)
    if worker.kv_pool:
        worker.kv_pool.write(blocks, tokens, now)


def _correct_indexes(job: Job, leg: Leg, usage: Usage, now: float) -> None:
    """Drop index entries when the engine reports fewer cached tokens than we predicted."""
    if not usage.prompt_tokens or usage.cached_tokens is None:
        return
    if job.slicing and job.slicing.done_tokens:
        return  # a miss of its own slices may only mean that slices do not work here
    found_tokens = usage.cached_tokens * leg.tokens / usage.prompt_tokens  # on the scale of the router's estimate

    def is_miss(found: float, expected: float) -> bool:
        return found < MIN_HIT_SHARE * expected - job.settings.block_size

    if leg.gpu_last_use and is_miss(found_tokens, job.request.reusable_tokens(leg.gpu_blocks)):
        leg.worker.index.evict_through(leg.gpu_last_use)

    load = leg.tier_load
    if not load:
        return
    missed = is_miss(found_tokens, leg.cached_tokens)
    if isinstance(load.tier, KvPool):
        a_miss_would_show = is_miss(leg.cached_tokens - load.tokens, leg.cached_tokens)
        if missed:
            load.tier.record_miss(load.last_use, now)
        elif a_miss_would_show:
            load.tier.record_load()
    elif missed:
        load.tier.index.evict_through(load.last_use)
