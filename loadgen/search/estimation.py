"""Finds a capacity in few trials, by predicting from each trial the load at which the SLO will be missed.

A trial has two *SLO ratios*: its share of late requests, and its slowdown above 1, each divided by what the SLO allows.
It passes while both are at most 1. Both grow roughly as a power of the load, so their logarithms are close to straight
lines over the steps. The capacity is where the first of those lines crosses zero.
"""

import math
from typing import NamedTuple

from loadgen.runs.score import MAX_SLOWDOWN, MIN_ON_TIME_SHARE
from loadgen.search.sweep import IDLE_STEP, MAX_STRIDE, RESOLUTION, LoadSweep, RunTrial, TrialsByStep
from loadgen.search.trials import Trial

GRID_STEPS = 2
"""Only every second step is tried, so loads are 4% apart. A smaller difference between two capacities is noise."""

_TYPICAL_SLOPE = 4 * math.log(RESOLUTION)  # the rise in one step of a ratio that grows as the load's fourth power
_MIN_RATIO = 0.02  # keeps the logarithm finite when no request is late


class _Bracket(NamedTuple):
    """The two steps between which the capacity lies. Either is None until a trial has found it."""

    passed: int | None  # the highest step that met the SLO
    failed: int | None  # the lowest step above that one


def find_capacity(sweep: LoadSweep, run: RunTrial, first_step: int) -> None:
    """Run trials until one load meets the SLO and the next on the grid misses it, or an idle fleet misses it."""
    if not sweep.trials:
        sweep.run_step(run, max(first_step, IDLE_STEP))
    while (step := _next_step(sweep.trials)) is not None:
        sweep.run_step(run, step)
    sweep.confirmed = True


def _next_step(trials: TrialsByStep) -> int | None:
    """Return the step on the grid that is likeliest to settle the capacity, or None if that is settled."""
    passed, failed = _bracket(trials)
    if passed is not None and failed is not None:
        gap = failed - passed
        if gap <= GRID_STEPS:
            return None
        # Staying clear of both ends keeps a sudden drop from taking many small moves to find.
        margin = max(GRID_STEPS, _on_grid(gap / 4))
        estimate = passed + gap * _crossing_fraction(trials[passed], trials[failed])
        return _clamp(_on_grid(estimate), passed + margin, failed - margin)

    # All trials are on one side. The shortest move doubles with each, so that a flat curve is soon crossed.
    min_stride = min(GRID_STEPS * 2 ** (len(trials) - 1), MAX_STRIDE)
    if passed is not None:
        return passed + _clamp(_on_grid(-_steps_past_capacity(trials[passed])), min_stride, MAX_STRIDE)
    lowest = min(trials)
    if lowest == IDLE_STEP:
        return None
    return max(IDLE_STEP, lowest - _clamp(_on_grid(_steps_past_capacity(trials[lowest])), min_stride, MAX_STRIDE))


def _crossing_fraction(passing: Trial, failing: Trial) -> float:
    """Interpolate how far from the passing trial to the failing one the first SLO ratio reaches 1."""
    pairs = zip(_log_ratios(passing), _log_ratios(failing), strict=True)
    return min((below / (below - above) for below, above in pairs if below < 0 < above), default=0)


def _steps_past_capacity(trial: Trial) -> float:
    """Extrapolate by how many steps a trial's load is above the capacity. Below it, the result is negative."""
    return max(_log_ratios(trial)) / _TYPICAL_SLOPE


def _log_ratios(trial: Trial) -> tuple[float, float]:
    """Return the logarithms of a trial's two SLO ratios."""
    late_ratio = (1 - (trial.score.on_time_share or 0)) / (1 - MIN_ON_TIME_SHARE)
    slowdown_ratio = ((trial.score.slowdown or 1) - 1) / (MAX_SLOWDOWN - 1)
    return math.log(max(late_ratio, _MIN_RATIO)), math.log(max(slowdown_ratio, _MIN_RATIO))


def _bracket(trials: TrialsByStep) -> _Bracket:
    passed = max((step for step, trial in trials.items() if trial.passed), default=None)
    failed = min((step for step in trials if passed is None or step > passed), default=None)
    return _Bracket(passed, failed)


def _on_grid(steps: float) -> int:
    return GRID_STEPS * round(steps / GRID_STEPS)


def _clamp(step: int, lowest: int, highest: int) -> int:
    return min(max(step, lowest), highest)
