"""Runs the soak, checks that the router has leaked nothing, and prints the result."""

import asyncio
import tempfile
import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Annotated, NamedTuple

import aiohttp
import typer

from bench.scrape import scrape
from bench.soak.clients import ADAPTER, CLIENT_COUNT, SoakClients
from bench.soak.router import FLEET_SPEED, WORKERS, RouterUnderTest, start_router
from bench.soak.router_faults import strike_router
from bench.soak.worker_faults import IN_MID_SLICE, WorkerFaults
from bench.tables import print_table
from loadgen.fleet import SimulatedFleet
from router.console import JsonFlag, print_json, run_async, run_cli, stderr
from router.profiles import load_profile

LEASE_S = 10
PREFILL_PAIR_S = 3e-8
"""On the wall clock. It makes the longest prompts take several slices, and leaves the others quick."""
POLICIES = ("aggregate", "aggregate", "threshold")
"""They take turns. On so busy a fleet the default policy hands off little, and `threshold` never slices."""
REQUESTS_PER_POLICY = 1000

READINGS = 10  # of memory and open files, while requests are sent
WARM_READING = 4
"""The reading that memory growth is measured from.

It must come after the router's history and timeline have filled, which takes about 21,000 requests.
A much shorter soak than the default therefore fails on memory.
"""
MAX_MEMORY_GROWTH = 1.05  # from the warm reading to the last
LONGEST_EJECTION_S = 310
ZERO_AT_REST = (
    "open_requests",
    "held_bytes",
    "unread_bytes",
    "queued_requests",
    "worker_active_requests",
    "worker_prefill_backlog_tokens",
)
SHOWN_COUNTERS = ("retries_total ", "handoffs_total ", "transfers_total ", "worker_outages_total ", "slices_total ")
SHOWN_VIOLATIONS = 20

cli = typer.Typer(add_completion=False)


class ResourceUse(NamedTuple):
    requests: int
    rss_mib: float
    open_files: int


@dataclass
class SoakResult:
    seed: int
    outcomes: dict[str, int] = field(default_factory=dict)
    faults: dict[str, int] = field(default_factory=dict)
    router_counts: dict[str, int] = field(default_factory=dict)
    readings: list[ResourceUse] = field(default_factory=list)
    """The first and the last are of an idle router."""
    violations: list[str] = field(default_factory=list)
    wall_s: float = 0
    router_cpu_s: float = 0


async def run_soak(requests: int, seed: int, handoff: str, folder: Path) -> SoakResult:
    result = SoakResult(seed)
    began_s = time.monotonic()
    async with _make_fleet(handoff) as fleet, start_router(fleet, folder, result.violations) as router:
        result.readings.append(_resource_use(router, requests=0))
        await _send_with_faults(requests, fleet, router, result)
        result.wall_s = round(time.monotonic() - began_s)
        cpu_times = router.process.cpu_times()
        result.router_cpu_s = round(cpu_times.user + cpu_times.system)

        await _wait_until_at_rest(fleet, router)
        result.readings.append(_resource_use(router, requests))  # before the scrape opens a connection
        async with aiohttp.ClientSession() as client:
            metrics = await scrape(client, router.url)
        result.router_counts = {name: int(count) for name, count in metrics.items() if name.startswith(SHOWN_COUNTERS)}
        claims = _claims_at_rest(fleet, metrics, result)
        result.violations += [f"not true at rest: {claim}" for claim, holds in claims.items() if not holds]
    return result


def _make_fleet(handoff: str) -> SimulatedFleet:
    return SimulatedFleet(
        WORKERS,
        speed=FLEET_SPEED,
        profile=load_profile().model_copy(update={"prefill_pair_s": PREFILL_PAIR_S * FLEET_SPEED}),
        handoff=handoff,
        lease_s=LEASE_S * FLEET_SPEED,
        loras=ADAPTER,
        overrides={1: {"load_failure": "fail"}},  # the other workers recompute KV that they cannot load
    )


