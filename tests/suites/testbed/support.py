"""What the testbed's tests share. They share the servers too, so each sends prompts that no other has."""

import asyncio
from contextlib import asynccontextmanager

from bench.testbed import fleet
from tests.rig import PATHS, body, until
from tests.suites.engines.processes import metric

PROFILE = fleet.PROFILE.model_copy(update={"kv_tokens": 24_000, "host_kv_tokens": 400_000, "context": 20_000})
"""Small enough that a few prompts fill a GPU."""
SLOTS = 4
"""The most requests that a server runs at once."""
TEMPLATE_TOKENS = 32
"""The most that unrelated prompts share, or that a turn loses at the end of the one before it."""
PREDICTION_ERROR = 600
"""One block of the router's index, and the error of its token estimate."""
KEYS = [{"name": "a", "key": "key-a"}, {"name": "b", "key": "key-b"}]


def request(dialect, *turns, tokens=4, **fields):
    """A body that asks for `tokens`. A reply here never stops by itself."""
    limit = "max_output_tokens" if dialect == "responses" else "max_tokens"
    return body(dialect, *turns, model=fleet.MODEL, **{limit: tokens}, **fields)


def as_key(name):
    return {"authorization": f"Bearer key-{name}"}


async def served(r, dialect, document, session=None, headers=None):
    """Sends a request that must succeed, and returns the router's record of it."""
    before = len(r.records)
    answer = await r.ask(dialect, document, session, headers)
    assert answer.status == 200, answer.data
    await until(lambda: len(r.records) > before)
    return r.records[-1]


async def send_directly(r, url, document, dialect="chat"):
    """Sends a request past the router, and returns the reply's JSON."""
    async with r.client.post(url + PATHS[dialect], json=document) as reply:
        assert reply.status == 200, await reply.text()
        return await reply.json()


async def until_requests(url, state, count):
    """Waits until a server has this many requests `running` or `waiting`."""
    async with asyncio.timeout(60):
        while await metric(url, f"vllm:num_requests_{state}") != count:
            await asyncio.sleep(0.1)


@asynccontextmanager
async def slots_taken(r, url):
    """Fills a server with long replies, so that other requests wait in it. Gives their tasks, to cancel."""
    endless = request("chat", "hi", tokens=5_000)
    tasks = [asyncio.create_task(send_directly(r, url, endless)) for _ in range(SLOTS)]
    try:
        await until_requests(url, "running", SLOTS)
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await until_requests(url, "running", 0)


def assert_hit(record, earlier):
    """The engine had the earlier prompt cached, and the router expected that."""
    assert record.cached_tokens >= earlier.prompt_tokens - TEMPLATE_TOKENS
    assert abs(record.predicted_cached_tokens - record.cached_tokens) <= PREDICTION_ERROR


def assert_miss(record):
    """The engine had nothing of the prompt cached, and the router expected that."""
    assert record.cached_tokens <= TEMPLATE_TOKENS
    assert record.predicted_cached_tokens <= TEMPLATE_TOKENS
