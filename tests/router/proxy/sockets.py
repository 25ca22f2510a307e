"""A worker and a client that put exact bytes on a socket."""

import asyncio
import json
import re
from contextlib import asynccontextmanager, suppress

from yarl import URL

from loadgen.fleet import DEFAULT_MODEL
from tests.rig import body, routed

STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"
DONE = b"data: [DONE]\n\n"
HELLO = json.dumps(body("chat", "hi")).encode()


def token(text="a"):
    """Return one event of a chat stream."""
    return b'data: {"choices":[{"delta":{"content":"%s"}}]}\n\n' % text.encode()


def whole(data=b'{"choices":[{}]}', status=200, headers=b""):
    """Return a worker's whole HTTP reply."""
    head = b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nContent-Length: %d\r\n" % (status, len(data))
    return head + headers + b"\r\n" + data


def post(data=HELLO, target=b"/v1/chat/completions", headers=b"", length=None):
    """Return a client's whole HTTP request. `length` replaces the true Content-Length."""
    head = b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n" % (target, length or len(data))
    return head + headers + b"\r\n" + data


class MockWorker:
    """A worker that answers probes from `pages`, and records every other request in `received`.

    Those get `reply`, which is bytes, or an async function that is given the connection's writer.
    """

    def __init__(self, engine="other"):
        self.pages = {"/v1/models": json.dumps({"data": [{"id": DEFAULT_MODEL, "owned_by": engine}]}).encode()}
        self.pages["/health"] = b""
        if engine == "vllm":
            self.pages |= {"/version": b"{}", "/metrics": b"vllm:generation_tokens_total 1\n"}
        self.reply = whole()
        self.received = []
        self.probes = 0
        self._connections = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=512)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections)

    async def _serve(self, reader, writer):
        self._connections.add(asyncio.current_task())
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while not writer.is_closing():
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"(?i)\ncontent-length: (\d+)", head)
                data = await reader.readexactly(int(length[1])) if length else b""
                path = head.split()[1].decode("latin-1")
                if path in self.pages:
                    self.probes += 1
                    writer.write(whole(self.pages[path]))
                    continue
                if path == "/v1/messages/count_tokens" and b"x-request-id" not in head.lower():
                    writer.write(whole(b"{}", 404))  # the router's own question, when a vLLM comes up
                    continue
                self.received.append((head, data))
                if callable(self.reply):
                    await self.reply(writer)
                else:
                    writer.write(self.reply)
        if writer.transport.get_write_buffer_size():
            writer.transport.abort()
        else:
            writer.close()


@asynccontextmanager
async def mocked(engine="other", **config):
    """Run a router in front of one MockWorker, and yield the Rig and the worker."""
    async with MockWorker(engine) as worker, routed(workers=[worker.url], **config) as r:
        yield r, worker


@asynccontextmanager
async def connected(url, data=b""):
    """Open a connection, send these bytes, and yield its reader and writer."""
    reader, writer = await asyncio.open_connection(URL(url).host, URL(url).port)
    writer.write(data)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def read_reply(reader):
    """Return the status, head and body of a reply that states its length."""
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"(?i)\ncontent-length: (\d+)", head)
    return int(head.split()[1]), head, await reader.readexactly(int(length[1]) if length else 0)


async def raw(url, data):
    """Send these bytes on a new connection, and return the reply's status, head and body."""
    async with connected(url, data) as (reader, _):
        return await read_reply(reader)
