"""The router's time and timers, which `--speed` runs faster. Timeouts on sockets stay on the wall clock."""

import asyncio
import time
from collections.abc import Callable

from router.runtime.lag import Lag


class Clock:
    def __init__(self, speed: float = 1.0) -> None:
        self.speed = speed
        self.lag = Lag()
        self._started = time.monotonic()
        self._started_epoch = time.time()

    def now(self) -> float:
        return (time.monotonic() - self._started) * self.speed

    def epoch(self, moment: float) -> float:
        return self._started_epoch + moment

    def real(self, seconds: float, at_least: float = 0.0) -> float:
        """The machine itself is not sped up, so speed shortens a wait only down to `at_least`."""
        return max(seconds / self.speed, min(seconds, at_least))

    def call_later(self, real_s: float, callback: Callable[[], object]) -> asyncio.Handle:
        return asyncio.get_running_loop().call_later(real_s, callback)

    async def sleep(self, real_s: float, or_until: asyncio.Event | None = None) -> None:
        event = or_until or asyncio.Event()
        timer = self.call_later(real_s, event.set)
        try:
            await event.wait()
        finally:
            timer.cancel()
