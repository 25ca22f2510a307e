"""Fits a profile's curves to timings."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_Floats = NDArray[np.float64]

# A profile needs some of its times above zero, even where a fit finds none.
_LEAST_S = 1e-9
# Shares of the experts to try, 1% apart. The smallest are nearly linear in the batch, as a CPU's steps are.
_EXPERT_SHARES = np.geomspace(1 / 1024, 1 / 2, 626)
_STEP_CONSTANTS = 5


class Timing(NamedTuple):
    tokens: int
    seconds: float
    batch: int = 1


@dataclass(frozen=True)
class Point:
    batch: int
    tokens: int
    measured_s: float
    fitted_s: float
    error: float  # relative to the measured time


@dataclass(frozen=True)
class Fit:
    constants: dict[str, float]  # by their names in the profile
    points: list[Point]
    mean_error: float
    worst_error: float


def fit_steps(timings: Sequence[Timing]) -> Fit:
    """Each timing is the time of one step of `batch` decoding requests that hold `tokens` in all."""
    tokens, seconds, batch = np.array(timings, dtype=float).T

    def best(requests: _Floats) -> tuple[float, _Floats, _Floats]:
        tries = [(s, *_solve([1, 1 - (1 - s) ** batch, tokens, requests], seconds)) for s in _EXPERT_SHARES]
        return min(tries, key=lambda tried: _misfit(tried[2], seconds))

    # A time for each request can stand in for part of the experts', so it is taken only where it is plainly needed.
    share, weights, fitted = best(0 * batch)
    in_doubt = len(timings) > _STEP_CONSTANTS and np.abs(fitted / seconds - 1).max() > 0.005
    if in_doubt and _misfit((fuller := best(batch))[2], seconds) < _misfit(fitted, seconds) / 10:
        share, weights, fitted = fuller
    base_s, experts_s, token_s, request_s = weights
    constants = {
        "step_base_s": max(base_s, _LEAST_S),
        "step_experts_s": experts_s,
        "step_expert_share": share if experts_s else 1,
        "step_request_s": request_s,
        "step_token_s": token_s,
    }
    return _fit(constants, timings, fitted)


def fit_prefill(timings: Sequence[Timing], one_token_s: float, step_base_s: float, step_budget: int) -> Fit:
    """Each timing is the time to the first token of a cold prompt, and `one_token_s` is that of the shortest."""
    tokens, seconds, _ = np.array(timings, dtype=float).T
    # The engine pays a step for each chunk. The first is in `one_token_s`, with the trip over HTTP.
    later_steps_s = (np.ceil(tokens / step_budget) - 1) * step_base_s
    (fixed_s, _, _), _ = _solve([1, tokens, tokens**2 / 2], seconds, later_steps_s)
    known_s = min(one_token_s, fixed_s) + later_steps_s  # noise can make one token seem dearer than the fixed part
    chunks = np.ceil((tokens - 1) / step_budget)  # of more than one token
    (step_s, token_s, pair_s), fitted = _solve([chunks, tokens, tokens**2 / 2], seconds, known_s)
    constants = {"prefill_token_s": max(token_s, _LEAST_S), "prefill_pair_s": pair_s, "prefill_step_s": step_s}
    return _fit(constants, timings, fitted)


def fit_transfer(timings: Sequence[Timing], kv_token_bytes: int) -> Fit:
    return fit_move(timings, kv_token_bytes, "transfer_base_s", "link_bytes_per_s")


def fit_move(timings: Sequence[Timing], kv_token_bytes: int, base: str, speed: str) -> Fit:
    """Each timing is the time to move a prompt's KV. Only the time for a token is seen, so its size must be given."""
    # A timing is a difference, which noise can bring near zero. By relative error, such a point would decide the fit.
    longest = max(timings, key=lambda each: each.tokens)
    least_s = longest.seconds / longest.tokens / 4
    timings = [each for each in timings if each.seconds >= least_s * each.tokens]
    tokens, seconds, _ = np.array(timings, dtype=float).T
    (base_s, token_s), fitted = _solve([1, tokens], seconds)
    if token_s * tokens.max() < seconds.min() / 100:
        # Noise hid the slope. Charging it all to the tokens errs on the slow side; an endless link would not.
        (token_s,), fitted = _solve([tokens], seconds)
        base_s = 0
    return _fit({base: base_s, speed: kv_token_bytes / token_s}, timings, fitted)


def _solve(terms: Sequence[ArrayLike], seconds: _Floats, known_s: _Floats | float = 0) -> tuple[_Floats, _Floats]:
    """Weights for `terms`, none negative, with the least squared relative error; and the times that they give.

    With four terms at most, trying each subset is the whole of non-negative least squares.
    """
    columns = np.column_stack([np.broadcast_to(term, seconds.shape) for term in terms])
    relative = columns / seconds[:, None]
    scale = relative.max(axis=0)
    tries = [np.zeros(len(terms))]
    for count in range(1, len(terms) + 1):
        for subset in map(list, combinations(np.flatnonzero(scale), count)):
            weights = np.zeros(len(terms))
            weights[subset] = np.linalg.lstsq(relative[:, subset] / scale[subset], 1 - known_s / seconds)[0]
            weights[subset] /= scale[subset]
            if weights.min() >= 0:
                tries.append(weights)
    best = min(tries, key=lambda weights: _misfit(columns @ weights + known_s, seconds))
    return best, columns @ best + known_s


def _misfit(fitted: _Floats, seconds: _Floats) -> float:
    return float(np.sum((fitted / seconds - 1) ** 2))


def _fit(constants: dict[str, float], timings: Sequence[Timing], fitted: _Floats) -> Fit:
    pairs = zip(timings, fitted.tolist(), strict=True)
    points = [Point(s.batch, s.tokens, s.seconds, fitted_s, fitted_s / s.seconds - 1) for s, fitted_s in pairs]
    errors = [abs(point.error) for point in points]
    rounded = {name: float(f"{value:.4g}") for name, value in constants.items()}
    return Fit(rounded, points, sum(errors) / len(errors), max(errors))
