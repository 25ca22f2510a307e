"""What a `ReplyReader` passes on of a stream, and what it learns from it."""

from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.protocols import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    DIALECTS,
    MESSAGES_PATH,
    RESPONSES_PATH,
    ReplyReader,
    reply_reader,
)
from router.request import Usage
from tests.strategies import json_values

WIRE = Path(__file__).parents[2] / "wire" / "vllm"
RECORDED_USAGE = {
    CHAT_PATH: Usage(289, 6, 256),
    COMPLETIONS_PATH: Usage(5, 5, 0),
    MESSAGES_PATH: Usage(289, 4, 256),
    RESPONSES_PATH: Usage(289, 4, 256),
}
FIRST_TOKEN = "Тhé 漢".encode()  # put into the recordings, so that a cut can fall inside a character

CHAT = DIALECTS[CHAT_PATH]
TOKEN = b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n'
LAST_TOKEN = b'data: {"choices":[{"delta":{},"finish_reason": "stop"}]}\n\n'
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":1}}\n\n'
DONE = b"data: [DONE]\n\n"

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def recorded_stream(path):
    stream = (WIRE / f"{DIALECTS[path].name}-stream.reply.sse").read_bytes()
    return stream.replace(b"The", FIRST_TOKEN)


def feed_in_pieces(reader, stream, cuts=()):
    """Feed a whole stream, cut at these offsets, and return what the reader passed on at each step."""
    edges = sorted({0, *(cut % len(stream) for cut in cuts), len(stream)})
    passed = [reader.feed(stream[start:end]) for start, end in pairwise(edges)]
    return [*passed, reader.flush()]


def passed_on(reader, stream, cuts=()):
    return b"".join(feed_in_pieces(reader, stream, cuts))


@pytest.mark.parametrize("path", RECORDED_USAGE)
@seeded
@given(cuts=st.lists(st.integers(0, 10_000), max_size=60), newline=st.sampled_from([b"\n", b"\r\n"]))
def test_a_stream_that_arrives_in_any_pieces_passes_unchanged_in_whole_events(path, cuts, newline):
    stream = recorded_stream(path).replace(b"\n", newline)
    reader = ReplyReader(DIALECTS[path])
    pieces = feed_in_pieces(reader, stream, cuts)
    assert b"".join(pieces) == stream
    assert all(piece.endswith(newline * 2) for piece in pieces if piece)
    assert reader.ended
    assert reader.error is None
    assert reader.usage == RECORDED_USAGE[path]


@pytest.mark.parametrize("path", RECORDED_USAGE)
def test_a_stream_that_breaks_off_anywhere_has_not_ended_and_shows_no_half_event(path):
    unfinished, _, _ = recorded_stream(path).rstrip().partition(b'"finish_reason":"length"')
    for end in range(1, len(unfinished), 23):
        reader = ReplyReader(DIALECTS[path])
        passed = passed_on(reader, unfinished[:end])
        assert not reader.ended
        assert unfinished.startswith(passed)
        assert passed[-2:] in (b"", b"\n\n")


@pytest.mark.parametrize("path", [CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH])
def test_events_before_the_first_token_are_kept_back(path):
    before_first_token, _, _ = recorded_stream(path).partition(FIRST_TOKEN)
    reader = ReplyReader(DIALECTS[path])
    assert reader.feed(before_first_token) == b""
    assert not reader.started


def test_a_last_event_without_its_blank_line_still_ends_the_stream():
    reader = ReplyReader(CHAT)
    assert passed_on(reader, TOKEN + b"data: [DONE]\n").startswith(TOKEN + DONE)
    assert reader.ended


@pytest.mark.parametrize(("after", "ended"), [(b"", True), (b"\n", True), (USAGE, True), (b"data: {", False)])
def test_a_finish_reason_ends_a_stream_that_has_no_done_unless_half_an_event_follows(after, ended):
    reader = ReplyReader(CHAT)
    passed_on(reader, TOKEN + LAST_TOKEN + after, cuts=[len(TOKEN), len(TOKEN + LAST_TOKEN)])
    assert reader.ended is ended


