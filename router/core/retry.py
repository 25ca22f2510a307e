"""What follows a failed leg. The proxy and the simulator both go by this rule; docs/failures.md spells it out."""

from enum import Enum, StrEnum, auto
from typing import NamedTuple

from router.core.job import Job, Phase


class Cause(StrEnum):
    CONNECT = auto()  # the request never left
    STALE = auto()  # a pooled connection dropped at once
    BROKEN = auto()
    STATUS = auto()
    HUNG = auto()


class Failure(NamedTuple):
    cause: Cause
    status: int = 502
    replied: bool = False  # whether the client has had part of the reply


class Retry(Enum):
    NEVER = auto()
    SAME_LEG = auto()  # on a new connection
    WITHOUT_HANDOFF = auto()
    ELSEWHERE = auto()


def retry_for(job: Job, failure: Failure, max_attempts: int) -> tuple[Retry, int]:
    """What to do, and the attempts used so far. Each delivery to a home uses one, but for a refused decode leg."""
    cause, attempts = failure.cause, job.attempts
    if job.phase is Phase.AGGREGATING:
        return Retry.SAME_LEG if cause is Cause.STALE else Retry.WITHOUT_HANDOFF, attempts
    if cause is Cause.STATUS and job.receives:
        return Retry.WITHOUT_HANDOFF, attempts  # the transfer params are spent, but the plain request may pass
    attempts += cause is not Cause.CONNECT
    bad_request = cause is Cause.STATUS and failure.status < 500 and failure.status != 429
    if failure.replied or bad_request or attempts >= max_attempts:
        return Retry.NEVER, attempts
    return Retry.SAME_LEG if cause is Cause.STALE else Retry.ELSEWHERE, attempts
