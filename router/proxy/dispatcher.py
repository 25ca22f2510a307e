"""Drives the scheduler from the event loop: its alarm, and the requests that wait for a plan."""

import asyncio

from router.core import Job, Refusal, Scheduler
from router.dialects import ApiError
from router.runtime import Clock, Tasks, logs

_REFUSALS = {
    Refusal.UNKNOWN_MODEL: (503, "no_worker", "No worker that serves this model is up."),
    Refusal.NO_WORKER: (503, "no_worker", "No worker that can serve this request is up."),
    Refusal.OVERLOADED: (
        429,
        "fleet_full",
        "The fleet has no room for a new session. A retry keeps its place in line.",
    ),
    Refusal.QUEUE_FULL: (429, "queue_full", "The fleet is busy, and the router's queue is full (max_queue)."),
    Refusal.WAITED_TOO_LONG: (
        429,
        "fleet_busy",
        "The fleet had no room for this request in time (max_wait_s, or batch_max_wait_s).",
    ),
    Refusal.POLICY_FAILED: (500, "router_error", "The routing policy failed; the router's log has the cause."),
}

log = logs.guarded(__name__)


def refusal_error(job: Job) -> ApiError:
    assert job.refusal
    if job.policy_error:
        log.error("the policy failed", exc_info=job.policy_error)
    return ApiError(*_REFUSALS[job.refusal])


class Dispatcher:
    def __init__(self, scheduler: Scheduler, clock: Clock, tasks: Tasks) -> None:
        self._tasks = tasks
        self._scheduler = scheduler
        self._clock = clock
        self._waiting: dict[Job, asyncio.Future[None]] = {}
        self._timer: asyncio.Handle | None = None
        scheduler.alarm = self._set_alarm

    async def planned(self, job: Job) -> bool:
        """Waits while the job is held. False if it is refused."""
        if not job.plan and not job.refusal:
            self._waiting[job] = asyncio.get_running_loop().create_future()
            try:
                await self._waiting[job]
            finally:
                del self._waiting[job]
        return not job.refusal

    def _set_alarm(self, moment: float) -> None:
        if self._timer:
            self._timer.cancel()
        delay_s = self._clock.real(moment - self._clock.now())  # uvloop would spin on one of under a millisecond
        self._timer = self._clock.call_later(max(delay_s, 0.002) if delay_s > 0 else 0, self._poll)

    def _poll(self) -> None:
        try:
            decided = self._scheduler.poll(self._clock.now())
        except Exception as error:  # else no alarm would ever be set again
            self._tasks.failed("scheduler's queue", error)
            self._set_alarm(self._clock.now() + 1)
            decided = [job for job in self._waiting if job.plan or job.refusal]
        for job in decided:
            if (waiter := self._waiting.get(job)) and not waiter.done():
                waiter.set_result(None)
