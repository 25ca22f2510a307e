"""Makes this router one replica of several: it publishes what it does, and applies what the others publish."""

import asyncio
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace

from router.backends import StoredResponses
from router.replication.peers import Peers
from router.replication.session_record import SessionRecord
from router.replication.shared_limits import SharedLimits
from router.replication.updates import (
    EVENTS_PER_BATCH,
    HEARTBEAT_S,
    TIMEOUT_S,
    ReplicaEvent,
    ResponseOwner,
    SessionChange,
    TokenCount,
    Update,
)
from router.runtime import Clock
from router.scheduling import Job, LegKind, Plan, Policy, Scheduler, Session, View, Wait, rendezvous
from router.telemetry import Observer, RequestRecord

LOAD_INTERVAL_S = 0.1  # how often a busy replica reports its load, which changes as prefills go on


class Replica(Observer):
    """Turns this router's requests into events, and merges the other replicas' updates.

    A link carries the messages: `ValkeyLink` between replicas, or `ChannelLink` between the two processes of an
    upgrade. The link sets `publish`, wraps the events with `make_update`, and passes what it receives to `apply`.
    """

    def __init__(self, scheduler: Scheduler, responses: StoredResponses, limits: SharedLimits, clock: Clock) -> None:
        self.id = secrets.token_hex(8)
        self.publish: Callable[[ReplicaEvent], None] = lambda event: None
        self.peers = Peers(scheduler, max_delay_s=(HEARTBEAT_S + TIMEOUT_S) * clock.speed)
        self._fleet = scheduler.fleet
        self._response_owners = responses.owners
        self._limits = limits
        self._clock = clock

    # Publishing

    def leg_sent(self, job: Job) -> None:
        is_later_slice = job.leg and job.leg.kind is LegKind.SLICE and job.slicing and job.slicing.done_tokens
        if job.request.generates and not is_later_slice:
            self.publish(self.peers.change(job, self._clock.now()))

    def replying(self, job: Job, stored_id: str | None) -> None:
        if stored_id and job.plan:
            self.publish(ResponseOwner(stored_id, job.plan.home.id))

    def ended(self, record: RequestRecord, job: Job | None) -> None:
        if not (job and job.admitted and job.request.generates):
            return
        self.publish(self.peers.change(job, self._clock.now()))
        if job.request.blocks:
            last_block = job.request.blocks[-1]
            if known := job.statistics.tokens.known.get(last_block):
                self.publish(TokenCount(job.request.model, last_block, known))

    @property
    def is_busy(self) -> bool:
        """Whether this replica has a request on any worker."""
        return any(worker.jobs for worker in self._fleet.workers.values())

    def make_update(self, events: list[ReplicaEvent], republished: bool = False) -> Update:
        """Return a message with these events, and with this replica's load and its keys' use as they are now."""
        now = self._clock.now()
        return Update(
            replica=self.id,
            loads=self.peers.own_loads(now),
            events=events,
            republished=republished,
            admission=self.peers.own_admission(now),
            keys=self._limits.own_use(),
        )

    def recent_events(self, within_s: float) -> list[ReplicaEvent]:
        """Return events that tell the others of the sessions seen here in the last `within_s` of wall time.

        Stored responses have no age, so they are included only if `within_s` is infinite. A replica that misses one
        can ask the workers instead.
        """
        now = self._clock.now()
        events: list[ReplicaEvent] = []
        if within_s == math.inf:
            for response_id, worker_id in self._response_owners.items():
                events.append(ResponseOwner(response_id, worker_id))
        for session in self._fleet.sessions:
            if now - session.last_seen < within_s * self._clock.speed:
                events.append(SessionChange(SessionRecord.of_served(session, self._fleet, now)))
        return events

    # Receiving

    def apply(self, update: Update) -> None:
        """Merge an update. This replica's own updates come back through Valkey, and only serve to expire the silent."""
        now = self._clock.now()
        if update.replica != self.id:
            self.peers.apply(update, now)
            self._limits.apply(update.replica, update.keys)
            for event in update.events:
                self._merge_lookup(event)
        self._expire(now)

    async def catch_up(self, history: Sequence[tuple[ReplicaEvent, float]]) -> None:
        """Merge the events that this replica may have missed. Each comes with its age, in seconds of wall time."""
        now = self._clock.now()
        remote_sessions = []
        for event, age_s in history:
            if isinstance(event, SessionChange):
                remote_sessions.append(event.session.to_session(now - age_s * self._clock.speed))
            else:
                self._merge_lookup(event)
        for position, session in enumerate(self._sessions_to_merge(remote_sessions, now)):
            if self.peers.is_newer(session, wins_ties=True):  # a request may have changed it during a pause below
                self._fleet.merge_remote_session(session, now)
            if position % EVENTS_PER_BATCH == 0:
                await asyncio.sleep(0)

    def disconnected(self) -> None:
        """Forget the other replicas' load, because the link is down. The engines' own metrics stand in for it."""
        self._expire(math.inf)

    def _sessions_to_merge(self, remote_sessions: list[Session], now: float) -> list[Session]:
        """Return the latest copy of each session that is newer than this replica's, oldest first.

        The session table and the cache indexes evict in the order of insertion. So this replica's own sessions are
        included again if they were seen later than any that it missed.
        """
        latest = {session.id: session for session in _oldest_first(remote_sessions)}
        missed = {session.id: session for session in latest.values() if self.peers.is_newer(session)}
        oldest_missed_at = min((session.last_seen for session in missed.values()), default=math.inf)
        own_copies = [
            SessionRecord.of_served(session, self._fleet, now).to_session(now)
            for session in self._fleet.sessions
            if session.last_seen > oldest_missed_at and session.id not in missed
        ]
        return _oldest_first([*missed.values(), *own_copies])

    def _merge_lookup(self, event: ReplicaEvent) -> None:
        """Remember a stored response's worker, or a prompt's token count. Session changes are for `peers`."""
        if isinstance(event, ResponseOwner):
            self._response_owners.put(event.response_id, event.worker_id)
        elif isinstance(event, TokenCount):
            is_served = any(event.model in worker.models for worker in self._fleet.workers.values())
            if is_served:
                self._fleet.statistics(event.model).tokens.known.put(event.block, event.known)

    def _expire(self, now: float) -> None:
        for replica in self.peers.expire(now):
            self._limits.forget(replica)


def _oldest_first(sessions: list[Session]) -> list[Session]:
    return sorted(sessions, key=lambda session: session.last_seen)


def route_alone(policy: Policy, job: Job, view: View) -> Plan | Wait | None:
    """Plan a request while replicas cannot hear each other.

    A named session stays at its home. If this replica knows of none, a hash picks the one that every replica would.
    """
    if not job.session.name:
        return policy(job, view)
    homes = {worker.id: worker for worker in view.homes}
    home = view.home_of(job) or homes[rendezvous(job.session.name, homes)]
    if job.request.opens_conversation is False:
        # The turn may look cold from here, but the turns that other replicas served have left the home warm.
        return view.plan(job, home)
    return policy(job, replace(view, homes=[home], aggregator_homes=[]))
