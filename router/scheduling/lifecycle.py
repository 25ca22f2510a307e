"""A request's life, written once: what follows each event, and which commands the driver gets.

    arrive → admit → place → wait for its turn → slices → prefill leg → reply leg → finish

Slices and a prefill leg are optional. A failed leg goes back to an earlier step, by the rule in jobs/retry.py.

A job can wait in two places. Before it has a plan, it waits in its model's `WaitQueue`. After that, its prefill may
wait for its turn in its worker's `queued`.
"""

import heapq
import itertools
import math

from router.request import Usage
from router.scheduling import events
from router.scheduling.accounting.load_tracker import LoadTracker
from router.scheduling.admission.controller import Admission
from router.scheduling.admission.queue import PriorityClass, QueueEntry
from router.scheduling.commands import AwaitWrite, CancelHandoff, Command, GiveUp, Refuse, Send, Tokenize
from router.scheduling.jobs.job import Job, Leg, LegKind, Phase, Refusal, SessionStatus, Wait
from router.scheduling.jobs.next_leg import transfer_leg, whole_leg
from router.scheduling.jobs.retry import Cause, Retry, retry_for
from router.scheduling.placement import Placement
from router.scheduling.policies.pacing import NeedsTokenIds, Pacer, ReadyLeg
from router.scheduling.state.fleet import Fleet
from router.scheduling.state.slices import Slicing
from router.scheduling.state.worker import Worker

RECHECK_S = 0.2  # jobs with no plan are looked at this often, since backlogs shrink and workers come back
SLOW_RECHECK_S = 1.0  # jobs that are far back in their subqueue are looked at this often, if time can end their wait
MAX_WAITS_PER_PASS = 4  # a recheck leaves a subqueue once this many of its jobs must still wait, which bounds its cost
INSTANT_S = 0.02  # a prefill that is shorter than this is not worth a timer


