"""The fleet as the router knows it. Each method applies one event to the ledger, the indexes and the sessions."""

from router.core import lessons
from router.core.cost import CostModel
from router.core.index import PrefixIndex
from router.core.job import DecodeStart, Job, Phase, Plan, Reason
from router.core.request import Request, Usage
from router.core.resting import Resting
from router.core.sessions import Session, SessionTable
from router.core.settings import SchedulerSettings
from router.core.worker import Prefill, Worker

SESSION_MEMORY = 16
"""Sessions are remembered up to this many times the fleet's KV capacity; an older one has no cache to return to."""
DRAIN_QUIET_S = 60.0
"""A session idle for this long does not hold up a drain. Most agent turns come back much sooner."""


class FleetState:
    def __init__(self, settings: SchedulerSettings, cost: CostModel) -> None:
        self.settings = settings
        self.cost = cost
        self.workers: dict[str, Worker] = {}
        self.sessions = SessionTable(settings.max_sessions, settings.session_ttl_s)

    def add_worker(self, worker_id: str, aggregator: bool = False, node: str | None = None) -> Worker:
        """It takes requests once it has been observed and set up."""
        profile = self.cost.profile
        indexes = PrefixIndex(profile.kv_tokens), PrefixIndex(profile.host_kv_tokens)
        worker = Worker(worker_id, aggregator, node, *indexes, Resting(self.cost.outlook))
        self.workers[worker_id] = worker
        return worker

    def remove_worker(self, worker: Worker) -> None:
        """Its open requests go on, and settle their own accounts."""
        del self.workers[worker.id]
        worker.up = False

    def sessions_left(self, worker: Worker, now: float) -> int:
        """Sessions at this worker that are likely to send another turn."""
        return sum(s.active > 0 or now - s.last_seen < DRAIN_QUIET_S for s in self.sessions.at(worker.id))

    def adopt(self, session: Session) -> None:
        """Takes in a session from another replica or a state file, with the blocks that its home must hold."""
        self.sessions.add(session)
        for worker in self.workers.values():
            worker.resting.discard(session.id)
        if home := self.workers.get(session.home or ""):
            _store_prompt(home, Request("", session.blocks, session.tokens, len(session.blocks) + 0.5))
            if not session.active:
                home.resting.add(session.id, session.last_seen, session.turns, session.tokens)
        self._trim_sessions(session.last_seen)

    def arrived(self, request: Request, now: float) -> Job:
        match = self.sessions.find(request)
        shared = 0
        if not match.session.turns:
            shared = max([worker.index.match(request.blocks) for worker in self.workers.values()], default=0)
        elif home := self.workers.get(match.session.home or ""):
            home.resting.discard(match.session.id)
            if not match.session.active and not request.batch:
                self.cost.pauses(match.session.turns).returned(now - match.session.last_seen)
        self.sessions.record(match, request, shared, now)
        self._trim_sessions(now)
        return Job(request, match.session, match.first_turn, now)

    def dispatched(self, job: Job, plan: Plan, now: float) -> None:
        request, home = job.request, plan.home
        job.plan = plan
        job.held_blocks = {worker: worker.index.match(request.blocks) for worker in (home, plan.aggregator) if worker}
        held = job.held_blocks[home]
        job.held_since = home.index.last_use(request.blocks[held - 1]) if held else 0
        job.predicted_cached = cached_tokens(home, request)
        for worker in job.held_blocks:
            worker.take(job)
        self._start_prefill(job, plan.aggregator or home, now)
        if plan.aggregator:
            _store_prompt(home, request)

        old_home = self.workers.get(job.session.home or "")
        if old_home and old_home.draining and old_home is not home:
            old_home.next_move_at = now + 1 / self.settings.drain_moves_per_s
        # One failed request does not show that the home is lost, and its cache is worth coming back to.
        stays = job.failed_on and job.session.turns > 1 and old_home and old_home.up
        self.sessions.touch(job.session, now, job.session.home if stays else home.id)

    def prefilled(self, job: Job, now: float, usage: Usage | None = None) -> None:
        """The aggregator's leg is done, and the decode leg leaves for the home."""
        assert job.plan and job.plan.aggregator
        home, aggregator = job.plan.home, job.plan.aggregator
        lessons.from_prefill_leg(self.cost, job, now, usage)
        aggregator.release(job, now)
        del job.held_blocks[aggregator]
        job.phase, job.leg_started_at = Phase.PREFILLING, now
        job.undisturbed = home.starts_at_once
        moved = job.request.tokens - job.predicted_cached
        job.predicted_prefill_s = max(home.backlog_s(now), self.cost.transfer_s(moved, aggregator.is_far_from(home)))

    def fell_back(self, job: Job, now: float) -> None:
        """The handoff is off, and the home prefills the plain request."""
        assert job.plan
        home, aggregator, _ = job.plan
        if aggregator in job.held_blocks:
            self._withdraw(job, aggregator, now)
        if job.phase is Phase.DECODING:  # a reply that is not streamed, and was only presumed to have begun
            home.own_decoding -= 1
            job.decode_start = DecodeStart()
        _forget(home, job)
        job.plan = Plan(home, None, Reason.FALLBACK)
        self._start_prefill(job, home, now)

    def first_token(self, job: Job, now: float) -> None:
        assert job.plan
        home = job.plan.home
        home.end_prefill(job, now)
        home.own_decoding += 1
        home.reply_began_at = now
        job.phase = Phase.DECODING
        job.decode_start = DecodeStart(home.decoding, home.active_tokens, home.prefill_clock_s(now))
        job.undisturbed &= not (job.plan.aggregator and home.prefills)

    def failed(self, job: Job, now: float) -> None:
        """An attempt has ended without a reply. The job waits for another plan."""
        assert job.plan
        job.failed_on.add(job.plan.home.id)
        self._settle(job, now, served=False)
        job.phase, job.plan, job.first_token_at = Phase.WAITING, None, None
        job.decode_start = DecodeStart()

    def finished(self, job: Job, now: float, usage: Usage | None) -> None:
        if job.plan and usage and job.request.generates:
            lessons.from_reply(self.cost, job, now, usage)
            if not job.plan.aggregator:
                self._correct_index(job, job.plan.home, usage)
        self._settle(job, now, served=usage is not None or job.first_token_at is not None)
        job.phase = Phase.DONE
        session, request = job.session, job.request
        session.active -= 1
        self.sessions.touch(session, now, session.home)
        if not session.active and request.generates and not request.batch:
            self.cost.pauses(session.turns).replied()
            if home := self.workers.get(session.home or ""):
                home.resting.add(session.id, now, session.turns, session.tokens)

    def _start_prefill(self, job: Job, worker: Worker, now: float) -> None:
        request = job.request
        cached = cached_tokens(worker, request)
        prefill = Prefill(request.tokens - cached, self.cost.prefill_s(request.tokens - cached, cached))
        loading_s = reload_s(worker, request, self.cost)
        job.predicted_prefill_s = max(worker.backlog_s(now), loading_s) + prefill.seconds
        job.phase = Phase.PREFILLING if job.plan and worker is job.plan.home else Phase.AGGREGATING
        job.leg_started_at, job.leg_cached = now, cached
        job.undisturbed = worker.starts_at_once and not loading_s
        worker.start_prefill(job, prefill, now)
        _store_prompt(worker, request)

    def _settle(self, job: Job, now: float, served: bool) -> None:
        if job.plan and job.phase is Phase.DECODING:
            job.plan.home.own_decoding -= 1
        for worker in list(job.held_blocks):
            if served:
                worker.release(job, now)
                _store_prompt(worker, job.request)  # an engine frees blocks, and so ages them, when the request ends
            else:
                self._withdraw(job, worker, now)
        job.held_blocks.clear()

    @staticmethod
    def _withdraw(job: Job, worker: Worker, now: float) -> None:
        """Takes back a leg that may never have been computed."""
        worker.release(job, now)
        _forget(worker, job)
        del job.held_blocks[worker]

    def _correct_index(self, job: Job, home: Worker, usage: Usage) -> None:
        """Only for plain requests: after a handoff, `cached_tokens` does not describe the home's cache."""
        if usage.cached_tokens is None or not usage.prompt_tokens:
            return
        predicted = job.predicted_cached * usage.prompt_tokens / max(1, job.request.tokens)
        # Text blocks are only estimates of the engine's, so a small shortfall proves nothing.
        if usage.cached_tokens < 0.75 * predicted - self.settings.block_size:
            home.index.evict_through(job.held_since)

    def _trim_sessions(self, now: float) -> None:
        capacity = sum([w.host_index.capacity_tokens or w.index.capacity_tokens for w in self.workers.values()])
        self.sessions.trim(now, SESSION_MEMORY * max(capacity, self.cost.profile.kv_tokens))

    def check(self) -> None:
        """Asserts that every account adds up."""
        self.sessions.check()
        for worker in self.workers.values():
            worker.index.check()
            assert worker.own_tokens == sum(job.request.tokens for job in worker.jobs)
            assert worker.own_decoding == sum(job.phase is Phase.DECODING for job in worker.jobs)
            assert worker.batch_jobs == sum(job.request.batch for job in worker.jobs)
            assert worker.prefills.keys() <= worker.jobs
            assert all(worker in job.held_blocks for job in worker.jobs)


