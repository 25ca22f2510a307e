"""A rig that remembers how each request ended, and what this suite asks of a conversation."""

import asyncio
from contextlib import asynccontextmanager
from itertools import pairwise

from tests.rig import rig, until

BLOCK = 512


@asynccontextmanager
async def watched(*sizes, **settings):
    """`rig.ended` lists each request's record with its job."""
    async with rig(*sizes, **settings) as made:
        made.ended = []
        made.on_ended(lambda record, job: made.ended.append((record, job)))
        yield made


def turns(rig, least_tokens=2000):
    """The records of all but short side calls, such as a title's."""
    return [record for record, job in rig.ended if job and job.request.tokens >= least_tokens]


def received(rig):
    """What reached the workers, but for prefill legs, in the order in which it ended."""
    seen = {(worker.url, one.headers["x-request-id"]): one for worker in rig.fleet.workers for one in worker.requests}
    return [seen[record.worker, record.request_id] for record, _ in rig.ended if record.worker]


def assert_stays_home(records, count):
    assert [record.outcome for record in records] == ["ok"] * count
    for before, turn in pairwise(records):
        assert (turn.worker, turn.reason, turn.prefill_worker) == (before.worker, "home", None)
        assert turn.cached_tokens >= before.prompt_tokens - BLOCK
        assert abs(turn.predicted_cached_tokens - turn.cached_tokens) <= 2 * BLOCK


@asynccontextmanager
async def first_token_after(rig, seconds, holding=b""):
    """The workers say nothing until that long after one gets a request with those bytes."""
    workers = rig.fleet.workers

    async def thaw():
        await until(lambda: any(holding in one.body for worker in workers for one in worker.requests), timeout=None)
        await asyncio.sleep(seconds)
        for worker in workers:
            worker.thaw()

    for worker in workers:
        worker.requests.clear()
        worker.freeze()
    task = asyncio.create_task(thaw())
    try:
        yield
    finally:
        task.cancel()
