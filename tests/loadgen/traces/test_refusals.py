"""A file is read rightly, or else it is refused with advice that leads to the right totals."""

import json
import re
import shlex

import pytest

from loadgen.traces.columns import parse_columns
from loadgen.traces.read import read_trace
from router.inputs import InputError
from tests.loadgen.traces.samples import iso_time, lengths, lengths_by_session, lines, outline, row, save, table, totals

# Each prompt, and how much of it was cached. Each reply has 120 tokens, of which 20 are reasoning.
TURNS = [(9600, 0), (11_200, 9600), (12_800, 11_200)]

# Each of these returns one request's counts as some unknown program might log them.
UNKNOWN_COUNTS = {
    "the cache apart": lambda prompt, cached: {
        "reply": {"usage": {"input": 7, "cacheRead": cached, "cacheWrite": prompt - cached - 7, "output": 120}}
    },
    "everything apart, with a total": lambda prompt, cached: {
        "part": {
            "tokens": {"input": prompt - cached, "output": 100, "reasoning": 20, "cache": {"read": cached}}
            | {"total": prompt + 120}
        }
    },
    "everything included, beside text": lambda prompt, cached: {
        "input": "Go on.",
        "model": "m",
        "tokens": {"input": prompt, "output": 120, "cached": cached, "thoughts": 20, "total": prompt + 120},
    },
    "counts under the names of text": lambda prompt, cached: {
        "usage": {"input": prompt, "output": 120, "cached": cached}
    },
    "only the cache under new names": lambda prompt, cached: {
        "input_tokens": 7,
        "output_tokens": 120,
        "cache_read": cached,
        "cache_write": prompt - cached - 7,
    },
    "only the writes under a new name": lambda prompt, cached: {
        "in": 7,
        "out": 120,
        "cached_tokens": cached,
        "tokens written to cache": prompt - cached - 7,
    },
    "llama.cpp's timings, beside a request's body": lambda prompt, cached: {
        "request": {"messages": [{"role": "user", "content": "Go on."}]},
        "response": {"timings": {"prompt_n": prompt - cached, "cache_n": cached, "predicted_n": 120}},
    },
    "a request's body": lambda prompt, cached: {
        "request": {"messages": [{"role": "user", "content": "Go on."}]},
        "stats": {"tokens_sent": prompt, "tokens_received": 120, "tokens_cached": cached},
    },
}


def log_of(counts_of):
    return [{"time": iso_time(10 * turn), **counts_of(*TURNS[turn])} for turn in range(len(TURNS))]


def advised_columns(refusal):
    (options,) = re.findall(r"To read them, give: (.*)", str(refusal.value))
    return parse_columns(word for word in shlex.split(options) if word != "--column")


@pytest.mark.parametrize("saved_as", [lines, table])
@pytest.mark.parametrize("program", UNKNOWN_COUNTS)
def test_the_advice_for_unread_counts_leads_to_the_right_totals(read, program, saved_as):
    content = saved_as(*log_of(UNKNOWN_COUNTS[program]))
    with pytest.raises(InputError, match="token counts that were not read") as refusal:
        read(content)
    trace = read(content, columns=advised_columns(refusal))
    assert totals(trace) == (3, 33_600, 360)
    assert [turn.logged_cached_tokens for _, _, turn in trace.requests_in_order()] == [0, 9600, 11_200]


def test_the_advice_prefers_each_requests_counts_to_a_summary_with_known_names(read):
    def usage(prompt, cached):
        cache = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": prompt - cached - 7}
        return {"input_tokens": 7, "cache_creation": {"ephemeral_5m_input_tokens": 9}, "output_tokens": 120} | cache

    summary = {"time": iso_time(60), "usage": usage(33_600, 20_800) | {"output_tokens": 360}}
    content = lines(*log_of(lambda *turn: {"message": {"usage": usage(*turn)}}), summary)
    with pytest.raises(InputError) as refusal:
        read(content)
    assert totals(read(content, columns=advised_columns(refusal))) == (3, 33_600, 360)


