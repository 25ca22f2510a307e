"""What an engine's KV events say that it holds, and which of the router's blocks are therefore cached.

The engine's blocks form a tree under hashes that only the engine can compute. Each of the router's blocks is *marked*
on the engine block in which it ends, and is held for as long as that one is. Token prompts are marked by hashing the
events' tokens. Text is marked after its request, along the branch that grew under its session's tag.
"""

from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from router.core.cache.blocks import chain_tokens
from router.core.cache.index import PrefixIndex
from router.core.cache.tiers import Cache
from router.core.request import Request

Key = Hashable  # an engine's name for a block


class Medium(IntEnum):
    """The value is the most that the medium can plausibly hold, as a multiple of the worker's KV capacity."""

    GPU = 8  # a hybrid model's capacity is stated for all its groups of layers together
    HOST = 64


SPARE_MARKS = 16  # text positions are estimates, so sessions leave stray marks on a shared prefix that never goes


@dataclass(slots=True, eq=False)
class _Block:
    key: Key
    parent: "_Block | None"
    tokens: "array[int]"
    end: int | None  # tokens from the prompt's start; None below a block stored before the router subscribed
    chain: int  # the router's hash of the last whole block up to `end`
    on_gpu: int = 0  # copies. vLLM can hold a block twice, and reports each
    on_host: int = 0
    marks: tuple[int, ...] = ()


@dataclass(slots=True)
class _Branch:
    requests: int = 0
    tip: _Block | None = None


class _Index(PrefixIndex):
    """The router's estimate, which covers what is unmarked, followed by what the events prove."""

    def __init__(self, capacity_tokens: int, proven: Callable[[int], bool], cleared: Callable[[], None]) -> None:
        super().__init__(capacity_tokens)
        self._proven = proven
        self._cleared = cleared

    def match(self, blocks: Sequence[int]) -> int:
        held = super().match(blocks)
        while held < len(blocks) and self._proven(blocks[held]):
            held += 1
        return held

    def clear(self) -> None:
        super().clear()
        self._cleared()


