"""Measures the router's own cost, beside that of SGLang's and vLLM's routers. The routers take turns in one run."""

import argparse
import asyncio
import gc
import warnings
from collections.abc import Sequence
from contextlib import AsyncExitStack
from statistics import median
from typing import NamedTuple

import aiohttp
import numpy as np

from bench.processes import cpu_s, resident_mib
from bench.proxy.contenders import OURS, PEERS, RunningRouter, start_router
from bench.proxy.traffic import ChatSession, ReplyTimes, post, send_all
from bench.proxy.workers import start_workers
from bench.tables import print_header, print_row
from router.console import run_async

WORKERS = 8
KV_TOKENS = 280_000
ROOMY_KV_TOKENS = 4_000_000
"""For the measurements in which every router should send every request on at once."""

# With these, all the streams are open after 8 s, and the first ends after 12 s.
OPEN_STREAMS = 2000
STREAMS_OPENED_PER_S = 250
STREAM_CHUNKS = 31
STEPS_BETWEEN_CHUNKS = 20


class CpuCase(NamedTuple):
    """One row of the CPU table."""

    name: str
    first_prompt_bytes: int
    sessions: int
    later_turns: int  # that each session sends. With 0, its first turn is measured
    concurrency: int
    chunks: int = 0  # of each reply. With 0, it is not streamed


CPU_CASES = [
    CpuCase("1 KB chat", 1_000, sessions=1500, later_turns=0, concurrency=1),
    CpuCase("1 KB chat, 16 at once", 1_000, sessions=3000, later_turns=0, concurrency=16),
    CpuCase("130 KB later turn", 122_000, sessions=150, later_turns=3, concurrency=1),
    CpuCase("130 KB later turn, 16 at once", 122_000, sessions=150, later_turns=3, concurrency=16),
    CpuCase("500 KB later turn", 492_000, sessions=48, later_turns=3, concurrency=1),
    CpuCase("500 KB later turn, 16 at once", 492_000, sessions=48, later_turns=3, concurrency=16),
    CpuCase("130 KB in, 300 chunks out, 64 at once", 126_000, sessions=64, later_turns=1, concurrency=64, chunks=300),
]


async def measure_cpu(client: aiohttp.ClientSession, options: argparse.Namespace) -> None:
    """Print each router's CPU time for a request, and the first router's over each other's."""
    names = options.routers
    first = "ours" if names[0] == OURS else names[0]
    ratio_columns = [f"{first} ÷ {name}" for name in names[1:]]
    print_header("Router CPU for a request, µs", ["Request", *names, *ratio_columns])
    with start_workers(WORKERS, ROOMY_KV_TOKENS) as urls:
        async with AsyncExitStack() as stack:
            routers = [await stack.enter_async_context(start_router(name, urls, client)) for name in names]
            for case in CPU_CASES:
                rounds_us = []
                for _ in range(options.rounds):
                    rounds_us.append([await _cpu_per_request_us(case, router, client) for router in routers])
                by_router_us = np.array(rounds_us).T
                times = [f"{np.median(times_us):,.0f}" for times_us in by_router_us]
                # Each ratio is of two times from the same round, so that a busy moment affects both.
                ratios = [f"{np.median(by_router_us[0] / peer_us):.2f}" for peer_us in by_router_us[1:]]
                print_row([case.name, *times, *ratios])


async def _cpu_per_request_us(case: CpuCase, router: RunningRouter, client: aiohttp.ClientSession) -> float:
    """Return the router's CPU time for one request. Of a later turn, it has seen all but the last two messages."""
    sessions = [ChatSession(case.first_prompt_bytes) for _ in range(case.sessions)]
    if case.later_turns:
        await send_all(client, router.url, sessions, concurrency=1)

    measured_turns = case.later_turns or 1
    before_s = cpu_s(router.pid)
    for _ in range(measured_turns):
        if case.later_turns:
            for session in sessions:
                session.add_turn()
        await send_all(client, router.url, sessions, case.concurrency, case.chunks)
    used_s = cpu_s(router.pid) - before_s
    return 1e6 * used_s / (case.sessions * measured_turns)


class OpenStreams(NamedTuple):
    lost: int
    first_byte_p50_s: float
    first_byte_p99_s: float


