"""How the traffic behaves, counted as it passes: how long pauses between turns are, and how long replies."""

import math
from collections.abc import Sequence
from itertools import accumulate

BUCKETS = 20
PRIOR_WEIGHT = 8
"""The starting guess counts as this many observations."""
MEMORY = 4096
"""Counts are halved whenever there are this many, so that the shape follows the traffic."""
REFRESH = 8


class Survival:
    """The share of cases in which a quantity exceeds x, from a histogram whose buckets double in width.

    A case that is opened and never gets a value, like a session that does not return, exceeds every x.
    """

    def __init__(self, unit: float, typical: float, share_with_value: float) -> None:
        self._unit = unit
        self._cases = float(PRIOR_WEIGHT)
        middle = int(self._place(typical))
        self._counts = [PRIOR_WEIGHT * share_with_value / 5 * (abs(i - middle) <= 2) for i in range(BUCKETS)]
        self._unseen = 0
        self._refresh()

    def open(self) -> None:
        self._cases += 1
        self._unseen += 1
        if self._unseen >= REFRESH:
            self._refresh()

    def close(self, value: float) -> None:
        self._counts[int(self._place(value))] += 1

    def beyond(self, value: float) -> float:
        place = self._place(value)
        bucket = int(place)
        low = self._shares[bucket]
        return low + (self._shares[bucket + 1] - low) * (place - bucket)

    def learnt(self) -> list[float]:
        return [self._cases, *self._counts]

    def restore(self, learnt: Sequence[float]) -> None:
        self._cases, *self._counts = learnt
        self._cases = max(self._cases, PRIOR_WEIGHT)
        self._refresh()

    def _place(self, value: float) -> float:
        units = value / self._unit
        return max(0.0, units) if units < 1 else min(BUCKETS - 1e-9, 1 + math.log2(units))

    def _refresh(self) -> None:
        self._unseen = 0
        if self._cases > MEMORY:
            self._cases /= 2
            self._counts = [count / 2 for count in self._counts]
        # Never zero, since callers divide by it.
        self._shares = [max(1e-3, 1 - within / self._cases) for within in accumulate(self._counts, initial=0.0)]
