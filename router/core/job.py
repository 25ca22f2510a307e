"""A request as the scheduler follows it, and the plan that it gets."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from router.core.request import Request
from router.core.sessions import Session
from router.core.worker import Worker


class Reason(StrEnum):
    """The values of the `x-router-reason` header and of the `reason` label."""

    NEW = "new"
    HOME = "home"
    MOVED = "moved"
    HEAVY = "heavy"
    COLD = "cold"
    OVERFLOW = "overflow"
    FALLBACK = "fallback"
    RETRY = "retry"
    PINNED = "pinned"
    STATELESS = "stateless"


class Refusal(Enum):
    UNKNOWN_MODEL = auto()
    NO_WORKER = auto()
    QUEUE_FULL = auto()
    WAITED_TOO_LONG = auto()


class Phase(Enum):
    WAITING = auto()
    AGGREGATING = auto()
    PREFILLING = auto()
    """On the home, and before its first token: computing the prompt, or receiving it."""
    DECODING = auto()
    DONE = auto()


class Plan(NamedTuple):
    home: Worker
    aggregator: Worker | None
    reason: Reason


class DecodeStart(NamedTuple):
    """The home when a reply began."""

    batch: int = 1
    tokens: int = 0
    prefill_clock_s: float | None = None


@dataclass(slots=True, eq=False)
class Job:
    request: Request
    session: Session
    first_turn: bool
    arrived_at: float
    phase: Phase = Phase.WAITING
    plan: Plan | None = None
    refusal: Refusal | None = None
    failed_on: set[str] = field(default_factory=set)

    held_blocks: dict[Worker, int] = field(default_factory=dict)
    """For each worker of the plan, the leading blocks that it was believed to hold at dispatch."""
    held_since: int = 0
    """When the home last used the last of those, as its index counts."""
    predicted_cached: int = 0
    """Tokens expected in the home's cache."""
    predicted_prefill_s: float = 0.0
    """Expected wait and prefill time of the current leg."""
    leg_started_at: float = 0.0
    leg_cached: int = 0
    """Tokens expected in the cache of the worker that prefills."""
    undisturbed: bool = False
    """Whether the current leg has its worker's prefill to itself, so that its time says what the work costs."""
    first_token_at: float | None = None
    decode_start: DecodeStart = field(default_factory=DecodeStart)

    def stalled_s(self, now: float) -> float:
        """For how long, since its reply began, the home has had other jobs' prefills outstanding."""
        since_s = self.decode_start.prefill_clock_s
        return 0.0 if since_s is None or not self.plan else self.plan.home.prefill_clock_s(now) - since_s
