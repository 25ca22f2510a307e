"""Cuts a trace as options such as `--limit` and `--max-turns` ask, and notes what each cut removed."""

import math
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from loadgen.traces.trace import Session, Trace, Turn, pause_between
from loadgen.traces.workload.compaction import compact


@dataclass(frozen=True)
class Cuts:
    """What to leave out of a trace, or to clamp. The defaults leave it whole."""

    limit: int | None = None  # keep this many requests
    sessions: int | None = None  # keep this many main sessions, with their sub-agents
    max_turns: int | None = None
    max_think_s: float | None = None
    min_output: int = 0  # in tokens, as are the next two
    max_output: int | None = None
    context: int | None = None  # a session ends at the first turn whose prompt and reply exceed this
    compact_to: int | None = None  # a conversation is compacted to fit this, and ends only if it cannot be
    main_only: bool = False  # leave out the sub-agents


def apply_cuts(trace: Trace, cuts: Cuts) -> Trace:
    """Return the trace after its cuts, with a note for each cut that changed it."""
    result = trace
    if cuts.main_only:
        result = _keep(result, [session for session in result.sessions if session.parent is None], "of sub-agents")
    if cuts.sessions:
        result = _first_conversations(result, cuts.sessions)
    if cuts.max_turns:
        result = _first_turns(result, cuts.max_turns)
    if cuts.min_output or cuts.max_output:
        result = _clamp_outputs(result, cuts.min_output, cuts.max_output)
    if cuts.context:
        result = _fit_context(result, cuts.context)
    if cuts.max_think_s is not None and not result.sessions_inferred:
        result = _cap_pauses(result, cuts.max_think_s)
    if cuts.limit:
        result = _first_requests(result, cuts.limit)
    result = _with_totals_before_cuts(result, trace)

    if cuts.compact_to:
        compacted = compact(result, cuts.compact_to)
        result = _with_totals_before_cuts(_fit_context(compacted, cuts.compact_to), compacted)
    return result


def _with_totals_before_cuts(cut: Trace, whole: Trace) -> Trace:
    is_first_cut = cut is not whole and whole.totals_before_cuts is None
    return replace(cut, totals_before_cuts=whole.totals) if is_first_cut else cut


def sample_sessions(trace: Trace, count: int, seed: int) -> Trace:
    """Return the trace with only `count` conversations, drawn at random. They keep their times."""
    conversations = trace.conversations()
    drawn = random.Random(seed).sample(conversations, min(count, len(conversations)))
    drawn_ids = {session.id for conversation in drawn for session in conversation}
    sessions = [session for session in trace.sessions if session.id in drawn_ids]
    return _keep(trace, sessions, f"outside the sample of {count:,} sessions")


def _keep(trace: Trace, sessions: Iterable[Session], which: str) -> Trace:
    """Return the trace with only these sessions. `which` ends the note that says what was left out."""
    kept = replace(trace, sessions=tuple(session for session in sessions if session.turns))
    lost = trace.requests - kept.requests
    if not lost:
        return trace
    share = 1 - kept.input_tokens / trace.input_tokens
    return kept.with_note(
        f"Left out {lost:,} of {trace.requests:,} requests ({share:.1%} of the input tokens) {which}."
    )


def _first_conversations(trace: Trace, count: int) -> Trace:
    sessions = [session for conversation in trace.conversations()[:count] for session in conversation]
    return _keep(trace, sessions, f"after the first {count:,} sessions")


def _first_turns(trace: Trace, count: int) -> Trace:
    return _keep(trace, _end_early(trace, lambda _: count), f"after turn {count:,}")


def _first_requests(trace: Trace, count: int) -> Trace:
    turns_by_session = Counter(session.id for _, session, _ in trace.requests_in_order()[:count])
    return _keep(trace, _end_early(trace, lambda session: turns_by_session[session.id]), f"after the first {count:,}")


