"""Describes a trace: what matters for the default policy, and what the plain threshold rule would do with it.

Both assume unbounded caches and no queues.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from loadgen.formatting import rounded
from loadgen.runs.score import percentiles
from loadgen.traces.blocks import SessionCache
from loadgen.traces.trace import Session, Trace, Turn, pause_between
from loadgen.traces.workload import TraceSource
from loadgen.traces.workload.cuts import Cuts, apply_cuts
from router.scheduling import Profile, rendezvous

_SWEPT_THRESHOLDS = (2_000, 5_000, 10_000, 20_000, 40_000, 80_000)
_LONG_QUEUE_BUSY = 0.8  # at this load a request already waits four times as long as it is served (M/M/1)

_Counts = NDArray[np.int64]
_TimedTurns = Sequence[tuple[float, Session, Turn]]


class Tally(Struct):
    """The distribution of some counts. With no values there is only a total."""

    total: int
    mean: float | None = None
    p50: int | None = None
    p90: int | None = None
    p99: int | None = None
    max: int | None = None


class TraceShape(Struct):
    """What a trace is like, however it is routed."""

    requests: int
    sessions: int
    duration_s: float | None  # None for a trace with no clock
    input_tokens: Tally
    output_tokens: Tally
    turns: Tally  # in a session
    ideal_hit_ratio: float  # with one unbounded cache of all earlier prompts
    logged_hit_ratio: float | None  # what the log itself reports
    heavy_request_share: float  # the requests that are heavy even with that cache
    heavy_token_share: float  # their share of the tokens that miss that cache


class PrefillGroup(Struct):
    """The prefills of one kind of request, when all earlier prompts are cached."""

    requests: int
    total_s: float
    median_s: float | None


class Demands(Struct):
    """What the trace asks of the default policy, once it is compacted to fit the profile's context."""

    light: PrefillGroup
    heavy_first_turns: PrefillGroup
    heavy_later_turns: PrefillGroup
    uncached_prefill_s: float  # if no request had a cache hit
    sessions_per_worker: float  # how many prompts of the mean length fit in a worker's KV cache
    pause_p50_s: float | None  # between a session's turns
    pause_p90_s: float | None
    notes: list[str]  # on what was compacted or left out

    @property
    def prefill_s(self) -> float:
        return self.light.total_s + self.heavy_first_turns.total_s + self.heavy_later_turns.total_s


class WhatIf(Struct):
    """What the threshold rule does at one threshold. It offloads a heavy first turn, and runs all others at home."""

    heavy_threshold: int
    offloaded_requests: int
    colocated_requests: int
    offloaded_single_turn_sessions: int  # their transfer is wasted
    offloaded_multi_turn_sessions: int
    later_turns: int  # of the offloaded sessions. These need no transfer
    later_turn_input_tokens: int
    transfer_tokens: int
    transfer_bytes: int
    transfer_share: float  # of all input tokens
    transfer_reduction: float  # compared with transferring every turn
    offloaded_new_tokens: Tally
    colocated_new_tokens: Tally
    aggregator_prefill_s: float
    aggregator_busy: float | None  # as a share of the time; None when the trace has no duration
    link_busy: float | None


class Analysis(Struct):
    """The result of `loadgen analyze`."""

    trace: str
    block_size: int
    time_unit: str
    profile: str
    combined: int  # the number of workers that keep sessions
    load: float
    load_unit: str
    demands: Demands | None  # None if no request fits the context
    shape: TraceShape
    rule: WhatIf  # at the chosen threshold
    sweep: list[WhatIf]  # at that threshold and others
    notes: list[str]
    warnings: list[str]


class _RequestColumns(Struct):
    """A trace's requests in order of time, with one array for each figure."""

    input_tokens: _Counts
    output_tokens: _Counts
    new_anywhere: _Counts  # the prompt tokens that no worker has seen
    session_turns: _Counts  # on a session's first turn, how many it has; 0 on the others
    session_input_tokens: _Counts  # likewise, the input tokens of all its turns


