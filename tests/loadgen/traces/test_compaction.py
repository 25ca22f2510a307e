"""Conversations that outgrow the context are compacted, and go on."""

import random

import numpy as np
import pytest

from loadgen.traces.blocks import UnboundedCache
from loadgen.traces.trace import Session, Trace, Turn, blocks_covering
from loadgen.traces.workload import Cuts, TraceSource, open_source
from loadgen.traces.workload.cuts import apply_cuts

CONTEXT = 131_072
BLOCK_SIZE = 100


def growing(*lengths, output_tokens=500, name="a", first_id=0):
    """Return a session in which every prompt is a prefix of the same text, with a pause of 5 s before each."""
    turns = []
    for index, length in enumerate(lengths):
        ids = np.arange(blocks_covering(length, BLOCK_SIZE), dtype=np.uint64) + np.uint64(first_id)
        turns.append(Turn(10.0 * index, 5.0 if index else None, length, output_tokens, ids))
    return Session(name, True, 0.0, tuple(turns))


def compacted(*sessions, context=CONTEXT):
    return TraceSource(Trace("test", sessions, BLOCK_SIZE)).within_context(context).trace


def prompts_and_hits(trace):
    cache = UnboundedCache()
    return [(turn.input_tokens, cache.add(turn.block_ids) * BLOCK_SIZE) for _, _, turn in trace.requests_in_order()]


def test_a_full_context_is_summarized_and_the_conversation_goes_on():
    trace = compacted(growing(100_000, 126_000, 130_000, 140_000))
    assert prompts_and_hits(trace) == [
        (100_000, 0),
        (126_000, 100_000),
        (127_000, 126_000),  # asks for the summary
        (38_000, 14_000),  # only the system prompt is still cached
        (48_000, 38_000),
    ]
    turns = trace.sessions[0].turns
    assert [turn.output_tokens for turn in turns] == [500, 500, 4_000, 500, 500]
    assert [turn.think_s for turn in turns] == [None, 5, 5, 0, 5]
    assert trace.notes == (
        "Compacted 1 of 1 session to fit the context of 131,072 tokens. That adds 1 request for summaries, "
        "and takes the mean prompt from 124,000 to 87,800 tokens.",
    )


def test_a_session_that_just_fits_is_unchanged():
    session = growing(100_000, CONTEXT - 500)
    trace = compacted(session)
    assert trace.sessions[0] is session
    assert not trace.notes


def test_a_resumed_session_starts_out_compacted():
    assert prompts_and_hits(compacted(growing(300_000, 301_000))) == [(116_000, 0), (117_000, 116_000)]


def test_a_side_request_causes_no_second_summary():
    trace = compacted(growing(120_000, 135_000, 800, 136_000))
    assert prompts_and_hits(trace)[-2:] == [(800, 800), (44_000, 43_000)]


def test_a_lone_request_that_does_not_fit_is_left_out():
    trace = compacted(growing(200_000), growing(1_000, name="b"))
    assert trace.requests == 1
    assert trace.notes[0].startswith("Left out 1 of 2 requests")


@pytest.mark.parametrize("cuts", [Cuts(), Cuts(max_output=499)])
def test_compacting_does_not_count_as_a_cut(cuts):
    recording = apply_cuts(Trace("test", (growing(100_000, 500_000, 600_000),), BLOCK_SIZE), cuts)
    caveats = TraceSource(recording).within_context(CONTEXT).caveats()
    assert not any("cuts" in caveat for caveat in caveats)


def test_the_built_in_workload_is_compacted_too():
    workload = open_source("agentic").within_context(32_768).workload()
    assert workload.notes[0].startswith("Compacted")
    assert max(turn.input_tokens + turn.output_tokens for _, _, turn in workload.requests_in_order()) <= 32_768


@pytest.mark.parametrize("seed", range(20))
def test_every_turn_is_kept_and_fits_and_ids_stay_chained(seed):
    rng = random.Random(seed)
    context = rng.choice([2_000, 32_768, CONTEXT, 262_144])
    sessions = [
        growing(
            *(rng.randint(1, 5 * context) for _ in range(20)),
            output_tokens=rng.randint(1, context // 2),
            name=str(number),
            first_id=number * 10**6,
        )
        for number in range(2)
    ]
    trace = compacted(*sessions, context=context)
    assert len(trace.notes) == 1  # nothing was left out

    previous_ids = {}
    for _, _, turn in trace.requests_in_order():
        assert turn.input_tokens + turn.output_tokens <= context
        ids = turn.block_ids.tolist()
        assert len(ids) == blocks_covering(turn.input_tokens, BLOCK_SIZE)
        for previous_id, block_id in zip([None, *ids], ids, strict=False):
            assert previous_ids.setdefault(block_id, previous_id) == previous_id
