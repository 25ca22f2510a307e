"""A rig that remembers how each request ended, and what this suite asks of a conversation."""

import asyncio
import json
from contextlib import asynccontextmanager

from tests.rig import rig, until

BLOCK = 512


@asynccontextmanager
async def watched(*sizes, **settings):
    """`rig.ended` lists each request's record with its job."""
    async with rig(*sizes, **settings) as made:
        made.ended = []
        made.services.on_ended.append(lambda record, job: made.ended.append((record, job)))
        yield made


def turns(rig, least_tokens=2000):
    """The records of all but short side calls, such as a title's."""
    return [record for record, job in rig.ended if job and job.request.tokens >= least_tokens]


def received(rig):
    """The headers and body of everything that reached a worker."""
    return [(seen.headers, json.loads(seen.body)) for worker in rig.fleet.workers for seen in worker.requests]


def assert_stays_home(records, count):
    assert [record.outcome for record in records] == ["ok"] * count
    for before, turn in zip(records, records[1:], strict=False):
        assert (turn.worker, turn.reason, turn.prefill_worker) == (before.worker, "home", None)
        assert turn.cached_tokens >= before.prompt_tokens - BLOCK
        assert abs(turn.predicted_cached_tokens - turn.cached_tokens) <= 2 * BLOCK


@asynccontextmanager
async def first_token_after(rig, seconds):
    """The workers say nothing for that long after the first request reaches one."""

    async def thaw():
        await until(lambda: any(worker.active for worker in rig.fleet.workers), timeout=None)
        await asyncio.sleep(seconds)
        for worker in rig.fleet.workers:
            worker.thaw()

    for worker in rig.fleet.workers:
        worker.freeze()
    task = asyncio.create_task(thaw())
    try:
        yield
    finally:
        task.cancel()
