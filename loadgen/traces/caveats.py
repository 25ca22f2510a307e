"""What a verdict has to admit about its trace: a guess, too little of it, or a large cut."""

from collections.abc import Iterator, Sequence

from loadgen.traces.trace import Extent, Trace

TRUSTED_SESSIONS = 100
TRUSTED_DURATION_S = 300.0
LARGE_CUT = 0.25


def guessed(trace: Trace) -> Iterator[str]:
    if trace.guesses:
        yield f"it rests on a guess at the trace's {listed(trace.guesses)}"


def short(trace: Trace, has_clock: bool) -> Iterator[str]:
    sizes = []
    if (sessions := len(trace.conversations())) < TRUSTED_SESSIONS:
        sizes.append(f"{sessions:,} session{'s' * (sessions != 1)}")
    if has_clock and trace.duration_s < TRUSTED_DURATION_S:
        sizes.append(f"{trace.duration_s:,.0f} s")
    if sizes:
        yield f"the trace is short ({', '.join(sizes)})"


def cut_much(kept: Extent, whole: Extent) -> Iterator[str]:
    parts = "requests", "input tokens", "output tokens", "pauses"
    lost = [(1 - left / total, part) for left, total, part in zip(kept, whole, parts, strict=True) if total]
    if large := [f"{min(share, 0.99):.0%} of the {part}" for share, part in lost if share >= LARGE_CUT]:
        yield f"cuts took {listed(large)}"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
