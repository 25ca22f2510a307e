"""Writes to a client. The status is sent only when there is something to say, so that a retry can still change it."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from aiohttp import web

from router.protocols import DONE_EVENT, KEEP_ALIVE_COMMENT, ApiError, Dialect, dumps, encode_event, with_reply_id
from router.proxy.chunks import frame
from router.proxy.errors import ClientLeft
from router.proxy.headers import id_headers
from router.scheduling import Plan

CLOSES_CONNECTION = web.RequestKey("closes", bool)
"""Set on a request whose reply must be the last on its connection."""

DEFAULT_RETRY_AFTER_S = 5
HIGH_WATER_BYTES = 2**16  # a write waits once this much is unsent
READ_AHEAD_BYTES = 2**18  # aiohttp then still buffers this much of the worker's stream
PLAN_HEADERS = ("x-router-worker", "x-router-prefill-worker", "x-router-reason")
_EVENT_STREAM = {"Content-Type": "text/event-stream; charset=utf-8"}
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # for proxies in front of the router


def json_reply(document: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=dumps(document), status=status, headers=headers, content_type="application/json")


def error_reply(error: ApiError, dialect: Dialect, headers: Mapping[str, str] | None = None) -> web.Response:
    """Return an error in the client's dialect, with the headers that its status calls for."""
    response = json_reply(dialect.error_body(error), error.status, headers)
    if error.status in (429, 503):
        response.headers.setdefault("Retry-After", str(DEFAULT_RETRY_AFTER_S))
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
        response.headers["x-should-retry"] = "false"  # or Claude Code retries for minutes before it reports the error
    return response


def is_event_stream(headers: Mapping[str, str]) -> bool:
    return headers.get("Content-Type", "").startswith("text/event-stream")