@pytest.mark.parametrize("drop_usage", [False, True])
@pytest.mark.parametrize("before", [b"", TOKEN])
def test_a_finish_reason_without_its_blank_line_is_passed_on_once(before, drop_usage):
    reader = ReplyReader(CHAT, drop_usage=drop_usage)
    assert passed_on(reader, before + LAST_TOKEN.rstrip()) == before + LAST_TOKEN
    assert reader.ended
    assert reader.flush() == b""


def test_a_finish_reason_ends_a_stream_even_if_comments_follow_it():
    reader = ReplyReader(CHAT)
    for event in TOKEN, b'data: {"choices":[{"finish_reason":"stop"}]}\n\n', b": a\n\n", b": b\n\n":
        assert reader.feed(event) == event
    assert reader.flush() == b""
    assert reader.ended


def test_usage_that_the_client_did_not_ask_for_is_read_and_dropped():
    reader = ReplyReader(CHAT, drop_usage=True)
    passed = passed_on(reader, recorded_stream(CHAT_PATH))
    assert b"usage" not in passed
    assert passed.endswith(DONE)
    assert reader.usage == RECORDED_USAGE[CHAT_PATH]


def test_the_fingerprint_of_a_dropped_usage_chunk_moves_to_where_vllm_would_have_put_it():
    with_usage = recorded_stream(CHAT_PATH)
    without_usage = (WIRE / "chat-stream-no-usage.reply.sse").read_bytes()
    passed = passed_on(ReplyReader(CHAT, drop_usage=True), with_usage, cuts=range(0, len(with_usage), 50))

    def from_finish_reason(stream):
        return stream[stream.index(b'"length"') :]

    assert from_finish_reason(passed) == from_finish_reason(without_usage)


def test_events_are_counted_however_they_are_split():
    reader = ReplyReader(CHAT, count_events=True)
    passed_on(reader, TOKEN * 3 + DONE, cuts=[10, len(TOKEN) + 5])
    assert reader.events == 4


def test_missing_usage_is_not_zero():
    reader = ReplyReader(CHAT)
    passed_on(reader, TOKEN + DONE)
    assert reader.ended
    assert reader.usage == Usage(None, None, None)


def test_an_error_event_is_kept_back_with_all_that_follows_it():
    reader = ReplyReader(CHAT)
    error = b'data: {"error":{"message":"lost","code":503}}\n\n'
    assert passed_on(reader, TOKEN + error + DONE) == TOKEN
    assert not reader.ended
    assert reader.error.status == 503
    assert reader.error.message == "lost"


@pytest.mark.parametrize("text", [b"error", b"[DONE]", b"prompt_tokens", b"data: [DONE]\\n\\n"])
def test_generated_text_is_never_taken_for_an_event(text):
    reader = ReplyReader(CHAT)
    stream = TOKEN + TOKEN.replace(b'"a"', b'"%s"' % text)
    assert passed_on(reader, stream, cuts=[len(TOKEN)]) == stream
    assert not reader.ended
    assert reader.error is None


@pytest.mark.parametrize("data", [b"x" * 200, b": comment\n\n" * 20], ids=["one endless event", "no first token"])
def test_too_many_buffered_bytes_are_an_error(data, monkeypatch):
    monkeypatch.setattr(reply_reader, "MAX_BUFFERED_BYTES", 100)
    reader = ReplyReader(CHAT)
    assert reader.feed(data) == b""
    assert reader.error.status == 502


ANY_EVENT = st.binary(max_size=30) | json_values().map(lambda text: b"data: " + text)


@pytest.mark.parametrize("path", [*RECORDED_USAGE, "/generate"])
@seeded
@given(events=st.lists(ANY_EVENT, max_size=6))
def test_any_bytes_are_passed_on_or_kept_back_and_never_altered(path, events):
    stream = b"".join(event + b"\n\n" for event in events) or b"\n"
    reader = ReplyReader(DIALECTS[path])
    assert stream.startswith(reader.feed(stream))
    assert all(count is None or count >= 0 for count in reader.usage)


def test_extra_blank_lines_pass_too():
    stream = TOKEN + b"\n" + TOKEN + b"\n"
    assert ReplyReader(CHAT).feed(stream) == stream
