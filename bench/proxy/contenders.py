"""Starts the routers under test. The other projects' routers are installed from PyPI, each in a venv of its own."""

import asyncio
import shlex
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp

from bench.processes import free_port, running
from bench.proxy.workers import CHAT_PATH, MODEL


class PeerRouter(NamedTuple):
    """Another project's router."""

    version: str
    fixed_arguments: str
    default_flags: str  # used unless the caller gives its own


class RunningRouter(NamedTuple):
    url: str
    pid: int


TOOLS = Path(__file__).parents[2] / ".tools"
PEERS = {
    "smg": PeerRouter("1.13.0", "launch --log-level warn --disable-tokenizer-autoload", "--policy cache_aware"),
    "vllm-router": PeerRouter("0.1.17", "--log-level error", "--policy consistent_hash"),
}
OURS = "prefill-router"
START_TIMEOUT_S = 90


def install(name: str) -> Path:
    """Install a peer unless it is there already, and return its program."""
    version = PEERS[name].version
    venv = TOOLS / f"{name}-{version}"
    program = venv / "bin" / name
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-q", f"{name}=={version}"], check=True)
    return program


def command(name: str, port: int, urls: Sequence[str], flags: str = "") -> list[object]:
    """Return the command that serves these workers. `flags` are quoted as for a shell."""
    if name == OURS:
        worker_flags = [f"--worker={url}" for url in urls]
        return [sys.executable, "-m", "router.cli", "serve", "--port", port, *worker_flags, *shlex.split(flags)]
    peer = PEERS[name]
    addresses = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    arguments = f"{peer.fixed_arguments} {flags or peer.default_flags} {addresses} --worker-startup-check-interval 1"
    return [install(name), *shlex.split(arguments), "--worker-urls", *urls]


@asynccontextmanager
async def start_router(name: str, urls: Sequence[str], client: aiohttp.ClientSession) -> AsyncIterator[RunningRouter]:
    """Start a router in front of these workers, and wait until it serves."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    discard = subprocess.DEVNULL
    with running(command(name, port, urls), stdout=discard, stderr=discard) as process:
        async with asyncio.timeout(START_TIMEOUT_S):
            while not await _serves(url, client):
                await asyncio.sleep(0.3)
        await asyncio.sleep(2)  # the peers add their workers one by one
        yield RunningRouter(url, process.pid)


async def _serves(url: str, client: aiohttp.ClientSession) -> bool:
    hello = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}]}
    with suppress(aiohttp.ClientError):
        async with client.post(url + CHAT_PATH, json=hello) as reply:
            return reply.status == 200
    return False
