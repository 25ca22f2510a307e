"""Says why a turn had to compute a prefix that its client had not changed.

No engine says why it missed. So each cause here needs evidence of its own, and without any the cause is unknown.
"""

import math
from typing import NamedTuple

from router.backends import Backend, BackendRegistry
from router.proxy.misses.turn import ServedTurn
from router.scheduling import Fleet, Job, Session
from router.telemetry import MissCause

FULL_SHARE = 0.8  # of a cache, above which it may have evicted. The rest is a margin for replies and for estimates
LOST_SHARE = 0.75  # of a prefix. A cache index that has less than this has lost it


class MemoryUse(NamedTuple):
    """Two bounds on the KV that a worker has used in some period, as shares of its cache. Above 1, it has evicted."""

    least: float
    most: float


class WorkerEvidence:
    """What the router knows of the worker that served a conversation's earlier turn."""

    def __init__(
        self, fleet: Fleet, registry: BackendRegistry, job: Job, earlier: ServedTurn, turn: ServedTurn
    ) -> None:
        self._fleet = fleet
        self._job = job
        self._earlier = earlier
        self._turn = turn
        self._old_home: Backend | None = registry.backends.get(earlier.home)

    def cause(self, prefix_tokens: int) -> MissCause:
        """Return why the prefix was computed again. TEMPLATE only means that nothing else explains the miss."""
        old_home = self._old_home
        if old_home is None:
            return MissCause.MOVED
        if old_home.cache_lost_at > self._earlier.ended_at:
            return MissCause.RESTARTED
        has_moved = self._turn.home != self._earlier.home
        if has_moved and not old_home.worker.up:
            return MissCause.MOVED

        use = self._memory_use(old_home)
        may_be_evicted = use.most >= FULL_SHARE
        index_has_it = self._indexed_tokens(old_home) >= LOST_SHARE * prefix_tokens
        # After a miss of any cause, an index forgets all older prompts. Its lack of one then proves little.
        index_was_corrected = old_home.worker.cache.corrections != self._earlier.home_index_corrections
        was_full = use.least >= 1 if index_was_corrected else may_be_evicted
        if was_full and not index_has_it:
            return MissCause.EVICTED
        assert self._job.plan
        if has_moved or self._job.plan.prefill_worker:  # the old home was never asked for the prefix
            return MissCause.MOVED if index_has_it else MissCause.UNKNOWN
        has_working_cache = self._turn.cached_tokens or old_home.metrics.hit_tokens
        return MissCause.TEMPLATE if has_working_cache and not may_be_evicted else MissCause.UNKNOWN

    def _indexed_tokens(self, old_home: Backend) -> int:
        """Return how much of the prompt the old home had, by its cache index."""
        if self._turn.home == self._earlier.home:  # its index now has this turn too
            return self._job.predicted_cached
        return self._job.request.tokens_in(old_home.worker.cache.match(self._turn.blocks))

    def _memory_use(self, old_home: Backend) -> MemoryUse:
        """Return how much of the old home's cache has been used since the earlier turn."""
        worker = old_home.worker
        if not worker.reports_kv_size:
            return MemoryUse(0, math.inf)
        capacity = worker.kv_tokens
        if old_home.metrics.host_hit_tokens:  # its host memory has been seen to work
            capacity = max(capacity, worker.host_index.capacity_tokens)

        sessions = self._sessions_since(old_home)
        unshared_tokens = sum(session.tokens * (1 - session.shared / session.length) for session in sessions)
        least = self._turn.tokens + unshared_tokens
        most = self._turn.tokens + sum(session.tokens for session in sessions) + self._computed_for_others(old_home)
        return MemoryUse(least / capacity, most / capacity)

    def _sessions_since(self, old_home: Backend) -> list[Session]:
        """Return the other sessions that have used the old home since the earlier turn."""
        since = self._earlier.ended_at
        at_home = self._fleet.sessions.at(old_home.worker.id)
        others = [session for session in at_home if session.length and session is not self._job.session]
        return [session for session in others if session.active or session.last_seen >= since]

    def _computed_for_others(self, old_home: Backend) -> float:
        """Return the tokens that the engine has computed since the earlier turn, also for traffic from elsewhere."""
        computed_now = old_home.metrics.computed_tokens
        computed_then = self._earlier.home_computed_tokens
        if computed_now is None or computed_then is None:
            return math.inf
        own_tokens = self._earlier.computed_tokens + self._turn.computed_tokens  # a counter that is read late has both
        return max(0, computed_now - computed_then - own_tokens)
