"""Which blocks one worker holds, bounded and evicted as the engine does it: least recently used, tails first."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class _Use(NamedTuple):
    order: int
    block_tokens: int


class PrefixIndex:
    """A block is always fresher than its children, so what is held of a prompt is a prefix and can be bisected."""

    def __init__(self, capacity_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self.tokens = 0
        self._blocks: OrderedDict[int, _Use] = OrderedDict()
        self._uses = 0

    def __len__(self) -> int:
        return len(self._blocks)

    def match(self, blocks: Sequence[int]) -> int:
        """How many leading blocks are held. Changes nothing."""
        held = self._blocks
        if not blocks or blocks[0] not in held:
            return 0
        low, high = 1, len(blocks)
        while low < high:
            middle = (low + high) // 2
            if blocks[middle] in held:
                low = middle + 1
            else:
                high = middle
        return low

    def store(self, blocks: Sequence[int], tokens: int) -> None:
        """Records that a prompt's blocks, `tokens` in all, were just used."""
        if not blocks or not self.capacity_tokens:
            return
        self._uses += 1
        use = _Use(self._uses, max(1, round(tokens / len(blocks))))
        held, replaced = self._blocks, 0
        for block in reversed(blocks):
            if old := held.pop(block, None):
                replaced += old[1]
            held[block] = use
        self.tokens += use.block_tokens * len(blocks) - replaced
        while self.tokens > self.capacity_tokens:
            self.tokens -= held.popitem(last=False)[1][1]

    def remove(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if use := self._blocks.pop(block, None):
                self.tokens -= use.block_tokens

    def last_use(self, block: int) -> int:
        return self._blocks[block].order

    def evict_through(self, order: int) -> None:
        """The engine lost a block last used at `order`, so it has lost every older one too."""
        held = self._blocks
        while held and next(iter(held.values())).order <= order:
            self.tokens -= held.popitem(last=False)[1].block_tokens

    def clear(self) -> None:
        self._blocks.clear()
        self.tokens = 0

    def check(self) -> None:
        assert self.tokens == sum(use.block_tokens for use in self._blocks.values())
