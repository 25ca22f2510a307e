"""The testbed itself: its GPUs work for as long as the profile says, and survive a preemption."""

import asyncio

import pytest

from tests.conversations import new_text
from tests.suites.engines.processes import metric
from tests.suites.testbed.support import PROFILE, request, send_directly

PACE_DELAY_S = 1.1  # a server reports its pace at most once a second, and only after a step


async def busy_s(r, fleet):
    for url in fleet.urls:
        await asyncio.sleep(PACE_DELAY_S)
        await send_directly(r, url, request("chat", "hi", tokens=1))
    return fleet.pace().busy_s


async def test_a_request_keeps_the_gpu_busy_for_the_profiles_time(router, fleet):
    async with router() as r:
        before_s = await busy_s(r, fleet)
        await send_directly(r, fleet.urls[0], request("completions", new_text(15_000), tokens=200), "completions")
        expected_s = PROFILE.prefill_s(15_000) + 199 * PROFILE.step_s(1, 15_100)
        assert await busy_s(r, fleet) - before_s == pytest.approx(expected_s, rel=0.02)


async def test_replies_that_outgrow_the_gpu_are_preempted_and_still_end_whole(router, fleet):
    url = fleet.urls[0]
    async with router() as r:
        before = await metric(url, "vllm:num_preemptions_total")
        documents = [request("chat", new_text(PROFILE.kv_tokens // 2 - 300), tokens=500) for _ in range(2)]
        replies = await asyncio.gather(*(send_directly(r, url, document) for document in documents))
        assert [reply["usage"]["completion_tokens"] for reply in replies] == [500, 500]
        assert await metric(url, "vllm:num_preemptions_total") > before
