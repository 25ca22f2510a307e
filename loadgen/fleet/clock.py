"""Drives a timeline from the wall clock. Deadlines are absolute, so a late event loop catches up and never drifts."""

import asyncio
import math
import time

from loadgen.fleet.timeline import Timeline


class Clock:
    """Touch an engine only inside `with clock:`, which brings simulated time up to now and sets the next alarm."""

    def __init__(self, speed: float) -> None:
        self.speed = speed
        self.timeline = Timeline()
        self._zero = time.monotonic()
        self._alarm: asyncio.TimerHandle | None = None

    @property
    def now_s(self) -> float:
        return (time.monotonic() - self._zero) * self.speed

    def __enter__(self) -> None:
        self.timeline.run(self.now_s)

    def __exit__(self, *_: object) -> None:
        self._tick()

    def stop(self) -> None:
        if self._alarm:
            self._alarm.cancel()

    async def sleep(self, simulated_s: float) -> None:
        await asyncio.sleep(simulated_s / self.speed)

    def _tick(self) -> None:
        self.stop()
        self.timeline.run(self.now_s)
        if self.timeline.next_s < math.inf:
            # uvloop counts in milliseconds, and would spin on anything shorter.
            delay_s = max(0.001, (self.timeline.next_s - self.now_s) / self.speed)
            self._alarm = asyncio.get_running_loop().call_later(delay_s, self._tick)
