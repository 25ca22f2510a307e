"""Draws a workload that is at its full load from start to end, even if conversations last far longer than a run.

A real agent's conversation lasts hours. A run that started with none would still be filling up when it ended. So time
is wrapped around: each conversation starts at a random time in the span, and the turns that would come after the span
are moved back by whole spans. Each such *lap* stands for another conversation, which began before the run.

Those earlier conversations would have their prompts cached. So a *warm-up* comes first, and is not scored. It sends
the previous turn of each, the least recent first, slowly enough for a fleet to keep up.
"""

import random
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.search.traffic import SearchTraffic, due_times_s
from loadgen.simulate.deployment import Deployment
from loadgen.traces.trace import Session, Trace

_WARM_UP_BUSY_SHARE = 1 / 3  # of the fleet's time
_SPARE_CONVERSATIONS = 20
_SALT_STEP = 0x9E3779B97F4A7C15  # any odd number gives each lap a salt of its own


class SteadyWorkload(NamedTuple):
    """A warm-up, followed by the requests to score."""

    trace: Trace
    warm_up_s: float  # requests that are due before this are not scored
    scored_requests: int


class _TimedTurn(NamedTuple):
    due_s: float
    session: Session
    number: int  # in its session


def steady_workload(
    traffic: SearchTraffic, deployment: Deployment, load: float, seed: int, span_s: float
) -> SteadyWorkload:
    """Return a workload at this load that lasts about `span_s`. A seed gives the same conversations at any load."""
    requests_per_s = load * traffic.requests_per_s
    ample_span_s = 2 * span_s + _SPARE_CONVERSATIONS / traffic.source.sessions_per_s(load)
    drawn = traffic.source.resample(load, seed, ample_span_s)
    conversations = list(_first_conversations(drawn, requests_per_s * span_s))
    requests = sum(map(_count_requests, conversations))
    span_s = requests / requests_per_s  # so that the load is exact, though conversations come whole

    rng = random.Random(f"starts {seed}")
    scored: list[Session] = []
    earlier: list[Session] = []
    for conversation in conversations:
        shift_s = rng.uniform(0, span_s) - conversation[0].start_s
        # The lone requests of an inferred session continue each other's prompts.
        threads = [conversation] if drawn.sessions_inferred else [[session] for session in conversation]
        for thread in threads:
            turns = _timed_turns(thread, shift_s, traffic.reply_s)
            for lap_sessions, previous_turn in _laps(turns, span_s):
                scored += lap_sessions
                earlier += previous_turn

    warm_up, warm_up_s = _paced(earlier, deployment, traffic.reply_s)
    scored.sort(key=lambda session: session.start_s)
    delayed = [replace(session, start_s=warm_up_s + session.start_s) for session in scored]
    return SteadyWorkload(replace(drawn, sessions=(*warm_up, *delayed)), warm_up_s, requests)


def _first_conversations(drawn: Trace, requests: float) -> Iterator[list[Session]]:
    """Yield as many conversations as come nearest to this many requests, and at least one."""
    taken = 0
    for conversation in drawn.conversations():
        size = _count_requests(conversation)
        if taken and taken + size / 2 > requests:
            return
        taken += size
        yield conversation


def _count_requests(conversation: list[Session]) -> int:
    return sum(len(session.turns) for session in conversation)


def _timed_turns(thread: list[Session], shift_s: float, reply_s: float) -> list[_TimedTurn]:
    return [
        _TimedTurn(due_s + shift_s, session, number)
        for session in thread
        for number, due_s in enumerate(due_times_s(session, reply_s))
    ]


def _laps(turns: list[_TimedTurn], span_s: float) -> Iterator[tuple[list[Session], list[Session]]]:
    """Yield each lap's sessions, and the turn before them if there is one. That turn has a negative start."""
    previous: list[_TimedTurn] = []
    for lap, group in groupby(turns, key=lambda turn: int(turn.due_s // span_s)):
        in_lap = list(group)
        yield _as_sessions(in_lap, lap, span_s), _as_sessions(previous, lap, span_s)
        previous = in_lap[-1:]


def _as_sessions(turns: list[_TimedTurn], lap: int, span_s: float) -> list[Session]:
    """Return consecutive turns as sessions that are moved back by `lap` spans, with names and blocks of their own."""
    sessions = []
    for session, group in groupby(turns, key=lambda turn: turn.session):
        first, *later = group
        kept = session.turns[first.number : first.number + 1 + len(later)]
        sessions.append(
            replace(
                session,
                id=f"{lap}:{session.id}",
                parent=session.parent and f"{lap}:{session.parent}",
                start_s=first.due_s - lap * span_s,
                turns=tuple(replace(turn, offset_s=turn.offset_s - kept[0].offset_s) for turn in kept),
                salt=(session.salt + lap * _SALT_STEP) % 2**64,
                earlier_reply_tokens=session.previous_reply_tokens(first.number),
            )
        )
    return sessions


def _paced(earlier: list[Session], deployment: Deployment, reply_s: float) -> tuple[list[Session], float]:
    """Return the warm-up's turns, in their own order but spaced out from time 0, and when the warm-up is over."""
    paced = []
    start_s = 0.0
    end_s = 0.0
    for session in sorted(earlier, key=lambda session: session.start_s):
        paced.append(replace(session, start_s=start_s))
        alone_s = deployment.profile.prefill_s(session.turns[0].input_tokens) + reply_s
        allowed_s = alone_s / _WARM_UP_BUSY_SHARE
        end_s = max(end_s, start_s + allowed_s)
        start_s += allowed_s / deployment.workers
    return paced, end_s