def _end_early(trace: Trace, turns_to_keep: Callable[[Session], int]) -> Iterator[Session]:
    """Yield each session with only its first turns. A main agent that ends early starts no more sub-agents."""
    early_ends_s = {}
    for session in trace.sessions:
        kept = turns_to_keep(session)
        if kept < len(session.turns):
            early_ends_s[session.id] = session.start_s + session.turns[kept].offset_s
    for session in trace.sessions:
        if session.parent is None or session.start_s < early_ends_s.get(session.parent, math.inf):
            yield replace(session, turns=session.turns[: turns_to_keep(session)])


def _fit_context(trace: Trace, context: int) -> Trace:
    """End each session at its first turn that does not fit the context."""

    def fits(turn: Turn) -> bool:
        return turn.input_tokens + turn.output_tokens <= context

    def leading_turns_that_fit(session: Session) -> int:
        return next((index for index, turn in enumerate(session.turns) if not fits(turn)), len(session.turns))

    which = f"at the context limit of {context:,} tokens"
    if trace.sessions_inferred:  # a request that fits must not be lost to our guess about its session
        return _keep(trace, (_with_only(session, fits) for session in trace.sessions), which)
    return _keep(trace, _end_early(trace, leading_turns_that_fit), which)


def _with_only(session: Session, is_kept: Callable[[Turn], bool]) -> Session:
    """Return a session with only some of its turns, each at its old time."""
    turns = [turn for turn in session.turns if is_kept(turn)]
    skipped_s = turns[0].offset_s if turns else 0.0
    shifted = tuple(replace(turn, offset_s=turn.offset_s - skipped_s) for turn in turns)
    return replace(session, start_s=session.start_s + skipped_s, turns=shifted)


def _clamp_outputs(trace: Trace, minimum: int, maximum: int | None) -> Trace:
    """Lengthen the replies that are shorter than `minimum`, and shorten those that are longer than `maximum`."""
    upper = maximum or sys.maxsize

    def clamp_session(session: Session) -> Session:
        turns = (replace(turn, output_tokens=min(max(turn.output_tokens, minimum), upper)) for turn in session.turns)
        return replace(session, turns=tuple(turns))

    changed = sum(not minimum <= turn.output_tokens <= upper for session in trace.sessions for turn in session.turns)
    if not changed:
        return trace
    bounds = []
    if minimum:
        bounds.append(f"at least {minimum:,}")
    if maximum:
        bounds.append(f"at most {maximum:,}")
    clamped = replace(trace, sessions=tuple(map(clamp_session, trace.sessions)))
    return clamped.with_note(f"Clamped the output tokens of {changed:,} requests to {' and '.join(bounds)}.")


def _cap_pauses(trace: Trace, max_pause_s: float) -> Trace:
    """Shorten the pauses that are longer than this. Every later turn of the session moves forward as much."""
    pauses_s = [pause_between(*pair) for session in trace.sessions for pair in pairwise(session.turns)]
    changed = sum(pause_s > max_pause_s for pause_s in pauses_s)
    if not changed:
        return trace
    recorded = {session.id: session for session in trace.sessions}
    capped = {session.id: _cap_session_pauses(session, max_pause_s) for session in trace.sessions}
    for session in trace.sessions:
        if session.parent in recorded:  # a sub-agent still starts between the same two turns of its main agent
            old_times_s = _turn_times_s(recorded[session.parent])
            new_times_s = _turn_times_s(capped[session.parent])
            start_s = float(np.interp(session.start_s, old_times_s, new_times_s))
            capped[session.id] = replace(capped[session.id], start_s=start_s)
    return replace(trace, sessions=tuple(capped.values())).with_note(
        f"Shortened {changed:,} pauses to {max_pause_s:g} s."
    )


def _cap_session_pauses(session: Session, max_pause_s: float) -> Session:
    turns = [session.turns[0]]
    for previous, turn in pairwise(session.turns):
        excess_s = max(0.0, pause_between(previous, turn) - max_pause_s)
        gap_s = max(0.0, turn.offset_s - previous.offset_s - excess_s)
        think_s = None if turn.think_s is None else min(turn.think_s, max_pause_s)
        turns.append(replace(turn, offset_s=turns[-1].offset_s + gap_s, think_s=think_s))
    return replace(session, turns=tuple(turns))


def _turn_times_s(session: Session) -> list[float]:
    return [session.start_s + turn.offset_s for turn in session.turns]
