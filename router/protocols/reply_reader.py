"""Follows a worker's reply as it passes to the client, and parses only the few parts that tell the router something."""

import re
from typing import Any

from router.protocols import sse
from router.protocols.cached_tokens import (
    CACHED_TOKEN_KEYWORDS,
    OVERLAP_BYTES,
    USAGE_FIELD,
    LargeReplyCapper,
    cap_cached_tokens,
)
from router.protocols.dialects.base import Dialect, EventKind
from router.protocols.errors import ABORTED, ApiError, engine_error
from router.protocols.json_text import as_dict, dumps, try_loads
from router.request import Usage

MAX_BUFFERED_BYTES = 32 * 2**20  # the most that is buffered of one event, or of all events before the first token

_FINISH_REASON = re.compile(rb'"finish_reason": ?"([a-z_]+)"')  # generated text cannot match: its quotes are escaped
_NO_USAGE = Usage()


class ReplyReader:
    """Reads the reply to one attempt at a request. Each method takes a worker's bytes, and returns those to pass on.

    Use `feed` and then `flush` for a stream, `read_whole` for a reply that is not streamed, and `read_part` for one
    that is too large to parse.

    Of a stream, nothing is passed on before the first token, so that the request can still be retried. After that only
    whole events are, so that an error or a heartbeat can always follow.
    """

    def __init__(
        self,
        dialect: Dialect,
        drop_usage: bool = False,
        keeps_aborts: bool = False,
        cached_tokens: int | None = None,
        count_events: bool = True,
    ) -> None:
        """Start reading a reply.

        drop_usage: keep a stream's usage chunk from the client, because only the router asked for it.
        keeps_aborts: pass on a reply that the engine has aborted. Otherwise such a reply is an error.
        cached_tokens: the most that the client may be told was cached. `usage` keeps the engine's own count.
        count_events: keep `events` up to date. That takes about a quarter of the time that a chunk spends here.
        """
        self.dialect = dialect
        self._drop_usage = drop_usage
        self._keeps_aborts = keeps_aborts
        self._max_cached_tokens = cached_tokens
        self._count_events = count_events

        # What the reply has shown so far.
        self.usage = _NO_USAGE
        self.response_id: str | None = None
        self.heartbeat: bytes | None = None  # a heartbeat that fits this stream
        self.started = False  # a token or the end has been passed on, which rules out a retry
        self.ended = False  # the stream has come to its proper end
        self.aborted = False  # the engine has given the request up
        self.is_empty = True  # the stream has had no token, and no event that finishes it other than `[DONE]`
        self.is_running = True  # the engine has not yet said that it has stopped working on the request
        self.error: ApiError | None = None
        self.events = 0  # the number of events in the stream

        # For a stream.
        self._keywords = dialect.keywords
        self._partial_event = bytearray()
        self._before_first_token = bytearray()
        self._has_finish_reason = False
        self._delayed_chunk = b""  # the last token's chunk, while it waits for a usage chunk that will be dropped

        # For a reply that is read in parts.
        self._previous_tail = b""  # the end of the previous part, where a field may have been cut in two
        self._capper: LargeReplyCapper | None = None

        if cached_tokens is not None:
            self._keywords += CACHED_TOKEN_KEYWORDS
            self._capper = LargeReplyCapper(cached_tokens, dialect.replies_with_client_json)

    def read_whole(self, body: bytes) -> bytes:
        """Read a reply that was not streamed."""
        document = as_dict(try_loads(body))
        self._record(document)
        self.is_running = self.dialect.is_running(document)
        if self._max_cached_tokens is None:
            return body
        return cap_cached_tokens(body, self._max_cached_tokens)

    def read_part(self, data: bytes) -> bytes:
        """Search the next bytes of a large unstreamed reply for usage and aborts.

        At the reply's end, call it with no bytes to get the last ones to pass on.
        """
        text = self._previous_tail + data
        self._previous_tail = text[-OVERLAP_BYTES:]
        for match in USAGE_FIELD.finditer(text):
            self._record({"usage": try_loads(match[1])})
        for match in _FINISH_REASON.finditer(text):
            self._record({"choices": [{"finish_reason": match[1].decode()}]})
        return self._capper.feed(data) if self._capper else data

    def feed(self, data: bytes) -> bytes:
        """Read a stream's next bytes, which may be cut anywhere. An error event sets `error`, and is not passed on."""
        if self._partial_event or not data.endswith(b"\n\n"):
            data = self._take_whole_events(data)
        if self._count_events:
            self.events += data.count(b"\n\n")
        if self.started and not self.error and not self._delayed_chunk:
            # Nearly every chunk leaves here, unparsed. This is `_has_keyword`, written out to save a call.
            for keyword in self._keywords:
                if data.find(keyword) >= 0:
                    break
            else:
                return data
        return self._read_events(data)

    def flush(self) -> bytes:
        """End the stream, when the worker has no more bytes. A last event that lacks only its blank line counts."""
        passed = b""
        if self._partial_event.strip(b"\r\n"):
            self._has_finish_reason = False  # now only this event can show that the stream was not cut
            passed = self.feed(b"\n\n")
        if self._has_finish_reason:  # some small servers send no `[DONE]` after it
            self.ended = True
        passed += self._delayed_chunk
        self._delayed_chunk = b""
        return passed if self.ended else b""

    def _take_whole_events(self, data: bytes) -> bytes:
        """Return the events that `data` completes, and keep the unfinished one that follows them."""
        buffer = self._partial_event
        search_from = max(0, len(buffer) - 2)  # a blank line may have begun in the last two bytes
        self._append_bounded(buffer, data)
        end = sse.end_of_last_event(buffer, search_from)
        events = bytes(buffer[:end])
        del buffer[:end]
        return events

    def _append_bounded(self, buffer: bytearray, data: bytes) -> None:
        buffer += data
        if len(buffer) > MAX_BUFFERED_BYTES:
            self.error = ApiError(502, "worker_error", "The worker sent an event that is too large.")

    def _read_events(self, data: bytes) -> bytes:
        """Read whole events one by one, up to any error. Keep them all back until the first token has come."""
        parts = []
        for event in sse.split_events(data):
            if self.error:
                break
            parts.append(self._read_event(event))
        passed = b"".join(parts)
        if not self.started:
            self._append_bounded(self._before_first_token, passed)
            return b""
        if self._before_first_token:
            passed = bytes(self._before_first_token) + passed
            self._before_first_token.clear()
        return passed

    def _read_event(self, event: bytes) -> bytes:
        """Read one event, and return the bytes that can be passed on now that it has come."""
        delayed = self._delayed_chunk
        self._delayed_chunk = b""
        if self.started and not self._has_keyword(event):
            return delayed + event

        data = sse.event_data(event)
        document = as_dict(try_loads(data)) if data.startswith(b"{") else {}
        kind = self._record_event(data, document)
        if self.error:
            return delayed

        if document and self._max_cached_tokens is not None:
            event = event.replace(data, cap_cached_tokens(data, self._max_cached_tokens), 1)
        if self._drop_usage and kind is EventKind.USAGE_ONLY:
            return _with_fingerprint(delayed, document.get("system_fingerprint"))
        if self._drop_usage and kind is EventKind.LAST_TOKEN:
            self._delayed_chunk = event
            return delayed
        return delayed + event

    def _has_keyword(self, event: bytes) -> bool:
        """Return whether an event after the first token may say something that the router must know."""
        return any(event.find(keyword) >= 0 for keyword in self._keywords)  # `in` is several times slower on bytes

    def _record_event(self, data: bytes, document: dict[str, Any]) -> EventKind:
        """Update the stream's state with one event, and return its kind. `document` is empty unless `data` is JSON."""
        if document:
            kind = self.dialect.classify(document)
            if kind not in (EventKind.OTHER, EventKind.USAGE_ONLY):
                self.is_empty = False
            if not self.heartbeat:
                self.heartbeat = self.dialect.heartbeat(document)
            self._record(document)
        elif data.strip() == b"[DONE]" and self.dialect.done_ends_stream:
            kind = EventKind.END
        else:
            return EventKind.OTHER

        if kind in (EventKind.END, EventKind.ERROR):
            self.is_running = False
        if kind is EventKind.ERROR:
            self.error = engine_error(None, data)
        if self.error:
            return kind

        if kind in (EventKind.TOKEN, EventKind.LAST_TOKEN, EventKind.END):
            self.started = True
        if kind is EventKind.LAST_TOKEN:
            self._has_finish_reason = True
        if kind is EventKind.END:
            self.ended = True
        return kind

    def _record(self, document: dict[str, Any]) -> None:
        """Take the usage, any abort and the response's id from a whole reply or from an event."""
        dialect = self.dialect
        reported = dialect.usage(document)
        if reported != _NO_USAGE:
            self.usage = _updated(self.usage, reported)
        if dialect.aborted(document) or (not self.started and dialect.is_blank_ending(document)):
            self.aborted = True
        if self.aborted and not self._keeps_aborts:
            self.error = ApiError(502, ABORTED, "The engine aborted the request before its reply was complete.")
        if not self.response_id:
            self.response_id = dialect.response_id(document)


def _updated(known: Usage, reported: Usage) -> Usage:
    """Return the counts in `reported`, and the known ones where it has none. A stream may spread them over events."""
    return Usage(
        known.prompt_tokens if reported.prompt_tokens is None else reported.prompt_tokens,
        known.output_tokens if reported.output_tokens is None else reported.output_tokens,
        known.cached_tokens if reported.cached_tokens is None else reported.cached_tokens,
    )


def _with_fingerprint(chunk: bytes, fingerprint: object) -> bytes:
    """Return the last token's chunk, with the `system_fingerprint` of the usage chunk that is dropped.

    vLLM stamps only a stream's last chunk. Had the router not asked for usage, that would have been this one.
    """
    ending = b"}\n\n"
    if not fingerprint or not chunk.endswith(ending) or b'"system_fingerprint"' in chunk:
        return chunk
    return chunk.removesuffix(ending) + b',"system_fingerprint":' + dumps(fingerprint) + ending