def analyze_trace(
    source: TraceSource, profile: Profile, combined: int, threshold: int, load: float | None, seed: int
) -> Analysis:
    """Return a trace's demands and shape, and what the rule would offload from `combined` workers."""
    load = source.checked_load(load)
    trace = source.recording or source.workload(load, seed)
    timed_turns = trace.requests_in_order()
    if source.has_clock:
        duration_s = timed_turns[-1][0] - timed_turns[0][0]
        span_s = duration_s / load  # the load is a speed-up
    else:
        duration_s = None
        span_s = len(trace.conversations()) / load  # the load is a rate of conversations

    requests = _match_prefixes(timed_turns, trace.block_size)
    new_at_home = _new_tokens(timed_turns, trace.block_size, _home_caches(trace, combined))
    thresholds = sorted({*_SWEPT_THRESHOLDS, threshold})
    sweep = [_what_if(requests, new_at_home, swept, profile, span_s) for swept in thresholds]
    rule = sweep[thresholds.index(threshold)]
    return Analysis(
        trace=trace.name,
        block_size=trace.block_size,
        time_unit=trace.time_unit,
        profile=profile.name,
        combined=combined,
        load=load,
        load_unit=source.load_unit,
        demands=_demands(trace, requests, profile, threshold),
        shape=_shape(requests, threshold, duration_s, _logged_hit_ratio(trace)),
        rule=rule,
        sweep=sweep,
        notes=list(trace.notes),
        warnings=_warnings(requests, rule, profile, load),
    )


def _match_prefixes(timed_turns: _TimedTurns, block_size: int) -> _RequestColumns:
    """Find how much of each prompt is new to one cache that all sessions share."""
    sessions_seen = set()
    rows = []
    for _, session, turn in timed_turns:
        turn_count = 0
        session_tokens = 0
        if session.id not in sessions_seen:
            sessions_seen.add(session.id)
            turn_count = len(session.turns)
            session_tokens = sum(session_turn.input_tokens for session_turn in session.turns)
        rows.append((turn.input_tokens, turn.output_tokens, turn_count, session_tokens))

    inputs, outputs, session_turns, session_inputs = np.array(rows, np.int64).T
    return _RequestColumns(
        input_tokens=inputs,
        output_tokens=outputs,
        new_anywhere=_new_tokens(timed_turns, block_size, dict.fromkeys(sessions_seen, SessionCache())),
        session_turns=session_turns,
        session_input_tokens=session_inputs,
    )


def _home_caches(trace: Trace, combined: int) -> dict[str, SessionCache]:
    """Give each session a home by hashing its id, and return that worker's cache."""
    caches = {f"worker-{index}": SessionCache() for index in range(combined)}
    return {session.id: caches[rendezvous(session.id, caches)] for session in trace.sessions}


def _new_tokens(timed_turns: _TimedTurns, block_size: int, caches: dict[str, SessionCache]) -> _Counts:
    """Return how many tokens of each prompt are new to its session's cache."""
    new_tokens = [
        turn.input_tokens - block_size * caches[session.id].add(session.id, turn.block_ids)
        for _, session, turn in timed_turns
    ]
    return np.maximum(0, np.array(new_tokens, np.int64))


def _demands(trace: Trace, requests: _RequestColumns, profile: Profile, threshold: int) -> Demands | None:
    compacted = apply_cuts(trace, Cuts(compact_to=profile.context))
    if not compacted.sessions:
        return None
    if compacted is not trace:
        requests = _match_prefixes(compacted.requests_in_order(), trace.block_size)

    input_tokens = requests.input_tokens
    new_tokens = requests.new_anywhere
    prefills_s = _prefills_s(profile, new_tokens, input_tokens)
    is_heavy = new_tokens >= threshold
    is_first_turn = requests.session_turns > 0
    pauses_s = np.array([pause_between(*pair) for session in compacted.sessions for pair in pairwise(session.turns)])
    pause_p50_s, pause_p90_s, _ = percentiles(pauses_s) if len(pauses_s) else (None, None, None)
    return Demands(
        light=_prefill_group(prefills_s[~is_heavy]),
        heavy_first_turns=_prefill_group(prefills_s[is_heavy & is_first_turn]),
        heavy_later_turns=_prefill_group(prefills_s[is_heavy & ~is_first_turn]),
        uncached_prefill_s=float(_prefills_s(profile, input_tokens, input_tokens).sum()),
        sessions_per_worker=profile.kv_tokens / float(input_tokens.mean()),
        pause_p50_s=pause_p50_s,
        pause_p90_s=pause_p90_s,
        notes=list(compacted.notes[len(trace.notes) :]),
    )


def _prefills_s(profile: Profile, new_tokens: _Counts, input_tokens: _Counts) -> NDArray[np.float64]:
    return np.asarray(profile.prefill_s(new_tokens, input_tokens - new_tokens))  # type: ignore[arg-type]  # arrays work


def _prefill_group(prefills_s: NDArray[np.float64]) -> PrefillGroup:
    median_s = percentiles(prefills_s)[0] if len(prefills_s) else None
    return PrefillGroup(requests=len(prefills_s), total_s=float(prefills_s.sum()), median_s=median_s)


def _tally(values: _Counts) -> Tally:
    if not len(values):
        return Tally(total=0)
    p50, p90, p99 = percentiles(values)
    return Tally(total=int(values.sum()), mean=float(values.mean()), p50=p50, p90=p90, p99=p99, max=int(values.max()))