async def measure_streams(client: aiohttp.ClientSession, options: argparse.Namespace) -> None:
    """Print how many open streams each router loses, and what it adds to their time to first byte."""
    print_header(f"{OPEN_STREAMS:,} open streams", ["Router", "Lost", "Added time to first byte, p50 ms", "p99 ms"])
    results: dict[str, list[OpenStreams]] = {name: [] for name in options.routers}
    with start_workers(WORKERS, ROOMY_KV_TOKENS) as urls:
        direct = await _open_streams(client, urls)
        for _ in range(options.rounds):
            for name in options.routers:
                async with start_router(name, urls, client) as router:
                    results[name].append(await _open_streams(client, [router.url]))
    for name, rounds in results.items():
        lost = sum(result.lost for result in rounds)
        added_p50_s = median(result.first_byte_p50_s for result in rounds) - direct.first_byte_p50_s
        added_p99_s = median(result.first_byte_p99_s for result in rounds) - direct.first_byte_p99_s
        print_row([name, lost, f"{added_p50_s * 1000:.1f}", f"{added_p99_s * 1000:.1f}"])


async def _open_streams(client: aiohttp.ClientSession, urls: Sequence[str]) -> OpenStreams:
    """Open many slow streams, spread over these URLs, and read them to their ends."""

    async def stream(number: int) -> ReplyTimes:
        await asyncio.sleep(number / STREAMS_OPENED_PER_S)
        session = ChatSession(1000)
        body = session.body(STREAM_CHUNKS, STEPS_BETWEEN_CHUNKS)
        return await post(client, urls[number % len(urls)], session.name, body, STREAM_CHUNKS)

    replies = await asyncio.gather(*map(stream, range(OPEN_STREAMS)))
    first_bytes_s = [reply.first_byte_s for reply in replies if reply.complete]
    p50_s, p99_s = np.percentile(first_bytes_s, (50, 99))
    return OpenStreams(len(replies) - len(first_bytes_s), p50_s, p99_s)


async def measure_memory(client: aiohttp.ClientSession, options: argparse.Namespace) -> None:
    """Print each router's memory as it is sent ever more prompts."""
    print_header("Resident MiB after so many distinct 130 KB prompts", ["Router", "0", "2,000", "20,000"])
    with start_workers(WORKERS, KV_TOKENS) as urls:
        for name in options.routers:
            async with start_router(name, urls, client) as router:
                at_start = await _memory_after(0, router, client)
                after_few = await _memory_after(2_000, router, client)
                after_many = await _memory_after(18_000, router, client) if name == OURS else "not run"
                print_row([name, at_start, after_few, after_many])


async def _memory_after(prompts: int, router: RunningRouter, client: aiohttp.ClientSession) -> str:
    sessions = (ChatSession(130_000) for _ in range(prompts))
    await send_all(client, router.url, sessions, concurrency=2)
    return f"{resident_mib(router.pid):.0f}"


async def measure_stall(client: aiohttp.ClientSession, options: argparse.Namespace) -> None:
    """Print how long our router holds up a stream while it reads another client's huge body."""
    print_header("Longest gap in a stream of 20 ms steps, ms", ["Router", "Alone", "Beside a 30 MB body"])
    chunks = 150
    stream_body = ChatSession(1000).body(chunks)
    huge_body = ChatSession(30_000_000).body()
    with start_workers(WORKERS, KV_TOKENS) as urls:
        async with start_router(OURS, urls, client) as router:
            alone = await post(client, router.url, "small", stream_body, chunks)
            stream = asyncio.create_task(post(client, router.url, "small", stream_body, chunks))
            await asyncio.sleep(0.5)
            huge = await post(client, router.url, "large", huge_body)
            if not huge.complete:
                raise RuntimeError("the large body was refused")
            beside = await stream
    print_row([OURS, f"{alone.longest_gap_s * 1000:.0f}", f"{beside.longest_gap_s * 1000:.0f}"])


PARTS = {"cpu": measure_cpu, "streams": measure_streams, "memory": measure_memory, "stall": measure_stall}


async def measure(options: argparse.Namespace) -> None:
    gc.disable()  # the client's own pauses would count as a router's
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
    async with aiohttp.ClientSession(connector=connector) as client:
        for part in options.part or PARTS:
            await PARTS[part](client, options)


def main() -> None:
    warnings.simplefilter("ignore", ResourceWarning)
    all_routers = [OURS, *PEERS]
    parser = argparse.ArgumentParser(prog="python -m bench.proxy", description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="only this measurement; repeat it")
    parser.add_argument("--rounds", type=int, default=5, help="the median of so many is shown")
    parser.add_argument("--routers", nargs="+", default=all_routers, choices=all_routers)
    run_async(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
