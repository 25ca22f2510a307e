"""Starts the routers under test. The peers are installed from PyPI, each in a venv of its own."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil

from bench.proxy.workers import MODEL

TOOLS = Path(__file__).parents[2] / ".tools"
PEERS = {
    "smg": ("1.13.0", "launch --log-level warn --disable-tokenizer-autoload", "--policy cache_aware"),
    "vllm-router": ("0.1.17", "--log-level error", "--policy consistent_hash"),
}
OURS = "prefill-router"
MALLOC = {"MALLOC_TRIM_THRESHOLD_": "16777216", "MALLOC_MMAP_THRESHOLD_": "2097152"}  # as in our image and unit


@dataclass
class Contender:
    name: str
    url: str
    process: psutil.Process

    def _tree(self):
        return [self.process, *self.process.children(recursive=True)]

    def cpu_s(self):
        return sum(sum(process.cpu_times()[:2]) for process in self._tree())

    def memory_mib(self):
        return sum(process.memory_info().rss for process in self._tree()) / 2**20


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def running(command, **options):
    with subprocess.Popen([str(part) for part in command], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def workers(count, kv_tokens):
    with running([sys.executable, "-m", "bench.proxy.workers", count, kv_tokens], stdout=subprocess.PIPE) as process:
        yield json.loads(process.stdout.readline())


def command(name, port, urls, flags=None):
    if name == OURS:
        return [sys.executable, "-m", "router.cli", "serve", "--port", port, *(f"--worker={url}" for url in urls)]
    version, arguments, policy = PEERS[name]
    program = TOOLS / f"{name}-{version}" / "bin" / name
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", program.parents[1]], check=True)
        subprocess.run([program.with_name("pip"), "install", "-q", f"{name}=={version}"], check=True)
    common = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    words = f"{arguments} {flags or policy} {common} --worker-startup-check-interval 1 --worker-urls"
    return [program, *words.split(), *urls]


@asynccontextmanager
async def contender(name, urls, client):
    port = free_port()
    env = os.environ | (MALLOC if name == OURS else {})
    with running(command(name, port, urls), env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        url, hello = f"http://127.0.0.1:{port}", {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}]}
        async with asyncio.timeout(90):
            while True:
                with suppress(aiohttp.ClientError):
                    async with client.post(url + "/v1/chat/completions", json=hello) as reply:
                        if reply.status == 200:
                            break
                await asyncio.sleep(0.3)
        await asyncio.sleep(2)  # the peers take their workers in one by one
        yield Contender(name, url, psutil.Process(process.pid))
