"""The other replicas, as they appear in this one's fleet state: their load, their open requests and their sessions."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields

from router.cluster.news import News, Turn
from router.cluster.session_record import SessionRecord
from router.core.fleet import FleetState
from router.core.sessions import Session
from router.core.worker import NO_LOAD, Load


@dataclass
class _Peer:
    heard_at: float = 0.0
    loads: dict[str, Load] = field(default_factory=dict)
    open: dict[str, Session] = field(default_factory=dict)
    """Each adds one to its session's `active`, since its tokens are in `loads` already."""

    def close(self, session_ids: Iterable[str]) -> None:
        for session_id in list(session_ids):
            if session := self.open.pop(session_id, None):
                session.active -= 1


class Peers:
    def __init__(self, fleet: FleetState, delay_s: float) -> None:
        """News is at most `delay_s` old, and a replica that is silent for longer is gone."""
        self._fleet = fleet
        self._delay_s = delay_s
        self._peers: dict[str, _Peer] = {}

    def __len__(self) -> int:
        return len(self._peers)

    def hear(self, news: News, now: float) -> None:
        peer = self._peers.setdefault(news.replica, _Peer())
        peer.heard_at, peer.loads = now, news.loads
        if news.retold:
            peer.close(peer.open)  # their ends may have been lost
        for turn in (fact for fact in news.facts if isinstance(fact, Turn)):
            heard = turn.session.session(now)
            newer = self.is_newer(heard, ties=True)
            session = self.merge(heard) if newer else self._fleet.sessions.get(heard.id) or heard
            peer.close([session.id])
            if turn.open:
                peer.open[session.id] = session
                session.active += 1
            if newer or not session.active:  # last, because the fleet treats an idle session as resting
                self._fleet.adopt(session)
        self._add_up()

    def expire(self, now: float) -> None:
        for replica in [replica for replica, peer in self._peers.items() if now - peer.heard_at > self._delay_s]:
            peer = self._peers.pop(replica)
            peer.close(peer.open)
            self._add_up()

    def turn(self, session: Session, now: float) -> Turn:
        """What to tell the others of a session."""
        elsewhere = sum(peer.open.get(session.id) is session for peer in self._peers.values())
        return Turn(SessionRecord.of(session, now), open=session.active > elsewhere)

    def own_loads(self, now: float) -> dict[str, Load]:
        return {worker.id: worker.own_load(now) for worker in self._fleet.workers.values() if worker.jobs}

    def is_newer(self, heard: Session, ties: bool = False) -> bool:
        """Times cannot order two close events, and replicas that were cut off have each counted their own turns."""
        own = self._fleet.sessions.get(heard.id)
        if not own:
            return True
        if abs(heard.last_seen - own.last_seen) > self._delay_s:
            return heard.last_seen > own.last_seen
        return heard.turns > own.turns or (ties and heard.turns == own.turns)

    def merge(self, heard: Session) -> Session:
        """The session for the fleet to adopt. One that is known here changes in place: open requests refer to it."""
        own = self._fleet.sessions.get(heard.id)
        if own:
            self._fleet.sessions.add(heard)  # takes `own` out of the table's indexes before it changes
            heard.active = own.active
            for each in fields(Session):
                setattr(own, each.name, getattr(heard, each.name))
        return own or heard

    def _add_up(self) -> None:
        for worker in self._fleet.workers.values():
            loads = [peer.loads[worker.id] for peer in self._peers.values() if worker.id in peer.loads]
            worker.replicas = Load._make(map(sum, zip(*loads, strict=True))) if loads else NO_LOAD
