"""Token counts for text, with no tokenizer: a weighted sum of what the text holds, learnt from engines' usage.

The weights are fitted by recursive least squares. That tells apart kinds of bytes which come mixed, so a prompt full
of base64 does not spoil the next one's English.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from operator import mul, sub
from typing import NamedTuple

KNOWN_PREFIXES = 2048
FORGETTING = 0.001
"""With each lesson, this share of what was learnt gives way to the first doubt, so that the weights can follow."""
EAGER_REPORTS = 500
FIT_EVERY = 7
"""A fit costs a twentieth of a request, so after the first reports, which teach the most, only some are fitted."""
TEXT_NOISE = 0.1
"""How far, as a share, even the best weights are off for one prompt (bench/tokens.py)."""
MEDIUM_NOISE_TOKENS = 500
LEAST_NOISE_TOKENS = 30
MOST_FACTOR = 20
"""No weight strays further than this from its first value, whatever an engine reports."""


class Makeup(NamedTuple):
    """What a prompt holds. Kinds of text are counted in bytes."""

    words: float = 0
    """Small letters and spaces."""
    capitals: float = 0
    digits: float = 0
    symbols: float = 0
    non_ascii: float = 0
    media: float = 0
    messages: float = 0
    templates: float = 1


FIRST_WEIGHTS = Makeup(0.18, capitals=0.6, digits=1.5, symbols=0.6, non_ascii=0.3, media=1000, messages=4, templates=8)
"""Rough tokens for each, in large BPE vocabularies. A digit also splits its neighbours; a CJK character is 3 bytes."""
_FIRST_DOUBT = [(weight / 2) ** 2 for weight in FIRST_WEIGHTS]


class Known(NamedTuple):
    """A prompt whose count an engine has reported."""

    tokens: int
    makeup: Makeup
    length: float


class Estimate(NamedTuple):
    tokens: int
    known: tuple[int, float]
    """As in `Request`."""
    base: Known | None


class TokenEstimator:
    """One for each model."""

    def __init__(self) -> None:
        self.weights = list(FIRST_WEIGHTS)
        self._reports = 0
        size = len(FIRST_WEIGHTS)
        self._doubt = [[first * (i == j) for j in range(size)] for i, first in enumerate(_FIRST_DOUBT)]  # covariance
        self._known: OrderedDict[int, Known] = OrderedDict()  # by a prompt's last whole block

    def known(self, block: int) -> Known | None:
        return self._known.get(block)

    def remember(self, block: int, known: Known) -> None:
        self._known.pop(block, None)
        self._known[block] = known
        if len(self._known) > KNOWN_PREFIXES:
            self._known.popitem(last=False)

    def estimate(self, blocks: Sequence[int], makeup: Makeup) -> Estimate:
        """Only what follows the longest prompt with a reported count is guessed."""
        base = next(filter(None, map(self._known.get, reversed(blocks))), None)
        if not base:
            return Estimate(max(1, round(_dot(self.weights, makeup))), (0, 0.0), None)
        known_blocks = int(base.length)
        known_tokens = base.tokens * known_blocks / base.length
        tokens = base.tokens + _dot(self.weights, map(sub, makeup, base.makeup))
        return Estimate(max(round(tokens), math.ceil(known_tokens)), (known_blocks, known_tokens), base)

    def learn(self, blocks: Sequence[int], length: float, makeup: Makeup, base: Known | None, tokens: int) -> None:
        if tokens * MOST_FACTOR < _dot(FIRST_WEIGHTS, makeup):
            return  # no weights could explain it: the server has cut the prompt, or reports a placeholder
        if blocks:
            self.remember(blocks[-1], Known(tokens, makeup, length))
        self._reports += 1
        if self._reports > EAGER_REPORTS and self._reports % FIT_EVERY:
            return
        if base:
            self._fit(Makeup(*map(sub, makeup, base.makeup)), tokens - base.tokens)
        else:
            self._fit(makeup, tokens)

    def _fit(self, added: Makeup, tokens: int) -> None:
        noise = (TEXT_NOISE * _dot(self.weights, map(abs, added))) ** 2
        noise += abs(added.media) * MEDIUM_NOISE_TOKENS**2 + LEAST_NOISE_TOKENS**2
        pulls = [_dot(row, added) for row in self._doubt]
        variance = _dot(pulls, added) + noise
        # A count can be wild, as when a template drops earlier reasoning. It weighs as three deviations at most.
        most = 3 * math.sqrt(variance)
        step = min(most, max(-most, tokens - _dot(self.weights, added))) / variance
        self.weights = [
            min(first * MOST_FACTOR, max(first / MOST_FACTOR, weight + pull * step))
            for weight, pull, first in zip(self.weights, pulls, FIRST_WEIGHTS, strict=True)
        ]
        for i, row in enumerate(self._doubt):
            gain = pulls[i] / variance
            row[:] = [(1 - FORGETTING) * (doubt - gain * pull) for doubt, pull in zip(row, pulls, strict=True)]
            row[i] += FORGETTING * _FIRST_DOUBT[i]


def _dot(one: Iterable[float], other: Iterable[float]) -> float:
    return float(sum(map(mul, one, other)))
