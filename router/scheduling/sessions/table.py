"""Sessions, and the table that finds which one a prompt continues. A name is a hint, and the prompt is the evidence.

One name can cover several conversations: the main one, *side calls* such as a request for a title, and the main one
again after compaction. Each is a `Session` of its own, so a side call cannot move the main one's home.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from router.kvcache import common_blocks
from router.request import Request

SESSIONS_PER_NAME = 8
SIDE_CALL_RATIO = 4  # a name's earlier prompt that is this many times shorter than the present one was a side call


@dataclass(slots=True, eq=False)
class Turn:
    """One prompt of a session."""

    number: int = 0  # from 1. Turn 0 stands for none
    blocks: Sequence[int] = ()
    tokens: int = 0
    length: float = 0.0  # in blocks, as in `Request`
    home: str | None = None
    unindexed_blocks: int = 0  # leading blocks that its home is said to hold, while that worker has yet to join


@dataclass(slots=True, weakref_slot=True, eq=False)
class Session:
    """One conversation: the last turn that an engine served, and the turns that are still on their way to one."""

    id: str
    name: str | None  # the one that its client gave
    served: Turn
    shared: int = 0  # leading blocks that other sessions have too, such as a system prompt, and so are no evidence
    first_blocks: int = 0  # of its first prompt, all of which may be shared until another session shows how much is
    last_seen: float = 0.0
    batch: bool = False
    active: int = 0  # open requests
    pending: list[Turn] = field(default_factory=list)  # admitted, and not served yet

    # The session as it will be if its pending turns are served. Only `refresh` and the table write these.
    blocks: Sequence[int] = ()
    tokens: int = 0
    length: float = 0.0
    turns: int = 0
    home: str | None = None

    @property
    def key(self) -> str:
        """What to hash for a stable choice of worker."""
        return self.name or self.id

    @property
    def anchor(self) -> int | None:
        """The block halfway through its unshared part. A prompt that has this block covers most of the session."""
        if len(self.blocks) <= self.shared:
            return None
        return self.blocks[(self.shared + len(self.blocks)) // 2]

    def refresh(self) -> None:
        """Set the prompt, the turn count and the home from the latest turn, whether served or pending."""
        latest = self.served
        self.home = latest.home
        for turn in self.pending:
            if turn.number >= latest.number:
                latest = turn
                self.home = turn.home or self.home
        self.blocks = latest.blocks
        self.tokens = latest.tokens
        self.length = latest.length
        self.turns = latest.number


class SessionMatch(msgspec.Struct, frozen=True):
    """The session that a prompt belongs to."""

    session: Session  # not in the table yet, if the prompt starts a session
    first_turn: bool
    lookalike: Session | None = None  # one that the prompt mostly covers but does not continue, so they share a prefix


class SessionTable:
    """The sessions that the router remembers, bounded by their count, their age and their tokens."""

    def __init__(self, max_sessions: int, ttl_s: float) -> None:
        self.set_limits(max_sessions, ttl_s)
        self._by_id: OrderedDict[str, Session] = OrderedDict()  # least recently seen first
        self._by_name: dict[str, list[Session]] = {}
        self._by_anchor: dict[int, Session] = {}
        self._by_home: defaultdict[str | None, dict[Session, None]] = defaultdict(dict)  # each an ordered set
        self._tokens = 0
        self._sessions_started = 0

    def set_limits(self, max_sessions: int, ttl_s: float) -> None:
        self._max_sessions = max_sessions
        self._ttl_s = ttl_s

    # Questions, which change nothing

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[Session]:
        return iter(self._by_id.values())

    def get(self, session_id: str) -> Session | None:
        return self._by_id.get(session_id)

    def named(self, name: str) -> Sequence[Session]:
        """Return the sessions to which clients gave this name."""
        return self._by_name.get(name, ())

    def at(self, worker_id: str) -> dict[Session, None]:
        """Return the sessions whose home is this worker, least recently seen first."""
        return self._by_home.get(worker_id, {})

    def find(self, request: Request) -> SessionMatch:
        """Return the session that a prompt continues, by its name or else by its blocks, or else a new session."""
        name = request.session_name
        first_turn = True
        home = None
        same_name = self._by_name.get(name) if name else None
        if same_name:
            first_turn = not any(_took_first_turn(earlier, request) for earlier in same_name)
            home = _main_session(same_name).home
            if match := _match_by_name(same_name, request, first_turn):
                return match

        covered = self._covered_by(request.blocks)
        if covered and not (name and covered.name) and _continues(covered, request):
            return SessionMatch(covered, first_turn=False)

        # The count keeps equal prompts apart, and the hash keeps apart the sessions of different replicas.
        last_block = request.blocks[-1] if request.blocks else 0
        session_id = f"{name or ''}.{last_block:x}.{self._sessions_started}"
        session = Session(session_id, name, served=Turn(home=home), home=home)
        return SessionMatch(session, first_turn, lookalike=covered)

    # Changes

    def add_turn(self, match: SessionMatch, request: Request, shared_blocks: int, now: float) -> Turn:
        """Add a prompt to its session as a pending turn. `shared_blocks` are the leading ones that the fleet had."""
        session = match.session
        self.discard(session)
        if lookalike := match.lookalike:
            common = common_blocks(lookalike.blocks, request.blocks)
            shared_blocks = max(shared_blocks, common)
            if request.opens_conversation or common <= lookalike.first_blocks:
                self._remove_anchor(lookalike)
                lookalike.shared = common
                self._add_anchor(lookalike)

        if session.turns:
            session.shared = min(session.shared, common_blocks(session.blocks, request.blocks))
        else:
            session.shared = shared_blocks
            session.first_blocks = len(request.blocks)
            self._sessions_started += 1
        session.name = session.name or request.session_name
        session.last_seen = now
        session.batch = request.batch
        turn = Turn(session.turns + 1, request.blocks, request.tokens, request.length)
        session.pending.append(turn)
        session.active += 1
        self.add(session)
        return turn

    def add(self, session: Session) -> None:
        """List a session as the most recently seen, in place of any with its id. Call this after any change to it."""
        if listed := self._by_id.get(session.id):
            self.discard(listed)
        session.refresh()
        if not session.turns or (not session.name and session.anchor is None):
            return  # nothing could ever find it
        self._by_id[session.id] = session
        self._by_home[session.home][session] = None
        self._tokens += session.tokens
        self._add_anchor(session)
        if session.name:
            same_name = self._by_name.setdefault(session.name, [])
            same_name.append(session)
            if len(same_name) > SESSIONS_PER_NAME:
                main = _main_session(same_name)
                self.discard(next(other for other in same_name if other is not main))
        while len(self._by_id) > self._max_sessions:
            self.discard(self._oldest())

    def touch(self, session: Session, now: float, home: str | None) -> None:
        """Set when a session was last seen, and its home. This is cheaper than `add`, if nothing else has changed."""
        if self._is_listed(session):
            self._remove_from_home(session)
            self._by_home[home][session] = None
            self._by_id.move_to_end(session.id)
        session.home = home
        session.last_seen = now

    def trim(self, now: float, max_tokens: int) -> None:
        """Forget the oldest sessions, until none has expired and the rest hold at most `max_tokens`."""
        while self._by_id:
            oldest = self._oldest()
            if self._tokens <= max_tokens and now - oldest.last_seen < self._ttl_s:
                return
            self.discard(oldest)

    def discard(self, session: Session) -> None:
        """Forget a session, if it is listed."""
        if not self._is_listed(session):
            return
        del self._by_id[session.id]
        self._remove_from_home(session)
        self._tokens -= session.tokens
        self._remove_anchor(session)
        if session.name:
            self._by_name[session.name].remove(session)
            if not self._by_name[session.name]:
                del self._by_name[session.name]

    def check(self) -> None:
        """Assert that the table's indexes agree. Tests call this."""
        assert self._tokens == sum(session.tokens for session in self)
        assert len(self) == sum(len(sessions) for sessions in self._by_home.values())
        assert all(self._is_listed(session) for session in self._by_anchor.values())
        assert all(self._is_listed(session) for same_name in self._by_name.values() for session in same_name)

    def _covered_by(self, blocks: Sequence[int]) -> Session | None:
        """Return the session whose anchor comes last in a prompt."""
        # A prompt has hundreds of blocks, which `map` and `filter` search faster than a loop does.
        return next(filter(None, map(self._by_anchor.get, reversed(blocks))), None)

    def _is_listed(self, session: Session) -> bool:
        return self._by_id.get(session.id) is session

    def _oldest(self) -> Session:
        return next(iter(self._by_id.values()))

    def _remove_from_home(self, session: Session) -> None:
        del self._by_home[session.home][session]
        if not self._by_home[session.home]:
            del self._by_home[session.home]

    def _add_anchor(self, session: Session) -> None:
        anchor = session.anchor
        if anchor is not None:
            self._by_anchor[anchor] = session

    def _remove_anchor(self, session: Session) -> None:
        anchor = session.anchor
        if anchor is not None and self._by_anchor.get(anchor) is session:
            del self._by_anchor[anchor]


