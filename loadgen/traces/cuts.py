"""Leaves parts of a trace out, or clamps them, and notes what that took."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from loadgen.traces.trace import Session, Trace


@dataclass(frozen=True)
class Cuts:
    limit: int | None = None  # requests
    sessions: int | None = None  # sub-agents go with their main agent
    max_turns: int | None = None
    max_think_s: float | None = None
    min_output: int = 0
    max_output: int | None = None
    context: int | None = None
    main_only: bool = False


def cut(trace: Trace, cuts: Cuts) -> Trace:
    kept = _apply(trace, cuts)
    return kept if kept is trace or trace.uncut else replace(kept, uncut=trace.extent)


def _apply(trace: Trace, cuts: Cuts) -> Trace:
    if cuts.main_only:
        trace = _keep(trace, "of sub-agents", (s for s in trace.sessions if s.parent is None))
    if cuts.sessions:
        first = [session for group in trace.conversations()[: cuts.sessions] for session in group]
        trace = _keep(trace, f"after the first {cuts.sessions:,} sessions", first)
    if turns := cuts.max_turns:
        trace = _keep(trace, f"after turn {turns:,}", _end_early(trace, lambda session: turns))
    if cuts.min_output or cuts.max_output:
        trace = _clamp_outputs(trace, cuts.min_output, cuts.max_output or math.inf)
    if cuts.context:
        trace = _keep(trace, f"at the context limit of {cuts.context:,} tokens", _within(trace, cuts.context))
    if cuts.max_think_s is not None and not trace.inferred:
        trace = _cap_pauses(trace, cuts.max_think_s)
    if cuts.limit:
        counts = Counter(session.id for _, session, _ in trace.in_order()[: cuts.limit])
        trace = _keep(trace, f"after the first {cuts.limit:,}", _end_early(trace, lambda session: counts[session.id]))
    return trace


def sample_sessions(trace: Trace, count: int, seed: int) -> Trace:
    """Whole conversations drawn at random, at their own times."""
    groups = trace.conversations()
    drawn = {s.id for group in random.Random(seed).sample(groups, min(count, len(groups))) for s in group}
    return _keep(trace, f"outside the sample of {count:,} sessions", (s for s in trace.sessions if s.id in drawn))


def _keep(trace: Trace, why: str, sessions: Iterable[Session]) -> Trace:
    kept = replace(trace, sessions=tuple(session for session in sessions if session.turns))
    if not (lost := trace.requests - kept.requests):
        return trace
    share = 1 - kept.input_tokens / trace.input_tokens
    return kept.noting(f"Left out {lost:,} of {trace.requests:,} requests ({share:.1%} of the input tokens) {why}.")


def _end_early(trace: Trace, turns_kept: Callable[[Session], int]) -> Iterator[Session]:
    """A main agent that ends early starts no more sub-agents."""
    ends_s = {
        session.id: session.start_s + session.turns[kept].offset_s
        for session in trace.sessions
        if (kept := turns_kept(session)) < len(session.turns)
    }
    for session in trace.sessions:
        if session.parent is None or session.start_s < ends_s.get(session.parent, math.inf):
            yield replace(session, turns=session.turns[: turns_kept(session)])


def _within(trace: Trace, context: int) -> Iterator[Session]:
    def fitting(session: Session) -> int:
        too_long = (i for i, turn in enumerate(session.turns) if turn.input_tokens + turn.output_tokens > context)
        return next(too_long, len(session.turns))

    if not trace.inferred:
        yield from _end_early(trace, fitting)
        return
    for session in trace.sessions:  # a request that fits is not lost to our guess about its session
        if turns := [turn for turn in session.turns if turn.input_tokens + turn.output_tokens <= context]:
            skipped_s = turns[0].offset_s
            moved = tuple(replace(turn, offset_s=turn.offset_s - skipped_s) for turn in turns)
            yield replace(session, start_s=session.start_s + skipped_s, turns=moved)


def _clamp_outputs(trace: Trace, least: int, most: float) -> Trace:
    changed = sum(not least <= turn.output_tokens <= most for session in trace.sessions for turn in session.turns)
    if not changed:
        return trace
    sessions = tuple(
        replace(s, turns=tuple(replace(t, output_tokens=int(min(max(t.output_tokens, least), most))) for t in s.turns))
        for s in trace.sessions
    )
    bounds = " and ".join([f"at least {least:,}"] * bool(least) + [f"at most {most:,}"] * (most < math.inf))
    return replace(trace, sessions=sessions).noting(f"Brought the output tokens of {changed:,} requests to {bounds}.")


def _cap_pauses(trace: Trace, most_s: float) -> Trace:
    """A pause is a turn's think time or, where it has none, the gap since the turn before."""
    capped = {}
    changed = 0
    for session in trace.sessions:
        turns = [session.turns[0]]
        for before, turn in pairwise(session.turns):
            gap_s = turn.offset_s - before.offset_s
            excess_s = max(0.0, (gap_s if turn.think_s is None else turn.think_s) - most_s)
            changed += excess_s > 0
            think_s = None if turn.think_s is None else min(turn.think_s, most_s)
            turns.append(replace(turn, offset_s=turns[-1].offset_s + max(0.0, gap_s - excess_s), think_s=think_s))
        capped[session.id] = replace(session, turns=tuple(turns))
    if not changed:
        return trace
    recorded = {session.id: session for session in trace.sessions}
    for session in trace.sessions:
        if session.parent in recorded:  # a sub-agent still starts between the same two turns of its main agent
            old, new = (
                [s.start_s + t.offset_s for t in s.turns] for s in (recorded[session.parent], capped[session.parent])
            )
            capped[session.id] = replace(capped[session.id], start_s=float(np.interp(session.start_s, old, new)))
    return replace(trace, sessions=tuple(capped.values())).noting(f"Shortened {changed:,} pauses to {most_s:g} s.")