async def _send_with_faults(requests: int, fleet: SimulatedFleet, router: RouterUnderTest, result: SoakResult) -> None:
    """Send all the requests while faults strike, and note in `result` what happened."""
    *victims, spared = fleet.workers
    fault_counts: Counter[str] = Counter()
    async with aiohttp.ClientSession(router.url) as client, asyncio.TaskGroup() as tasks:
        clients = SoakClients(client, requests, result.seed, spared.url)
        for _ in range(CLIENT_COUNT):
            tasks.create_task(clients.run_one())
        worker_faults = WorkerFaults(client, clients, victims, result.seed, fault_counts)
        tasks.create_task(worker_faults.strike_at_random())
        tasks.create_task(worker_faults.strike_slices())
        tasks.create_task(_change_policies(router, client, clients))
        tasks.create_task(strike_router(router, client, clients, fault_counts))

        for reading in range(1, READINGS + 1):
            await clients.wait_until_sent(requests * reading // READINGS)
            result.readings.append(_resource_use(router, clients.sent))
            stderr.print(f"{clients.sent:,} requests, {len(clients.violations)} violations")
    result.outcomes = dict(clients.outcomes)
    result.faults = dict(fault_counts)
    result.violations += clients.violations


async def _change_policies(router: RouterUnderTest, client: aiohttp.ClientSession, clients: SoakClients) -> None:
    for due, policy in zip(range(0, clients.total, REQUESTS_PER_POLICY), cycle(POLICIES)):
        await clients.wait_until_sent(due)
        await router.set_policy(client, policy)


def _resource_use(router: RouterUnderTest, requests: int) -> ResourceUse:
    rss_mib = round(router.process.memory_info().rss / 2**20, 1)
    return ResourceUse(requests, rss_mib, router.process.num_fds())


async def _wait_until_at_rest(fleet: SimulatedFleet, router: RouterUnderTest) -> None:
    """Wait until the router uses every worker again, idle connections have closed and unclaimed leases have ended."""
    async with aiohttp.ClientSession() as client:
        for _ in range(LONGEST_EJECTION_S):
            metrics = await scrape(client, router.url)
            if metrics["worker_up"] == len(fleet.workers):
                break
            await asyncio.sleep(1)
    await asyncio.sleep(LEASE_S)


def _claims_at_rest(fleet: SimulatedFleet, metrics: dict[str, float], result: SoakResult) -> dict[str, bool]:
    """Return whether each thing holds that must hold at the end. Some only show that the soak tested enough."""
    first = result.readings[0]
    warm = result.readings[WARM_READING]
    last = result.readings[-1]
    claims = {f"router_{name} is zero": metrics.get(name) == 0 for name in ZERO_AT_REST}
    return claims | {
        "every worker is back": metrics["worker_up"] == len(fleet.workers),
        "prefills were sliced": metrics.get("slices_total done", 0) > 0,
        "prompts were handed off": metrics.get("handoffs_total completed", 0) > 0,
        "faults struck in mid-slice": any(name.endswith(IN_MID_SLICE) for name in result.faults),
        "the engines are idle": not any(worker.active or worker.pinned for worker in fleet.workers),
        "open files are flat": last.open_files <= first.open_files + len(fleet.workers),
        "memory is flat": last.rss_mib <= warm.rss_mib * MAX_MEMORY_GROWTH,
    }


def print_result(result: SoakResult) -> None:
    for title, counts in ("Requests", result.outcomes), ("Faults", result.faults), ("Router", result.router_counts):
        print_table(title, ["", "Count"], [[name, f"{count:,}"] for name, count in sorted(counts.items())])
    rows = [[f"{figure:,}" for figure in reading] for reading in result.readings]
    print_table("The router's use, first and last at rest", ["Requests sent", "RSS, MiB", "Open files"], rows)
    print("", *result.violations[:SHOWN_VIOLATIONS], sep="\n")
    print(
        f"{len(result.violations)} violations with seed {result.seed}, on the simulated fleet, in {result.wall_s} s"
        f" ({result.router_cpu_s} s of router CPU)."
    )


@cli.command()
def soak(
    requests: Annotated[int, typer.Option(min=5000)] = 60_000,
    seed: int = 1,
    handoff: Annotated[str, typer.Option(metavar="nixl|mooncake|store")] = "nixl",
    out: Annotated[Path | None, typer.Option(help="Keep the router's config and logs in this folder.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Send requests through a router while its workers fail, and check every reply."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        result = run_async(run_soak(requests, seed, handoff, folder))
    if as_json:
        print_json(asdict(result))
    else:
        print_result(result)
    raise typer.Exit(1 if result.violations else 0)


if __name__ == "__main__":
    run_cli(cli)
