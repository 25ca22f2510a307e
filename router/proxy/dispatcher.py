"""Drives the scheduler from the event loop: its timer, and the requests that wait for a plan."""

import asyncio

from router.core.job import Job, Plan, Refusal
from router.core.scheduler import Scheduler
from router.dialects.errors import ApiError
from router.proxy.clock import Clock

_REFUSALS = {
    Refusal.UNKNOWN_MODEL: (503, "no_worker", "No worker that serves this model is up."),
    Refusal.NO_WORKER: (503, "no_worker", "No worker that can serve this request is up."),
    Refusal.QUEUE_FULL: (429, "queue_full", "The fleet is busy, and the router's queue is full (max_queue)."),
    Refusal.WAITED_TOO_LONG: (429, "fleet_busy", "The fleet had no room for this request in time (max_wait_s)."),
}


class Dispatcher:
    def __init__(self, scheduler: Scheduler, clock: Clock) -> None:
        self._scheduler = scheduler
        self._clock = clock
        self._waiting: dict[Job, asyncio.Future[None]] = {}
        self._timer: asyncio.Handle | None = None
        self._soon = False

    async def plan_for(self, job: Job) -> Plan:
        if not job.plan and not job.refusal:
            self._waiting[job] = asyncio.get_running_loop().create_future()
            self.poll()
            try:
                await self._waiting[job]
            finally:
                del self._waiting[job]
        if job.refusal:
            raise ApiError(*_REFUSALS[job.refusal])
        assert job.plan
        return job.plan

    def poll(self) -> None:
        """Call after telling the scheduler of an event. All the events of one loop turn share a pass over the queue."""
        if not self._waiting:
            self._scheduler.poll(self._clock.now())
        elif not self._soon:
            self._soon = True
            self._wake_in(0)

    def _wake_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._wake)

    def _wake(self) -> None:
        self._soon, now = False, self._clock.now()
        for job in self._scheduler.poll(now):
            if (waiter := self._waiting.get(job)) and not waiter.done():
                waiter.set_result(None)
        if (wake := self._scheduler.next_wake) is not None:
            self._wake_in(max(self._clock.real(wake - now), 0.002))
