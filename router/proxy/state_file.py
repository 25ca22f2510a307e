"""Keeps sessions' homes, an operator's changes to the fleet, and what the router has learnt, across a restart."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from router.cluster.session_record import SessionRecord
from router.core.tokens import Makeup
from router.engines.endpoint import Endpoint
from router.engines.metrics import EngineMetrics
from router.engines.probe import Identity
from router.proxy.member import Member
from router.proxy.services import Services

SAVE_EVERY_S = 30

Weights = Annotated[
    list[Annotated[float, msgspec.Meta(gt=0, lt=1e9)]],
    msgspec.Meta(min_length=len(Makeup._fields), max_length=len(Makeup._fields)),
]

log = logging.getLogger(__name__)


class _Worker(msgspec.Struct):
    endpoint: dict[str, Any]
    aggregator: bool
    by_admin: bool
    draining: bool
    started_at: float | None
    identity: Identity | None

    def __post_init__(self) -> None:
        Endpoint.model_validate(self.endpoint)

    @classmethod
    def of(cls, member: Member) -> "_Worker":
        endpoint, worker = member.endpoint.model_dump(), member.worker
        started_at = member.metrics.started_at
        return cls(endpoint, worker.aggregator, member.by_admin, worker.draining, started_at, member.identity)


class _State(msgspec.Struct):
    version: Literal[1]
    saved_at: float
    workers: dict[str, _Worker]
    sessions: list[SessionRecord]
    response_owners: dict[str, str]
    token_weights: dict[str, Weights]
    costs: dict[str, Any]


class StateFile:
    """Restores on entry, saves now and then, and saves on exit."""

    def __init__(self, path: Path, services: Services) -> None:
        self._path = path
        self._services = services
        self._writer = ThreadPoolExecutor(1)  # so that the last state to be taken is the last to be written

    async def __aenter__(self) -> None:
        if state := self._read():
            await self._restore_workers(state.workers)
            self._restore_the_rest(state)
        self._saving = self._services.spawn(self._keep_saving())

    async def __aexit__(self, *_: object) -> None:
        self._saving.cancel()
        await self._save()
        self._writer.shutdown()

    def _read(self) -> _State | None:
        try:
            state = msgspec.json.decode(self._path.read_bytes(), type=_State)
            self._services.scheduler.cost.restore(state.costs)
            return state
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("starting cold: the state file cannot be read: %s", error)
        except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
            kept = self._path.with_name(self._path.name + ".damaged")
            log.warning("starting cold: the state file is damaged, and is kept as %s: %s", kept, error)
            with suppress(OSError):
                self._path.replace(kept)
        return None

    async def _restore_workers(self, saved: dict[str, _Worker]) -> None:
        pool = self._services.pool
        missing = [worker for worker_id, worker in saved.items() if worker.by_admin and not pool.find(worker_id)]
        for worker in missing:
            pool.add(Endpoint.model_validate(worker.endpoint), worker.aggregator).by_admin = True
        if missing:
            await pool.first_probes()
        for worker_id in saved.keys() & pool.members.keys():
            member, worker = pool.members[worker_id], saved[worker_id]
            member.worker.draining |= worker.draining
            if not member.identity:  # down: its models are still known, and its monitor will tell if it restarted
                member.identity, member.metrics = worker.identity, EngineMetrics(started_at=worker.started_at)
        pool.refresh_models()

    def _restore_the_rest(self, state: _State) -> None:
        services = self._services
        then = services.clock.now() - max(0, time.time() - state.saved_at) * services.clock.speed
        for record in state.sessions:
            services.scheduler.fleet.adopt(record.session(then))
        for worker_id, member in services.pool.members.items():
            if worker_id not in state.workers or member.metrics.started_at != state.workers[worker_id].started_at:
                member.worker.clear_cache()
        for response_id, worker_id in state.response_owners.items():
            services.responses.remember(response_id, worker_id)
        for model, weights in state.token_weights.items():
            services.intake.estimators[model].weights = weights
        log.info("restored %d sessions from %s", len(state.sessions), self._path)

    async def _keep_saving(self) -> None:
        """The first save is at once, so that a path that cannot be written shows at start-up."""
        edited = self._services.pool.edited
        while True:
            edited.clear()
            await self._save()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._services.clock.real(SAVE_EVERY_S, at_least=1)):
                    await edited.wait()

    async def _save(self) -> None:
        services, now = self._services, self._services.clock.now()
        state = _State(
            version=1,
            saved_at=time.time(),
            workers={worker_id: _Worker.of(member) for worker_id, member in services.pool.members.items()},
            sessions=[SessionRecord.of(session, now) for session in services.scheduler.fleet.sessions],
            response_owners=dict(services.responses.owners),
            token_weights={model: estimator.weights for model, estimator in services.intake.estimators.items()},
            costs=services.scheduler.cost.learnt(),
        )
        try:
            await asyncio.wrap_future(self._writer.submit(self._write, msgspec.json.encode(state)))
        except OSError as error:
            log.warning("the state was not saved: %s", error)

    def _write(self, data: bytes) -> None:
        draft = self._path.with_name(self._path.name + ".new")
        draft.touch(mode=0o600)  # whoever has a stored response's id can read it
        draft.write_bytes(data)
        draft.replace(self._path)
