"""Keeps sessions' homes, an operator's changes to the fleet, and what the router has learnt, across a restart."""

import asyncio
import logging
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from router.cluster.updates import SessionRecord
from router.core import Scheduler, TextFeatures
from router.engines import Endpoint, EngineMetrics, Identity
from router.inputs import InputError
from router.runtime import Clock, Tasks
from router.workers import Member, Pool, StoredResponses

SAVE_EVERY_S = 30
WRITE_S = 3
TASK = "state file's writer"

Weights = Annotated[
    list[Annotated[float, msgspec.Meta(gt=0, lt=1e9)]],
    msgspec.Meta(min_length=len(TextFeatures._fields), max_length=len(TextFeatures._fields)),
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
        endpoint, worker, started_at = (
            member.endpoint.model_dump(exclude_none=True),
            member.worker,
            member.metrics.started_at,
        )
        return cls(endpoint, worker.aggregator, member.by_admin, worker.draining, started_at, member.identity)


class _State(msgspec.Struct):
    version: Literal[1, 2]
    saved_at: float
    workers: dict[str, _Worker]
    sessions: list[SessionRecord]
    response_owners: dict[str, str]
    token_weights: dict[str, Weights]
    costs: dict[str, Any]  # by model

    def __post_init__(self) -> None:
        if self.version == 1:  # it has one set of costs for all models
            listed = [name for each in self.workers.values() if each.identity for name in each.identity.models]
            self.costs = dict.fromkeys([*self.token_weights, *listed], self.costs)


class StateFile:
    def __init__(
        self, path: Path, scheduler: Scheduler, pool: Pool, responses: StoredResponses, clock: Clock, tasks: Tasks
    ) -> None:
        self._tasks = tasks
        self._path, self._scheduler, self._pool, self._clock = path, scheduler, pool, clock
        self._owners = responses.owners
        self._absent: dict[str, _Worker] = {}  # saved workers that have yet to join, as all do on Kubernetes
        self._writing: Future[None] | None = None

    def restore(self) -> None:
        """Call it once the configured workers have been added, and before any has been probed."""
        if not (state := self._read()):
            return
        fleet, pool, now = self._scheduler.fleet, self._pool, self._clock.now()
        for record in state.sessions:
            fleet.adopt(record.session(now - max(0, time.time() - state.saved_at) * self._clock.speed), now)
        for response_id, worker_id in state.response_owners.items():
            self._owners.put(response_id, worker_id)
        for model, weights in state.token_weights.items():
            fleet.models[model].tokens.weights = weights
        self._absent = dict(state.workers)
        pool.on_added.append(self._joined)
        for member in pool.members.values():
            self._joined(member)
        for worker_id, saved in state.workers.items():
            if saved.by_admin and not pool.find(worker_id):
                self._add(Endpoint.model_validate(saved.endpoint), saved.aggregator)
        log.info("restored %d sessions from %s", len(state.sessions), self._path)

    async def keep_saving(self) -> None:
        """The first save is at once, so that a path that cannot be written shows at start-up."""
        while True:
            self._pool.edited.clear()
            await self.save()
            await self._clock.sleep(self._clock.real(SAVE_EVERY_S, at_least=1), or_until=self._pool.edited)

    async def save(self) -> None:
        """One write at a time, in a thread that cannot keep the process from ending if the disk never answers."""
        try:
            async with asyncio.timeout(WRITE_S):
                if self._writing and not self._writing.done():
                    with suppress(OSError):
                        await asyncio.wrap_future(self._writing)
                data, self._writing = self._encoded(), Future()
                self._writing.set_running_or_notify_cancel()
                threading.Thread(target=self._write, args=(data, self._writing), daemon=True).start()
                await asyncio.wrap_future(self._writing)
        except OSError as error:
            self._tasks.failures[TASK] += 1
            log.warning("the state was not saved: %s", str(error) or f"the disk has not answered in {WRITE_S} s")
        except Exception as error:
            self._tasks.failed(TASK, error)

    def _encoded(self) -> bytes:
        fleet, now = self._scheduler.fleet, self._clock.now()
        awaited = {worker_id: saved for worker_id, saved in self._absent.items() if fleet.sessions.at(worker_id)}
        state = _State(
            version=2,
            saved_at=time.time(),
            workers=awaited | {worker_id: _Worker.of(member) for worker_id, member in self._pool.members.items()},
            sessions=[SessionRecord.served(each, fleet, now) for each in fleet.sessions if each.served.number],
            response_owners=dict(self._owners),
            token_weights={model: learnt.tokens.weights for model, learnt in fleet.models.items()},
            costs={model: learnt.cost.learnt() for model, learnt in fleet.models.items()},
        )
        return msgspec.json.encode(state)

    def _add(self, endpoint: Endpoint, aggregator: bool) -> None:
        try:
            self._pool.add(endpoint, aggregator, by_admin=True)
        except (InputError, OSError) as error:
            log.warning("%s starts from the fleet's profile, since its own is gone: %s", endpoint.id, error)
            self._pool.add(endpoint.model_copy(update={"profile": None}), aggregator, by_admin=True)

    def _joined(self, member: Member) -> None:
        """Its models are known even if it is down. Its first probe tells if it has restarted, and so lost its cache."""
        if saved := self._absent.pop(member.endpoint.id, None):
            member.identity, member.metrics = saved.identity, EngineMetrics(started_at=saved.started_at)
            self._scheduler.set_draining(member.worker, saved.draining)
            self._pool.refresh_models()

    def _read(self) -> _State | None:
        try:
            state = msgspec.json.decode(self._path.read_bytes(), type=_State)
            for model, costs in msgspec.convert(state.costs, dict[str, dict[str, list[float]]]).items():
                self._scheduler.fleet.models[model].cost.restore(costs)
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

    def _write(self, data: bytes, done: Future[None]) -> None:
        draft = self._path.with_name(self._path.name + ".new")
        try:
            draft.touch(mode=0o600)  # whoever has a stored response's id can read it
            draft.write_bytes(data)
            draft.replace(self._path)
        except OSError as error:
            done.set_exception(error)
        else:
            done.set_result(None)
