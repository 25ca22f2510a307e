"""The parts of one router that its requests share."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any

from router.core.job import Job
from router.core.scheduler import Scheduler
from router.engines.client import EngineClient
from router.engines.handoffs.base import Handoff
from router.proxy import logs
from router.proxy.clock import Clock
from router.proxy.dispatcher import Dispatcher
from router.proxy.gate import Gate
from router.proxy.intake import Intake
from router.proxy.models import Models
from router.proxy.pool import Pool
from router.proxy.responses import StoredResponses
from router.proxy.settings import Failures
from router.proxy.transfers import Transfers
from router.telemetry.metrics import Metrics
from router.telemetry.record import Record

log = logs.guarded(__name__)


@dataclass
class Services:
    clock: Clock
    scheduler: Scheduler
    dispatcher: Dispatcher
    pool: Pool
    models: Models
    gate: Gate
    intake: Intake
    client: EngineClient
    worker_auth: Mapping[str, str] | None
    """Replaces a client's key on the way to a worker. None passes that on."""
    handoff: type[Handoff]
    transfers: Transfers
    responses: StoredResponses
    failures: Failures
    metrics: Metrics
    on_planned: list[Callable[[Job], None]] = field(default_factory=list)
    on_ended: list[Callable[[Record, Job | None], None]] = field(default_factory=list)
    stopping: bool = False
    _tasks: set[asyncio.Task[None]] = field(default_factory=set)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs in the background until it ends or the router does."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    async def cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)
