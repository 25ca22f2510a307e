"""Why a later turn missed its cache: each cause, and the turns that must get none."""

import asyncio
import gc
from contextlib import asynccontextmanager
from copy import copy, deepcopy

import pytest

from loadgen.fleet import DEFAULT_MODEL
from router.profiles import load_profile
from router.protocols.outline import MAX_PARTS
from router.proxy.misses import changes
from tests import client_shapes
from tests.conversations import (
    CHANGES,
    Conversation,
    assert_change_is_named,
    date_the_system_prompt,
    fill_the_gpu,
    new_text,
)
from tests.rig import ADMIN_KEY, body, rig, until
from tests.router.proxy.keys import as_key, key, records_of
from tests.router.proxy.sliced import served, slicing

SMALL = load_profile().model_copy(update={"kv_tokens": 24_000, "host_kv_tokens": 0, "context": 20_000})
WITH_HOST_MEMORY = SMALL.model_copy(update={"host_kv_tokens": 400_000})


@asynccontextmanager
async def watched(workers=1, aggregators=0, fleet=None, **config):
    async with rig(workers, aggregators, fleet, admin_key=ADMIN_KEY, **config) as r:
        r.records = records_of(r)
        yield r


def talk(r, dialect="messages", session="one", **options):
    return Conversation(r, DEFAULT_MODEL, dialect, session, **options)


def fork(conversation):
    """Return a conversation with the same session id and, so far, the same prompt."""
    other = copy(conversation)
    other.messages = deepcopy(conversation.messages)
    return other


def causes(r):
    return [record.miss_cause for record in r.records if record.miss_cause]


# The client changed the prompt.


@pytest.mark.parametrize(
    ("dialect", "session"), [("messages", "one"), ("messages", None), ("chat", None), ("responses", "one")]
)
async def test_a_change_is_named_with_its_place(dialect, session):
    async with watched() as r:
        for change, cause, message in CHANGES:
            name = session and change.__name__
            await assert_change_is_named(talk(r, dialect, name), change, cause, message)


@pytest.mark.parametrize("session", ["one", None])
async def test_a_time_in_a_long_system_prompt_is_named_on_every_turn(session):
    async with watched(2) as r:
        conversation = talk(r, "chat", session)
        conversation.system = new_text(4000)
        for _ in range(12):
            date_the_system_prompt(conversation)
            await conversation.turn()
        assert causes(r) == ["system_changed"] * 11


async def test_a_change_is_found_though_the_client_also_rewrites_its_last_message():
    async with watched() as r:
        conversation = talk(r)
        await conversation.begin()
        conversation.messages[-1]["content"] += " No reminder."
        conversation.tools.pop()
        await conversation.turn()
        assert causes(r) == ["tools_changed"]


# It did not.


async def test_a_template_is_blamed_from_its_second_miss_in_a_conversation():
    async with watched(fleet={"hoist_system": True}) as r:
        conversation = talk(r)
        await conversation.begin()
        for reminder in True, False, True, True:
            await conversation.turn(reminder=reminder)
        assert causes(r) == ["unknown", "template", "template"]


async def test_a_templates_miss_does_not_make_other_sessions_look_evicted():
    """That miss makes the cache index forget the older session, on a worker that is nearly full."""
    async with watched(fleet={"hoist_system": True, "profile": SMALL}) as r:
        older = talk(r, session="older")
        await older.turn(8000)
        newer = talk(r, session="newer")
        await newer.turn(9000)
        await newer.turn(reminder=True)
        record = await older.turn(reminder=True)
        assert record.predicted_cached_tokens == 0
        assert record.miss_cause == "unknown"


async def test_an_option_that_the_template_reads_is_not_the_templates_fault():
    async with watched() as r:
        conversation = talk(r, output_config={"effort": "low"})
        await conversation.begin()
        conversation.fields["output_config"] = {"effort": "high"}
        assert (await conversation.turn()).miss_cause is None  # this template prints no effort

        await r.settled()
        assert r.fleet.workers[0].reset_cache()  # as if it did
        await until(lambda: r.backend(r.fleet.workers[0]).metrics.hit_tokens)
        conversation.fields["output_config"] = {"effort": "low"}
        assert (await conversation.turn()).miss_cause == "options_changed"


