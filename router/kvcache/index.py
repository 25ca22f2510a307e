"""An estimate of the blocks that one cache holds. It evicts as an engine does: least recently used, tails first."""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from router.kvcache.blocks import common_blocks


@dataclass(slots=True, eq=False)
class _BlockRun:
    """Consecutive blocks of a prompt that were last used together."""

    blocks: list[int]
    block_tokens: int  # in each block
    last_use: int
    lru_key: object = field(default_factory=object)  # not the run itself, so that another run can take its position


class PrefixIndex:
    """The blocks that a cache is believed to hold, bounded by its capacity.

    Blocks are stored in runs, so a later turn of a session costs only as much as the blocks that it adds.
    A block is always fresher than those after it. So the cached part of a prompt is a prefix, and can be bisected.
    """

    def __init__(self, capacity_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self.tokens = 0
        self.corrections = 0  # calls of `evict_through` so far
        self._blocks: dict[int, _BlockRun] = {}
        self._runs: OrderedDict[object, _BlockRun] = OrderedDict()  # by `lru_key`, least recently used first
        self._uses = 0  # calls of `store` so far, which is the clock for `last_use`
        # One decision matches the same prompt several times, and against a pool once for each worker.
        self._last_query: Sequence[int] | None = None
        self._last_match = 0

    def __len__(self) -> int:
        return len(self._blocks)

    def match(self, blocks: Sequence[int]) -> int:
        """Return how many leading blocks are cached. This does not count as a use of them."""
        cached = self._blocks
        if not blocks or blocks[0] not in cached:
            return 0
        if blocks is not self._last_query:
            self._last_query = blocks
            self._last_match = bisect_left(blocks, True, lo=1, key=lambda block: block not in cached)
        return self._last_match

    def match_after(self, blocks: Sequence[int], incoming_tokens: int) -> int:
        """Return how many leading blocks will still be cached once the engine has made room for `incoming_tokens`."""
        matched = self.match(blocks)
        excess_tokens = self.tokens + incoming_tokens - self.capacity_tokens
        if not matched or excess_tokens <= 0:
            return matched
        for run in self._runs.values():
            if self._blocks.get(blocks[matched - 1]) is run:
                evicted = set(run.blocks[-math.ceil(excess_tokens / run.block_tokens) :])
                matched = bisect_left(blocks, True, hi=matched, key=evicted.__contains__)
            excess_tokens -= run.block_tokens * len(run.blocks)
            if not matched or excess_tokens <= 0:
                break
        return matched

    def store(self, blocks: Sequence[int], tokens: int) -> None:
        """Record that these blocks, which hold `tokens` in all, were just used, and evict what no longer fits."""
        if not blocks or not self.capacity_tokens:
            return
        self._uses += 1
        self._last_query = None
        block_tokens = max(1, round(tokens / len(blocks)))
        for run in reversed(self._runs_for(blocks)):  # the tail first, so that it is evicted first
            self.tokens += (block_tokens - run.block_tokens) * len(run.blocks)
            run.block_tokens = block_tokens
            run.last_use = self._uses
            self._runs[run.lru_key] = run
            self._runs.move_to_end(run.lru_key)

        while self.tokens > self.capacity_tokens:
            oldest = self._oldest_run()
            excess_blocks = math.ceil((self.tokens - self.capacity_tokens) / oldest.block_tokens)
            self._truncate(oldest, max(0, len(oldest.blocks) - excess_blocks))

    def remove(self, blocks: Iterable[int]) -> None:
        """Forget these blocks, and those that follow each of them in its run."""
        for block in blocks:
            if run := self._blocks.get(block):
                self._truncate(run, run.blocks.index(block))

    def last_use(self, block: int) -> int:
        """Return when a block was last stored, as a count of stores. Return 0 if it is not cached."""
        run = self._blocks.get(block)
        return run.last_use if run else 0

    def evict_through(self, last_use: int) -> None:
        """Forget every block that is at least this old. An engine that has lost one block has lost all older ones."""
        self.corrections += 1
        while self._runs and self._oldest_run().last_use <= last_use:
            self._truncate(self._oldest_run(), 0)

    def clear(self) -> None:
        self._blocks.clear()
        self._runs.clear()
        self.tokens = 0
        self._last_query = None

    def check(self) -> None:
        """Assert that the index agrees with itself. Tests call this."""
        assert self.tokens == sum(run.block_tokens * len(run.blocks) for run in self._runs.values())
        assert self._blocks == {block: run for run in self._runs.values() for block in run.blocks}
        assert all(run.blocks for run in self._runs.values())

    def _oldest_run(self) -> _BlockRun:
        return next(iter(self._runs.values()))

    def _runs_for(self, blocks: Sequence[int]) -> list[_BlockRun]:
        """Return runs that are, in order, exactly these blocks. Existing runs are split or extended to fit."""
        runs: list[_BlockRun] = []
        start = 0
        while start < len(blocks):
            run = self._blocks.get(blocks[start])
            if not run or run.blocks[0] != blocks[start]:
                break
            common = common_blocks(run.blocks, blocks[start : start + len(run.blocks)])
            if common < len(run.blocks):
                run = self._split(run, common)
            runs.append(run)
            start += common
        if start == len(blocks):
            return runs

        if not runs:
            runs.append(_BlockRun(blocks=[], block_tokens=0, last_use=0))
        last = runs[-1]
        added = dict.fromkeys(blocks[start:], last)
        self.remove(added.keys() & self._blocks.keys())  # these outlived an earlier block that `remove` took
        last.blocks += added
        self._blocks.update(added)
        self.tokens += last.block_tokens * len(added)
        return runs

    def _split(self, run: _BlockRun, head_size: int) -> _BlockRun:
        """Split a run in two, and return the head, which is about to be used. The tail keeps the run's LRU position.

        The longer part stays in the old run, so that only the shorter part's blocks have to be indexed again.
        """
        if len(run.blocks) - head_size >= head_size:
            tail = run
            head = _BlockRun(run.blocks[:head_size], run.block_tokens, run.last_use)
            del tail.blocks[:head_size]
            self._blocks.update(dict.fromkeys(head.blocks, head))
        else:
            head = run
            tail = _BlockRun(run.blocks[head_size:], run.block_tokens, run.last_use, run.lru_key)
            del head.blocks[head_size:]
            head.lru_key = object()
            self._blocks.update(dict.fromkeys(tail.blocks, tail))
        self._runs[tail.lru_key] = tail
        self._runs[head.lru_key] = head
        return head

    def _truncate(self, run: _BlockRun, keep: int) -> None:
        """Forget all but the first `keep` blocks of a run."""
        self._last_query = None
        for block in run.blocks[keep:]:
            del self._blocks[block]
        self.tokens -= run.block_tokens * (len(run.blocks) - keep)
        del run.blocks[keep:]
        if not keep:
            del self._runs[run.lru_key]