class Lifecycle:
    """Moves jobs through their phases. Each `on_` method takes one event, and collects the commands that follow."""

    def __init__(self, fleet: Fleet, load_tracker: LoadTracker, placement: Placement, pacer: Pacer) -> None:
        self._fleet = fleet
        self._load_tracker = load_tracker
        self._placement = placement
        self._pacer = pacer
        self._commands: list[Command] = []
        self._recheck_at = math.inf  # when to look again at the jobs that have no plan
        self._next_leg_at: dict[Worker, float] = {}  # when to look again at each worker's queue
        # A heap of when first tokens are due, for the replies that are not streamed and so show none.
        self._unseen_first_tokens: list[tuple[float, int, Job, Leg]] = []
        self._tie_breaker = itertools.count()

    def take_commands(self) -> list[Command]:
        """Return the commands that have been collected since the last call."""
        commands = self._commands
        self._commands = []
        return commands

    # Events

    def on_arrived(self, event: events.Arrived, now: float) -> None:
        """Look for the new job's plan."""
        self._admission(event.job).advance(now)
        self._place(event.job, now)

    def on_tokenized(self, event: events.Tokenized, now: float) -> None:
        """Put the job back in its worker's queue. With no token ids, its prefill will go in one piece."""
        job = event.job
        job.slicing = Slicing(prompt_tokens=event.tokens, stopped=not event.tokens)
        self._queue_on_worker(job, _prefilling_worker(job), now)

    def on_prefilled(self, event: events.Prefilled, now: float) -> None:
        """Queue the job for its next slice or, after a handoff's prefill leg, wait for the KV to be written."""
        job = event.job
        usage = event.usage
        leg = job.leg
        assert leg
        self._load_tracker.record_prefilled(job, usage, now)
        _check_slices_were_cached(job, leg, usage, now)
        self._pacer.record_ended(leg, now)
        if leg.kind is LegKind.SLICE:
            assert job.slicing
            job.slicing.advance(leg.tokens, usage, job.settings.block_size)
            job.found_cached = job.slicing.found_tokens
            self._queue_on_worker(job, leg.worker, now)
            return
        if job.found_cached is None:
            job.found_cached = usage.cached_tokens
        job.waits.since = now  # from which the write is timed
        self._commands.append(AwaitWrite(job))
        self._send_due_legs(leg.worker, now)

    def on_kv_written(self, event: events.KvWritten, now: float) -> None:
        """Go on to a handoff's second leg."""
        job = event.job
        assert job.plan
        assert job.plan.prefill_worker
        if job.through_pool:  # its home is chosen only now, since a prefill can last a minute
            self._load_tracker.record_pool_write(job, now)
            self._place(job, now)
        else:
            self._send(job, transfer_leg(job, job.plan.prefill_worker, job.plan.home, now), now)

    def on_first_token(self, event: events.FirstToken, now: float) -> None:
        """Count the job as decoding, which lets its worker's next prefill go."""
        job = event.job
        assert job.leg
        self._load_tracker.start_decoding(job, now, is_seen=True)
        if event.served:
            self._load_tracker.record_served(job, now)
        self._pacer.record_ended(job.leg, now)
        self._send_due_legs(job.leg.worker, now)

    def on_attempt_failed(self, event: events.AttemptFailed, now: float) -> None:
        """Try the job again in the way that `retry_for` says, or give it up."""
        job = event.job
        failure = event.failure
        leg = job.leg
        plan = job.plan
        assert leg
        assert plan
        has_longer_context = self._has_longer_context(job, plan.home)
        retry, job.attempts.used = retry_for(job, failure, event.max_attempts, has_longer_context)
        if retry is Retry.SAME_LEG:
            self._commands.append(Send(job, leg, reconnect=True))
            return
        if retry is Retry.WITHOUT_SLICES:
            assert job.slicing
            job.slicing.stopped = True
            leg.worker.prefills.end(job, now)
            self._queue_on_worker(job, leg.worker, now)
            return

        # In every other case the plan is over.
        if plan.prefill_worker:
            self._commands.append(CancelHandoff(job))
        if job.phase is Phase.PREFILLING_FOR_HANDOFF and failure.cause is Cause.HUNG:
            self._load_tracker.record_prefill_timeout(job, now)
        former_workers = list(job.workers)
        if retry is Retry.NEVER:
            self._commands.append(GiveUp(job))
        elif retry is Retry.ELSEWHERE:
            if failure.too_long:
                job.attempts.refused_context = plan.home.context
            self._load_tracker.unassign_after_failure(job, now)
            self._place(job, now)
        else:
            self._retry_without_handoff(job, plan.home, now)
        for worker in former_workers:
            self._send_due_legs(worker, now)

    def on_timing_spoiled(self, event: events.TimingSpoiled, now: float) -> None:
        """Learn nothing from the job's times."""
        event.job.is_timed = False

    def on_finished(self, event: events.Finished, now: float) -> None:
        """Release all that the job held, and offer it to the jobs that wait."""
        job = event.job
        usage = event.usage
        admission = self._admission(job)
        if job.waits.reason is Wait.ADMISSION:  # its client gave up, and may try again
            admission.saved_positions.save(job, now)
        job.waits.set(None, now)
        admission.queue.discard(job)
        if job.plan and job.request.generates:
            admission.finished(job, usage, now)
        former_workers = list(job.workers)
        self._load_tracker.finish(job, usage, now)
        if usage and job.leg and not job.receives_transfer:
            _check_slices_were_cached(job, job.leg, usage, now)

        for worker in former_workers:
            self._send_due_legs(worker, now)
        if any(other.queue.has_admitted_jobs() for other in self._placement.admissions.values()):
            self._recheck_at = now

    def on_woken(self, event: events.Woken, now: float) -> None:
        """Look again at each queue whose time has come."""
        due_workers = [worker for worker, due_at in self._next_leg_at.items() if due_at <= now]
        for worker in due_workers:
            self._send_due_legs(worker, now)
        if now >= self._recheck_at:
            admissions = list(self._placement.admissions.values())
            self._recheck_at = now + RECHECK_S
            for admission in admissions:
                self._recheck_waiting_jobs(admission, now)
            if not any(admission.queue for admission in admissions):
                self._recheck_at = math.inf

    # Time

    @property
    def next_due_at(self) -> float:
        """The next moment at which something is due, even if no event comes."""
        first_token_at = self._unseen_first_tokens[0][0] if self._unseen_first_tokens else math.inf
        return min(self._recheck_at, first_token_at, *self._next_leg_at.values())

    def presume_first_tokens(self, now: float) -> None:
        """Count as decoding each reply that is not streamed, and whose first token was due by now."""
        while self._unseen_first_tokens and self._unseen_first_tokens[0][0] <= now:
            due_at, _, job, leg = heapq.heappop(self._unseen_first_tokens)
            if job.leg is leg and job.phase is Phase.PREFILLING:
                self._load_tracker.start_decoding(job, due_at, is_seen=False)

    # Finding a plan

    def _place(self, job: Job, now: float) -> bool:
        """Admit a job, and give it a plan or a refusal. Return False if it must wait instead."""
        admission = self._admission(job)
        # A job joins its session before the policy sees it. `decide` turns away one that cannot be admitted.
        if not job.admitted and admission.check(job, now) is None:
            self._admit(job, admission, now)
        steps = self._placement.decide(job, now)
        decision = steps.decision
        if isinstance(decision, Wait):
            self._queue_for_plan(job, decision, admission, now)
            return False
        if isinstance(decision, Refusal):
            job.policy_error = steps.policy_error
            self._refuse(job, decision, admission, now)
            return True

        if not job.admitted:  # it had nothing to choose or to wait for, as when it is pinned to a worker
            self._admit(job, admission, now)
        admission.queue.discard(job)
        job.waits.set(None, now)
        needs_charge = job.request.generates and job.first_plan is None
        worker = self._load_tracker.assign(job, decision, now)
        whole = self._start_prefill(job, worker, now)
        if needs_charge:
            admission.charge_in_advance(job, whole.new_tokens)
        return True

    def _admit(self, job: Job, admission: Admission, now: float) -> None:
        admission.queue.discard(job)
        self._load_tracker.join_session(job, now)
        admission.admitted(job, now)

    def _queue_for_plan(self, job: Job, wait: Wait, admission: Admission, now: float) -> None:
        """Make a job wait in its model's queue, if it is not there already."""
        queue = admission.queue
        job.waits.set(wait, now)
        job.session_match = None  # it may be out of date by the time the job is admitted
        self._recheck_at = min(self._recheck_at, now + RECHECK_S)
        if job in queue:
            return
        if wait is Wait.ADMISSION:
            queue.add(job, admission.queue_entry(job))
            return

        if displaced := queue.displaced_by(job):
            self._refuse(displaced, Refusal.QUEUE_FULL, admission, now)
        deadline = job.wait_ends_at
        if wait in (Wait.BUSY, Wait.PREFIX):  # these end with time, even behind jobs that must go on waiting
            deadline = min(deadline, now + SLOW_RECHECK_S)
        entry = QueueEntry(
            priority=PriorityClass(job.request.batch, SessionStatus.ADMITTED),
            subqueue=f"{job.request.model} {job.session.home}",
            order=(job.arrived_at,),
            deadline=deadline,
        )
        queue.add(job, entry)

    def _refuse(self, job: Job, refusal: Refusal, admission: Admission, now: float) -> None:
        admission.queue.discard(job)
        job.waits.set(None, now)
        job.refusal = refusal
        if refusal is Refusal.OVERLOADED:
            admission.refused(job, now)
        workers_error_says_more = job.attempts.failed_on and refusal in (Refusal.TRIED_ALL, Refusal.UNKNOWN_MODEL)
        self._commands.append(GiveUp(job) if workers_error_says_more else Refuse(job))

    def _recheck_waiting_jobs(self, admission: Admission, now: float) -> None:
        """Try one model's waiting jobs again: the admitted ones, then new sessions, then any whose time is up."""
        queue = admission.queue
        admission.advance(now)
        for batch in False, True:
            subqueues = queue.subqueues(PriorityClass(batch, SessionStatus.ADMITTED))
            for jobs in sorted(subqueues.values(), key=lambda subqueue: subqueue[0].arrived_at):
                still_waiting = 0
                while still_waiting < min(MAX_WAITS_PER_PASS, len(jobs)):
                    if not self._place(jobs[still_waiting], now):  # a job that is placed leaves the list
                        still_waiting += 1
        while job := admission.next_to_admit(now):
            self._admit(job, admission, now)
            self._place(job, now)
        for job in queue.pop_overdue(now):
            queue.discard(job)  # if it must wait after all, it gets a new deadline
            self._place(job, now)

    def _retry_without_handoff(self, job: Job, home: Worker, now: float) -> None:
        """Have a home prefill the job itself. After a handoff through a pool, that home is chosen now."""
        if job.through_pool:
            self._load_tracker.cancel_pool_handoff(job, now)
            self._place(job, now)
        else:
            self._load_tracker.cancel_transfer(job, now)
            self._start_prefill(job, home, now)

    def _has_longer_context(self, job: Job, home: Worker) -> bool:
        """Return whether a combined worker for the job's model has a longer context than this home."""
        combined = [worker for worker in self._fleet.workers.values() if not worker.aggregator]
        return any(job.request.model in worker.models and worker.context > home.context for worker in combined)

    def _admission(self, job: Job) -> Admission:
        return self._placement.admission(job.statistics)

    # Taking turns on a worker

    def _start_prefill(self, job: Job, worker: Worker, now: float) -> Leg:
        """Send a job's prefill, or queue it for its turn. Return the leg that would do it all."""
        whole = whole_leg(job, worker, now)
        self._load_tracker.predict_cached(job, whole, now)
        if self._pacer.skips_queue(job, whole):
            self._send(job, whole, now)
        else:
            self._queue_on_worker(job, worker, now, whole)
        return whole

    def _queue_on_worker(self, job: Job, worker: Worker, now: float, whole: Leg | None = None) -> None:
        """Put the rest of a job's prefill in a worker's queue. `whole` is that rest, if the caller has it already."""
        job.waits.set(Wait.PREFILL_QUEUE, now)
        self._load_tracker.enqueue(job, whole or whole_leg(job, worker, now), now)
        self._send_due_legs(worker, now)

    def _send_due_legs(self, worker: Worker, now: float) -> None:
        """Send what is due from a worker's queue, and note when to look again."""
        while worker.queued:
            step = self._pacer.next_step(worker, now)
            if isinstance(step, ReadyLeg):
                step.job.waits.set(None, now)
                self._send(step.job, step.leg, now)
                self._pacer.record_sent(step.leg)
            elif isinstance(step, NeedsTokenIds):
                step.job.waits.set(None, now)
                step.job.slicing = Slicing()
                self._commands.append(Tokenize(step.job, worker))
            else:
                self._next_leg_at[worker] = step.moment
                return
        self._next_leg_at.pop(worker, None)

    def _send(self, job: Job, leg: Leg, now: float) -> None:
        """Have the driver send a leg. If it will show no first token, arrange to presume one."""
        self._load_tracker.record_sent(job, leg, now)
        self._commands.append(Send(job, leg))
        if leg.kind is not LegKind.REPLY or job.request.streams:
            return
        if job.request.blocks or leg.predicted_s > INSTANT_S:
            heapq.heappush(self._unseen_first_tokens, (now + leg.predicted_s, next(self._tie_breaker), job, leg))
        else:
            self._load_tracker.start_decoding(job, now, is_seen=False)


def _check_slices_were_cached(job: Job, leg: Leg, usage: Usage, now: float) -> None:
    """Stop slicing a job if a leg did not find its earlier slices cached, and tell the worker's record either way."""
    slicing = job.slicing
    if not slicing or slicing.stopped or not slicing.done_tokens:
        return
    if not slicing.was_reused(usage, job.settings.block_size):
        slicing.stopped = True
        slicing.found_tokens = min(job.found_cached or 0, usage.cached_tokens or 0)
        job.found_cached = slicing.found_tokens
        leg.worker.slices.record_failure(job.request, now)
    elif leg.kind is not LegKind.SLICE:
        leg.worker.slices.record_success(job.request)


def _prefilling_worker(job: Job) -> Worker:
    """Return the worker that the job's next prefill leg goes to."""
    assert job.plan
    if job.plan.prefill_worker and job.phase is Phase.PREFILLING_FOR_HANDOFF:
        return job.plan.prefill_worker
    return job.plan.home
