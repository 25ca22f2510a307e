"""The router's time, which `--speed` runs faster."""

import time


class Clock:
    def __init__(self, speed: float = 1.0) -> None:
        self.speed = speed
        self._started = time.monotonic()
        self._started_epoch = time.time()

    def now(self) -> float:
        return (time.monotonic() - self._started) * self.speed

    def epoch(self, moment: float) -> float:
        return self._started_epoch + moment

    def real(self, seconds: float, at_least: float = 0.0) -> float:
        """How long to sleep. The machine itself is not sped up, so speed shortens a wait only down to `at_least`."""
        return max(seconds / self.speed, min(seconds, at_least))
