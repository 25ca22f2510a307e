"""One worker's cache: tiers that hold what its engine has served, and an overlay of what is still in flight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from router.core.cache.blocks import common_blocks
from router.core.cache.index import PrefixIndex
from router.core.request import Request

PRESUMED_MARGIN = 0.25  # with no first token to see, blocks count as ready this share of their prefill after time


@dataclass(slots=True)
class Tier:
    index: PrefixIndex
    load_token_s: float = 0.0  # to bring one token to the GPU


class InFlight(NamedTuple):
    """A prompt on its way into the cache. Its figures are predictions."""

    blocks: Sequence[int]
    new_tokens: int  # for which the engine evicts others
    ready_at: float
    presumed_at: float = math.inf
    by_handoff: bool = False


class Hit(NamedTuple):
    """Leading tokens of a prompt that a worker need not compute."""

    tokens: int = 0  # that it has now
    load_s: float = 0.0  # to bring those to the GPU
    queued_tokens: int = 0  # that it will have after the prefills in its own queue
    coming_tokens: int = 0  # that it will have at `ready_at`, handoffs included
    ready_at: float = 0.0
    blocks: int = 0  # of `coming_tokens`


@dataclass(slots=True)
class Cache:
    tiers: list[Tier]  # nearest first: the GPU, then host memory
    in_flight: dict[object, InFlight] = field(default_factory=dict)  # by job, or by another replica's turn

    @property
    def capacity_tokens(self) -> int:
        """Tiers are written through, so the largest holds all that the others do."""
        return max([tier.index.capacity_tokens for tier in self.tiers])

    def match(self, blocks: Sequence[int]) -> int:
        """How many leading blocks are known to be in some tier."""
        return max([tier.index.match(blocks) for tier in self.tiers if tier.index.capacity_tokens])

    def lookup(self, request: Request, now: float) -> Hit:
        if not (blocks := request.blocks):
            return Hit()
        known, load_s = 0, 0.0
        incoming = sum([other.new_tokens for other in self.in_flight.values()]) if self.in_flight else 0
        for tier in self.tiers:
            if tier.index.capacity_tokens and (matched := tier.index.match_after(blocks, incoming)) > known:
                if tier.load_token_s:
                    load_s += tier.load_token_s * (request.tokens_in(matched) - request.tokens_in(known))
                known = matched
        ready, queued, coming, ready_at = known, known, known, now
        for other in self.in_flight.values() if known < len(blocks) else ():
            if len(other.blocks) > known and other.blocks[known] == blocks[known]:
                common = common_blocks(other.blocks, blocks)
                if now >= other.presumed_at:
                    ready = max(ready, common)
                elif not other.by_handoff:
                    queued = max(queued, common)
                if common > coming:
                    coming, ready_at = common, other.ready_at
        tokens = request.reusable(ready)
        if coming == ready:
            return Hit(tokens, load_s, tokens, tokens, now, ready)
        return Hit(tokens, load_s, request.reusable(max(ready, queued)), request.reusable(coming), ready_at, coming)

    def store(self, blocks: Sequence[int], tokens: int) -> None:
        for tier in self.tiers:
            tier.index.store(blocks, tokens)
