"""KV memory in blocks. A block is known by an opaque hash that also stands for every block before it."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

Blocks = Sequence[Hashable]


class Tier:
    """Blocks kept outside the GPU, in host memory or a pool: least recently used go first, tails first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.blocks: OrderedDict[Hashable, None] = OrderedDict()
        self.alive = True
        self.loads_to_fail = 0

    def kill(self) -> None:
        """It holds nothing, and takes nothing until it is `alive` again."""
        self.alive = False
        self.blocks.clear()

    def match(self, blocks: Blocks, start: int, stop: int) -> int:
        """Where the run of held blocks that begins at `start` ends. A block never outlives those before it."""
        return bisect_left(blocks, True, start, stop, key=lambda block: block not in self.blocks)

    def write(self, blocks: Blocks) -> list[Hashable]:
        """Returns the blocks that had to go."""
        held = self.blocks
        for block in reversed(blocks) if self.alive else ():
            held[block] = None
            held.move_to_end(block)
        return [held.popitem(last=False)[0] for _ in range(len(held) - self.capacity)]


class BlockCache:
    """A GPU's blocks. Each is free, private to a request, shared by running requests, or resting."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.private = 0
        self.shared: dict[Hashable, int] = {}  # how many requests use each block
        self.resting: OrderedDict[Hashable, None] = OrderedDict()  # next to be evicted first
        self.on_evicted: Callable[[list[Hashable]], None] | None = None

    @property
    def in_use(self) -> int:
        return self.private + len(self.shared)

    def take(self, prefix: Blocks, total: int) -> int | None:
        """Takes `total` blocks, reusing what is cached of `prefix`. Returns how many were reused; None if no room."""
        shared, resting = self.shared, self.resting
        already_used = 0
        for block in prefix:
            if block not in shared:
                break
            already_used += 1
        if self.in_use + total - already_used > self.capacity:
            return None
        for block in prefix[:already_used]:
            shared[block] += 1
        # A request uses a whole prefix, so no shared block can follow a resting one.
        hits = already_used
        for block in prefix[already_used:]:
            if block not in resting:
                break
            del resting[block]
            shared[block] = 1
            hits += 1
        self.private += total - hits
        evicted = [resting.popitem(last=False)[0] for _ in range(self.in_use + len(resting) - self.capacity)]
        if evicted and self.on_evicted:
            self.on_evicted(evicted)
        return hits

    def share(self, blocks: Blocks) -> int:
        """Makes private blocks matchable. Returns how many of them, at the front, another request had cached first."""
        shared, resting = self.shared, self.resting
        known = 0
        for block in blocks:
            if block in shared:
                shared[block] += 1
            elif block in resting:
                del resting[block]
                shared[block] = 1
            else:
                break
            known += 1
        shared.update(dict.fromkeys(blocks[known:], 1))
        self.private -= len(blocks)
        return known

    def release(self, blocks: Blocks, private: int) -> None:
        shared, resting = self.shared, self.resting
        self.private -= private
        for block in reversed(blocks):
            users = shared.pop(block)
            if users > 1:
                shared[block] = users - 1
            else:
                resting[block] = None
