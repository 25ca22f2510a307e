"""The latest new sessions. They tell a passing peak, which is let in, from an overload, which is not."""

import math
from collections import deque
from typing import NamedTuple

# With fewer arrivals or a shorter time, those that have made a peak would pass for an overload.
LEAST, MOST, WINDOW_S = 64, 512, 600.0
LATEST = 6  # the arrivals that show a surge beginning or ending
SURGE = 3.0  # their offered load, which chance alone seldom reaches on a fleet at its capacity
LULL = 1.5  # so few are noisy, so a lower rate among them is believed only past this factor
DOUBT = 1.2  # the same, for the rate of the last `LEAST`
SETTLE_S = 300.0
PEAK = 2.1  # the load that a passing peak may reach
NEAR, OVER = 1.1, 1.25  # offered loads up to which a peak is surely passing, and from which it is not
BUSY = 0.5  # a fleet with this settled load has steady traffic
SURGE_LOAD, SURGE_ROOM = 0.8, 0.05  # a surge may reach the one or add the other, which leaves room for that traffic


class _Arrival(NamedTuple):
    at: float
    load_s: float  # the load, summed over all time up to then
    admitted: int  # sessions up to then


class Arrivals:
    def __init__(self) -> None:
        self.admitted = 0
        self._settled = 0.0  # the load, averaged over minutes
        self._surging = False
        self._arrivals: deque[_Arrival] = deque(maxlen=MOST)

    def add(self, load: float, now: float) -> None:
        last = self._arrivals[-1] if self._arrivals else _Arrival(now, 0, 0)
        self._settled += (load - self._settled) * (1 - math.exp((last.at - now) / SETTLE_S))
        self._arrivals.append(_Arrival(now, last.load_s + load * (now - last.at), self.admitted))
        while len(self._arrivals) > LEAST and now - self._arrivals[0].at > WINDOW_S:
            self._arrivals.popleft()
        self._surging = self._is_surging(now)

    def allowed_load(self, now: float, retrying: bool) -> float:
        """Up to which a new session is admitted."""
        if len(self._arrivals) <= LATEST:
            return 1.0
        if self._is_surging(now):
            sudden = self._rate(LATEST, now) > LULL * self._rate(MOST, now)
            steady = sudden and self._settled > 0.8 * BUSY and not retrying
            return min(1.0, max(SURGE_LOAD, self._settled + SURGE_ROOM)) if steady else 1.0
        rate = min(self._rate(MOST, now), self._rate(LEAST, now) * DOUBT, self._rate(LATEST, now) * LULL)
        passing = min(1.0, max(0.0, (OVER - self._offered(rate)) / (OVER - NEAR)))
        return 1 + (PEAK - 1) * passing * min(1.0, self._settled / BUSY)

    def _is_surging(self, now: float) -> bool:
        if len(self._arrivals) <= LATEST:
            return False
        return self._offered(self._rate(LATEST, now)) > (SURGE / 2 if self._surging else SURGE)

    def _offered(self, rate: float) -> float:
        """By Little's law, the load that there would be if sessions came at this rate and none were refused."""
        first, last = self._arrivals[0], self._arrivals[-1]
        return rate * (last.load_s - first.load_s) / max(1, last.admitted - first.admitted)

    def _rate(self, count: int, now: float) -> float:
        count = min(count, len(self._arrivals) - 1)
        return count / max(1e-3, now - self._arrivals[-1 - count].at)
