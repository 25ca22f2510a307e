"""Keeps sessions' homes, and what the router has learnt, across a restart."""

import asyncio
import logging
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from router.cluster.session_record import SessionRecord
from router.core.tokens import Makeup
from router.proxy.services import Services

SAVE_EVERY_S = 30

Weights = Annotated[
    list[Annotated[float, msgspec.Meta(gt=0, lt=1e9)]],
    msgspec.Meta(min_length=len(Makeup._fields), max_length=len(Makeup._fields)),
]

log = logging.getLogger(__name__)


class _State(msgspec.Struct):
    version: Literal[1]
    saved_at: float
    workers_started_at: dict[str, float | None]
    draining: list[str]
    sessions: list[SessionRecord]
    response_owners: dict[str, str]
    token_weights: dict[str, Weights]
    costs: dict[str, Any]


class StateFile:
    def __init__(self, path: Path, services: Services) -> None:
        self._path = path
        self._services = services
        self._writing = asyncio.Lock()

    async def __aenter__(self) -> None:
        self.restore()
        self._services.spawn(self.keep_saving())

    async def __aexit__(self, *_: object) -> None:
        await self.save()

    def restore(self) -> None:
        services = self._services
        try:
            state = msgspec.json.decode(self._path.read_bytes(), type=_State)
            services.scheduler.cost.restore(state.costs)
        except FileNotFoundError:
            return
        except (OSError, ValueError, TypeError, KeyError, RecursionError, msgspec.DecodeError) as error:
            log.warning("starting cold: the state file %s cannot be used (%s)", self._path, error)
            return
        then = services.clock.now() - max(0, time.time() - state.saved_at) * services.clock.speed
        for record in state.sessions:
            services.scheduler.fleet.adopt(record.session(then))
        for worker_id, member in services.pool.members.items():
            member.worker.draining |= worker_id in state.draining
            if member.metrics.started_at != state.workers_started_at.get(worker_id):
                member.worker.clear_cache()
        for response_id, worker_id in state.response_owners.items():
            services.responses.remember(response_id, worker_id)
        for model, weights in state.token_weights.items():
            services.intake.estimators[model].weights = weights
        log.info("restored %d sessions from %s", len(state.sessions), self._path)

    async def keep_saving(self) -> None:
        while True:
            await asyncio.sleep(self._services.clock.real(SAVE_EVERY_S, at_least=1))
            await asyncio.shield(self.save())

    async def save(self) -> None:
        services, now = self._services, self._services.clock.now()
        members = services.pool.members
        state = _State(
            version=1,
            saved_at=time.time(),
            workers_started_at={worker_id: member.metrics.started_at for worker_id, member in members.items()},
            draining=[worker_id for worker_id, member in members.items() if member.worker.draining],
            sessions=[SessionRecord.of(session, now) for session in services.scheduler.fleet.sessions],
            response_owners=dict(services.responses.owners),
            token_weights={model: estimator.weights for model, estimator in services.intake.estimators.items()},
            costs=services.scheduler.cost.learnt(),
        )
        try:
            async with self._writing:
                await asyncio.to_thread(self._write, msgspec.json.encode(state))
        except OSError as error:
            log.warning("the state was not saved: %s", error)

    def _write(self, data: bytes) -> None:
        draft = self._path.with_name(self._path.name + ".new")
        draft.write_bytes(data)
        draft.replace(self._path)