class ClientReply:
    """The reply to one client, across all attempts at its request.

    It is either set in one piece (`set_whole`), or streamed (`start`, then `write`). `finish` sends what is left.
    """

    def __init__(self, http: web.BaseRequest, dialect: Dialect, request_id: str) -> None:
        self.headers = id_headers(request_id)  # the router's own, which are added to the worker's
        self.response: web.StreamResponse | None = None  # None for as long as the status can still be chosen
        self.expected_id: str | None = None  # the id that the engine should give the reply, until the reply begins
        self.wrote = False  # set by each write, and cleared by the watchdog
        self._http = http
        self._dialect = dialect
        self._is_event_stream = False
        self._comments_until = time.monotonic() + dialect.comments_for_s  # clients' timers run on real time
        self._heartbeat_id: str | None = None  # the id that a heartbeat gave the reply before the engine did
        self._direct_transport: asyncio.Transport | None = None  # set while `write_at_once` may be used
        self._last_bytes = b""
        self._is_finished = False

    @property
    def stalled(self) -> bool:
        """Whether bytes are waiting for the client to read."""
        if self._is_finished:
            return False  # the connection may carry another request by now
        return self._unsent_bytes() > 0

    @property
    def unread_bytes(self) -> int:
        """The memory that a stalled reply takes: all of a whole one, or what has been read ahead of a stream."""
        if isinstance(self.response, web.Response):
            return self.response.content_length or 0
        unsent_bytes = self._unsent_bytes()
        if unsent_bytes >= HIGH_WATER_BYTES:
            return unsent_bytes + READ_AHEAD_BYTES
        return unsent_bytes

    def _unsent_bytes(self) -> int:
        transport = self._http.transport
        return transport.get_write_buffer_size() if transport else 0

    def set_plan(self, plan: Plan) -> None:
        """Set the headers that say which workers serve the request, and why. They leave out a worker's rank."""
        self.headers["x-router-worker"] = plan.home.id.partition("#")[0]
        self.headers["x-router-reason"] = str(plan.reason)
        if plan.prefill_worker:
            self.headers["x-router-prefill-worker"] = plan.prefill_worker.id.partition("#")[0]
        else:
            self.headers.pop("x-router-prefill-worker", None)

    def set_whole(self, response: web.Response) -> None:
        """Make this the reply, which `finish` will send in one piece."""
        response.headers.update(self.headers)
        self.response = response

    async def start(self, status: int = 200, headers: Mapping[str, str] = _EVENT_STREAM) -> None:
        """Send the status and headers of a streamed reply, unless a heartbeat has already done so."""
        if self.response is not None:
            return
        response = web.StreamResponse(status=status, headers=headers)
        response.headers.update(self.headers)
        self.response = response
        self._is_event_stream = is_event_stream(response.headers)
        if self._is_event_stream:
            response.headers.update(_UNBUFFERED)
        if self._http.get(CLOSES_CONNECTION):
            response.force_close()
        try:
            await response.prepare(self._http)
        except ConnectionError:
            raise ClientLeft from None
        if response.headers.get("Transfer-Encoding") == "chunked":
            self._direct_transport = self._http.transport

    def late_headers(self) -> bytes:
        """Return the plan's headers as comments, if a heartbeat sent the real headers before that plan was made."""
        if self.response is None or not self._is_event_stream:
            return b""
        if all(self.response.headers.get(name) == self.headers.get(name) for name in PLAN_HEADERS):
            return b""
        comments = "".join(f": {name}: {self.headers.get(name, '')}\n" for name in PLAN_HEADERS)
        return comments.encode() + b"\n"

    def write_at_once(self, data: bytes) -> bool:
        """Write one chunk straight to the socket if the client has kept up. If this returns False, use `write`.

        aiohttp's own `write` is a coroutine, so the socket callback in `chunks` cannot call it.
        """
        transport = self._direct_transport
        if transport is None or transport.is_closing() or transport.get_write_buffer_size():
            return False
        self.wrote = True
        transport.write(frame(data))
        return True

    async def write(self, data: bytes) -> None:
        """Write part of the worker's reply. It waits for a slow client, so the worker's socket fills and not memory."""
        self._comments_until = 0
        self.expected_id = None
        await self._write(data)

    async def send_heartbeat(self, heartbeat: bytes) -> None:
        """Send a heartbeat, which keeps the client's timeouts from firing. The first one also sends status 200."""
        await self.start()
        if not self._is_event_stream:
            return
        if time.monotonic() < self._comments_until:
            heartbeat = KEEP_ALIVE_COMMENT
        if self.expected_id and self.expected_id.encode() in heartbeat:
            # Every later event must have this id too. The engine's differs after a retry, or if it ignores ours.
            self._heartbeat_id = self.expected_id
            self._direct_transport = None  # so that all events pass through `_write`
        await self._write(heartbeat)

    async def _write(self, data: bytes) -> None:
        assert self.response is not None
        self.wrote = True
        if self._heartbeat_id:
            data = with_reply_id(data, self._heartbeat_id)
        try:
            await self.response.write(data)
        except ConnectionError:
            raise ClientLeft from None

    def end_with(self, document: dict[str, Any], as_stream: bool) -> None:
        """End with a document of the router's own, as a JSON body or as a stream's only event."""
        events = encode_event(document) + DONE_EVENT
        if self.response is not None:  # a heartbeat has begun the stream
            self._last_bytes = events
        elif as_stream:
            self.set_whole(web.Response(body=events, headers=_EVENT_STREAM))
        else:
            self.set_whole(json_reply(document))

    def fail(self, error: ApiError, response_id: str) -> None:
        """End with an error, in the best way that is still open: a status, an event, or a dropped connection."""
        if self.response is None:
            self.response = error_reply(error, self._dialect, self.headers)
        elif self._is_event_stream:
            self._last_bytes = self._dialect.error_events(error, response_id)
        else:
            self.abort()  # a reply that lacks its last chunk cannot be taken for a whole one

    async def finish(self, close: bool) -> web.StreamResponse:
        """Send all that is left of the reply, and return it for aiohttp.

        aiohttp would send it too, but only after the request had left the limits, the watchdog and a shutdown's wait.
        """
        if self.response is None:
            return web.Response(status=499)  # the client has left
        if close or self._http.get(CLOSES_CONNECTION):
            self.response.force_close()
        self.wrote = True
        with suppress(ConnectionError):
            await self.response.prepare(self._http)
            await self.response.write_eof(self._last_bytes)
        self._is_finished = True
        return self.response

    def abort(self) -> None:
        """Drop the client's connection, with whatever is unsent."""
        if self._http.transport:
            self._http.transport.abort()