def test_columns_that_leave_out_the_cache_are_refused_too(read):
    columns = {"input_length": "reply.usage.input", "output_length": "reply.usage.output"}
    with pytest.raises(InputError, match=r"not read: reply.usage.cacheWrite and reply.usage.cacheRead"):
        read(lines(*log_of(UNKNOWN_COUNTS["the cache apart"])), columns=columns)


def test_counts_that_come_late_in_a_file_are_noticed_and_can_be_ignored(read):
    content = table(*(row(second, 900, image_tokens=0 if second < 250 else 4000) for second in range(500)))
    with pytest.raises(InputError, match="--column ignore=image_tokens") as refusal:
        read(content)
    assert read(content, columns=advised_columns(refusal)).input_tokens == 500 * 900


@pytest.mark.parametrize("session_totals", [{}, {"input_tokens": 33_600, "output_tokens": 360}])
def test_a_session_whose_messages_hold_the_counts_is_not_one_request(read, session_totals):
    messages = [{"role": "bot", "content": "Yes.", "tokens": {"input": prompt, "output": 120}} for prompt, _ in TURNS]
    with pytest.raises(InputError, match=r"messages\[\].tokens.input.*\n.*jq -c '.messages\[\]'"):
        read(json.dumps({"startTime": iso_time(0), "messages": messages} | session_totals))


@pytest.mark.parametrize(
    "harmless",
    [
        {"max_tokens": 4000, "tokens_per_second": 52, "time_to_first_token_ms": 300, "token_id": 17},
        {"cost": {"input_tokens": 12}, "cache_hit": 1, "total_tokens": 910},
        {"usage": {"completion_tokens_details": {"reasoning_tokens": 5, "audio_tokens": 2}}},
        {"usage": {"prompt_cache_hit_tokens": 600, "prompt_cache_miss_tokens": 300}},
        {"tools": [{"parameters": {"properties": {"input_tokens": {"default": 50}}}}]},
        {"reasoning_tokens": 5},
    ],
)
def test_settings_and_parts_of_the_counts_are_no_obstacle(read, harmless):
    assert totals(read(lines(row(0, 900, **harmless)))) == (1, 900, 10)


@pytest.mark.parametrize(
    "usage",
    [
        {"promptTokenCount": 900, "candidatesTokenCount": 100, "thoughtsTokenCount": 20},
        {"prompt_tokens": 900, "completion_tokens": 100, "reasoning_tokens": 20, "total_tokens": 1020.0},
        {"prompt_tokens": 900, "completion_tokens": 120, "reasoning_tokens": 20, "total_tokens": 1020},
        {"prompt_tokens": 900, "completion_tokens": 20, "reasoning_tokens": 100},
    ],
)
def test_a_reply_includes_its_reasoning_once(read, usage):
    assert totals(read(lines({"time": 0, "usage": usage}))) == (1, 900, 120)


UNKNOWN_TEXT = {
    "a line for each message": ([{"role": role, "text": "Hello"} for role in ("user", "assistant")], "are messages"),
    "events": ([{"type": "tool_call", "input": "ls"}] * 2, "no input_length column"),
    "a history of what was typed": ([{"ts": 1, "session_id": "a", "text": "Go on."}] * 2, "--column prompt=text"),
    "messages of no API": ([{"id": 1, "messages": [{"info": {}, "parts": []}]}] * 2, "no input_length column"),
}


@pytest.mark.parametrize("log", UNKNOWN_TEXT)
def test_a_field_with_text_does_not_make_a_request(read, log):
    records, message = UNKNOWN_TEXT[log]
    with pytest.raises(InputError, match=message):
        read(lines(*records))


def test_text_is_read_once_the_user_says_that_it_is_the_prompt(read):
    records, _ = UNKNOWN_TEXT["a history of what was typed"]
    assert read(lines(*records), columns={"prompt": "text"}).requests == 2


@pytest.mark.parametrize(
    "body",
    [
        {"text": "Hello", "timestamp": 0},
        {"turns": [{"text": "Hello", "role": "user"}]},
        {"model": "m", "input": "Hello"},
        {"text": "Hello", "sampling_params": {"temperature": 0}},
        {"contents": [{"parts": [{"text": "Hello"}]}]},
        {"prompt": "Hello", "completion_tokens": 9},
    ],
)
def test_the_bodies_of_known_apis_are_requests(read, body):
    assert read(lines(body)).requests == 1


