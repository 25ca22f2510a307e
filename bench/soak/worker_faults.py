"""Faults of the workers. A worker has one fault at a time, but several workers can have one at once."""

import asyncio
import random
from collections import Counter
from itertools import cycle

import aiohttp

from bench.soak.clients import ADAPTER, SoakClients
from bench.soak.router import call_admin, endpoint_of
from loadgen.fleet import SimulatedWorker
from tests.rig import until

REQUESTS_PER_FAULT = 100
FAULTS = "kill restart freeze sleep slow fail cut hold lose_transfers drain remove garble unload throttle".split()

REQUESTS_PER_SLICE_FAULT = 400
SLICE_FAULTS = "kill restart freeze sleep fail garble remove misrender".split()
"""These also strike at a moment when a worker is prefilling a slice."""
IN_MID_SLICE = ", in mid-slice"

LONG_FAULTS = ("freeze", "throttle")
LONG_FAULT_MAX_S = 6  # so that some freezes last longer than the router's hang_s
SHORT_FAULT_MAX_S = 0.6


class WorkerFaults:
    """Gives the victims a fault after every so many requests, and ends each fault again."""

    def __init__(
        self,
        client: aiohttp.ClientSession,
        clients: SoakClients,
        victims: list[SimulatedWorker],
        seed: int,
        counts: Counter[str],
    ) -> None:
        self._client = client
        self._clients = clients
        self._victims = victims
        self._rng = random.Random(seed)
        self._counts = counts
        self._locks = {worker: asyncio.Lock() for worker in victims}  # locked while the worker has a fault
        self._finished = False

    async def strike_at_random(self) -> None:
        clients = self._clients
        async with asyncio.TaskGroup() as tasks:
            for due in range(REQUESTS_PER_FAULT, clients.total, REQUESTS_PER_FAULT):
                await clients.wait_until_sent(due)
                worker = self._rng.choice(self._victims)
                fault = self._rng.choice(FAULTS)
                tasks.create_task(self._inflict(worker, fault, random.Random(self._rng.random()), count_as=fault))
            self._finished = True

    async def strike_slices(self) -> None:
        clients = self._clients
        due_counts = range(REQUESTS_PER_SLICE_FAULT, clients.total, REQUESTS_PER_SLICE_FAULT)
        for due, fault in zip(due_counts, cycle(SLICE_FAULTS)):
            await clients.wait_until_sent(due)
            await until(lambda: self._finished or self._slicing_worker(), None)
            worker = self._slicing_worker()
            if worker:
                await self._inflict(worker, fault, random.Random(due), count_as=fault + IN_MID_SLICE)

    def _slicing_worker(self) -> SimulatedWorker | None:
        """Return a victim that is prefilling a slice and has no fault, if there is one."""
        for worker in self._victims:
            if _has_a_slice(worker) and not self._locks[worker].locked():
                return worker
        return None

    async def _inflict(self, worker: SimulatedWorker, fault: str, rng: random.Random, count_as: str) -> None:
        async with self._locks[worker]:
            if self._finished:
                return
            self._counts[count_as] += 1
            max_s = LONG_FAULT_MAX_S if fault in LONG_FAULTS else SHORT_FAULT_MAX_S
            if fault in ("kill", "restart"):
                self._clients.worker_deaths += 1
            await self._begin(worker, fault, rng)
            await asyncio.sleep(rng.uniform(0.1, max_s))
            await self._end(worker, fault)
            await asyncio.sleep(0.3)  # so that the requests that were stuck here can move on

    async def _begin(self, worker: SimulatedWorker, fault: str, rng: random.Random) -> None:
        match fault:
            case "kill" | "freeze" | "sleep" | "slow" | "misrender":
                getattr(worker, fault)()
            case "hold" | "lose_transfers":
                getattr(worker, fault)(count=rng.randint(1, 4))
            case "throttle":
                worker.slow(factor=30)
            case "restart":
                await worker.restart()
            case "fail":
                worker.fail(status=rng.choice([429, 500, 503]), count=rng.randint(1, 12))
            case "garble":  # every request gets a status that makes no sense
                worker.fail(status=rng.choice([200, 302, 401, 404]), count=10**6)
            case "unload":
                worker.settings = worker.settings.changed(loras=())
            case "cut":
                worker.cut(count=rng.randint(1, 8), after_tokens=rng.randint(0, 4), cleanly=rng.random() < 0.5)
            case "drain":
                await call_admin(self._client, "POST", "drain", url=worker.url)
            case "remove":
                await call_admin(self._client, "DELETE", "workers", url=worker.url)

    async def _end(self, worker: SimulatedWorker, fault: str) -> None:
        if fault == "kill":
            await worker.restart()
        elif fault == "drain":
            await call_admin(self._client, "DELETE", "drain", url=worker.url)
        elif fault == "remove":
            role = "aggregator" if worker.index == 0 else "combined"
            await call_admin(self._client, "POST", "workers", **endpoint_of(worker), role=role)
        worker.settings = worker.settings.changed(loras=ADAPTER)
        worker.thaw()
        worker.wake()
        worker.slow(factor=1)
        worker.fail(count=0)


def _has_a_slice(worker: SimulatedWorker) -> bool:
    """Return whether the worker is prefilling a slice.

    A slice asks for one token, as a handoff's prefill does. But it has none of the client's fields, such as `store`.
    """
    all_options = [job.request.options for rank in worker.ranks for job in rank.jobs]
    return any(options.limit == 1 and options.ignore_eos and options.store is None for options in all_options)
