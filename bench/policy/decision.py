"""What the scheduler itself costs: time for a request, and memory as requests add up."""

import itertools
import time
import tracemalloc
from collections.abc import Callable, Iterator
from statistics import median

from bench.policy.bench import PROFILE, Bench, print_table
from router.core.policies import POLICIES
from router.core.request import Request, Usage
from router.core.scheduler import Scheduler
from router.core.settings import SchedulerSettings
from router.core.worker import Observation

LONG_BLOCKS, SHARED_BLOCKS = 250, 16  # 128,000 tokens, behind a system prompt that every worker holds
REQUESTS = 1_000


def decision(_: Bench) -> None:
    cases = {"128k tokens, later turn": _later_turns, "128k tokens, cold": _cold_prompts, "1 KB chat": _chats}
    rows = [[name, *(cell for size in (8, 64) for cell in _time(size, case))] for name, case in cases.items()]
    header = ["Prompt", "Decision, 8 workers", "Whole request, 8", "Decision, 64", "Whole request, 64"]
    print_table("The scheduler's median time", header, rows)

    tracemalloc.start()
    scheduler, requests, sizes = _scheduler(8), _cold_prompts(8), []
    for number in range(1, 5 * REQUESTS + 1):
        _serve(scheduler, next(requests), 60.0 * number)
        if number in (REQUESTS, 5 * REQUESTS):
            sizes.append([f"{number:,}", f"{tracemalloc.get_traced_memory()[0] / 2**20:.2f} MiB"])
    tracemalloc.stop()
    print_table("The scheduler's memory on 8 workers", ["Distinct 128k prompts served", "Memory"], sizes)


def _time(workers: int, case: Callable[[int], Iterator[Request]]) -> list[str]:
    scheduler, requests = _scheduler(workers), itertools.islice(case(workers), 2 * REQUESTS)
    spent = [_serve(scheduler, request, 0.05 * number) for number, request in enumerate(requests)][REQUESTS:]
    return [f"{median(column) * 1e6:.0f} µs" for column in zip(*spent, strict=True)]


def _serve(scheduler: Scheduler, request: Request, now: float) -> tuple[float, float]:
    began = time.perf_counter()
    job = scheduler.arrive(request, now)
    decided = time.perf_counter()
    assert job.plan
    scheduler.first_token(job, now + 0.01)
    scheduler.finish(job, now + 0.02, Usage(request.tokens, 2, job.predicted_cached))
    return decided - began, time.perf_counter() - began


def _scheduler(workers: int) -> Scheduler:
    scheduler = Scheduler(SchedulerSettings(max_wait_s=0), PROFILE, POLICIES["aggregate"])
    for number in range(workers):
        worker = scheduler.add_worker(f"worker-{number}", aggregator=number < workers // 8)
        scheduler.observed(worker, Observation(frozenset(["model"])))
        scheduler.set_up(worker, True)
    return scheduler


def _long(session: int, blocks: int) -> Request:
    hashes = [*range(SHARED_BLOCKS), *range(session << 20, (session << 20) + blocks - SHARED_BLOCKS)]
    return Request("model", hashes, blocks * 512 + 100, blocks + 0.2, session_name=str(session))


def _later_turns(workers: int) -> Iterator[Request]:
    """Each turn replaces its session's last two blocks, so that the prompt keeps its length."""
    for number in itertools.count():
        request = _long(1 + number % workers, LONG_BLOCKS)
        request.blocks = [*request.blocks[:-2], -2 * number - 1, -2 * number - 2]
        yield request


def _cold_prompts(_: int) -> Iterator[Request]:
    return (_long(session, LONG_BLOCKS) for session in itertools.count(1))


def _chats(_: int) -> Iterator[Request]:
    return (Request("model", [], 250, 0.5, opening=True) for _ in itertools.count())
