"""A worker as the proxy knows it: its address, what it is, and its health."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING

from router.core.worker import Worker
from router.engines.endpoint import Endpoint
from router.engines.metrics import EngineMetrics
from router.engines.probe import Engine, Identity

if TYPE_CHECKING:
    from router.proxy.leg import Leg


class State(StrEnum):
    STARTING = "starting"
    UP = "up"
    DOWN = "down"
    """Its probes fail. It is back as soon as they pass."""
    EJECTED = "ejected"
    """It hung or kept failing. Only a real generation brings it back."""
    ASLEEP = "asleep"
    REMOVED = "removed"


@dataclass(eq=False)
class Member:
    endpoint: Endpoint
    worker: Worker
    state: State = State.STARTING
    problem: str | None = None
    identity: Identity | None = None
    metrics: EngineMetrics = field(default_factory=EngineMetrics)
    moved_at: float = 0.0
    """When it last showed progress: a chunk on any stream, or a change in its counters."""
    failed_requests: set[int] = field(default_factory=set)
    """Since its last success."""
    legs: set["Leg"] = field(default_factory=set)
    tags_sessions: bool = False
    """Whether requests carry their session's id, for its KV events."""
    by_admin: bool = False
    """Whether `/admin` added it, so that only the state file can bring it back after a restart."""

    @property
    def engine(self) -> Engine:
        return self.identity.engine if self.identity else Engine.PLAIN
