"""Sessions and their turns: what a reader returns, and what replay and the simulator send."""

from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.uint64]


class Turn(Struct, frozen=True, eq=False, gc=False):
    offset_s: float  # as recorded, from the session's start
    think_s: float | None  # from the end of the previous reply
    input_tokens: int
    output_tokens: int
    # One id for each block, the partial last one included. Two prompts have an equal id only where they are equal
    # up to that block. A block that the trace gave no id has a unique one. Read them with `Trace.block_hashes`.
    block_ids: Ids
    shared_blocks: int = 0  # leading blocks that other conversations have too, which `Session.salt` leaves alone
    logged_cached_tokens: int | None = None  # what the server that made the log had cached


class Session(Struct, frozen=True, eq=False, gc=False):
    id: str
    named: bool  # whether the client tells the router this id
    start_s: float
    turns: tuple[Turn, ...]
    parent: str | None = None  # a sub-agent's main session, or the inferred session that a lone request came from
    salt: int = 0  # makes the session's own blocks differ from those of every other draw of it
    earlier_reply_tokens: int = 0  # for a lone request, the reply before it in its inferred session

    def previous_reply_tokens(self, index: int) -> int:
        return self.turns[index - 1].output_tokens if index else self.earlier_reply_tokens

    def due_s(self, index: int, previous_end_s: float = 0.0) -> float:
        """When turn `index` is due, given when the reply before it ended. A first turn never waits for the system."""
        turn = self.turns[index]
        if index == 0:
            return self.start_s
        if turn.think_s is not None:
            return previous_end_s + turn.think_s
        return max(self.start_s + turn.offset_s, previous_end_s)


class Extent(NamedTuple):
    """What cuts can take from."""

    requests: int
    input_tokens: int
    output_tokens: int
    pauses_s: float


class Trace(Struct, frozen=True, eq=False):
    """A recording, or a workload made from one. A workload always has a clock, and its sessions are in start order."""

    name: str
    sessions: tuple[Session, ...]
    block_size: int
    time_unit: str = "s"  # of the file; times here are in seconds
    has_clock: bool = True  # without one, `start_s` counts from the start of each conversation
    inferred: bool = False  # the sessions are our guess, so no request may wait for the one before it
    notes: tuple[str, ...] = ()  # what was worked out or left out, for the user to read
    guesses: tuple[str, ...] = ()  # what the file did not say, such as "time unit"
    local_ids: bool = False  # no two conversations share a block
    uncut: Extent | None = None  # set by the first cut

    @property
    def requests(self) -> int:
        return sum(len(session.turns) for session in self.sessions)

    @property
    def input_tokens(self) -> int:
        return sum(turn.input_tokens for session in self.sessions for turn in session.turns)

    @property
    def duration_s(self) -> float:
        starts_s = [session.start_s for session in self.sessions]
        return max(session.start_s + session.turns[-1].offset_s for session in self.sessions) - min(starts_s)

    @property
    def extent(self) -> Extent:
        output_tokens = sum(turn.output_tokens for session in self.sessions for turn in session.turns)
        pairs = (pair for session in self.sessions for pair in pairwise(session.turns))
        pauses_s = sum(b.offset_s - a.offset_s if b.think_s is None else b.think_s for a, b in pairs)
        return Extent(self.requests, self.input_tokens, output_tokens, 0.0 if self.inferred else pauses_s)

    def noting(self, note: str) -> "Trace":
        return replace(self, notes=(*self.notes, note))

    def conversations(self) -> list[list[Session]]:
        """Each main agent's session with those of its sub-agents."""
        groups: dict[str, list[Session]] = {}
        for session in self.sessions:
            groups.setdefault(session.parent or session.id, []).append(session)
        return list(groups.values())

    def in_order(self) -> list[tuple[float, Session, Turn]]:
        """Every request with its recorded time, earliest first; without a clock, a conversation at a time."""
        requests = []
        for group in [list(self.sessions)] if self.has_clock else self.conversations():
            timed = ((round(s.start_s + turn.offset_s, 6), s, turn) for s in group for turn in s.turns)
            requests += sorted(timed, key=lambda request: request[0])
        return requests

    def block_hashes(self, session: Session, turn: Turn, block_size: int, *, partial: bool = False) -> list[int]:
        """The prompt's whole blocks of any size, as prefix-chained hashes below 2**63.

        `partial` adds the unfinished last block. Its hash may be that of a whole block in a longer prompt, in which
        case it is the beginning of that block.
        """
        count = -(-turn.input_tokens // block_size) if partial else turn.input_tokens // block_size
        ends = np.arange(1, count + 1) * block_size
        # A chained id stands for its whole prefix, so the block that holds a new block's last token identifies it.
        sources = np.minimum((ends - 1) // self.block_size, len(turn.block_ids) - 1)
        ids = turn.block_ids[sources]
        if session.salt:
            ids[sources >= turn.shared_blocks] ^= np.uint64(session.salt)
        hashes: list[int] = (scramble(scramble(ids) + ends.astype(np.uint64)) >> np.uint64(1)).tolist()
        return hashes


def scramble(ids: Ids) -> Ids:
    """A one-to-one mix of 64-bit values: SplitMix64's output function (Steele, Lea and Flood, 2014)."""
    ids = ids + np.uint64(0x9E3779B97F4A7C15)
    ids ^= ids >> np.uint64(30)
    ids *= np.uint64(0xBF58476D1CE4E5B9)
    ids ^= ids >> np.uint64(27)
    ids *= np.uint64(0x94D049BB133111EB)
    ids ^= ids >> np.uint64(31)
    return ids
