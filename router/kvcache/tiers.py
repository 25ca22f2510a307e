"""One worker's cache: the tiers that hold what its engine has served, and the prompts that are still on their way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from router.kvcache.blocks import common_blocks
from router.kvcache.index import PrefixIndex
from router.request import Request
from router.util.curve import Curve

PRESUMED_MARGIN = 0.25
"""A reply that is not streamed shows no first token. Its prompt counts as cached once its predicted prefill time,
plus this share of that time, has passed."""


@dataclass(slots=True, eq=False)
class CacheTier:
    """One place where KV is kept: a GPU, private host memory or a pool."""

    index: PrefixIndex
    load: Curve | None = None  # the time to bring KV to the GPU: a fixed part, and a part for each token
    usable: bool = True  # whether new plans may count on it
    keeps_kv: bool = True  # whether it is believed to keep what is written to it, which can be so while not `usable`
    models: int = 1  # how many models share it

    def load_s(self, tokens: int) -> float:
        """Return the time to bring this many tokens from here to the GPU."""
        if not self.load or not tokens:
            return 0.0
        base_s, token_s = self.load.rates
        return base_s + token_s * tokens


class InFlight(msgspec.Struct, frozen=True):
    """A prompt on its way into a worker's cache. Its figures are predictions."""

    blocks: Sequence[int]
    new_tokens: int  # that the engine must make room for
    ready_at: float
    presumed_at: float = math.inf  # when its blocks count as cached, though no first token has shown it
    can_be_passed: bool = False  # it comes by a handoff or waits in the router, so a new request could get there first


class CacheHit(msgspec.Struct, frozen=True):
    """How many leading tokens of a prompt a worker need not compute, now and soon."""

    tokens: int = 0  # cached now
    after_prefills_tokens: int = 0  # cached once the prefills that the engine already has are done
    coming_tokens: int = 0  # cached once everything in flight has arrived, handoffs included
    coming_blocks: int = 0  # the same in blocks
    ready_at: float = 0.0  # when that will be
    load_s: float = 0.0  # to bring `tokens` to the GPU from the other tiers
    load_tier: CacheTier | None = None  # the farthest tier that is loaded from
    load_tokens: int = 0  # from that tier
    coming_from: object = None  # the job, or another replica's turn, that brings `coming_tokens`


NO_HIT = CacheHit()


@dataclass(slots=True)
class WorkerCache:
    """All the KV that one worker can reach. A prompt is written to every tier."""

    gpu: CacheTier
    host: CacheTier  # has no capacity if the engine does not offload
    tiers: list[CacheTier] = field(init=False)  # nearest first: those two, and any pool
    in_flight: dict[object, InFlight] = field(default_factory=dict)  # by job, or by another replica's turn

    def __post_init__(self) -> None:
        self.set_pool(None)

    def set_pool(self, pool: CacheTier | None) -> None:
        self.tiers = [self.gpu, self.host, pool] if pool else [self.gpu, self.host]

    @property
    def largest(self) -> CacheTier:
        """The largest tier that works. It holds all that the others do."""
        largest = self.gpu
        for tier in self.tiers:
            if tier.keeps_kv and tier.index.capacity_tokens > largest.index.capacity_tokens:
                largest = tier
        return largest

    @property
    def capacity_tokens(self) -> int:
        return self.largest.index.capacity_tokens

    @property
    def corrections(self) -> int:
        """How often a miss has made the index of the GPU or of host memory forget its older blocks."""
        return self.gpu.index.corrections + self.host.index.corrections

    def match(self, blocks: Sequence[int]) -> int:
        """Return how many leading blocks are known to be in some tier."""
        return max([tier.index.match(blocks) for tier in self.tiers if tier.keeps_kv and tier.index.capacity_tokens])

    def lookup(self, request: Request, now: float) -> CacheHit:
        """Return how much of a prompt is cached, and how much more the prompts in flight will bring."""
        blocks = request.blocks
        if not blocks:
            return NO_HIT
        stored_blocks, load_s, load_tier, load_tokens = self._find_in_tiers(request)

        ready_blocks = stored_blocks
        queued_blocks = stored_blocks
        coming_blocks = stored_blocks
        ready_at = now
        coming_from = None
        if stored_blocks < len(blocks):
            next_block = blocks[stored_blocks]
            for owner, prompt in self.in_flight.items():
                if len(prompt.blocks) <= stored_blocks or prompt.blocks[stored_blocks] != next_block:
                    continue
                common = common_blocks(prompt.blocks, blocks)
                if now >= prompt.presumed_at:
                    ready_blocks = max(ready_blocks, common)
                elif not prompt.can_be_passed:
                    queued_blocks = max(queued_blocks, common)
                if common > coming_blocks:
                    coming_blocks = common
                    ready_at = prompt.ready_at
                    coming_from = owner

        tokens = request.reusable_tokens(ready_blocks)
        if coming_blocks == ready_blocks:  # the usual case: nothing in flight adds to it
            return CacheHit(tokens, tokens, tokens, coming_blocks, now, load_s, load_tier, load_tokens)
        return CacheHit(
            tokens=tokens,
            after_prefills_tokens=request.reusable_tokens(max(ready_blocks, queued_blocks)),
            coming_tokens=request.reusable_tokens(coming_blocks),
            coming_blocks=coming_blocks,
            ready_at=ready_at,
            load_s=load_s,
            load_tier=load_tier,
            load_tokens=load_tokens,
            coming_from=coming_from,
        )

    def store(self, blocks: Sequence[int], tokens: int) -> None:
        """Record a prompt in the worker's own tiers. A pool gets it later, through `KvPool.write`."""
        self.gpu.index.store(blocks, tokens)
        self.host.index.store(blocks, tokens)

    def clear(self) -> None:
        """Empty the worker's own tiers. A pool outlives its workers."""
        self.gpu.index.clear()
        self.host.index.clear()

    def _find_in_tiers(self, request: Request) -> tuple[int, float, CacheTier | None, int]:
        """Return a prompt's stored blocks, the time to load them, the farthest tier needed, and the tokens from it.

        Blocks that the prompts in flight will evict do not count.
        """
        incoming_tokens = 0
        for prompt in self.in_flight.values():
            incoming_tokens += prompt.new_tokens
        stored_blocks = 0
        load_s = 0.0
        load_tier = None
        load_tokens = 0
        for tier in self.tiers:
            if not (tier.keeps_kv and tier.index.capacity_tokens):
                continue
            matched = tier.index.match_after(request.blocks, incoming_tokens)
            if matched <= stored_blocks:
                continue
            if tier.load:
                load_tier = tier
                load_tokens = request.tokens_in(matched) - request.tokens_in(stored_blocks)
                load_s += tier.load_s(load_tokens)
            stored_blocks = matched
        return stored_blocks, load_s, load_tier, load_tokens
