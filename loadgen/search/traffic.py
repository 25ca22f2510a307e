"""What a search knows of its traffic before any run: how many agents a load is, and where to start."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from loadgen.runs.score import Ideal, IdealWorker, LatencyLimits
from loadgen.traces.trace import Session, Trace, Turn
from loadgen.traces.workload import TraceSource
from router.scheduling import Profile

AWAY_AFTER_S = 300.0
"""An agent that has paused for this long no longer counts as working."""

_BUILT_IN_SESSIONS = 5_000  # drawn from the built-in workload, to learn its means
_TIMED_REQUESTS = 10_000  # about how many of a trace's requests are timed on the ideal worker
# A run's size. Its cost grows with its requests, and a short one would end before an overload shows.
_RUN_REQUESTS = 4_000
_RUN_REQUESTS_PER_WORKER = 250
_MIN_SPAN_REPLIES = 30
# Where decoding takes nearly all the time, batching lets a worker serve about this many requests at once.
_DECODE_BATCHING_GAIN = 3


@dataclass(frozen=True, kw_only=True)
class SearchTraffic:
    """What all runs of a search share: their traffic, their size, and how they are scored."""

    source: TraceSource
    ideal: Profile  # the profile that gives each request's ideal times
    limits: LatencyLimits
    seeds: tuple[int, ...]
    given_span_s: float | None  # None gives every run `run_requests`, whatever its load
    run_requests: int
    first_load: float  # about the load that would keep every worker busy with one request at a time

    # Means over the trace, on the ideal worker:
    reply_s: float  # a request's latency
    conversation_s: float  # from a conversation's first request to its last reply
    # At a load of 1:
    requests_per_s: float
    agents: float  # working at once

    def span_at(self, load: float) -> float:
        """Return how long a run at this load lasts."""
        if self.given_span_s:
            return self.given_span_s
        return max(self.run_requests / (load * self.requests_per_s), _MIN_SPAN_REPLIES * self.reply_s)

    def agents_at(self, load: float) -> float:
        """Return how many agents are working at once at this load, rounded down to a figure that can be quoted."""
        agents = round(load * self.agents, 6)
        return math.floor(agents) if agents >= 10 else math.floor(agents * 10) / 10


def measure_traffic(
    source: TraceSource,
    profile: Profile,
    workers: int,
    limits: LatencyLimits,
    seeds: tuple[int, ...],
    span_s: float | None = None,
) -> SearchTraffic:
    """Return a source's traffic, as a fleet of workers with this profile would serve it at best."""
    trace = source.recording or source.resample(1, 0, _BUILT_IN_SESSIONS)
    ideals = [ideal for _, ideal in ideal_times(trace, profile)]
    reply_s = fmean(ideal.latency_s for ideal in ideals)
    prefill_s = fmean(ideal.prefill_s for ideal in ideals)
    timelines = [_timeline_s(conversation, reply_s) for conversation in trace.conversations()]

    conversations_per_s = source.sessions_per_s(1)
    requests_per_s = conversations_per_s * trace.requests / len(timelines)
    batching_gain = _DECODE_BATCHING_GAIN if prefill_s < reply_s / 10 else 1
    return SearchTraffic(
        source=source,
        ideal=profile,
        limits=limits,
        seeds=seeds,
        given_span_s=span_s,
        run_requests=max(_RUN_REQUESTS, _RUN_REQUESTS_PER_WORKER * workers),
        first_load=batching_gain * workers / (reply_s * requests_per_s),
        reply_s=reply_s,
        conversation_s=fmean(times_s[-1] + reply_s - times_s[0] for times_s in timelines),
        requests_per_s=requests_per_s,
        agents=conversations_per_s * fmean(_working_s(times_s, reply_s) for times_s in timelines),
    )


def ideal_times(trace: Trace, profile: Profile) -> Iterator[tuple[Turn, Ideal]]:
    """Yield each turn with its times on the ideal worker. Of a large trace, take only every Nth conversation."""
    worker = IdealWorker(profile, profile.block_size)
    stride = math.ceil(trace.requests / _TIMED_REQUESTS)
    for conversation in trace.conversations()[::stride]:
        for session in conversation:
            for turn in session.turns:
                blocks = trace.block_hashes(session, turn, profile.block_size)
                yield turn, worker.serve(blocks, turn.input_tokens, turn.output_tokens)


def due_times_s(session: Session, reply_s: float) -> list[float]:
    """Return when each turn of a session would be due, if every reply took `reply_s`."""
    times_s = [session.start_s]
    for index in range(1, len(session.turns)):
        times_s.append(session.due_s(index, previous_end_s=times_s[-1] + reply_s))
    return times_s


def _timeline_s(conversation: list[Session], reply_s: float) -> list[float]:
    """Return when the requests of an agent and of its sub-agents would be due, in order."""
    return sorted(time_s for session in conversation for time_s in due_times_s(session, reply_s))


def _working_s(times_s: list[float], reply_s: float) -> float:
    """Return for how long an agent that sends requests at these times is working."""
    gaps_s = (later_s - earlier_s for earlier_s, later_s in pairwise(times_s))
    return reply_s + sum(min(gap_s, reply_s + AWAY_AFTER_S) for gap_s in gaps_s)