def cached_tokens(worker: Worker, request: Request) -> int:
    """Tokens of the prompt that the worker need not compute, from GPU or host memory. The last is always computed."""
    blocks = worker.index.match(request.blocks)
    if worker.host_index.capacity_tokens:
        blocks = max(blocks, worker.host_index.match(request.blocks))
    return blocks and max(0, min(request.tokens_in(blocks), request.tokens - 1))


def reload_s(worker: Worker, request: Request, cost: CostModel) -> float:
    """Time to bring back the cached tokens that only the worker's host memory has."""
    if not worker.host_index.capacity_tokens:
        return 0.0
    on_gpu = request.tokens_in(worker.index.match(request.blocks))
    return cost.profile.reload_s(max(0, cached_tokens(worker, request) - on_gpu))


def _forget(worker: Worker, job: Job) -> None:
    unproven = job.request.blocks[job.held_blocks[worker] :]
    worker.index.remove(unproven)
    worker.host_index.remove(unproven)


def _store_prompt(worker: Worker, request: Request) -> None:
    if request.tokens <= worker.context:  # else the engine refuses it, and evicts nothing
        tokens = request.tokens_in(len(request.blocks))
        worker.index.store(request.blocks, tokens)
        if worker.host_index.capacity_tokens:
            worker.host_index.store(request.blocks, tokens)
