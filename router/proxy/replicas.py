"""Makes this router one replica of several: tells the others what it does, and applies what they tell."""

import asyncio
import math
from collections.abc import Sequence

from router.cluster.alone import route_alone
from router.cluster.news import Fact, News, Owner, TokenCount, Turn
from router.cluster.peers import Peers
from router.cluster.session_record import SessionRecord
from router.cluster.settings import ValkeySettings
from router.cluster.store import HEARTBEAT_S, PAGE, TIMEOUT_S, Store
from router.core.job import Job, Plan
from router.core.sessions import Session
from router.core.view import View
from router.core.worker import Load
from router.proxy.services import Services
from router.telemetry.record import Record

LOAD_INTERVAL_S = 0.1
"""How often a busy replica reports its load, which changes as prefills go on."""


def start(settings: ValkeySettings, services: Services) -> None:
    replica = Replica(settings, services)
    store, watch = replica.store, services.metrics.watch
    services.on_planned.append(replica.planned)
    services.on_ended.append(replica.ended)
    services.responses.on_stored.append(lambda response_id, worker_id: store.tell(Owner(response_id, worker_id)))
    services.scheduler.policy = replica.choose
    watch("valkey_up", "Whether this replica is sharing through Valkey", lambda: store.up)
    watch("valkey_damaged_messages_total", "Messages from Valkey that could not be read", lambda: store.damaged)
    watch("replicas", "Replicas that this one hears, itself included", lambda: 1 + len(replica.peers))
    services.spawn(replica.run())


class Replica:
    def __init__(self, settings: ValkeySettings, services: Services) -> None:
        self._services = services
        self._clock = services.clock
        self._fleet = services.scheduler.fleet
        self._policy = services.scheduler.policy
        self.peers = Peers(self._fleet, (HEARTBEAT_S + TIMEOUT_S) * self._clock.speed)
        self.store = Store(settings, self, self._clock.real(LOAD_INTERVAL_S, at_least=0.02))

    async def run(self) -> None:
        while not self._services.pool.ready:  # a session's blocks go into its home's index, so that must exist
            await asyncio.sleep(0.02)
        await self.store.run()

    def choose(self, job: Job, view: View) -> Plan | None:
        return self._policy(job, view) if self.store.up else route_alone(self._policy, job, view)

    def planned(self, job: Job) -> None:
        if job.request.generates:
            self.store.tell(self.peers.turn(job.session, self._clock.now()))

    def ended(self, _: Record, job: Job | None) -> None:
        if not job or not job.request.generates:
            return
        model, blocks = job.request.model, job.request.blocks
        self.store.tell(self.peers.turn(job.session, self._clock.now()))
        estimator = self._services.intake.estimators.get(model)
        if estimator and blocks and (known := estimator.known(blocks[-1])):
            self.store.tell(TokenCount(model, blocks[-1], known))

    def loads(self) -> dict[str, Load]:
        return self.peers.own_loads(self._clock.now())

    def known(self, within_s: float) -> list[Fact]:
        """Owners have no age, and so are retold only to a wiped store. A replica can ask the workers instead."""
        now = self._clock.now()
        owners = self._services.responses.owners.items() if within_s == math.inf else ()
        recent = (each for each in self._fleet.sessions if now - each.last_seen < within_s * self._clock.speed)
        return [*(Owner(*pair) for pair in owners), *(Turn(SessionRecord.of(each, now)) for each in recent)]

    def hear(self, news: News) -> None:
        now = self._clock.now()
        if news.replica != self.store.id:
            self.peers.hear(news, now)
            for fact in news.facts:
                self._learn(fact)
            self._services.dispatcher.poll()
        self.peers.expire(now)

    async def catch_up(self, history: Sequence[tuple[Fact, float]]) -> None:
        now = self._clock.now()
        turns: list[Session] = []
        for fact, age_s in history:
            self._learn(fact)
            if isinstance(fact, Turn):
                turns.append(fact.session.session(now - age_s * self._clock.speed))
        latest = {session.id: session for session in sorted(turns, key=lambda session: session.last_seen)}
        missed = {session.id: session for session in latest.values() if self.peers.is_newer(session)}
        # Tables and indexes keep the order of use, so sessions that were seen here since then go in again too.
        since = min((session.last_seen for session in missed.values()), default=math.inf)
        later = [own for own in self._fleet.sessions if own.last_seen > since and own.id not in missed]
        for count, session in enumerate(sorted([*missed.values(), *later], key=lambda session: session.last_seen)):
            if self._fleet.sessions.get(session.id) is session:
                self._fleet.adopt(session)
            elif self.peers.is_newer(session):
                self._fleet.adopt(self.peers.merge(session))
            if count % PAGE == 0:
                await asyncio.sleep(0)

    def cut_off(self) -> None:
        """The engines' own metrics now stand in for the others' load."""
        self.peers.expire(math.inf)

    def _learn(self, fact: Fact) -> None:
        if isinstance(fact, Owner):
            self._services.responses.remember(fact.response_id, fact.worker_id)
        elif isinstance(fact, TokenCount) and fact.model in self._services.pool.models:
            self._services.intake.estimators[fact.model].remember(fact.block, fact.known)