async def test_an_engine_with_no_prefix_cache_is_not_taken_for_a_bad_template():
    async with watched(fleet={"prefix_caching": False}) as r:
        conversation = talk(r)
        for tokens in 3000, 100, 100, 100:
            await conversation.turn(tokens)
        assert causes(r) == ["unknown"] * 3


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(("profile", "expected"), [(SMALL, ["evicted"]), (WITH_HOST_MEMORY, [])])
async def test_an_eviction_is_a_miss_unless_host_memory_has_the_session(engine, profile, expected):
    async with watched(fleet={"profile": profile, "engine": engine, "handoff": "none"}) as r:
        conversation = talk(r, "chat")
        before = await conversation.begin()
        await fill_the_gpu(r, DEFAULT_MODEL)
        record = await conversation.turn()
        assert causes(r) == expected
        if expected:
            assert record.lost_tokens == before.prompt_tokens - record.cached_tokens


async def test_an_eviction_by_traffic_that_came_another_way_is_never_blamed_on_the_template():
    async with watched(fleet={"profile": SMALL}) as r:
        (worker,) = r.fleet.workers
        conversation = talk(r)
        await conversation.begin()
        for _ in range(2):
            for _ in range(4):
                direct = body("chat", new_text(10_000), max_tokens=1)
                async with r.client.post(f"{worker.url}/v1/chat/completions", json=direct) as reply:
                    assert reply.status == 200
            await until(lambda: r.backend(worker).metrics.computed_tokens == worker.counters.computed_tokens)
            await conversation.turn()
        assert causes(r) == ["unknown", "unknown"]


@pytest.mark.parametrize("how", ["killed", "removed"])
async def test_a_session_that_leaves_its_home_has_moved(how):
    async with watched(2) as r:
        conversation = talk(r)
        home = r.worker((await conversation.begin()).worker)
        if how == "killed":
            home.kill()
        else:
            r.router.registry.remove(r.backend(home))
        assert (await conversation.turn()).worker != home.url
        await conversation.turn()
        assert causes(r) == ["moved"]


async def test_a_restart_is_named_once():
    async with watched() as r:
        (worker,) = r.fleet.workers
        conversation = talk(r)
        await conversation.begin()
        await worker.restart()
        await until(lambda: r.backend(worker).cache_lost_at > 0)
        await r.all_up()
        await conversation.turn()
        await conversation.turn()
        assert causes(r) == ["restarted"]


@pytest.mark.parametrize(("kv_events", "cause"), [(True, "restarted"), (False, "unknown")])
async def test_a_reset_of_the_cache_shows_only_in_kv_events(kv_events, cause):
    async with watched(fleet={"kv_events": "map"}, kv_events=kv_events) as r:
        (worker,) = r.fleet.workers
        conversation = talk(r)
        await until(lambda: r.backend(worker).tags_sessions == kv_events)
        await conversation.begin()
        await until(lambda: not kv_events or r.count("kv_events_total", kind="stored"))
        await until(worker.reset_cache)
        await served(r, "chat", body("chat", "hi"))  # an idle vLLM publishes nothing
        await until(lambda: not kv_events or r.count("kv_index_drops_total", cause="reset"))
        await conversation.turn()
        assert causes(r) == [cause]


async def test_a_completion_has_the_fleets_causes():
    async with watched(2) as r:
        prompt = new_text(5000)
        _, first = await served(r, "completions", body("completions", prompt), "one")
        r.worker(first.worker).kill()
        await served(r, "completions", body("completions", prompt, new_text(100)), "one")
        assert causes(r) == ["moved"]


# Slices, handoffs, and engines that report nothing.


async def test_a_turns_own_slices_do_not_hide_its_miss():
    async with slicing() as r:
        conversation = talk(r)
        await conversation.begin()
        date_the_system_prompt(conversation)
        record = await conversation.turn()
        assert record.slices > 1
        assert record.miss_cause == "system_changed"
        assert record.lost_tokens > 6000


@pytest.mark.parametrize("handoff", ["nixl", "mooncake", "store"])
async def test_a_handoff_does_not_hide_a_miss_or_make_one(handoff):
    async with watched(1, 1, policy="threshold", handoff=handoff) as r:
        conversation = talk(r, session=None)
        assert (await conversation.turn(6000)).prefill_worker
        await conversation.turn(4000)
        assert causes(r) == []
        date_the_system_prompt(conversation)
        record = await conversation.turn()
        assert record.prefill_worker
        assert record.miss_cause == "system_changed"
        assert record.lost_tokens > 10_000


