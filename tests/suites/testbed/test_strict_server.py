"""A real vLLM that has no host memory, and whose template makes it move late system messages to the front."""

import pytest

from bench.testbed.fleet import MODEL
from tests import client_shapes
from tests.conversations import Conversation, fill_the_gpu
from tests.rig import until
from tests.suites.engines.processes import metric
from tests.suites.testbed.support import PROFILE, TEMPLATE_TOKENS, request, send_directly, served

pytestmark = pytest.mark.parametrize(
    "fleet",
    [(1, PROFILE.model_copy(update={"host_kv_tokens": 0}), "system-first.jinja")],
    indirect=True,
    ids=["strict"],
)


async def test_late_system_messages_lose_the_cache_without_the_router_and_keep_it_through_it(router, fleet):
    async with router(servers=1) as r:
        conversation = Conversation(r, MODEL, stream=False)
        earlier = await conversation.turn(6000, reminder=True)
        for _ in range(3):
            record = await conversation.turn(reminder=True)
            assert record.cached_tokens >= earlier.prompt_tokens - TEMPLATE_TOKENS
            earlier = record

        await send_directly(r, fleet.urls[0], conversation.body(), "messages")
        conversation.messages.append({"role": "system", "content": "One more."})
        usage = (await send_directly(r, fleet.urls[0], conversation.body(), "messages"))["usage"]
        assert usage["cache_read_input_tokens"] < 2000


async def test_claude_codes_own_requests_keep_the_cache(router):
    async with router(servers=1, model_aliases={"Qwen/*": MODEL}) as r:
        earlier = None
        for sent in client_shapes.load("../../suites/testbed/claude-code"):
            record = await served(r, sent["path"], sent["body"] | {"max_tokens": 16}, headers=sent["headers"])
            assert record.miss_cause is None
            if "x-claude-code-agent-id" not in sent["headers"]:
                assert not earlier or record.cached_tokens >= earlier.prompt_tokens - TEMPLATE_TOKENS
                earlier = record


async def test_slices_hold_the_same_prompt_as_a_request_with_late_system_messages(router, fleet):
    async def computed_tokens():
        return await metric(fleet.urls[0], "vllm:prompt_tokens_by_source_total", source="local_compute")

    async with router(servers=1, slice_s=0.15, warmup_s=0) as r:
        await served(r, "chat", request("chat", "hi"), "neighbour")
        before = await computed_tokens()
        record = await Conversation(r, MODEL).turn(10_000, reminder=True)
        assert record.slices > 1
        assert await computed_tokens() - before <= record.prompt_tokens + TEMPLATE_TOKENS


async def test_an_eviction_is_named(router):
    async with router(servers=1) as r:
        conversation = Conversation(r, MODEL)
        await conversation.begin()
        await fill_the_gpu(r, MODEL)
        record = await conversation.turn()
        assert record.cached_tokens <= TEMPLATE_TOKENS
        assert record.miss_cause == "evicted"


@pytest.mark.timeout(900)
async def test_a_restart_is_named(router, restart):
    async with router(servers=1) as r:
        (backend,) = r.router.registry.backends.values()
        conversation = Conversation(r, MODEL)
        await conversation.begin()
        restart()
        await until(lambda: backend.cache_lost_at > 0)
        await r.all_up()
        assert (await conversation.turn()).miss_cause == "restarted"
        assert (await conversation.turn()).miss_cause is None
