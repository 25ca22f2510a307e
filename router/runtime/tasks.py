"""One router's background work."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from router.runtime import logs
from router.runtime.clock import Clock

RESTART_S = 1.0
LOG_EVERY_S = 60.0

log = logs.guarded(__name__)


class Tasks:
    def __init__(self, clock: Clock) -> None:
        self.failures: Counter[str] = Counter()
        self._logged_at: dict[str, float] = {}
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
                except Exception as error:
                    self.failed(name, error)
                await self._clock.sleep(RESTART_S)

        self.failures[name] += 0
        return self.spawn(keep_running())

    def failed(self, name: str, error: BaseException) -> None:
        """Work on the side has crashed, and will be done again. Requests go on."""
        self.failures[name] += 1
        if self._clock.now() - self._logged_at.get(name, -math.inf) >= LOG_EVERY_S:
            self._logged_at[name] = self._clock.now()
            log.error("the %s crashed, and is started again", name, exc_info=error)

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._running.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self.failed("background task", error)
