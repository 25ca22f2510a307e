"""Token counts for text, with no tokenizer: a weighted sum of what the text holds, learnt from engines' usage."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from operator import mul, sub
from typing import NamedTuple

KNOWN_PREFIXES = 2048
LEARNING_RATE = 0.3


class Makeup(NamedTuple):
    """What a prompt holds. The first three are bytes."""

    words: float = 0
    symbols: float = 0
    non_ascii: float = 0
    media: float = 0
    messages: float = 0
    templates: float = 1


FIRST_WEIGHTS = Makeup(words=0.21, symbols=0.6, non_ascii=0.27, media=1000, messages=4, templates=8)
"""Rough tokens for each, in large BPE vocabularies. A CJK character is three bytes."""


class _Known(NamedTuple):
    tokens: int
    makeup: Makeup
    length: float


class Estimate(NamedTuple):
    tokens: int
    known: tuple[int, float]
    """As in `Request`."""
    base: _Known | None


class TokenEstimator:
    """One for each model."""

    def __init__(self) -> None:
        self.weights = list(FIRST_WEIGHTS)
        self._known: OrderedDict[int, _Known] = OrderedDict()  # by a prompt's last whole block

    def estimate(self, blocks: Sequence[int], makeup: Makeup) -> Estimate:
        """Only what follows the longest prompt with a reported count is guessed."""
        base = next(filter(None, map(self._known.get, reversed(blocks))), None)
        if not base:
            return Estimate(max(1, round(self._weigh(makeup))), (0, 0.0), None)
        known_blocks = int(base.length)
        known_tokens = base.tokens * known_blocks / base.length
        tokens = base.tokens + self._weigh(list(map(sub, makeup, base.makeup)))
        return Estimate(max(round(tokens), math.ceil(known_tokens)), (known_blocks, known_tokens), base)

    def learn(self, blocks: Sequence[int], length: float, makeup: Makeup, base: _Known | None, tokens: int) -> None:
        if blocks:
            self._known.pop(blocks[-1], None)
            self._known[blocks[-1]] = _Known(tokens, makeup, length)
            if len(self._known) > KNOWN_PREFIXES:
                self._known.popitem(last=False)
        added = [max(0, now - before) for now, before in zip(makeup, base.makeup, strict=True)] if base else makeup
        guess, truth = self._weigh(added), tokens - (base.tokens if base else 0)
        if guess < 1 or truth < 1:
            return
        # Each weight takes the error in proportion to its part in the guess, and so stays positive.
        step = LEARNING_RATE * math.log(min(4, max(0.25, truth / guess)))
        shares = [weight * count / guess for weight, count in zip(self.weights, added, strict=True)]
        step /= sum(map(mul, shares, shares))
        self.weights = [weight * math.exp(step * share) for weight, share in zip(self.weights, shares, strict=True)]

    def _weigh(self, counts: Sequence[float]) -> float:
        return float(sum(map(mul, self.weights, counts)))
