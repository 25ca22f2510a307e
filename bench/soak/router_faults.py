"""Faults of the router's own machine, and clients that try to use up its memory."""

import asyncio
import gzip
import json
import resource
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from itertools import cycle

import aiohttp
import psutil

from bench.soak.clients import SoakClients
from bench.soak.router import RouterUnderTest
from tests.rig import PATHS, body
from tests.router.proxy.sockets import connected, post

REQUESTS_PER_FAULT = 2000
FAULT_S = 3  # longer than the router's probe_timeout_s and hang_s
GZIP_BOMB = gzip.compress(b" " * 70 * 2**20)


async def strike_router(
    router: RouterUnderTest, client: aiohttp.ClientSession, clients: SoakClients, counts: Counter[str]
) -> None:
    """Give the router each fault in turn, after every so many requests."""
    faults: dict[str, Callable[[AsyncExitStack], Awaitable[None]]] = {
        "gzip bombs": lambda _: _send_gzip_bombs(client),
        "router held up": lambda undo: _suspend(router.process, undo),
        "disk full": lambda undo: _fill_the_disk(router.process, undo),
        "log blocked": lambda undo: _suspend(router.log_shipper, undo),
        "clients read nothing": lambda undo: _open_streams_and_read_nothing(router.url, undo),
    }
    due_counts = range(REQUESTS_PER_FAULT // 2, clients.total, REQUESTS_PER_FAULT)
    for due, name in zip(due_counts, cycle(faults)):
        await clients.wait_until_sent(due)
        counts[name] += 1
        async with AsyncExitStack() as undo:
            await faults[name](undo)
            await asyncio.sleep(FAULT_S)


async def _send_gzip_bombs(client: aiohttp.ClientSession) -> None:
    for _ in range(3):
        async with client.post(PATHS["chat"], data=GZIP_BOMB, headers={"Content-Encoding": "gzip"}) as reply:
            assert reply.status in (413, 429), reply.status


async def _suspend(process: psutil.Process, undo: AsyncExitStack) -> None:
    process.suspend()
    undo.callback(process.resume)


async def _fill_the_disk(process: psutil.Process, undo: AsyncExitStack) -> None:
    """Make every write to a file fail, by a file size limit of 0."""
    soft_limit, hard_limit = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (0, hard_limit))
    undo.callback(process.rlimit, resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


async def _open_streams_and_read_nothing(url: str, undo: AsyncExitStack) -> None:
    long_stream = body("chat", "hi", stream=True, min_tokens=2000, max_tokens=2000)
    request = post(json.dumps(long_stream).encode())
    for _ in range(4):
        await undo.enter_async_context(connected(url, request))
