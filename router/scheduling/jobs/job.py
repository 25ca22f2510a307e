"""A request as the scheduler follows it, the decisions that can be made about it, and the legs that it is sent in."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, StrEnum, auto
from typing import NamedTuple

import msgspec

from router.kvcache import CacheTier
from router.request import Request
from router.scheduling.sessions.table import Session, SessionMatch, Turn
from router.scheduling.settings import SchedulerSettings
from router.scheduling.state.models import ModelStatistics
from router.scheduling.state.sent_prefills import PrefillTiming
from router.scheduling.state.slices import Slicing
from router.scheduling.state.worker import Worker

# Decisions


class Reason(StrEnum):
    """Why a job has its plan. These are the values of the `x-router-reason` header and of the `reason` label."""

    NEW = auto()  # a first turn, with no handoff
    HOME = auto()  # a later turn, at its session's home
    MOVED = auto()  # a later turn, on another worker
    HEAVY = auto()  # a first turn, with a handoff
    COLD = auto()  # a later turn that had so little cached that it needed a handoff. No first turn is `cold`
    OVERFLOW = auto()  # a heavy first turn that no aggregator took
    FALLBACK = auto()  # its handoff did not work out
    RETRY = auto()  # it failed on another worker
    PINNED = auto()  # only this worker can serve it
    STATELESS = auto()  # it generates nothing


class Plan(NamedTuple):
    """The workers that serve a job."""

    home: Worker  # decodes, and keeps the session's KV
    prefill_worker: Worker | None  # prefills for the home, in a handoff. With a pool, any worker can
    reason: Reason


class Wait(StrEnum):
    """What a job waits for in the router. docs/debugging.md says what to do about each."""

    ADMISSION = auto()  # room for a new session
    MEMORY = auto()  # a worker with room for its KV
    PREFIX = auto()  # a handoff that is bringing its prefix
    BUSY = auto()  # a worker with fewer replies to stall
    NO_SPARE = auto()  # a worker that is spare for batch work
    MAX_ACTIVE = auto()  # a worker under `max_active`
    POLICY = auto()  # a policy that gave no reason
    PREFILL_QUEUE = auto()  # the prefills ahead of it on its worker. This is the only wait of a job that has a plan


class Refusal(StrEnum):
    """Why a job gets an error in place of a plan."""

    UNKNOWN_MODEL = auto()
    NO_WORKER = auto()  # none that could serve it is up
    TRIED_ALL = auto()  # it has failed on all that could
    OVERLOADED = auto()  # there was no room for a new session in time
    QUEUE_FULL = auto()
    WAITED_TOO_LONG = auto()
    POLICY_FAILED = auto()  # the policy raised an error, or returned an impossible plan


Decision = Plan | Wait | Refusal


# Legs


class LegKind(Enum):
    """What a leg asks its worker for."""

    SLICE = auto()  # to prefill a prefix of the prompt's token ids, and keep it cached
    PREFILL = auto()  # to prefill the whole prompt, for a handoff
    REPLY = auto()  # the client's own request


class TierLoad(NamedTuple):
    """What a leg is expected to load from the farthest cache tier that it needs."""

    tier: CacheTier
    tokens: int
    nearer_s: float  # the time for what it loads from a nearer tier
    last_use: int  # of its last block, by that tier's index


class Leg(msgspec.Struct, frozen=True):
    """One HTTP request to one worker, with what was predicted of it when it was sent.

    Token counts are the engine's own once the prompt has been tokenized, and estimates before that.
    """

    kind: LegKind
    worker: Worker
    sent_at: float
    tokens: int  # of the prompt, or of a slice's prefix
    cached_tokens: int
    tokenize_s: float
    load_s: float  # to bring KV to the GPU, from a tier or from a prefill leg
    queue_s: float  # behind the worker's earlier legs
    prefill_s: float
    tier_load: TierLoad | None = None
    gpu_blocks: int = 0  # that the worker's GPU was known to hold
    gpu_last_use: int = 0  # of the last of those, by the GPU's index

    @property
    def new_tokens(self) -> int:
        """The tokens that the worker must compute."""
        return self.tokens - self.cached_tokens

    @property
    def predicted_s(self) -> float:
        """The time from sending it until its prefill ends."""
        return self.tokenize_s + self.load_s + self.queue_s + self.prefill_s


# A job and its parts


class Phase(Enum):
    """How far a job has come."""

    WAITING = auto()  # for a plan
    PREFILLING_FOR_HANDOFF = auto()  # at the worker that prefills for its home
    PREFILLING = auto()  # at its home, before its first token
    DECODING = auto()  # after its first token. For a reply that is not streamed, from when that was due
    DONE = auto()


class SessionStatus(IntEnum):
    """What admission knows of a job's session. The lowest value is admitted first."""

    ADMITTED = auto()  # the job has been admitted, or an earlier turn of its session was served
    RELATED = auto()  # it is a sub-agent or a side call of a running session
    # Either of two cases goes ahead of new sessions: a conversation that is under way but that the router has
    # forgotten, and a prompt of under a block, which costs next to nothing.
    RETURNING = auto()
    NEW = auto()


class ReplyStart(msgspec.Struct, frozen=True):
    """The state of the home when a job's reply began."""

    at: float
    is_seen: bool  # False where `at` is only when the first token was due
    batch_size: int  # requests that were decoding
    engine_tokens: int  # that those held
    prefill_clock_s: float  # see `SentPrefills.clock_s`
    timing: PrefillTiming  # of the prefill that led to the reply


