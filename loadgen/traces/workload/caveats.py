"""What a verdict has to admit about its trace: guesses, too little traffic, and large cuts.

Each `_caveat` function returns a clause for the verdict, or None if there is nothing to admit.
"""

from loadgen.formatting import counted, listed
from loadgen.traces.trace import Trace, TraceTotals

# A trace with fewer sessions or a shorter duration than these gets no verdict.
TRUSTED_SESSIONS = 100
TRUSTED_DURATION_S = 300.0
LARGE_CUT_SHARE = 0.25
SHORT = "the trace is short"


def guesses_caveat(trace: Trace) -> str | None:
    if not trace.guesses:
        return None
    return f"it rests on a guess at the trace's {listed(trace.guesses)}"


def short_trace_caveat(trace: Trace, has_clock: bool) -> str | None:
    shortfalls = []
    conversations = len(trace.conversations())
    if conversations < TRUSTED_SESSIONS:
        shortfalls.append(counted(conversations, "session(s)"))
    if has_clock and trace.duration_s < TRUSTED_DURATION_S:
        shortfalls.append(f"{trace.duration_s:,.0f} s")
    if not shortfalls:
        return None
    return f"{SHORT} ({', '.join(shortfalls)})"


def large_cuts_caveat(kept: TraceTotals, before_cuts: TraceTotals) -> str | None:
    labels = ("requests", "input tokens", "output tokens", "pauses")
    losses = []
    for label, left, total in zip(labels, kept, before_cuts, strict=True):
        lost_share = 1 - left / total if total else 0
        if lost_share >= LARGE_CUT_SHARE:
            losses.append(f"{min(lost_share, 0.99):.0%} of the {label}")  # never rounded up to 100%
    if not losses:
        return None
    return f"cuts took {listed(losses)}"


def no_verdict(short_caveat: str) -> str:
    """Return what stands in the place of a verdict for a trace that is too short."""
    needed = f"{TRUSTED_SESSIONS} sessions and {TRUSTED_DURATION_S:g} s"
    return f"No verdict: {short_caveat}. Reliable figures need at least {needed}."