class KvEventIndex:
    """Replaces the indexes of a new worker's cache."""

    def __init__(self, cache: Cache, block_size: int) -> None:
        self.tokens = dict.fromkeys(Medium, 0)
        self._block_size = block_size
        self._blocks: dict[Key, _Block] = {}
        self._marked: dict[int, _Block] = {}
        self._branches: dict[str | None, _Branch] = {}
        self._host_publishes = False
        gpu, host, *_ = cache.tiers
        self._gpu = gpu.index = _Index(gpu.index.capacity_tokens, self._is_on_gpu, self.forget)
        # A prompt may begin on the GPU and go on in host memory, so either will do.
        self._host = host.index = _Index(host.index.capacity_tokens, self._marked.__contains__, self.forget)

    def stored(
        self, keys: Sequence[Key], parent: Key | None, tokens: "array[int]", medium: Medium, seed: int, tag: str | None
    ) -> None:
        """`tokens` fill the blocks evenly, or are empty for a copy of known blocks. `seed` is a first block's chain."""
        if tokens:
            blocks = self._grow(keys, parent, tokens, seed)
            if medium is Medium.GPU and (branch := self._branches.get(tag)):
                branch.tip = blocks[-1]
        else:
            blocks = [self._blocks[key] for key in keys if key in self._blocks]
        for block in blocks:
            self._count(block, medium, 1)
        if self.tokens[medium] > medium * self._gpu.capacity_tokens:
            self.forget()  # removals are not being reported
        elif medium is Medium.HOST:
            self._host_publishes = True
            self._host.capacity_tokens = max(self._host.capacity_tokens, self.tokens[medium])  # vLLM does not give it

    def removed(self, keys: Sequence[Key], medium: Medium) -> None:
        for key in keys:
            block = self._blocks.get(key)
            if not block or not (block.on_gpu if medium is Medium.GPU else block.on_host):
                continue
            self._count(block, medium, -1)
            if block.marks:
                self._drop_if_evicted(block.marks, block)
            if not block.on_gpu and not block.on_host:
                del self._blocks[key]
                for mark in block.marks:
                    del self._marked[mark]

    def forget(self) -> None:
        """Leaves the router with its estimate."""
        self._blocks.clear()
        self._marked.clear()
        self.tokens = dict.fromkeys(Medium, 0)
        for branch in self._branches.values():
            branch.tip = None

    def sent(self, tag: str) -> None:
        """A request with this tag is on its way. `ended` must follow."""
        self._branches.setdefault(tag, _Branch()).requests += 1

    def ended(self, tag: str, request: Request, prompt_tokens: int | None, output_tokens: int) -> None:
        """Call once the request's events have come. If a later turn is under way, that one will mark both."""
        branch = self._branches[tag]
        branch.requests -= 1
        if branch.requests:
            return
        del self._branches[tag]
        if not (tip := branch.tip) or not prompt_tokens:
            return
        size, total = len(tip.tokens), prompt_tokens + output_tokens
        end = tip.end or (total - 1) // size * size  # the last token of a reply is never computed
        if prompt_tokens - size <= end <= total:  # else the tip is that of another prompt
            self._mark_branch(tip, end, request, prompt_tokens)

    def _grow(self, keys: Sequence[Key], parent_key: Key | None, tokens: "array[int]", seed: int) -> list[_Block]:
        parent = self._blocks.get(parent_key)
        end, chain = (parent.end, parent.chain) if parent else (0 if parent_key is None else None, seed)
        unhashed = _last_tokens(parent, (end or 0) % self._block_size)
        size, grown = len(tokens) // len(keys), []
        for number, key in enumerate(keys):
            own, marks = tokens[number * size : (number + 1) * size], []
            if end is not None:
                end += size
                unhashed += own
                if len(unhashed) >= self._block_size:
                    marks = chain_tokens(chain, unhashed, self._block_size)
                    chain = marks[-1]
                    del unhashed[: len(marks) * self._block_size]
            block = self._blocks.setdefault(key, _Block(key, parent, own, end, chain))
            if block.end is None and end is not None:
                block.parent, block.end, block.chain = parent, end, chain
            for mark in marks:
                self._mark(mark, block)
            grown.append(parent := block)
        return grown

    def _mark_branch(self, block: _Block | None, end: int, request: Request, prompt_tokens: int) -> None:
        """Moves every mark of the prompt to this branch. It is the freshest, so a shared prefix is the last to go."""
        for number in range(len(request.blocks), 0, -1):
            position = round(prompt_tokens * number / request.length)
            while block and end - len(block.tokens) >= position:
                end -= len(block.tokens)
                block = block.parent
            if not block:
                return
            mark = request.blocks[number - 1]
            if held := self._blocks.get(block.key):
                self._mark(mark, held)
            self._drop_if_evicted([mark], held)

    def _mark(self, mark: int, block: _Block) -> None:
        if old := self._marked.get(mark):
            old.marks = tuple(other for other in old.marks if other != mark)
        self._marked[mark] = block
        block.marks += (mark,)
        if len(block.marks) > SPARE_MARKS + 4 * len(block.tokens) // self._block_size:
            del self._marked[block.marks[0]]
            block.marks = block.marks[1:]

    def _drop_if_evicted(self, marks: Sequence[int], block: _Block | None) -> None:
        if not (block and block.on_gpu):
            self._gpu.remove(marks)
            if self._host_publishes and not (block and block.on_host):  # some host caches publish nothing
                self._host.remove(marks)

    def _count(self, block: _Block, medium: Medium, copies: int) -> None:
        self.tokens[medium] += copies * len(block.tokens)
        if medium is Medium.GPU:
            block.on_gpu += copies
        else:
            block.on_host += copies

    def _is_on_gpu(self, mark: int) -> bool:
        block = self._marked.get(mark)
        return block is not None and block.on_gpu > 0


def _last_tokens(block: _Block | None, count: int) -> "array[int]":
    tokens = array("q")
    while block and len(tokens) < count:
        tokens, block = block.tokens + tokens, block.parent
    return tokens[len(tokens) - count :]
