"""One router's background work."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from router.runtime import logs
from router.runtime.clock import Clock

RESTART_S = 1.0

log = logs.guarded(__name__)


class Tasks:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs until it ends or the router does."""
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._reap)
        return task

    def supervise(self, name: str, run: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """As `spawn`, for a loop that must be started again if it crashes."""

        async def keep_running() -> None:
            while True:
                try:
                    return await run()
                except Exception:
                    log.exception("the %s crashed, and is started again", name)
                await self._clock.sleep(RESTART_S)

        return self.spawn(keep_running())

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._running.remove(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)
