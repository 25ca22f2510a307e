"""One worker's speed, against its model's cost curves, which follow the median worker. docs/routing.md has the rules.

A worker's *slowness* is the factor by which its times are predicted: what its own profile expects, times its *lag*.
Its lag is how much slower than its peers it has been timed to be, beyond what that profile explains.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import Literal, NamedTuple

import msgspec

from router.scheduling.cost.profile import Profile
from router.util.curve import Curve

TIMING_WINDOW = 7  # a worker's speed is the median of this many timings
MIN_TIMINGS = 4
DEADBAND = 1.5  # equal workers' timings differ by less than this factor, so a smaller lag counts as none
NOISE_S = 0.15  # so does a lag that costs a typical request less than this, as a busy network can
SLOW_LAG = 1.8  # a lag that is worth a warning
TRIAL_S = 40.0  # a slow worker that has been idle for this long is priced as a healthy one, for one request

# The work by which two profiles are compared.
TYPICAL_NEW_TOKENS = 8192
TYPICAL_CONTEXT = 32_768
TYPICAL_BATCH = 4

WorkKind = Literal["prefill", "decode"]


class Slowness(NamedTuple):
    """How many times as long a worker takes as its model's curves say."""

    prefill: float = 1.0
    decode: float = 1.0

    @classmethod
    def of(cls, own: Profile, base: Profile) -> "Slowness":
        """Return the slowness of a worker that has its own profile, in a model that has the `base` one."""
        prefill = (TYPICAL_NEW_TOKENS, TYPICAL_CONTEXT)
        step = (TYPICAL_BATCH, TYPICAL_BATCH * TYPICAL_CONTEXT)
        return cls(
            prefill=own.prefill_s(*prefill) / base.prefill_s(*prefill),
            decode=own.step_s(*step) / base.step_s(*step),
        )


class WorkTiming(msgspec.Struct, frozen=True):
    """How long a piece of work took. It keeps the work and not a ratio, since the curve goes on changing."""

    amounts: Sequence[float]
    seconds: float
    at: float

    def ratio(self, curve: Curve) -> float:
        """Return the time taken, over what the curve now predicts."""
        return self.seconds / curve.seconds(self.amounts)


@dataclass(slots=True, eq=False)
class Speed:
    """One worker's recent timings, and the slowness that follows from them."""

    expected: Slowness = field(default_factory=Slowness)  # by its own profile
    slowness: Slowness = field(init=False)
    used_at: float = -math.inf  # when its last request ended
    _timings: dict[WorkKind, deque[WorkTiming]] = field(default_factory=dict)
    _medians: dict[WorkKind, WorkTiming] = field(default_factory=dict)
    _lags: dict[WorkKind, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.slowness = self.expected

    @property
    def lag(self) -> float:
        """The worse of its lags at prefill and at decode."""
        return max(self._lags.values(), default=1.0)

    def slowness_when_idle(self, now: float) -> Slowness:
        """Return the slowness at which to price a request for the worker while it has no other.

        A slow worker gets a trial now and then, or nothing would ever show that it has recovered.
        """
        is_due_a_trial = now - self.used_at >= TRIAL_S and self.lag > 1
        return self.expected if is_due_a_trial else self.slowness

    def record_timing(self, kind: WorkKind, timing: WorkTiming, curve: Curve) -> bool:
        """Record a timing. Return whether the worker must now be compared with its peers."""
        ratio = timing.ratio(curve)
        slowness = getattr(self.slowness, kind)
        is_trial = self._lags.get(kind, 1) > 1 and timing.at - self._timings[kind][-1].at >= TRIAL_S
        if is_trial and ratio * DEADBAND < slowness:
            self.forget()

        copies = 1
        if ratio > SLOW_LAG * slowness:
            # A slow timing counts once more for each second that its work should have taken.
            copies = min(MIN_TIMINGS, 1 + int(timing.seconds / ratio))
        timings = self._timings.setdefault(kind, deque(maxlen=TIMING_WINDOW))
        timings.extend([timing] * copies)
        if len(timings) < MIN_TIMINGS:
            return False
        by_ratio = sorted(timings, key=lambda recent: recent.ratio(curve))
        self._medians[kind] = by_ratio[(len(by_ratio) - 1) // 2]

        if self.slowness != self.expected:
            return True
        # The curve can lie halfway between two kinds of worker, and then the lag between those is the square.
        lag_behind_curve = self.lag_behind_curve(kind, curve) or 1
        return not _is_in_deadband(lag_behind_curve**2)

    def forget(self) -> None:
        """Drop all timings, and go back to what the worker's profile expects."""
        self._timings.clear()
        self._medians.clear()
        self._lags.clear()
        self.slowness = self.expected

    def lag_behind_curve(self, kind: WorkKind, curve: Curve) -> float | None:
        """Return its median timing over the expected time, or None if it has too few timings."""
        median = self._medians.get(kind)
        return median.ratio(curve) / getattr(self.expected, kind) if median else None

    def set_lag(self, kind: WorkKind, lag: float) -> None:
        """Set its lag at one kind of work. If the other kind has not been timed, it is presumed to lag as much."""
        difference_s = self._medians[kind].seconds * abs(1 - 1 / lag)
        if difference_s < NOISE_S or _is_in_deadband(lag):
            lag = 1.0
        self._lags[kind] = lag
        self.slowness = Slowness(
            prefill=self.expected.prefill * self._lags.get("prefill", lag),
            decode=self.expected.decode * self._lags.get("decode", lag),
        )


def compare_speeds(combined: Sequence[Speed], aggregators: Sequence[Speed], kind: WorkKind, curve: Curve) -> None:
    """Set each timed worker's lag, against the median worker.

    Until a combined worker has been timed, as when aggregators take every prefill, the curve stands in for the median.
    """
    lags: dict[Speed, float] = {}
    for speed in (*combined, *aggregators):
        if lag := speed.lag_behind_curve(kind, curve):
            lags[speed] = lag
    median_lag = median_low(lags.values()) if any(speed in lags for speed in combined) else 1.0
    for speed, lag in lags.items():
        speed.set_lag(kind, lag / median_lag)


def _is_in_deadband(lag: float) -> bool:
    return 1 / DEADBAND < lag < DEADBAND
