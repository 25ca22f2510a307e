"""The KV that one model's admitted sessions will need, and how much of it the fleet can keep on time."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from router.core.cost.model import ModelStatistics
from router.core.fleet import capacity_tokens
from router.core.job import Job
from router.core.sessions.session import Session
from router.core.sessions.table import SessionTable
from router.core.worker import Worker

FIRST_LIMIT = 0.75  # of the fleet's cache: sessions do not pack evenly, and an engine evicts dead ones no sooner
GROWTH_TURNS = 3  # a session is expected to reach the usual size, and to grow for this many turns more
LATE_SHARE = 0.1  # of turns; the limit falls while more are late, and rises while fewer are
GAIN = 0.2  # the most that one turn of every session can take off the limit
UNDERSHOOT = 0.8  # the limit stays this near the fill, since sessions that are in already take time to end
PAST_FIRST = 0.1  # above the first limit it rises this much more slowly, since an eviction shows late
FORGET_S = 600.0  # a limit that keeps nobody out returns to the first
RUNNING_LIMIT = 0.6  # of the GPUs' memory. With a pool it runs out first, and requests do not pack evenly either
RUNNING_S = 30.0
MOST_SESSIONS = 256  # that are looked at on one worker, newest first
SESSIONS_PER_S = 300  # that measuring may look at, which bounds its cost


@dataclass(slots=True)
class Memory:
    """Figures are shares of the fleet's cache, in its largest tier. Between measurements, newcomers are added."""

    statistics: ModelStatistics
    limit: float = FIRST_LIMIT
    interactive: float = 0.0
    batch: float = 0.0
    sessions: float = 0.0  # that are expected to send another turn
    running: float = 0.0  # of the GPUs' own memory, the share lately in open interactive requests; only with a pool
    _added: float = 0.0
    _capacity_tokens: int = 1
    _homes: int = 0
    _measured_at: float = 0.0
    _measure_at: float = -math.inf

    @property
    def is_full(self) -> bool:
        return self.interactive + self.batch >= self.limit

    def is_stale(self, now: float) -> bool:
        """Newcomers that have ended already must not keep others out."""
        return now >= self._measure_at or (self._added > 0.05 and self.is_full)

    def measure(self, homes: Sequence[Worker], table: SessionTable, held: Iterable[Job], now: float) -> None:
        self._homes, self._capacity_tokens = len(homes), capacity_tokens(homes)
        self.interactive = self.batch = self.sessions = 0.0
        reply_tokens = self.statistics.cost.seen_reply_tokens
        for home in homes:
            self._add(False, home.foreign.tokens)
            self._add(False, (len(home.jobs) - home.batch_jobs) * reply_tokens)
            self._add(True, home.batch_jobs * reply_tokens)
            for job in home.jobs:  # those with no block of their own, and no name, have no session in the table
                if isinstance(job, Job) and job.request.generates and job.session not in table.at(home.id):
                    self._add(job.request.batch, job.added_tokens)
                    self.sessions += 1
            self._add_sessions(islice(reversed(table.at(home.id)), MOST_SESSIONS), now)
        for job in held:
            if job.session.home is None:
                self.admit(job)
        if self.interactive + self.batch < self.limit / 2:
            self.limit += (FIRST_LIMIT - self.limit) * (1 - math.exp(min(0, self._measured_at - now) / FORGET_S))
        pooled = [home for home in homes if home.kv_pool and home.kv_pool.usable]
        running = sum([_interactive_tokens(home) / home.kv_tokens for home in pooled]) / max(1, len(pooled))
        self.running += (running - self.running) * (1 - math.exp(min(0, self._measured_at - now) / RUNNING_S))
        self._measured_at = now
        self._added, self._measure_at = 0.0, now + max(0.5, len(table) / SESSIONS_PER_S)

    def admit(self, job: Job) -> None:
        growth = self._growth(job.session) if job.request.blocks else 0
        self._added += self._add(job.request.batch, job.added_tokens + self.statistics.cost.seen_reply_tokens + growth)

    def saw_turn(self, late: bool) -> None:
        """Whatever runs out first, be it memory or compute, fewer sessions mend it."""
        fill, step = self.interactive + self.batch, GAIN * (LATE_SHARE - late) / max(8, self.sessions)
        if late and self.sessions <= self._homes:
            return  # it has another cause, since a worker can surely serve one session
        if late:
            self.limit = max(self.limit * (1 + step), min(self.limit, UNDERSHOOT * fill))
        elif self.limit < FIRST_LIMIT:
            self.limit *= 1 + step
        elif self.limit < fill:
            self.limit *= 1 + step * PAST_FIRST

    def _add_sessions(self, at_one_home: Iterable[Session], now: float) -> None:
        prefixes: dict[int, float] = {}  # a shared one is held once on each worker, for the likeliest to need it
        for session in at_one_home:
            if weight := self._weight(session, now):
                shared = min(session.shared, len(session.blocks))
                prefix = shared and session.blocks[shared - 1]
                prefix_tokens = shared and session.tokens * shared / session.length
                counted = prefixes.get(prefix, 0)
                prefixes[prefix] = max(counted, weight)
                own_tokens = session.tokens - prefix_tokens + self._growth(session) * bool(session.blocks)
                self._add(session.batch, weight * own_tokens + (prefixes[prefix] - counted) * prefix_tokens)
                self.sessions += weight

    def _add(self, batch: bool, tokens: float) -> float:
        share = tokens / self._capacity_tokens
        self.batch, self.interactive = self.batch + share * batch, self.interactive + share * (not batch)
        return share

    def _weight(self, session: Session, now: float) -> float:
        if session.active:
            return 1.0
        return self.statistics.pauses(session).chance(now - session.last_seen) ** 2  # a long shot is cheap to evict

    def _growth(self, session: Session) -> float:
        statistics = self.statistics
        tokens = max(0, statistics.session_tokens - session.tokens) + GROWTH_TURNS * statistics.turn_tokens
        return statistics.pauses(session).chance(0) * tokens


def _interactive_tokens(worker: Worker) -> int:
    return worker.active_tokens - sum([job.request.tokens for job in worker.jobs if job.request.batch])
