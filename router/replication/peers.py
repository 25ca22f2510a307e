"""Merges the other replicas' sessions and load into this replica's scheduler, and describes this replica's own.

It does no I/O, so the simulator can drive it too.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from router.kvcache import PRESUMED_MARGIN, InFlight
from router.replication.session_record import SessionRecord
from router.replication.updates import AdmissionState, SessionChange, Update
from router.scheduling import NO_LOAD, Job, Load, Phase, QueuePosition, Scheduler, Session, Turn, admitted_prefill_s


@dataclass
class _Peer:
    """What another replica has last said."""

    heard_at: float = 0.0
    loads: dict[str, Load] = field(default_factory=dict)  # by worker id
    queued_prefill_s: dict[str, float] = field(default_factory=dict)  # by model
    open_turns: dict[str, tuple[Session, Turn]] = field(default_factory=dict)  # by session id


class Peers:
    """The other replicas, as this one's scheduler sees them."""

    def __init__(self, scheduler: Scheduler, max_delay_s: float) -> None:
        """An update is at most `max_delay_s` old when it arrives, and a replica that is silent for longer is gone."""
        self._scheduler = scheduler
        self._fleet = scheduler.fleet
        self._max_delay_s = max_delay_s
        self._peers: dict[str, _Peer] = {}

    def __len__(self) -> int:
        return len(self._peers)

    # What the others say

    def apply(self, update: Update, now: float) -> None:
        """Merge another replica's load, admission queues and session changes."""
        peer = self._peers.setdefault(update.replica, _Peer())
        peer.heard_at = now
        peer.loads = update.loads
        peer.queued_prefill_s = {model: state.queued_prefill_s for model, state in update.admission.items()}
        if update.events:  # without any, it may have served nothing yet, so its main names for models bind nobody
            self._scheduler.keep_main_names(update.admission)
        self._merge_queue_positions(update.admission, now)
        if update.republished:  # it was out of touch, so the ends of its open turns may have been lost
            self._close_turns(peer, peer.open_turns)
        for event in update.events:
            if isinstance(event, SessionChange):
                self._merge_session(peer, event, now)
        self._report_totals()

    def expire(self, now: float) -> list[str]:
        """Forget the replicas that have gone silent, and return their ids."""
        silent = [replica for replica, peer in self._peers.items() if now - peer.heard_at > self._max_delay_s]
        for replica in silent:
            peer = self._peers.pop(replica)
            self._close_turns(peer, peer.open_turns)
            self._report_totals()
        return silent

    def is_newer(self, remote: Session, wins_ties: bool = False) -> bool:
        """Return whether another replica's copy of a session should replace this replica's.

        Times decide if they are far apart, because replicas that were cut off have each counted their own turns. Turn
        numbers decide otherwise, because a message's delay can put two close events in the wrong order.
        """
        remote_turns = remote.served.number
        if remote_turns == 0:
            return False
        own = self._fleet.sessions.get(remote.id)
        if own is None or own.served.number == 0:
            return True
        if abs(remote.last_seen - own.last_seen) > self._max_delay_s:
            return remote.last_seen > own.last_seen
        if remote_turns == own.served.number:
            return wins_ties
        return remote_turns > own.served.number

    def _merge_queue_positions(self, admission: dict[str, AdmissionState], now: float) -> None:
        for model in admission.keys() & self._fleet.models.keys():
            positions = self._scheduler.admission(self._fleet.models[model]).saved_positions.known
            for fingerprint, waited_s in admission[model].refused:
                positions.put(fingerprint, QueuePosition(now - waited_s, now))

    def _merge_session(self, peer: _Peer, change: SessionChange, now: float) -> None:
        remote = change.session.to_session(now)
        if not change.is_open and self.is_newer(remote, wins_ties=True):
            self._fleet.merge_remote_session(remote, now)
        self._close_turns(peer, [remote.id])
        if not change.is_open:
            return
        # The record's turn is only on its way to an engine, so it must not pass for one that was served.
        turn = remote.served
        remote.served = Turn()
        ready_at = now + change.ready_in_s
        presumed_ready_at = now + change.ready_in_s * (1 + PRESUMED_MARGIN)
        prompt = InFlight(turn.blocks, change.new_tokens, ready_at, presumed_ready_at, change.by_handoff)
        session = self._fleet.open_remote_turn(remote, turn, prompt)
        peer.open_turns[remote.id] = session, turn

    def _close_turns(self, peer: _Peer, session_ids: Iterable[str]) -> None:
        for session_id in list(session_ids):
            if session_id in peer.open_turns:
                session, turn = peer.open_turns.pop(session_id)
                self._fleet.close_remote_turn(session, turn)

    def _report_totals(self) -> None:
        """Give the scheduler the sum of all the other replicas' queues, and of their load on each worker."""
        peers = self._peers.values()
        queued_prefill_s = {
            model: sum(peer.queued_prefill_s.get(model, 0) for peer in peers) for model in self._fleet.models
        }
        self._scheduler.set_replica_admission(1 + len(peers), queued_prefill_s)
        for worker in self._fleet.workers.values():
            loads = [peer.loads[worker.id] for peer in peers if worker.id in peer.loads]
            self._scheduler.set_replica_load(worker, _sum_of(loads))

    # What this replica says

    def change(self, job: Job, now: float) -> SessionChange:
        """Return the event to publish when a leg of the job leaves, or when the job ends."""
        if job.phase is Phase.DONE or not job.plan:
            return SessionChange(SessionRecord.of_served(job.session, self._fleet, now))
        if job.leg and job.through_pool and job.phase is Phase.PREFILLING_FOR_HANDOFF:
            # Its home is chosen only after the prefill, so no home's cache expects the prompt yet.
            prompt = InFlight((), 0, now + job.leg.worker.backlog_s(now), can_be_passed=True)
        else:
            prompt = job.plan.home.cache.in_flight.get(job) or InFlight((), 0, now)
        return SessionChange(
            session=SessionRecord.of_turn(job.session, job.turn, cached_blocks=0, now=now),
            is_open=True,
            new_tokens=prompt.new_tokens,
            ready_in_s=max(0, prompt.ready_at - now),
            by_handoff=prompt.can_be_passed,
        )

    def own_loads(self, now: float) -> dict[str, Load]:
        """Return this replica's load on each worker that has any, by worker id."""
        return {worker.id: worker.own_load(now) for worker in self._fleet.workers.values() if worker.jobs}

    def own_admission(self, now: float) -> dict[str, AdmissionState]:
        """Return the state of each model's admission queue. Each refused request is returned by one call only."""
        states = {}
        for model, statistics in self._fleet.models.items():
            admission = self._scheduler.admission(statistics)
            unpublished = admission.saved_positions.unpublished
            refused = [(fingerprint, now - first_asked_at) for fingerprint, first_asked_at in unpublished]
            unpublished.clear()
            states[model] = AdmissionState(admitted_prefill_s(admission.queue), refused)
        return states


def _sum_of(loads: list[Load]) -> Load:
    """Add up loads field by field."""
    return Load._make(sum(values) for values in zip(NO_LOAD, *loads, strict=True))
