"""Finds how many leading blocks a prompt shares with earlier prompts.

All of this relies on ids being prefix-chained: once two prompts differ, their ids never agree again.
"""

from bisect import bisect_left
from collections.abc import Container, Sequence

from loadgen.traces.trace import BlockIds

ID_BYTES = 8


def count_known(chained_ids: Sequence[int], known: Container[int]) -> int:
    """Return how many leading ids are in `known`, which must hold every prefix of what it holds."""
    return bisect_left(chained_ids, True, key=lambda chained_id: chained_id not in known)


class UnboundedCache:
    """A prefix cache that never evicts.

    It is a prefix tree with one entry for each branch, not for each block. Prompts are kept as bytes, and offsets
    count bytes, because slicing bytes costs half as much as reading a numpy item.
    """

    def __init__(self) -> None:
        self._branches: dict[bytes, bytes] = {}  # by a branch's first id: a whole prompt that ends with that branch

    def cached_blocks(self, ids: BlockIds) -> int:
        """Return how many of the prompt's leading blocks are cached."""
        prompt = ids.tobytes()
        matched = 0
        while branch := self._branches.get(prompt[matched : matched + ID_BYTES]):
            matched = _common_length(prompt, branch, at_least=matched + ID_BYTES)
        return matched // ID_BYTES

    def add(self, ids: BlockIds) -> int:
        """Cache a prompt, and return how many of its leading blocks were cached before.

        The whole prompt becomes one branch, so that its next turn finds it in a few steps.
        """
        prompt = ids.tobytes()
        matched = 0
        branches = self._branches
        while branch := branches.pop(prompt[matched : matched + ID_BYTES], None):
            matched = _common_length(prompt, branch, at_least=matched + ID_BYTES)
            # What the prompt does not share of the old branch becomes a branch of its own.
            if first_unshared_id := branch[matched : matched + ID_BYTES]:
                branches[first_unshared_id] = branch
        branches[prompt[:ID_BYTES]] = prompt
        return matched // ID_BYTES


class SessionCache:
    """The same cache for prompts whose sessions are known. It is quicker, since it starts where a session left off.

    A branch holds only the ids from its first on. Wherever a prompt has ended or turned off, each id that can come
    next starts a branch, so a search can begin there.
    """

    def __init__(self) -> None:
        self._branches: dict[bytes, bytes] = {}  # by their first ids
        self._last_prompts: dict[str, bytes] = {}  # by session

    def add(self, session: str, ids: BlockIds) -> int:
        """Cache a session's next prompt, and return how many of its leading blocks were cached before."""
        prompt = ids.tobytes()
        branch = self._last_prompts.get(session, b"")
        self._last_prompts[session] = prompt
        rest = prompt
        while True:
            matched = _common_length(rest, branch, at_least=0)
            rest = rest[matched:]
            if unshared := branch[matched:]:
                self._branches.setdefault(unshared[:ID_BYTES], unshared)
            branch = self._branches.get(rest[:ID_BYTES], b"")
            if not branch:
                break
        if rest:
            self._branches[rest[:ID_BYTES]] = rest
        return (len(prompt) - len(rest)) // ID_BYTES


def _common_length(one: bytes, other: bytes, at_least: int) -> int:
    """Return the length in bytes of the ids that two prompts have in common."""
    if one[at_least : at_least + ID_BYTES] != other[at_least : at_least + ID_BYTES]:
        return at_least
    end = min(len(one), len(other))
    # The usual next turn differs at most in the partial block. Ids are chained, so one equal id settles all before it.
    for length in end, end - ID_BYTES:
        if one[length - ID_BYTES : length] == other[length - ID_BYTES : length]:
            return length
    offsets = range(at_least, end, ID_BYTES)
    further_ids = bisect_left(offsets, True, key=lambda at: one[at : at + ID_BYTES] != other[at : at + ID_BYTES])
    return at_least + further_ids * ID_BYTES
