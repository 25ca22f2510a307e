"""Which session a prompt continues. A name is a hint, and the prompt is the evidence.

One name can cover several conversations (the main one, titles and other side calls, the main one again after
compaction). Each is a `Session` of its own, so a side call cannot move the main one's home.
"""

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from router.core.request import Request

SESSIONS_PER_NAME = 8
SIDE_CALL_RATIO = 4
"""A name's earlier prompt that is this many times shorter was a side call, even if neither is a conversation."""


@dataclass(slots=True, eq=False)
class Session:
    id: str
    name: str | None
    blocks: Sequence[int] = ()
    """The last prompt."""
    tokens: int = 0
    shared: int = 0
    """Leading blocks that other sessions have too, such as a system prompt. They are no evidence."""
    first_blocks: int = 0
    """The length of the first prompt seen. Until another session shows how much is shared, all of it may be."""
    length: float = 0.0
    """Of the last prompt, as in `Request`."""
    home: str | None = None
    turns: int = 0
    active: int = 0
    last_seen: float = 0.0

    @property
    def key(self) -> str:
        return self.name or self.id

    @property
    def anchor(self) -> int | None:
        """The block halfway through what is the session's own. A prompt that has it mostly covers the last one."""
        return self.blocks[(self.shared + len(self.blocks)) // 2] if len(self.blocks) > self.shared else None


class Match(NamedTuple):
    session: Session
    """Not in the table yet, if the prompt starts a session."""
    first_turn: bool
    lookalike: Session | None = None
    """A session that the prompt mostly covers but does not continue: what the two have in common is shared."""


def common_blocks(one: Sequence[int], other: Sequence[int]) -> int:
    most = min(len(one), len(other))
    if most and one[most - 1] == other[most - 1]:
        return most
    return bisect_left(range(most), True, key=lambda i: one[i] != other[i])


def _main(namesakes: Collection[Session]) -> Session:
    return max(namesakes, key=lambda session: session.tokens)


def _was_side_call(earlier: Session, request: Request) -> bool:
    """Such a call leaves a name its first turn. A title's can be long: OpenCode's holds the whole first message."""
    if request.opening is False and common_blocks(earlier.blocks, request.blocks) == len(earlier.blocks):
        return False  # it was a short first turn, and this prompt holds its reply
    ratio = 1 if request.opening and earlier.turns == 1 else SIDE_CALL_RATIO
    return earlier.tokens * ratio < request.tokens


class SessionTable:
    def __init__(self, max_sessions: int, ttl_s: float) -> None:
        self._max_sessions = max_sessions
        self._ttl_s = ttl_s
        self._by_id: OrderedDict[str, Session] = OrderedDict()  # least recently seen first
        self._by_name: dict[str, list[Session]] = {}
        self._by_anchor: dict[int, Session] = {}
        self._by_home: defaultdict[str | None, dict[Session, None]] = defaultdict(dict)
        self._tokens = 0
        self._started = 0

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[Session]:
        return iter(self._by_id.values())

    def get(self, session_id: str) -> Session | None:
        return self._by_id.get(session_id)

    def named(self, name: str) -> Sequence[Session]:
        return self._by_name.get(name, ())

    def at(self, worker_id: str) -> dict[Session, None]:
        """The sessions whose home is this worker, least recently seen first."""
        return self._by_home.get(worker_id, {})

    def find(self, request: Request) -> Match:
        """Changes nothing."""
        name = request.session_name
        namesakes = self.named(name) if name else ()
        first_turn = all(_was_side_call(other, request) for other in namesakes)
        if match := self._among(namesakes, request, first_turn):
            return match
        covered = next(filter(None, map(self._by_anchor.get, reversed(request.blocks))), None)
        if covered and not (name and covered.name) and self._continues(covered, request):
            return Match(covered, False)
        # The count keeps equal prompts apart, and the hash keeps apart the sessions of different replicas.
        session = Session(f"{name or ''}.{request.blocks[-1] if request.blocks else 0:x}.{self._started}", name)
        if namesakes:
            session.home = _main(namesakes).home
        return Match(session, first_turn, covered)

    @staticmethod
    def _among(namesakes: Collection[Session], request: Request, first_turn: bool) -> Match | None:
        best, most = None, -1
        for session in namesakes:
            common, size = common_blocks(session.blocks, request.blocks), len(session.blocks)
            if not size and session is not _main(namesakes):
                continue  # every prompt covers a side call of less than a block
            has_evidence = size > session.shared
            covers = common > (session.shared + size) // 2 if has_evidence else common == size
            if covers and common > most and not (request.opening and (common < size or not has_evidence)):
                best, most = Match(session, first_turn and not has_evidence), common
        return best

    @staticmethod
    def _continues(session: Session, request: Request) -> bool:
        """A prompt that mostly covers a session's last one may only share its system prompt, or its examples.

        Holding what the session added after its first prompt is proof. Short of that, a next turn waits for the
        reply and grows; a stranger that passes for one is soon followed by another that does not.
        """
        if request.opening:
            return False
        common = common_blocks(session.blocks, request.blocks)
        if common > session.first_blocks:
            return True
        if session.active or request.length < session.length:
            return False
        # Chat clients may rewrite the end of the last prompt, as when they drop a reminder or earlier reasoning.
        return common == len(session.blocks) or (request.opening is False and request.length > session.length)

    def record(self, match: Match, request: Request, shared: int, now: float) -> None:
        """Makes the prompt its session's last. `shared` is how many of its leading blocks the fleet had seen."""
        session = match.session
        self._unlist(session)
        if other := match.lookalike:
            common = common_blocks(other.blocks, request.blocks)
            shared = max(shared, common)
            if request.opening or common <= other.first_blocks:
                self._unanchor(other)
                other.shared = common
                self._anchor(other)
        if session.turns:
            session.shared = min(session.shared, common_blocks(session.blocks, request.blocks))
        else:
            session.shared, session.first_blocks = shared, len(request.blocks)
            self._started += 1
        session.name = session.name or request.session_name
        session.blocks, session.tokens, session.length = request.blocks, request.tokens, request.length
        session.turns += 1
        session.active += 1
        session.last_seen = now
        self.add(session)

    def add(self, session: Session) -> None:
        """Lists a session as the most recently seen, in place of any with its id."""
        if old := self._by_id.get(session.id):
            self._unlist(old)
        if not session.name and session.anchor is None:
            return  # nothing could ever find it
        self._by_id[session.id] = session
        self._by_home[session.home][session] = None
        self._tokens += session.tokens
        self._anchor(session)
        if session.name:
            namesakes = self._by_name.setdefault(session.name, [])
            namesakes.append(session)
            if len(namesakes) > SESSIONS_PER_NAME:
                main = _main(namesakes)
                self._unlist(next(other for other in namesakes if other is not main))

    def touch(self, session: Session, now: float, home: str | None) -> None:
        listed = self._by_id.get(session.id) is session
        if listed:
            self._leave_home(session)
            self._by_home[home][session] = None
            self._by_id.move_to_end(session.id)
        session.home, session.last_seen = home, now

    def trim(self, now: float, max_tokens: int) -> None:
        while self._by_id:
            oldest = next(iter(self._by_id.values()))
            if len(self) <= self._max_sessions and self._tokens <= max_tokens and now - oldest.last_seen < self._ttl_s:
                return
            self._unlist(oldest)

    def _unlist(self, session: Session) -> None:
        if self._by_id.get(session.id) is not session:
            return
        del self._by_id[session.id]
        self._leave_home(session)
        self._tokens -= session.tokens
        self._unanchor(session)
        if session.name:
            self._by_name[session.name].remove(session)
            if not self._by_name[session.name]:
                del self._by_name[session.name]

    def _leave_home(self, session: Session) -> None:
        del self._by_home[session.home][session]
        if not self._by_home[session.home]:
            del self._by_home[session.home]

    def _anchor(self, session: Session) -> None:
        if (anchor := session.anchor) is not None:
            self._by_anchor[anchor] = session

    def _unanchor(self, session: Session) -> None:
        if (anchor := session.anchor) is not None and self._by_anchor.get(anchor) is session:
            del self._by_anchor[anchor]

    def check(self) -> None:
        assert self._tokens == sum(session.tokens for session in self)
        assert len(self) == sum(map(len, self._by_home.values()))
        listed = [*self._by_anchor.values(), *(session for group in self._by_name.values() for session in group)]
        assert all(self._by_id.get(session.id) is session for session in listed)