def _main_session(same_name: Collection[Session]) -> Session:
    """Return the main conversation among those of one name, which is taken to be the longest."""
    return max(same_name, key=lambda session: session.tokens)


def _took_first_turn(earlier: Session, request: Request) -> bool:
    """Return whether an earlier session of the request's name has had that name's first turn, and was no side call.

    A side call can be long: OpenCode's request for a title holds the whole first message.
    """
    holds_a_reply = request.opens_conversation is False
    if holds_a_reply and common_blocks(earlier.blocks, request.blocks) == len(earlier.blocks):
        return True  # however short the earlier prompt was, this one holds the reply to it
    ratio = 1 if request.opens_conversation and earlier.turns == 1 else SIDE_CALL_RATIO
    return earlier.served.number > 0 and earlier.served.tokens * ratio >= request.tokens


def _match_by_name(same_name: Collection[Session], request: Request, first_turn: bool) -> SessionMatch | None:
    """Return the session of the request's name that its prompt covers, and has the most in common with."""
    best = None
    most_common = -1
    for session in same_name:
        size = len(session.blocks)
        if not size and session is not _main_session(same_name):
            continue  # every prompt covers a side call of less than a block
        common = common_blocks(session.blocks, request.blocks)
        has_own_blocks = size > session.shared
        if request.opens_conversation:  # it can only be the same prompt, sent again
            covers = has_own_blocks and common == size
        elif has_own_blocks:
            covers = common > (session.shared + size) // 2
        else:
            covers = common == size
        if covers and common > most_common:
            was_served = has_own_blocks and session.served.number > 0
            best = SessionMatch(session, first_turn and not was_served)
            most_common = common
    return best


def _continues(session: Session, request: Request) -> bool:
    """Return whether a prompt that mostly covers a session is its next turn, and not a stranger with the same prefix.

    Holding what the session added after its first prompt is proof. Short of that, a next turn waits for the reply and
    grows. A stranger that passes for one is soon followed by another that does not.
    """
    if request.opens_conversation:
        return False
    common = common_blocks(session.blocks, request.blocks)
    if common > session.first_blocks:
        return True
    if session.active or request.length < session.length:
        return False
    if common == len(session.blocks):
        return True
    # Chat clients may rewrite the end of the last prompt, as when they drop a reminder or earlier reasoning.
    holds_a_reply = request.opens_conversation is False
    return holds_a_reply and request.length > session.length
