"""The built-in workload, cuts, and the workloads that are drawn from a trace."""

from collections import Counter
from itertools import pairwise
from statistics import mean, median

import pytest

from bench.workloads import CLAUDE_CODE_CUTS
from loadgen.traces.workload import Cuts, open_source
from router.inputs import InputError
from tests.loadgen.traces.samples import CHAT, common, conversation, hashes, lines, outline, row, save


@pytest.fixture
def open_chat(tmp_path):
    """Return a function that opens the sample chat trace, which has a clock, with some cuts."""
    path = save(tmp_path, lines(*CHAT))
    return lambda **cuts: open_source(str(path), Cuts(**cuts))


@pytest.fixture
def open_conversations(tmp_path):
    """Return a function that opens two conversations, which have no clock, with some cuts."""
    for name in "ab":
        save(tmp_path, conversation(name), f"{name}.json")
    return lambda **cuts: open_source(str(tmp_path), Cuts(**cuts))


def times(trace):
    return outline(trace, "time_s")


def test_agentic_follows_its_definition():
    trace = open_source("agentic").workload(2.0, seed=5)

    turn_counts = [len(session.turns) for session in trace.sessions]
    assert len(turn_counts) == pytest.approx(3_600, rel=0.05)
    assert mean(count == 1 for count in turn_counts) == pytest.approx(0.5, abs=0.03)
    assert mean(count for count in turn_counts if count > 1) == pytest.approx(7.5, rel=0.06)

    first_turns = [session.turns[0] for session in trace.sessions]
    assert median(turn.input_tokens for turn in first_turns) == pytest.approx(16_000, rel=0.07)
    assert median(turn.output_tokens for turn in first_turns) == pytest.approx(100, rel=0.1)

    pairs = [pair for session in trace.sessions for pair in pairwise(session.turns)]
    added_tokens = [turn.input_tokens - previous.input_tokens - previous.output_tokens for previous, turn in pairs]
    assert median(added_tokens) == pytest.approx(800, rel=0.05)
    assert median(turn.think_s for _, turn in pairs) == pytest.approx(3, rel=0.05)
    assert max(turn.think_s for _, turn in pairs) == 60
    assert 125_000 < max(turn.input_tokens + turn.output_tokens for _, turn in pairs) <= 131_072

    first_prompts = [trace.block_hashes(session, session.turns[0], 512) for session in trace.sessions[:300]]
    uses = Counter(block for prompt in first_prompts for block in prompt)
    assert sum(count > 1 for count in uses.values()) == 4 + 8 + 12 + 16  # the blocks of the four system prompts


def test_a_seed_gives_the_same_sessions_at_every_load():
    source = open_source("agentic", Cuts(sessions=20))
    slow = source.workload(0.2, seed=1, span_s=300)
    fast = source.workload(0.4, seed=1, span_s=300)
    assert outline(source.workload(0.2, seed=1, span_s=300)) == outline(slow)
    assert outline(source.workload(0.2, seed=2, span_s=300)) != outline(slow)
    assert slow.input_tokens == fast.input_tokens
    assert slow.sessions[-1].start_s == pytest.approx(2 * fast.sessions[-1].start_s)


def test_load_moves_session_starts_and_leaves_their_turns_alone(open_chat):
    assert times(open_chat().workload(0.5)) == [0, 3, 10, 100]
    assert times(open_chat().workload(0.5, span_s=3)) == [0, 10, 100]


