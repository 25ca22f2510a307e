"""Faults of the router's own machine, and clients that try to make it spend."""

import asyncio
import gzip
import json
import resource
from contextlib import AsyncExitStack
from typing import NamedTuple

import aiohttp
import psutil

from tests.rig import PATHS, body
from tests.router.proxy.sockets import connected, post

# The first raises the allocator's high-water mark once, which must come before memory is first read.
ROUTER_FAULTS = ("gzip bombs", "router held up", "disk full", "log blocked", "clients read nothing")
LASTING_S = 3  # longer than the soak's probe timeout and its hang_s
BOMB = gzip.compress(b" " * 70 * 2**20)


class RouterProcess(NamedTuple):
    url: str
    process: psutil.Process
    shipper: psutil.Process  # reads its access log


async def trouble(router: RouterProcess, client: aiohttp.ClientSession, fault: str) -> None:
    async with AsyncExitStack() as stack:
        if fault in ("router held up", "log blocked"):
            stopped = router.process if fault == "router held up" else router.shipper
            stopped.suspend()
            stack.callback(stopped.resume)
        elif fault == "disk full":
            usual = router.process.rlimit(resource.RLIMIT_FSIZE)
            router.process.rlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
            stack.callback(router.process.rlimit, resource.RLIMIT_FSIZE, usual)
        elif fault == "clients read nothing":
            request = post(json.dumps(body("chat", "hi", stream=True, min_tokens=2000, max_tokens=2000)).encode())
            for _ in range(4):
                await stack.enter_async_context(connected(router.url, request))
        else:
            for _ in range(3):
                async with client.post(PATHS["chat"], data=BOMB, headers={"Content-Encoding": "gzip"}) as reply:
                    assert reply.status in (413, 429), reply.status
        await asyncio.sleep(LASTING_S)
