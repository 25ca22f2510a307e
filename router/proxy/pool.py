"""The workers: who is in the fleet, and who is fit to take requests."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from router.core.fleet import FleetState
from router.core.worker import Worker
from router.engines.endpoint import Endpoint
from router.proxy.clock import Clock
from router.proxy.member import Member, State
from router.proxy.settings import Failures
from router.telemetry.metrics import Metrics

FIRST_PROBES_S = 3

log = logging.getLogger(__name__)


class Pool:
    def __init__(self, fleet: FleetState, failures: Failures, clock: Clock, metrics: Metrics) -> None:
        self.members: dict[str, Member] = {}
        self.models: dict[str, dict[str, Any]] = {}
        """Every model that a member has listed, with its entry."""
        self.on_added: list[Callable[[Member], asyncio.Task[None]]] = []
        """Each starts a task that follows the member for as long as it is in the fleet."""
        self.on_changed: Callable[[], None] = lambda: None
        self.edited = asyncio.Event()
        """Set when an operator has changed the fleet, and cleared once the state file knows."""
        self._fleet = fleet
        self._failures = failures
        self._clock = clock
        self._metrics = metrics
        self._followed: dict[Worker, tuple[Member, list[asyncio.Task[None]]]] = {}
        self._leaving: set[Worker] = set()

    @property
    def ready(self) -> bool:
        return any(self._open_homes())

    def find(self, url_or_id: str) -> list[Member]:
        """A data-parallel engine's URL stands for all its ranks."""
        return [member for member in self.members.values() if url_or_id in (member.endpoint.url, member.endpoint.id)]

    def member_of(self, worker: Worker) -> Member:
        """Of a worker in a plan, which may have been removed since."""
        return self._followed[worker][0]

    def add(self, endpoint: Endpoint, aggregator: bool) -> Member:
        member = Member(endpoint, self._fleet.add_worker(endpoint.id, aggregator, endpoint.node))
        self.members[endpoint.id] = member
        self._followed[member.worker] = member, [follow(member) for follow in self.on_added]
        return member

    def remove(self, member: Member) -> None:
        """Its open requests run to their end. It is watched until then, so that a hang still ends them."""
        if member.state is State.REMOVED:
            return
        member.state, member.problem = State.REMOVED, None
        del self.members[member.endpoint.id]
        self._fleet.remove_worker(member.worker)
        self._leaving.add(member.worker)
        self.forget_finished()
        self.refresh_models()
        self.on_changed()

    def forget_finished(self) -> None:
        for worker in [worker for worker in self._leaving if not worker.jobs]:
            self._leaving.remove(worker)
            for task in self._followed.pop(worker)[1]:
                task.cancel()

    async def first_probes(self) -> None:
        """Waits a little to hear from every worker, so that the first requests see the whole fleet."""
        with suppress(TimeoutError):
            async with asyncio.timeout(FIRST_PROBES_S):
                while any(member.state is State.STARTING for member in self.members.values()):
                    await asyncio.sleep(0.02)

    def can_stop(self, member: Member) -> bool:
        """Whether its engine can be stopped at no cost to any client."""
        worker = member.worker
        if worker.jobs or not (worker.draining or member.state is State.REMOVED):
            return False
        return not worker.up or not (worker.active or self._fleet.sessions_left(worker, self._clock.now()))

    def refresh_models(self) -> None:
        identities = [member.identity for member in self.members.values() if member.identity]
        self.models = {name: entry for identity in identities for name, entry in identity.models.items()}

    def set_state(self, member: Member, state: State, problem: str | None = None) -> None:
        if member.state is State.REMOVED:
            return
        if member.state is State.EJECTED and state is not State.UP:
            return  # still owes a generation
        was, member.state, member.problem = member.state, state, problem
        if was is state:
            return
        member.worker.up = state is State.UP
        if state is State.UP:
            member.failed_requests.clear()
            if was is not State.STARTING:
                member.worker.returned_at = self._clock.now()
            log.info("%s is up (%s)", member.endpoint.id, member.engine)
        else:
            self._metrics.outages(state).inc()
            log.warning("%s is %s: %s", member.endpoint.id, state, problem)
        self.on_changed()

    def succeeded(self, member: Member, computed: bool) -> None:
        if computed:
            member.failed_requests.clear()
            member.moved_at = self._clock.now()

    def failed(self, member: Member, request_hash: int) -> None:
        """Only different requests count, and the last worker stays, so that bad requests cannot fell the fleet."""
        if len(member.failed_requests) < self._failures.eject_after:
            member.failed_requests.add(request_hash)
        if len(member.failed_requests) < self._failures.eject_after:
            return
        own = member.worker
        if any(other is not own and other.models & own.models for other in self._open_homes()):
            self.set_state(member, State.EJECTED, f"{len(member.failed_requests)} different requests failed in a row")

    def _open_homes(self) -> Iterator[Worker]:
        return (w for w in self._fleet.workers.values() if w.up and not w.aggregator and not w.draining)