def _logged_hit_ratio(trace: Trace) -> float | None:
    """Return the hit ratio that the log itself reports, or None if no request of it says."""
    turns = (turn for session in trace.sessions for turn in session.turns)
    cached_tokens = [turn.logged_cached_tokens for turn in turns if turn.logged_cached_tokens is not None]
    if not cached_tokens:
        return None
    return sum(cached_tokens) / trace.input_tokens


def _shape(
    requests: _RequestColumns, threshold: int, duration_s: float | None, logged_hit_ratio: float | None
) -> TraceShape:
    turns_by_session = requests.session_turns[requests.session_turns > 0]
    new_tokens = requests.new_anywhere
    is_heavy = new_tokens >= threshold
    return TraceShape(
        requests=len(new_tokens),
        sessions=len(turns_by_session),
        duration_s=duration_s,
        input_tokens=_tally(requests.input_tokens),
        output_tokens=_tally(requests.output_tokens),
        turns=_tally(turns_by_session),
        ideal_hit_ratio=float(1 - new_tokens.sum() / requests.input_tokens.sum()),
        logged_hit_ratio=logged_hit_ratio,
        heavy_request_share=float(is_heavy.mean()),
        heavy_token_share=float(new_tokens[is_heavy].sum() / new_tokens.sum()),
    )


def _what_if(
    requests: _RequestColumns, new_at_home: _Counts, threshold: int, profile: Profile, span_s: float
) -> WhatIf:
    """Return what the rule does at one threshold, when the requests arrive over `span_s`."""
    is_first_turn = requests.session_turns > 0
    is_offloaded = is_first_turn & (new_at_home >= threshold)
    input_tokens = requests.input_tokens[is_offloaded]
    new_tokens = new_at_home[is_offloaded]
    session_turns = requests.session_turns[is_offloaded]
    offloaded = len(input_tokens)

    # The aggregator is assumed to have cached what the home has: mostly the prefixes that all sessions share.
    prefill_s = float(_prefills_s(profile, new_tokens, input_tokens).sum())
    transfer_tokens = int(input_tokens.sum())
    transfer_share = transfer_tokens / int(requests.input_tokens.sum())
    transfer_s = offloaded * profile.transfer_s(transfer_tokens / max(1, offloaded))
    return WhatIf(
        heavy_threshold=threshold,
        offloaded_requests=offloaded,
        colocated_requests=len(is_offloaded) - offloaded,
        offloaded_single_turn_sessions=int((session_turns == 1).sum()),
        offloaded_multi_turn_sessions=int((session_turns > 1).sum()),
        later_turns=int((session_turns - 1).sum()),
        later_turn_input_tokens=int(requests.session_input_tokens[is_offloaded].sum()) - transfer_tokens,
        transfer_tokens=transfer_tokens,
        transfer_bytes=transfer_tokens * profile.kv_token_bytes,
        transfer_share=transfer_share,
        transfer_reduction=1 - transfer_share,
        offloaded_new_tokens=_tally(new_tokens),
        colocated_new_tokens=_tally(new_at_home[~is_offloaded]),
        aggregator_prefill_s=prefill_s,
        aggregator_busy=prefill_s / span_s if span_s else None,
        link_busy=transfer_s / span_s if span_s else None,
    )


def _warnings(requests: _RequestColumns, rule: WhatIf, profile: Profile, load: float) -> list[str]:
    """Return a warning for an overloaded aggregator or link, and for requests that no worker could serve."""
    warnings = []
    if rule.offloaded_requests and rule.aggregator_busy is None:
        warnings.append("Every request has the same time, so the aggregator's load cannot be worked out.")
    for resource, busy in (("One aggregator", rule.aggregator_busy), ("The aggregator's link", rule.link_busy)):
        if busy and busy >= 1:
            warnings.append(
                f"{resource} cannot keep up: it would be busy {busy:.0%} of the time, and is full at a load of "
                f"{rounded(load / busy)}. Raise the threshold, add aggregators, or use the `aggregate` policy, "
                "which prefills on other workers when the aggregator is busy."
            )
        elif busy and busy >= _LONG_QUEUE_BUSY:
            warnings.append(f"{resource} would be busy {busy:.0%} of the time, so expect long queues.")
    too_long = int((requests.input_tokens + requests.output_tokens > profile.context).sum())
    if too_long:
        warnings.append(
            f"{too_long:,} requests are over the profile's context of {profile.context:,} tokens. "
            f"The lengths and the `threshold` study count them as recorded; --context {profile.context} cuts them."
        )
    return warnings
