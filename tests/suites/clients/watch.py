"""A rig that remembers how each request ended, and what this suite asks of a conversation."""

import asyncio
import json
from contextlib import asynccontextmanager
from itertools import pairwise

from loadgen.fleet import expected_reply
from tests.rig import rig, until

BLOCK = 512


@asynccontextmanager
async def watched(*sizes, **settings):
    """Yield a rig whose `ended` lists each request's record with its job."""
    async with rig(*sizes, **settings) as r:
        r.ended = []
        r.on_ended(lambda record, job: r.ended.append((record, job)))
        yield r


def turns(rig, least_tokens=2000):
    """Return the records of all but short side calls, such as a title's."""
    return [record for record, job in rig.ended if job and job.request.tokens >= least_tokens]


def received(rig):
    """Return the requests that reached the workers, without prefill legs, in the order in which they ended."""
    seen = {
        (worker.url, request.headers["x-request-id"]): request
        for worker in rig.fleet.workers
        for request in worker.requests
    }
    return [seen[record.worker, record.request_id] for record, _ in rig.ended if record.worker]


def last_reply(rig):
    """Return the text that the agent's last turn was answered with. A side call has no tools."""
    last = next(request for request in reversed(received(rig)) if b'"tools"' in request.body)
    return expected_reply(last.path.partition("?")[0], json.loads(last.body))


def assert_stays_home(records, count):
    assert [record.outcome for record in records] == ["ok"] * count
    for before, turn in pairwise(records):
        assert turn.worker == before.worker
        assert turn.reason == "home"
        assert turn.prefill_worker is None
        assert turn.cached_tokens >= before.prompt_tokens - BLOCK
        assert abs(turn.predicted_cached_tokens - turn.cached_tokens) <= 2 * BLOCK


@asynccontextmanager
async def first_token_after(rig, seconds, holding=b""):
    """Keep the workers silent until that long after one of them gets a request with those bytes."""
    workers = rig.fleet.workers

    async def thaw():
        await until(
            lambda: any(holding in request.body for worker in workers for request in worker.requests), timeout=None
        )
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