async def test_without_cached_tokens_only_the_causes_that_need_no_report_are_given():
    async with watched(2, fleet={"usage_details": False, "hoist_system": True}) as r:
        conversation = talk(r)
        await conversation.begin()
        for _ in range(3):
            await conversation.turn(reminder=True)
        date_the_system_prompt(conversation)
        r.worker((await conversation.turn()).worker).kill()
        await conversation.turn()
        assert causes(r) == ["system_changed", "moved"]


# Turns that lose nothing.


async def test_new_text_side_calls_sub_agents_and_compaction_are_no_misses():
    async with watched() as r:
        main = talk(r)
        await main.begin()
        await main.turn(9000)

        title = talk(r)
        title.messages = main.messages[:1]
        await title.send()
        sub_agent = talk(r)  # with no id of its own
        sub_agent.tools = main.tools
        await sub_agent.begin()
        await fork(main).turn(3000)  # such as a request for a summary
        await main.turn()

        rewound = fork(main)
        del rewound.messages[-2:]
        await rewound.turn(3000)
        main.messages = [{"role": "user", "content": new_text(3000)}, *main.messages[-2:]]
        await main.turn()
        await main.turn()
        assert causes(r) == []


async def test_a_miss_of_the_main_agent_is_found_past_its_sub_agents():
    async with watched() as r:
        main = talk(r)
        await main.begin()
        await talk(r).begin()
        await talk(r, headers={"x-claude-code-agent-id": "a1"}).begin()
        main.tools.pop()
        await main.turn()
        assert causes(r) == ["tools_changed"]


async def test_prompts_that_share_examples_or_a_dialogue_are_not_turns_of_one_conversation():
    async with watched() as r:
        examples = talk(r, session=None)
        await examples.begin()
        for _ in range(2):
            examples.messages[-1]["content"] = new_text(3000)
            await examples.send()
        examples.system = new_text(1000)  # the same question, to compare two system prompts
        await examples.send()
        assert causes(r) == []


async def test_one_keys_turn_is_never_compared_with_anothers():
    async with watched(api_keys=[key("ann"), key("bob")]) as r:
        conversation = talk(r, headers=as_key("ann"))
        await conversation.begin()
        conversation.headers = as_key("bob")
        record = await conversation.turn()
        assert record.cached_tokens == 0
        assert causes(r) == []


async def test_a_turn_that_follows_one_which_was_not_seen_to_end_has_no_sure_cause():
    async with watched(2) as r:
        conversation = talk(r, "chat")
        home = r.worker((await conversation.begin()).worker)
        conversation.fields |= {"min_tokens": 9000, "max_tokens": 9000}
        abandoned = asyncio.create_task(conversation.turn())
        await until(lambda: r.backend(home).worker.decoding)
        abandoned.cancel()
        await r.settled()
        conversation.fields |= {"min_tokens": 1, "max_tokens": 1}
        home.kill()
        await conversation.turn()
        assert causes(r) == ["unknown"]


@pytest.mark.parametrize("client", sorted(path.stem for path in client_shapes.FOLDER.glob("*.jsonl")))
async def test_real_clients_miss_nothing(client):
    async with watched(model_aliases={"*": DEFAULT_MODEL}) as r:
        for sent in client_shapes.load(client):
            await served(r, sent["path"], sent["body"], headers=sent["headers"])
        assert causes(r) == []


# What is kept.


async def test_turns_are_kept_only_as_long_as_their_sessions():
    async with watched(max_sessions=3) as r:
        for number in range(8):
            conversation = talk(r, session=str(number))
            await conversation.turn(2000)
            await conversation.turn()
        await r.settled()
        gc.collect()
        tracker = r.router.proxy.misses
        assert len(tracker.last_turns) == 3
        assert len(tracker.by_landmark) == 6


async def test_a_conversation_of_very_many_messages_has_no_outline_and_still_has_the_fleets_causes():
    async with watched(2) as r:
        conversation = talk(r)
        conversation.messages = [{"role": "user", "content": "go"}] * (MAX_PARTS + 1)
        r.worker((await conversation.turn()).worker).kill()
        await conversation.turn()
        assert causes(r) == ["moved"]
        assert [len(turn.outline) for turn in r.router.proxy.misses.last_turns.values()] == [0]


async def test_a_failure_in_finding_the_cause_costs_the_request_nothing(monkeypatch):
    async with watched() as r:
        conversation = talk(r)
        await conversation.turn(3000)
        monkeypatch.setattr(changes, "extends", None)
        assert (await conversation.turn(3000)).outcome == "ok"
        assert r.router.tasks.failures["search for a miss's cause"] == 1
