"""Affinity and the router's predictions, against what vLLM's caches really hold."""

import asyncio

import pytest

from tests.conversations import new_text
from tests.rig import PATHS, until
from tests.suites.engines.processes import metric
from tests.suites.testbed.support import (
    PROFILE,
    assert_hit,
    assert_miss,
    request,
    send_directly,
    served,
)

with_and_without_events = pytest.mark.parametrize("kv_events", [False, True], ids=["estimated", "kv-events"])


async def tokens_from_host(url):
    return await metric(url, "vllm:prompt_tokens_cached_by_source_total", source="host")


@with_and_without_events
@pytest.mark.parametrize("dialect", PATHS)
async def test_later_turns_stay_home_and_hit_as_predicted(router, dialect, kv_events):
    async with router(kv_events=kv_events) as r:
        turns = [new_text(3_000)]
        earlier = await served(r, dialect, request(dialect, *turns, stream=True), "one")
        assert_miss(earlier)
        for _ in range(3):
            turns += [new_text(50), new_text(1_000)]
            record = await served(r, dialect, request(dialect, *turns, stream=True), "one")
            assert record.worker == earlier.worker
            assert record.reason == "home"
            assert_hit(record, earlier)
            earlier = record


@pytest.mark.parametrize("named", [True, False], ids=["named", "known by their prompts"])
async def test_sessions_at_once_use_both_servers_and_each_keeps_its_own(router, named):
    async def converse(r, name):
        turns = [new_text(3_000)]
        workers = set()
        for _ in range(3):
            answer = await r.ask("chat", request("chat", *turns, tokens=50, stream=True), name if named else None)
            workers.add(answer.worker)
            turns += [answer.text, new_text(300)]
        return workers

    async with router() as r:
        homes = await asyncio.gather(*(converse(r, name) for name in "abcd"))
        assert [len(workers) for workers in homes] == [1, 1, 1, 1]
        assert len(set.union(*homes)) == 2


@with_and_without_events
async def test_a_session_pushed_off_the_gpu_is_reloaded_from_host_memory(router, fleet, kv_events):
    async with router(servers=1, kv_events=kv_events) as r:
        turns = [new_text(6_000)]
        first = await served(r, "chat", request("chat", *turns), "one")
        for _ in range(PROFILE.kv_tokens // 6_000 + 1):
            await served(r, "chat", request("chat", new_text(6_000)))

        before = await tokens_from_host(fleet.urls[0])
        second = await served(r, "chat", request("chat", *turns, "Yes.", "Go on."), "one")
        assert_hit(second, first)
        assert await tokens_from_host(fleet.urls[0]) - before >= 5_900


async def test_kv_events_tell_the_router_of_a_cache_reset(router, fleet):
    async with router(servers=1, kv_events=True) as r:
        turns = [new_text(3_000)]
        await served(r, "chat", request("chat", *turns), "one")
        await until(lambda: r.count("kv_events_total", kind="stored"))
        drops = r.count("kv_index_drops_total", cause="reset")

        reset = False
        while not reset:  # it fails while a copy to host memory is under way
            async with r.client.post(f"{fleet.urls[0]}/reset_prefix_cache?reset_external=true") as reply:
                reset = (await reply.json())["success"]
        await send_directly(r, fleet.urls[0], request("chat", "hi"))  # an idle vLLM publishes nothing
        await until(lambda: r.count("kv_index_drops_total", cause="reset") > drops)

        assert_miss(await served(r, "chat", request("chat", *turns, "Yes.", "Go on."), "one"))