def test_an_event_log_gives_only_the_events_with_counts(read):
    typed = {"time": iso_time(0), "type": "user_message", "text": "Go on."}
    counted = {"time": iso_time(1), "type": "usage", "input_tokens": 900, "output_tokens": 9}
    assert totals(read(lines(typed, counted, typed, counted))) == (2, 1800, 18)


# For each way to page, what the first and the last of two pages say.
PAGING = {
    "LiteLLM": ({"page": 1, "total_pages": 2, "total": 4}, {"page": 2, "total_pages": 2, "total": 4}),
    "Langfuse": ({"meta": {"page": 1, "totalPages": 2}}, {"meta": {"page": 2, "totalPages": 2}}),
    "a total": ({"count": 4}, {"count": 4}),
    "a flag": ({"has_more": True}, {"has_more": False}),
    "a cursor": ({"meta": {"cursor": "abc"}}, {"meta": {}}),
}


@pytest.mark.parametrize("key", ["data", "results"])
@pytest.mark.parametrize("paging", PAGING)
def test_a_reply_is_read_only_with_all_its_pages(read, tmp_path, paging, key):
    first, last = ({key: [row(0, 100), row(1, 200)]} | fields for fields in PAGING[paging])
    with pytest.raises(InputError, match=r"(1 of 2 pages|2 of 4 records|more follow)\. Save every page"):
        read(lines(first))
    assert read(lines(first, last)).requests == 4
    save(tmp_path, json.dumps(first, indent=2), "pages/1.json")
    save(tmp_path, json.dumps(last, indent=2), "pages/2.json")
    assert read_trace(tmp_path / "pages").requests == 4


def test_the_last_page_may_be_empty(read):
    assert read(lines({"data": [row(0, 100)], "has_more": True}, {"data": [], "has_more": False})).requests == 1


def timed_turns(**more):
    return table(*(row(iso_time(100 * turn), 1000 * turn, session="a", **more) for turn in (1, 2)))


@pytest.mark.parametrize(
    "latency",
    [
        {"latency_s": "90 s"},
        {"latency_s": "90000ms"},
        {"latency_ms": "1.5 min"},
        {"latency": "1m30s"},
        {"duration": "0:01:30"},
        {"Latency": "90,0 Seconds"},
    ],
)
def test_a_length_of_time_may_state_its_own_unit(read, latency):
    assert outline(read(timed_turns(**latency)), "think_s") == [None, 10]


@pytest.mark.parametrize(
    ("column", "note"),
    [
        ({"latency_s": "slow"}, "Could not read the column latency_s: expected a time"),
        ({"latency_ms": "1,500 ms"}, "Could not read the column latency_ms"),
        ({"latency": 90}, "Could not read the column latency: it has no unit"),
        ({"end_time": "noon"}, "Could not read the end_time column"),
        ({"e2e_latency_ms": 90}, "give --column duration=e2e_latency_ms"),
        ({"agent_type": "explore"}, "give --column sub_agent_id=agent_type"),
    ],
)
def test_a_column_that_was_not_read_is_named(read, column, note):
    assert note in " ".join(read(timed_turns(**column)).notes)


@pytest.mark.parametrize(
    ("key", "main", "sub_agent"),
    [("agent_id", "", "x"), ("agent_id", "main", "x"), ("agent_id", "7", "8"), ("is_sidechain", False, True)],
)
def test_a_column_can_mark_sub_agents(read, key, main, sub_agent):
    agents = [(main, 9600), (sub_agent, 800), (sub_agent, 960), (main, 11_200)]
    rows = [row(second, tokens, session_id="a") | {key: agent} for second, (agent, tokens) in enumerate(agents)]
    trace = read(table(*reversed(rows)))
    assert lengths(trace) == [[9600, 11_200], [800, 960]]
    assert [session.parent for session in trace.sessions] == [None, "a"]


def test_one_agent_in_each_session_is_its_main_agent(read):
    trace = read(lines(*(row(0, 900, session_id=name, agent_id="support") for name in "ab")))
    assert lengths_by_session(trace) == {"a": [900], "b": [900]}
