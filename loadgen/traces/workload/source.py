"""Opens what a command's TRACE argument names, and draws workloads from it at a load.

There are three kinds of source, and a load means something else for each:

    a recording with a clock      a multiple of the recorded rate
    a recording with no clock     conversations a second, at Poisson times
    the built-in workload         sessions a second, at Poisson times
"""

import dataclasses
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from loadgen.traces.columns.values import MAX_TOKENS
from loadgen.traces.read import read_trace
from loadgen.traces.trace import Session, Trace
from loadgen.traces.workload.agentic import BLOCK_SIZE as AGENTIC_BLOCK_SIZE
from loadgen.traces.workload.agentic import NAME as AGENTIC_NAME
from loadgen.traces.workload.agentic import SPAN_S as AGENTIC_SPAN_S
from loadgen.traces.workload.agentic import agentic
from loadgen.traces.workload.arrivals import (
    Conversation,
    mark_shared_blocks,
    split_into_lone_requests,
    spread_over_ticks,
    start_poisson,
)
from loadgen.traces.workload.caveats import guesses_caveat, large_cuts_caveat, short_trace_caveat
from loadgen.traces.workload.cuts import Cuts, apply_cuts
from loadgen.traces.workload.surge import Surge
from router.inputs import InputError, suggest_file

NO_CUTS = Cuts()
# Default loads: the sessions a second that eight workers of the default profile can carry with sticky routing.
AGENTIC_LOAD = 0.4
CONVERSATION_LOAD = 0.02
LONG_SPAN_S = 6_000.0  # long conversations need this much to reach a steady state
MAX_SESSIONS = 500_000
ENDLESS_BATCH = 200  # about how many conversations are drawn at a time, for an endless supply


@dataclasses.dataclass(frozen=True)
class TraceSource:
    """A recording after its cuts, or the built-in workload, from which workloads are drawn."""

    recording: Trace | None  # None for the built-in workload, which is drawn and cut anew each time
    cuts: Cuts = NO_CUTS

    @cached_property
    def trace(self) -> Trace:
        """The requests to study: the recording, or one draw of the built-in workload."""
        return self.recording or self.workload()

    @property
    def name(self) -> str:
        return self.recording.name if self.recording else AGENTIC_NAME

    @property
    def notes(self) -> tuple[str, ...]:
        return self.recording.notes if self.recording else ()

    @property
    def has_clock(self) -> bool:
        return self.recording is not None and self.recording.has_clock

    @property
    def load_unit(self) -> str:
        return "× the recorded rate" if self.has_clock else "sessions/s"

    @property
    def default_load(self) -> float:
        if self.recording is None:
            return AGENTIC_LOAD
        return 1.0 if self.has_clock else CONVERSATION_LOAD

    @cached_property
    def default_span_s(self) -> float:
        """For how long sessions start when the source is resampled."""
        if self.recording is None:
            return AGENTIC_SPAN_S
        pauses_per_session_s = self.recording.totals.pauses_s / len(self.recording.sessions)
        has_long_sessions = not self.has_clock or pauses_per_session_s > AGENTIC_SPAN_S / 4
        return LONG_SPAN_S if has_long_sessions else AGENTIC_SPAN_S

    @property
    def too_short_reason(self) -> str | None:
        """Why the source is too short to find a capacity by resampling it, or None if it is long enough."""
        return short_trace_caveat(self.trace, self.has_clock)

    def caveats(self, workload: Trace | None = None) -> list[str]:
        """Return what a verdict must admit. A run passes its workload, which `--span` may have made shorter."""
        trace = self.trace
        workload = workload or trace
        if self.recording is None:
            shortest = workload
            kept = workload.totals
            before_cuts = workload.totals_before_cuts or kept
        else:
            shortest = workload if workload.requests < trace.requests else trace
            # With a clock, a span cuts the recording short. With none, it only says how long to draw from all of it.
            used = workload if self.has_clock else trace
            kept = used.totals
            before_cuts = used.totals_before_cuts or trace.totals
        caveats = (
            guesses_caveat(trace),
            short_trace_caveat(shortest, self.has_clock),
            large_cuts_caveat(kept, before_cuts),
        )
        return [caveat for caveat in caveats if caveat]

    def checked_load(self, load: float | None) -> float:
        """Return the user's `--load`, or the default."""
        return _require_positive("--load", self.default_load if load is None else load)

    def sessions_per_s(self, load: float) -> float:
        """Return how many conversations start each second at this load."""
        if not self.has_clock:
            return load
        starts_s = [conversation[0].start_s for conversation in self._conversations]
        span_s = max(starts_s) - min(starts_s)
        gaps = len(starts_s) - 1
        if not span_s:  # all start at once, so spread them over the time that they last
            span_s = max(self.trace.duration_s, 1.0)
            gaps = len(starts_s)
        recorded_rate = gaps / span_s
        return load * recorded_rate

    def within_context(self, context: int) -> "TraceSource":
        """Return the same source, with its conversations compacted to fit this context."""
        cuts = dataclasses.replace(self.cuts, compact_to=context)
        if self.recording is None:
            return TraceSource(None, cuts)
        return TraceSource(_cut_or_refuse(self.recording, Cuts(min_output=1, compact_to=context)), cuts)

    def workload(self, load: float | None = None, seed: int = 1, span_s: float | None = None) -> Trace:
        """Return a workload at this load, in which sessions start for `span_s`.

        A recording with a clock is replayed as it is. Conversations with no clock each start once or, if there is
        a span, are drawn at random to fill it.
        """
        load = self.checked_load(load)
        if span_s is not None:
            _require_positive("--span", span_s)
        if self.recording is None:
            span_s = span_s or AGENTIC_SPAN_S
            _refuse_too_many(load * span_s)
            return _cut_or_refuse(agentic(load, seed, span_s), self.cuts)

        rng = random.Random(seed)
        if self.has_clock:
            return self._as_workload(self._recorded_starts(load, span_s or math.inf, rng))
        if span_s is None:
            return self._as_workload(start_poisson(self._conversations, load, math.inf, rng, as_copies=False))
        _refuse_too_many(load * span_s)
        conversations = self._conversations if self.recording.local_ids else self._conversations_to_copy
        draws = (rng.choice(conversations) for _ in count())
        return self._as_workload(start_poisson(draws, load, span_s, rng, as_copies=True))

    def resample(self, load: float, seed: int = 1, span_s: float | None = None) -> Trace:
        """Return a workload of any length at this load, from copies of whole conversations at Poisson times.

        Each copy has blocks of its own, apart from the prefixes that different conversations share.
        """
        span_s = _require_positive("--span", self.default_span_s if span_s is None else span_s)
        if not self.has_clock:
            return self.workload(load, seed, span_s)
        rate_per_s = self.sessions_per_s(self.checked_load(load))
        _refuse_too_many(rate_per_s * span_s)
        rng = random.Random(seed)
        draws = _shuffled_rounds(self._conversations_to_copy, rng)
        sessions = start_poisson(draws, rate_per_s, span_s, rng, as_copies=True)
        if self._sendable.sessions_inferred:
            sessions = split_into_lone_requests(sessions)
        return self._as_workload(sessions)

    def endless_conversations(self, seed: int) -> Iterator[Conversation]:
        """Yield copies of conversations without end, for clients that each start a new one when theirs is over."""
        span_s = ENDLESS_BATCH / self.sessions_per_s(1)
        for batch_seed in count(seed << 20):  # so that different seeds share no batch
            yield from self.resample(1, batch_seed, span_s).conversations()

    def workload_with_surge(self, load: float | None, seed: int, span_s: float | None, surge: Surge) -> Trace:
        """Return the same as `workload`, with a surge in it."""
        if span_s is None and self.recording is None:
            span_s = self.default_span_s
        steady_span_s = surge.to_steady_time(span_s) if span_s else span_s
        return surge.apply(self.workload(load, seed, steady_span_s))

    def _recorded_starts(self, load: float, span_s: float, rng: random.Random) -> Iterator[Session]:
        """Yield the sessions with their recorded starts divided by the load, up to `span_s`."""
        sessions: Iterable[Session] = self._sendable.sessions
        if self._sendable.sessions_inferred:
            sessions = spread_over_ticks(split_into_lone_requests(sessions), rng)
        for session in sessions:
            start_s = session.start_s / load
            if start_s < span_s:
                yield replace(session, start_s=start_s)

    def _as_workload(self, sessions: Iterable[Session]) -> Trace:
        in_start_order = tuple(sorted(sessions, key=lambda session: session.start_s))
        return replace(self._sendable, sessions=in_start_order, has_clock=True)

    @cached_property
    def _sendable(self) -> Trace:
        """The trace with no empty replies, since no engine can be asked for one."""
        return apply_cuts(self.trace, Cuts(min_output=1))

    @cached_property
    def _conversations(self) -> list[Conversation]:
        return self._sendable.conversations()

    @cached_property
    def _conversations_to_copy(self) -> list[Conversation]:
        return mark_shared_blocks(self._conversations)


