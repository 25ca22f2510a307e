"""Replies that vLLM aborts, and clients that leave."""

import asyncio

import pytest

from tests.conversations import new_text
from tests.rig import PATHS, Answer
from tests.suites.testbed.support import request, served, slots_taken, until_requests

REPLY_TOKENS = 400
SHOWS_A_LATE_ABORT = [dialect for dialect in PATHS if dialect != "responses"]


async def abort_all(r, url):
    async with r.client.post(f"{url}/abort_requests", json={}) as reply:
        assert (await reply.json())["aborted"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("dialect", PATHS)
async def test_a_request_that_is_aborted_in_the_engines_queue_is_retried(router, dialect, stream):
    async with router(policy="sticky") as r:
        text = new_text(100)
        home = (await served(r, dialect, request(dialect, text), "one")).worker
        async with slots_taken(r, home):
            asking = r.begin(dialect, request(dialect, text, "Yes.", "Go on.", tokens=8, stream=stream), "one")
            await until_requests(home, "waiting", 1)
            await abort_all(r, home)
            answer = await asking
        assert answer.text == " the" * 8
        assert answer.reason == "retry"


@pytest.mark.parametrize("dialect", SHOWS_A_LATE_ABORT)
async def test_a_reply_that_is_aborted_before_the_client_has_any_of_it_is_retried(router, dialect):
    async with router(policy="sticky") as r:
        text = new_text(100)
        home = (await served(r, dialect, request(dialect, text), "one")).worker
        asking = r.begin(dialect, request(dialect, text, "Yes.", "Go on.", tokens=REPLY_TOKENS), "one")
        await until_requests(home, "running", 1)
        await abort_all(r, home)
        answer = await asking
        assert answer.text == " the" * REPLY_TOKENS
        assert answer.reason == "retry"


@pytest.mark.parametrize("dialect", SHOWS_A_LATE_ABORT)
async def test_a_stream_that_is_aborted_ends_with_an_error(router, dialect):
    async with router() as r, r.open(dialect, request(dialect, "hi", tokens=5_000, stream=True)) as reply:
        begun = await reply.content.readuntil(b" the")
        await abort_all(r, reply.headers["x-router-worker"])
        answer = Answer(reply.status, reply.headers, begun + await reply.content.read())
        assert "aborted" in answer.error["message"]


async def test_vllm_reports_a_late_abort_of_a_response_as_an_ordinary_end(router, fleet):
    """So the router cannot retry it. When this fails, vLLM has changed, and docs/failures.md is out of date."""
    async with router(servers=1) as r:
        asking = r.begin("responses", request("responses", "hi", tokens=5_000))
        await until_requests(fleet.urls[0], "running", 1)
        await asyncio.sleep(0.5)
        await abort_all(r, fleet.urls[0])
        reply = (await asking).json
        assert reply["status"] == "completed"
        assert 0 < reply["usage"]["output_tokens"] < 5_000


@pytest.mark.parametrize("dialect", PATHS)
async def test_a_client_that_leaves_ends_its_request_in_the_engine(router, fleet, dialect):
    async with router(servers=1) as r:
        asking = r.begin(dialect, request(dialect, "hi", tokens=19_000, stream=True))
        await until_requests(fleet.urls[0], "running", 1)
        asking.cancel()
        await until_requests(fleet.urls[0], "running", 0)