@dataclass(slots=True)
class Waits:
    """What a job is waiting for in the router, and how long it has waited for each thing."""

    reason: Wait | None = None
    since: float = 0.0
    seconds: dict[Wait, float] = field(default_factory=dict)  # of the waits that have ended

    def set(self, reason: Wait | None, now: float) -> None:
        """End the present wait, and begin this one. None means that the job no longer waits."""
        if reason is self.reason:
            return
        if self.reason:
            self.seconds[self.reason] = self.seconds.get(self.reason, 0.0) + now - self.since
        self.reason = reason
        self.since = now


@dataclass(slots=True)
class Attempts:
    """What has failed so far."""

    used: int = 0  # failures that count toward `max_attempts`
    reroutes: int = 0  # failures after which the job looked for another home
    failed_on: set[str] = field(default_factory=set)  # workers' ids
    refused_context: float = 0  # the context of the last home that refused the job as too long


@dataclass(slots=True)
class GpuCharge:
    """The GPU time that a job's API key has been charged for it."""

    gpu_s: float = 0.0
    steps: float = 0.0  # that were charged for its reply, before its length was known


@dataclass(slots=True, eq=False)
class Job:
    """One request, from its arrival to its end."""

    # What it is. Its session and turn are provisional until it is admitted.
    request: Request
    statistics: ModelStatistics
    queue_name: str  # the main name of its model, or its adapter's name. `max_queue` applies to each
    arrived_at: float
    session: Session
    turn: Turn
    first_turn: bool
    idle_s: float  # since its session's last reply
    session_match: SessionMatch | None  # as found on arrival. Admission reuses it, unless the job has had to wait
    session_status: SessionStatus = SessionStatus.NEW
    admitted_at: float | None = None
    added_tokens: int = 0  # beyond its session's last turn or, in a first turn, beyond what the fleet has cached

    # Where it goes.
    phase: Phase = Phase.WAITING
    plan: Plan | None = None
    workers: list[Worker] = field(default_factory=list)  # whose load it counts toward
    predicted_cached: int = 0  # tokens, on the home
    through_pool: bool = False  # whether its handoff is a write to a declared pool, and then a load from it
    # A job that is handed off through a pool gets its home anew when its prefill leg ends. This is its earlier plan.
    first_plan: Plan | None = None

    # How far it has come.
    waits: Waits = field(default_factory=Waits)
    attempts: Attempts = field(default_factory=Attempts)
    charge: GpuCharge = field(default_factory=GpuCharge)
    slicing: Slicing | None = None  # on the worker that prefills it
    leg: Leg | None = None  # the latest that was sent
    found_cached: int | None = None  # tokens that were cached before its own slices or prefill leg
    reply: ReplyStart | None = None
    is_timed: bool = True  # whether its times say something about a worker

    # Why it was refused.
    refusal: Refusal | None = None
    retry_after_s: float | None = None
    policy_error: Exception | None = None

    @property
    def settings(self) -> SchedulerSettings:
        """The settings for its model."""
        return self.statistics.settings

    @property
    def admitted(self) -> bool:
        return self.admitted_at is not None

    @property
    def may_be_refused(self) -> bool:
        """True while the request is likely to need a real status. Send no headers or heartbeats until it is False.

        An admitted interactive job is kept alive by heartbeats instead, since it may wait for minutes. If it then
        runs out of `max_wait_s`, its stream ends with an error.
        """
        has_had_a_plan = self.plan or self.attempts.failed_on or self.first_plan
        return not has_had_a_plan and (self.request.batch or not self.admitted)

    @property
    def may_hand_off(self) -> bool:
        """Whether its next plan may be a handoff. A job gets one at most, and none after a failure."""
        return self.request.may_hand_off and not self.attempts.failed_on and not self.first_plan

    @property
    def receives_transfer(self) -> bool:
        """Whether its home gets the KV by a direct transfer, and so neither prefills nor reports its own cache hits."""
        return self.plan is not None and self.plan.prefill_worker is not None and not self.through_pool

    @property
    def ideal_prefill_s(self) -> float:
        """Its prefill time, if nothing that the fleet has seen of its prompt had been evicted."""
        return self.statistics.cost.prefill_s(self.added_tokens, self.request.tokens - self.added_tokens)

    @property
    def first_token_due_at(self) -> float:
        """The last moment at which its first token is on time."""
        return self.arrived_at + self.settings.allowed_ttft_s(self.ideal_prefill_s)

    @property
    def wait_ends_at(self) -> float:
        """The moment after which it may no longer wait for a plan, once it is admitted."""
        if self.request.batch:
            return self.arrived_at + self.settings.batch_wait_limit_s
        if self.request.queue_on_overload and self.admitted_at is not None:
            return self.admitted_at + self.settings.max_wait_s
        return self.arrived_at + self.settings.max_wait_s

    def reason_for(self, home: Worker) -> Reason:
        """Return the reason for a plan with no handoff."""
        if self.attempts.failed_on:
            return Reason.RETRY
        if self.first_turn:
            return Reason.NEW
        return Reason.HOME if self.session.home in (home.id, None) else Reason.MOVED

    def steps_by_time(self, now: float) -> int:
        """Return how many tokens its reply has had time for. This stands in where an engine reports no usage."""
        if not self.reply:
            return 0
        step_s = self.statistics.cost.step_s(self.reply.batch_size, self.reply.engine_tokens)
        return round((now - self.reply.at) / step_s)

    def stalled_s(self, now: float) -> float:
        """Return the time that other jobs' prefills have taken from its reply."""
        if not (self.reply and self.plan):
            return 0.0
        stalled_s = self.plan.home.prefills.clock_s(now) - self.reply.prefill_clock_s
        return max(0.0, min(stalled_s, now - self.reply.at))
