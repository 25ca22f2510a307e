"""The sessions that are between turns on one worker, and how much of them is expected back."""

import math
from collections.abc import Callable
from typing import NamedTuple

from router.core.sessions.think_times import Outlook

MOST_SESSIONS = 64  # the newest; where more fit in a worker they are small, and losing one costs little
REFRESH_S = 2.0

Forecast = Callable[[int, float], Outlook]  # of a session's turns so far and its idle time


class _Idle(NamedTuple):
    since: float
    turns: int
    tokens: int


class IdleSessions:
    """The sums are worked out afresh every few seconds and adjusted in between, so reading them is cheap."""

    def __init__(self, forecast: Forecast) -> None:
        self.forecast = forecast
        self._sessions: dict[str, _Idle] = {}
        self._as_of = -math.inf
        self._tokens = self._soon = 0.0

    def __len__(self) -> int:
        return len(self._sessions)

    def expected(self, now: float) -> tuple[float, float]:
        """Tokens that will be needed again, and sessions that will be back soon."""
        if now - self._as_of >= REFRESH_S:
            self._as_of, self._tokens, self._soon = now, 0.0, 0.0
            for session_id, (since, turns, tokens) in list(self._sessions.items()):
                ever, soon = self.forecast(turns, now - since)
                self._tokens += ever * tokens
                self._soon += soon
                if not ever:
                    del self._sessions[session_id]
        return self._tokens, self._soon

    def add(self, session_id: str, since: float, turns: int, tokens: int) -> None:
        self.discard(session_id)
        idle = self._sessions[session_id] = _Idle(since, turns, tokens)
        self._count(idle, 1)
        if len(self._sessions) > MOST_SESSIONS:
            self.discard(next(iter(self._sessions)))

    def discard(self, session_id: str) -> None:
        if idle := self._sessions.pop(session_id, None):
            self._count(idle, -1)

    def clear(self) -> None:
        self._sessions.clear()
        self._tokens = self._soon = 0.0

    def _count(self, idle: _Idle, sign: int) -> None:
        ever, soon = self.forecast(idle.turns, max(0.0, self._as_of - idle.since))
        self._tokens = max(0.0, self._tokens + sign * ever * idle.tokens)
        self._soon = max(0.0, self._soon + sign * soon)