def test_requests_of_inferred_sessions_are_spread_over_a_coarse_clock_and_wait_for_nothing(tmp_path):
    # One growing prompt, with three requests at each of 0, 3 and 6 s.
    rows = [row(3000 * (index // 3), 512 * (index + 2), list(range(index + 2))) for index in range(9)]
    source = open_source(str(save(tmp_path, lines(*rows))))
    assert len(source.trace.sessions) == 1

    sessions = source.workload(0.5, span_s=15).sessions
    assert [session.start_s for session in sessions] == [0, 2, 4, 6, 8, 10, 12, 14]
    assert {len(session.turns) for session in sessions} == {1}
    assert not any(session.named for session in sessions)
    assert {len(session.turns) for session in source.resample(1, span_s=60).sessions} == {1}


@pytest.mark.parametrize(
    ("cuts", "kept_times", "note"),
    [
        ({"limit": 3}, [0, 1.5, 10], "Left out 1 of 4 requests (38.1% of the input tokens) after the first 3."),
        ({"sessions": 1}, [0, 10, 100], "after the first 1 sessions"),
        ({"max_turns": 1}, [0, 1.5], "after turn 1"),
        ({"context": 2109}, [0, 1.5], "context limit of 2,109"),
        ({"context": 2109, "max_output": 9}, [0, 1.5, 10], "context limit of 2,109"),
        ({"max_think_s": 20}, [0, 1.5, 10, 30], "Shortened 1 pauses to 20 s"),
    ],
)
def test_cuts_say_what_they_left_out(open_chat, cuts, kept_times, note):
    workload = open_chat(**cuts).workload()
    assert times(workload) == kept_times
    assert note in workload.notes[-1]


def test_the_context_limit_takes_only_the_long_requests_of_an_inferred_session(tmp_path):
    path = save(tmp_path, lines(row(0.5, 1024, [1, 2], output_length=900), row(2.5, 1536, [1, 2, 3])))
    assert times(open_source(str(path), Cuts(context=1600)).workload()) == [2]


def test_conversations_are_replayed_whole_by_default(open_conversations):
    workload = open_conversations().workload(0.1)
    starts_s = {session.id: session.start_s for session in workload.sessions}
    assert workload.requests == 10
    assert starts_s["b"] > 0
    assert starts_s["b/agent-3"] - starts_s["b"] == pytest.approx(500)
    assert min(outline(workload, "output_tokens")) == 1  # the file has a reply of 0


def test_a_main_agent_that_ends_early_starts_no_sub_agent(open_conversations):
    assert [session.id for session in open_conversations(max_turns=1).trace.sessions] == ["a", "b"]


def test_a_sub_agent_stays_between_the_same_turns_when_pauses_are_shortened(open_conversations):
    main, sub_agent = open_conversations(max_think_s=10).trace.sessions[:2]
    assert [turn.think_s for turn in main.turns] == [None, 5, 10]
    assert main.turns[2].offset_s == 19
    assert main.turns[1].offset_s < sub_agent.start_s < main.turns[2].offset_s


def test_each_draw_of_a_conversation_has_blocks_of_its_own(open_conversations):
    workload = open_conversations(**vars(CLAUDE_CODE_CUTS)).workload(0.03, seed=1, span_s=6_000)
    sessions = workload.sessions
    first_prompts = [workload.block_hashes(session, session.turns[0], 64) for session in sessions]
    third_prompts = [workload.block_hashes(session, session.turns[2], 64) for session in sessions]
    assert len(sessions) == pytest.approx(180, rel=0.2)
    assert len({session.id for session in sessions}) == len(sessions)
    assert len({prompt[0] for prompt in first_prompts}) == len(sessions)
    assert set(map(common, first_prompts, third_prompts)) == {3}


def test_resampling_keeps_shared_prefixes_and_renews_the_rest(open_chat):
    source = open_chat()
    workload = source.resample(0.3, span_s=1_000)
    sessions = workload.sessions
    assert source.sessions_per_s(0.3) == pytest.approx(0.2)
    assert len(sessions) == pytest.approx(0.2 * 1_000, rel=0.2)

    first_prompts = [workload.block_hashes(session, session.turns[0], 512) for session in sessions]
    assert len({prompt[0] for prompt in first_prompts}) == 1
    assert len({prompt[1] for prompt in first_prompts}) == len(sessions)
    own_blocks = sum(5 if len(session.turns) == 3 else 1 for session in sessions)
    assert len({block for prompt in hashes(workload) for block in prompt}) == 1 + own_blocks


def test_a_few_sessions_are_too_short_to_resample(open_chat):
    assert open_chat().too_short_reason
    assert not open_source("agentic").too_short_reason


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda open_chat: open_chat().workload(0), "--load must be"),
        (lambda open_chat: open_chat().workload(float("nan")), "--load must be"),
        (lambda open_chat: open_chat().resample(1e9), "lower --load"),
        (lambda open_chat: open_chat(context=10), "no request is left.*context limit"),
        (lambda _: open_source("agentic").workload(1e9), "lower --load"),
        (lambda _: open_source("agnetic"), "no such file.*`agentic`"),
    ],
)
def test_impossible_workloads_are_refused(open_chat, attempt, message):
    with pytest.raises(InputError, match=message):
        attempt(open_chat)


@pytest.mark.parametrize(("pause_s", "span_s"), [(60, 1_800), (3_600, 6_000)])
def test_long_sessions_get_a_longer_span_to_fill_the_fleet(tmp_path, pause_s, span_s):
    path = save(tmp_path, lines(row(0.5, 512, session_id="a"), row(pause_s, 1024, session_id="a")))
    assert open_source(str(path), time_unit="s").default_span_s == span_s