def open_source(
    trace: str,
    cuts: Cuts = NO_CUTS,
    *,
    block_size: int | None = None,
    time_unit: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> TraceSource:
    """Open a TRACE argument: a path, or the name of the built-in workload. The keywords are those of `read_trace`."""
    if max(block_size or 0, cuts.min_output) > MAX_TOKENS:
        raise InputError(f"--block-size and --min-output can be at most {MAX_TOKENS:,}")
    if cuts.max_output and cuts.min_output > cuts.max_output:
        raise InputError("--min-output is above --max-output")
    if trace.lower() == AGENTIC_NAME:
        if block_size not in (None, AGENTIC_BLOCK_SIZE) or time_unit not in (None, "s") or columns:
            raise InputError(
                f"--column, --block-size and --time-unit describe a file; leave them out for {AGENTIC_NAME}"
            )
        return TraceSource(None, cuts)
    path = Path(trace)
    if not trace or not path.exists():
        hint = suggest_file(path) or f"; TRACE is a file, a folder, an archive or `{AGENTIC_NAME}`"
        raise InputError(f"{trace}: no such file or folder{hint}")
    recording = read_trace(path, block_size, time_unit, columns)
    return TraceSource(_cut_or_refuse(recording, cuts), cuts)


def _shuffled_rounds(conversations: list[Conversation], rng: random.Random) -> Iterator[Conversation]:
    """Yield all conversations in random order, again and again.

    None comes again until all have come. Otherwise what two of them share would hit more often than it did.
    """
    while True:
        yield from rng.sample(conversations, len(conversations))


def _cut_or_refuse(trace: Trace, cuts: Cuts) -> Trace:
    """Apply the cuts, and raise an error if they leave nothing."""
    kept = apply_cuts(trace, cuts)
    if not kept.sessions:
        explanation = kept.notes[-1] if kept.notes else "Raise --load or --span."
        raise InputError(f"{trace.name}: no request is left. {explanation}")
    return kept


def _require_positive(option: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise InputError(f"{option} must be a number above 0, not {value:g}")
    return value


def _refuse_too_many(sessions: float) -> None:
    if sessions > MAX_SESSIONS:
        raise InputError(
            f"that makes {sessions:,.0f} sessions, over the limit of {MAX_SESSIONS:,}; lower --load or --span"
        )
