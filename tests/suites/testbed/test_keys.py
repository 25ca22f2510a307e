"""What keeps API keys apart inside a real vLLM: cache salts, request ids and priorities."""

import asyncio

import pytest

from tests.conversations import new_text
from tests.rig import PATHS
from tests.suites.testbed.support import (
    KEYS,
    as_key,
    assert_hit,
    assert_miss,
    request,
    send_directly,
    served,
    slots_taken,
    until_requests,
)


@pytest.mark.parametrize("kv_events", [False, True], ids=["estimated", "kv-events"])
@pytest.mark.parametrize("dialect", PATHS)
async def test_a_key_gets_nothing_from_another_keys_cache(router, dialect, kv_events):
    async with router(servers=1, api_keys=KEYS, kv_events=kv_events) as r:
        document = request(dialect, new_text(3_000))
        first = await served(r, dialect, document, "one", as_key("a"))
        assert_miss(await served(r, dialect, document, "one", as_key("b")))
        for name in "ab":
            assert_hit(await served(r, dialect, document, "one", as_key(name)), first)


@pytest.mark.parametrize("keys", [[], KEYS], ids=["no keys", "keys"])
@pytest.mark.parametrize("dialect", PATHS)
async def test_a_clients_own_salt_divides_its_cache(router, dialect, keys):
    async with router(servers=1, api_keys=keys) as r:
        document = request(dialect, new_text(3_000))
        first = await served(r, dialect, document | {"cache_salt": "red"}, headers=as_key("a"))
        assert_miss(await served(r, dialect, document | {"cache_salt": "blue"}, headers=as_key("a")))
        assert_miss(await served(r, dialect, document, headers=as_key("a")))
        assert_hit(await served(r, dialect, document | {"cache_salt": "red"}, headers=as_key("a")), first)


@pytest.mark.parametrize("dialect", PATHS)
async def test_a_client_cannot_choose_the_id_that_the_engine_uses(router, fleet, dialect):
    async with router(servers=1, api_keys=KEYS) as r:
        document = request(dialect, "hi", request_id="chosen")
        chosen = {"x-request-id": "chosen"}
        async with r.client.post(fleet.urls[0] + PATHS[dialect], json=document, headers=chosen) as direct:
            assert "chosen" in (await direct.json())["id"]
        answer = await r.ask(dialect, document, headers=as_key("a") | chosen)
        assert "chosen" not in answer.json["id"]
        assert answer.headers["x-request-id"] == "chosen"


async def overtakes(r, url, send_first, send_second):
    """Queues two requests in a full server, frees one slot, and returns whether the second is served first."""
    async with slots_taken(r, url) as running:
        first = asyncio.create_task(send_first())
        await until_requests(url, "waiting", 1)
        second = asyncio.create_task(send_second())
        await until_requests(url, "waiting", 2)
        running[0].cancel()
        done, _ = await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(first, second)
    return done == {second}


@pytest.mark.parametrize("dialect", PATHS)
async def test_an_interactive_request_overtakes_batch_work_in_the_engine(router, fleet, dialect):
    keys = [KEYS[0], KEYS[1] | {"priority": "batch"}]
    async with router(servers=1, api_keys=keys, policy="sticky") as r:
        document = request(dialect, "hi", tokens=30)
        assert await overtakes(
            r,
            fleet.urls[0],
            lambda: r.ask(dialect, document, headers=as_key("b")),
            lambda: r.ask(dialect, document, headers=as_key("a")),
        )


async def test_a_clients_priority_moves_it_up_only_without_the_router(router, fleet):
    url = fleet.urls[0]
    async with router(servers=1, api_keys=KEYS, policy="sticky") as r:
        plain = request("chat", "hi", tokens=30)
        urgent = plain | {"priority": -100}

        def send_plain():
            return r.ask("chat", plain, headers=as_key("a"))

        assert await overtakes(r, url, send_plain, lambda: send_directly(r, url, urgent))
        assert not await overtakes(r, url, send_plain, lambda: r.ask("chat", urgent, headers=as_key("b")))
        by_header = as_key("b") | {"x-vllm-priority": "-100"}
        assert not await overtakes(r, url, send_plain, lambda: r.ask("chat", plain, headers=by_header))
