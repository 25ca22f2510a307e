"""Each cause of a cache miss against a real vLLM. test_strict_server.py has the last two."""

import pytest

from bench.testbed.fleet import MODEL
from tests.conversations import CHANGES, Conversation, assert_change_is_named, fill_the_gpu
from tests.rig import until


@pytest.mark.parametrize("dialect", ["messages", "chat", "responses"])
async def test_a_change_is_named_with_its_place(router, dialect):
    async with router() as r:
        for change, cause, message in CHANGES:
            await assert_change_is_named(Conversation(r, MODEL, dialect, change.__name__), change, cause, message)


async def test_a_template_that_prints_something_new_at_the_start_is_blamed(router):
    async with router() as r:
        conversation = Conversation(r, MODEL, chat_template_kwargs={"count_messages": True})
        records = [await conversation.turn(tokens) for tokens in (3000, 100, 100, 100)]
        assert [record.miss_cause for record in records] == [None, "unknown", "template", "template"]


async def test_an_option_that_the_template_prints_is_the_clients_change(router):
    async with router() as r:
        conversation = Conversation(r, MODEL)
        await conversation.begin()
        await until(lambda: r.router.registry.backends[r.records[-1].worker].metrics.hit_tokens)
        conversation.fields["chat_template_kwargs"] = {"count_messages": True}
        assert (await conversation.turn()).miss_cause == "options_changed"


async def test_a_session_that_leaves_its_home_has_moved(router):
    async with router() as r:
        conversation = Conversation(r, MODEL)
        before = await conversation.begin()
        r.router.scheduler.set_draining(r.router.registry.backends[before.worker].worker, True)
        record = await conversation.turn()
        assert record.worker != before.worker
        assert record.miss_cause == "moved"
        assert record.lost_tokens == before.prompt_tokens - record.cached_tokens


async def test_a_session_in_host_memory_has_not_missed(router):
    async with router(servers=1) as r:
        conversation = Conversation(r, MODEL)
        await conversation.begin()
        await fill_the_gpu(r, MODEL)
        assert (await conversation.turn()).miss_cause is None


async def test_a_template_that_takes_late_system_messages_gets_them_as_they_are(router):
    async with router() as r:
        for backend in r.router.registry.backends.values():
            assert backend.flags.known
            assert not backend.flags.moves_late_system
