"""One worker as the router reaches it: its address, its engine, its health, and the legs that are open on it."""

import asyncio
import math
from dataclasses import dataclass, field
from enum import StrEnum, auto

from router.backends.failure_history import FailureHistory
from router.engines import ADAPTERS, Endpoint, Engine, EngineAdapter, EngineMetrics, Identity, ServerFlags
from router.request import Usage
from router.scheduling import Worker


class BackendState(StrEnum):
    """Whether a worker takes requests, and if not, why. Only an `UP` worker does."""

    STARTING = auto()  # not probed yet
    UP = auto()
    DOWN = auto()  # its probes fail; it is back as soon as they pass
    EJECTED = auto()  # it hung or kept failing; only a real generation brings it back
    ASLEEP = auto()
    REMOVED = auto()


@dataclass(slots=True, eq=False)
class OpenLeg:
    """One HTTP request to one worker, for as long as it is open."""

    backend: "Backend"
    computes: bool  # whether it needs the model; a hung engine's front end can still count tokens
    heard_at: float  # when the worker last sent anything on it
    deadline: asyncio.Timeout
    heard: bool = False  # set for each chunk; the watchdog turns it into `heard_at`, so chunks need no clock reading
    stalled: bool = False  # whether the router has stopped reading, because the client has
    answered: bool = False  # whether the worker has dealt with the request, by refusing it
    retry_after: str = ""  # the worker's Retry-After header
    abort_requested: bool = False  # whether it was aborted through the router, in which case a retry would undo that

    def interrupt(self) -> None:
        """Make the task that reads this leg time out at once."""
        if self in self.backend.legs and not self.deadline.expired():
            self.deadline.reschedule(0)


@dataclass(eq=False)
class Backend:
    """One engine, or one data-parallel rank of an engine. `worker` is the scheduler's record of it."""

    endpoint: Endpoint
    worker: Worker
    by_admin: bool = False  # whether it was added at run time, so that only the state file restores it after a restart
    tasks: list[asyncio.Task[None]] = field(default_factory=list)  # cancelled when it leaves the fleet
    legs: set[OpenLeg] = field(default_factory=set)

    # Its health.
    state: BackendState = BackendState.STARTING
    problem: str | None = None  # why it is not up
    progress_at: float = 0.0  # when it last sent a chunk on any stream, or its counters last moved
    cache_lost_at: float = -math.inf  # when it was last seen to have restarted, slept or had its cache reset
    history: FailureHistory = field(default_factory=FailureHistory)

    # What its engine has said.
    identity: Identity | None = None
    metrics: EngineMetrics = field(default_factory=EngineMetrics)
    flags: ServerFlags = field(default_factory=ServerFlags)
    reports_hits: set[str] = field(default_factory=set)  # the dialects in which it is known to report cache hits
    vocabulary: float | None = None  # the number of token ids, once asked; infinite if the engine does not say
    tags_sessions: bool = False  # whether requests must carry a session tag, which its KV events repeat

    @property
    def engine(self) -> Engine:
        return self.identity.engine if self.identity else Engine.GENERIC

    @property
    def adapter(self) -> EngineAdapter:
        """All that is particular to this worker's kind of engine."""
        return ADAPTERS[self.engine]

    @property
    def takes_new_sessions(self) -> bool:
        """Whether it is a combined worker that is up and not draining."""
        worker = self.worker
        return worker.up and not worker.aggregator and not worker.draining

    @property
    def has_work(self) -> bool:
        """Whether it is serving any request, from this router or from elsewhere."""
        return bool(self.legs or self.metrics.requests)

    def runs_same_engine_as(self, other: "Backend") -> bool:
        """Return whether the two run the same kind of engine, in the same version."""
        own_version = self.identity.version if self.identity else None
        other_version = other.identity.version if other.identity else None
        return self.engine is other.engine and own_version == other_version

    def fill_in_cached_tokens(self, usage: Usage, dialect: str) -> Usage:
        """Return the usage with zero cached tokens filled in, if that is what this worker means by leaving them out.

        A usage that has the count shows that the worker reports hits in this dialect, and that is remembered.
        """
        if usage.cached_tokens is not None:
            self.reports_hits.add(dialect)
        elif usage.prompt_tokens and dialect in self.reports_hits:
            return usage._replace(cached_tokens=0)
        return usage
