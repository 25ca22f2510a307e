"""Saves and restores what outlives a process: sessions, changes to the fleet, keys' quotas, and learnt costs.

The same JSON goes into the state file, and to the new process in an upgrade. Every released version of it must still
open whole, so a change needs a new version, a migration, and a sample in tests/promises.
"""

import logging
import time
from typing import Annotated, Any, Literal, Self

import msgspec

from router.backends import Backend, BackendRegistry, StoredResponses, without_unreadable_profile
from router.engines import Endpoint, EngineMetrics, Identity
from router.proxy import Callers, TokenQuotas
from router.replication.session_record import SessionRecord
from router.runtime import Clock
from router.scheduling import Scheduler, TextFeatures

FEATURE_COUNT = len(TextFeatures._fields)

# The weights with which a token estimator turns a text's features into tokens.
TokenWeights = Annotated[
    list[Annotated[float, msgspec.Meta(gt=0, lt=1e9)]], msgspec.Meta(min_length=FEATURE_COUNT, max_length=FEATURE_COUNT)
]

log = logging.getLogger(__name__)


class _SavedWorker(msgspec.Struct):
    endpoint: dict[str, Any]
    aggregator: bool
    by_admin: bool
    draining: bool
    started_at: float | None  # when its engine's process started
    identity: Identity | None

    def __post_init__(self) -> None:
        Endpoint.model_validate(self.endpoint)  # so that a bad one is refused before anything is restored

    @classmethod
    def of(cls, backend: Backend) -> Self:
        return cls(
            endpoint=backend.endpoint.model_dump(exclude_none=True),
            aggregator=backend.worker.aggregator,
            by_admin=backend.by_admin,
            draining=backend.worker.draining,
            started_at=backend.metrics.started_at,
            identity=backend.identity,
        )


class _SavedState(msgspec.Struct):
    """The stored format."""

    version: Literal[1, 2, 3]
    saved_at: float  # since the Unix epoch
    workers: dict[str, _SavedWorker]  # by id
    sessions: list[SessionRecord]
    response_owners: dict[str, str]  # the id of each stored response's worker
    token_weights: dict[str, TokenWeights]  # by model
    costs: dict[str, Any]  # by model
    # Since version 3:
    key_tokens: dict[str, Annotated[float, msgspec.Meta(ge=0)]] = {}  # what each key has yet to pay back
    key_token_weights: dict[str, dict[str, TokenWeights]] = {}  # by model and then by key

    def __post_init__(self) -> None:
        if self.version == 1:  # it has one set of costs for all models
            models = list(self.token_weights)
            for worker in self.workers.values():
                if worker.identity:
                    models += worker.identity.models
            self.costs = dict.fromkeys(models, self.costs)


class PersistentState:
    """Dumps a running router's lasting state as JSON, and restores it in another."""

    def __init__(
        self,
        scheduler: Scheduler,
        registry: BackendRegistry,
        responses: StoredResponses,
        callers: Callers,
        quotas: TokenQuotas,
        clock: Clock,
    ) -> None:
        # Whether this process may write the state file: from when it listens until it hands over.
        self.owns_state_file = False
        self._scheduler = scheduler
        self._fleet = scheduler.fleet
        self._registry = registry
        self._response_owners = responses.owners
        self._callers = callers
        self._quotas = quotas
        self._clock = clock
        self._absent_workers: dict[str, _SavedWorker] = {}  # saved, but yet to join, as all are at first on Kubernetes

    def dump(self) -> bytes:
        """Return the state as JSON of the latest version."""
        fleet = self._fleet
        now = self._clock.now()
        # An absent worker is kept for as long as it is the home of some session.
        workers = {
            worker_id: saved for worker_id, saved in self._absent_workers.items() if fleet.sessions.at(worker_id)
        }
        for worker_id, backend in self._registry.backends.items():
            workers[worker_id] = _SavedWorker.of(backend)
        served_sessions = [session for session in fleet.sessions if session.served.number]
        state = _SavedState(
            version=3,
            saved_at=time.time(),
            workers=workers,
            sessions=[SessionRecord.of_served(session, fleet, now) for session in served_sessions],
            response_owners=dict(self._response_owners),
            token_weights={model: statistics.tokens.weights for model, statistics in fleet.models.items()},
            costs={model: statistics.cost.snapshot() for model, statistics in fleet.models.items()},
            key_tokens=self._quotas.used(),
            key_token_weights={
                model: {key_name: estimator.weights for key_name, estimator in statistics.tokens.by_key.items()}
                for model, statistics in fleet.models.items()
            },
        )
        return msgspec.json.encode(state)

    def restore(self, data: bytes, source: str) -> None:
        """Restore a dump of any version. Raises ValueError if it is damaged. `source` names it in the log.

        Call this once the configured workers have been added, and before any has been probed.
        """
        try:
            state = msgspec.json.decode(data, type=_SavedState, strict=False)
            for model, costs in msgspec.convert(state.costs, dict[str, dict[str, list[float]]]).items():
                self._fleet.models[model].cost.restore(costs)
        except (TypeError, RecursionError, msgspec.DecodeError) as error:
            raise ValueError(error) from None
        now = self._clock.now()
        age_s = max(0, time.time() - state.saved_at) * self._clock.speed
        for record in state.sessions:
            self._fleet.merge_remote_session(record.to_session(now - age_s), now)
        for response_id, worker_id in state.response_owners.items():
            self._response_owners.put(response_id, worker_id)
        for model, weights in state.token_weights.items():
            self._fleet.models[model].tokens.weights = weights
        self._restore_keys(state, age_s)
        self._scheduler.keep_main_names(state.costs)  # the sessions' block hashes were seeded with those names
        self._restore_workers(state.workers)
        log.info("restored %d sessions from %s", len(state.sessions), source)

    def _restore_keys(self, state: _SavedState, age_s: float) -> None:
        """Restore the quotas and token estimates of the API keys that are still configured."""
        keys = self._callers.keys_by_name
        for name, used_tokens in state.key_tokens.items():
            if name in keys:
                self._quotas.raise_to(keys[name], used_tokens, age_s)
        for model, weights_by_key in state.key_token_weights.items():
            for name, weights in weights_by_key.items():
                if name in keys:
                    self._fleet.models[model].tokens.for_key(name).weights = weights

    def _restore_workers(self, saved_workers: dict[str, _SavedWorker]) -> None:
        """Add the workers that came through `/admin` again, and restore each saved worker now or when it joins."""
        registry = self._registry
        self._absent_workers = dict(saved_workers)
        registry.on_added.append(self._restore_worker)
        for backend in registry.backends.values():
            self._restore_worker(backend)
        for worker_id, saved in saved_workers.items():
            if saved.by_admin and not registry.find(worker_id):
                endpoint = without_unreadable_profile(Endpoint.model_validate(saved.endpoint))
                registry.add(endpoint, saved.aggregator, by_admin=True)

    def _restore_worker(self, backend: Backend) -> None:
        """Give a backend its saved drain and models, so that those models are known even while it is down.

        The saved start time lets its first probe tell whether the engine has restarted, and so lost its cache.
        """
        saved = self._absent_workers.pop(backend.endpoint.id, None)
        if saved is None:
            return
        backend.identity = saved.identity
        backend.metrics = EngineMetrics(started_at=saved.started_at)
        self._scheduler.set_draining(backend.worker, saved.draining)
        self._registry.refresh_models()
