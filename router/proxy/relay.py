"""Carries a worker's reply to the client, unchanged."""

from collections.abc import Callable

from aiohttp import ClientResponse

from router.dialects.errors import CONTEXT_EXCEEDED, ApiError, engine_error
from router.dialects.stream import ReplyReader
from router.proxy import headers
from router.proxy.leg import Leg, LegFailed, broken
from router.proxy.reply import Reply
from router.proxy.tap import tap

WHOLE_REPLY_BYTES = 4 * 2**20
"""A reply that is not a stream is read whole up to this size, so that its usage is seen and a broken one retried."""

Started = Callable[[bool], None]
"""Called just before the client gets the reply's first bytes, with whether it is a stream."""


async def refusal(response: ClientResponse, reply: Reply, retry_any: bool) -> None:
    """An error status. It is raised if it calls for a retry or for the client's own wording, and else passed on."""
    body = await _read_some(response)
    error = engine_error(response.status, body)
    if retry_any or _is_retried(error) or error.code == CONTEXT_EXCEEDED or reply.response is not None:
        raise _failure(error, retry_any)
    reply.send_whole(response.status, headers.to_client(response.headers), body)


async def answer(
    response: ClientResponse, leg: Leg, reader: ReplyReader, reply: Reply, started: Started, retry_any: bool
) -> None:
    if not response.headers.get("Content-Type", "").startswith("text/event-stream"):
        return await _whole(response, leg, reader, reply, started)
    data = b""
    while not reader.started:
        chunk = await response.content.readany()
        data = reader.feed(chunk) if chunk else reader.flush()
        if not reader.started and (reader.error or not chunk):
            leg.answered = True
            raise _failure(reader.error, retry_any) if reader.error else broken()
    started(True)
    await reply.start(response.status, headers.to_client(response.headers))
    await reply.write(data)
    try:
        await _rest_of_stream(response, leg, reader, reply)
    except Exception:
        if not reader.ended:
            raise
    if data := reader.flush():
        await reply.write(data)
    if reader.error or not reader.ended:
        raise LegFailed("broken", reader.error) if reader.error else broken()
    return None


async def _rest_of_stream(response: ClientResponse, leg: Leg, reader: ReplyReader, reply: Reply) -> None:
    """Straight through while the client keeps up. Once it is behind, each write waits, and so holds the worker back."""
    feed, write_at_once, unsent = reader.feed, reply.write_at_once, bytearray()

    def take(chunk: bytes) -> bool:
        leg.heard = True
        if (data := feed(chunk)) and not write_at_once(data):
            unsent.extend(data)
        return not unsent and not reader.error

    if not reader.error:
        await tap(response, take)
    while True:
        if unsent:
            await reply.write(bytes(unsent))
            unsent.clear()
        if reader.error or not (chunk := await response.content.readany()):
            return
        take(chunk)


async def _whole(response: ClientResponse, leg: Leg, reader: ReplyReader, reply: Reply, started: Started) -> None:
    body = await _read_some(response)
    if reply.response is not None:
        raise LegFailed("broken", ApiError(502, "worker_failed", "The worker did not stream its reply."))
    whole = response.content.at_eof()
    reader.read_whole(body if whole else b"")
    started(False)
    if whole:
        return reply.send_whole(response.status, headers.to_client(response.headers), body)
    await reply.start(response.status, headers.to_client(response.headers))
    while body:
        leg.heard = True
        await reply.write(body)
        body = await response.content.readany()
    return None


async def _read_some(response: ClientResponse) -> bytes:
    chunks, size = [], 0
    while size < WHOLE_REPLY_BYTES and (chunk := await response.content.readany()):
        chunks.append(chunk)
        size += len(chunk)
    return b"".join(chunks)


def _is_retried(error: ApiError) -> bool:
    return error.status == 429 or error.status >= 500


def _failure(error: ApiError, retry_any: bool) -> Exception:
    return LegFailed("status", error) if retry_any or _is_retried(error) else error
