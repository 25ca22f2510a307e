"""Late system messages stay in place on a vLLM that would move them to the front, and only there."""

import json

import pytest

from loadgen.fleet import DEFAULT_MODEL
from router.engines import EngineClient
from router.engines.late_system import MAX_MESSAGES, keep_late_system_messages_in_place
from router.protocols import Body
from tests.conversations import Conversation
from tests.rig import rig, until
from tests.router.proxy.keys import last_body, records_of
from tests.router.proxy.sliced import slicing


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def result(content):
    return {"type": "tool_result", "tool_use_id": "1", "content": content}


def user(content):
    return {"role": "user", "content": content}


def system(content):
    return {"role": "system", "content": content}


REPLY = {"role": "assistant", "content": "yes"}
NOTE = text("<system>late</system>")
REMOVAL = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "read"}}


def edited(messages):
    body = Body(json.dumps({"messages": messages}).encode())
    return body, body.edited(keep_late_system_messages_in_place(body))


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([user("hi"), system("late"), REPLY], [user([text("hi"), NOTE]), REPLY]),
        ([user([text("hi")]), system([text("late", cache_control={})])], [user([text("hi"), NOTE])]),
        ([user("hi"), system("late"), system(" late\n")], [user([text("hi"), NOTE, NOTE])]),
        ([user([result("a"), result("b")]), system("late")], [user([result("a"), result([text("b"), NOTE])])]),
        ([user([result(None)]), system("late")], [user([result([NOTE])])]),
        ([user([result("a"), text("hi")]), system("late")], [user([result("a"), text("hi"), NOTE])]),
        ([user("hi"), REPLY, system("late")], [user("hi"), REPLY, user([NOTE])]),
        ([system("first"), user("hi"), system("late")], [system("first"), user([text("hi"), NOTE])]),
        ([user("hi"), system([text("late"), REMOVAL])], [user([text("hi"), NOTE]), system([REMOVAL])]),
        ([user("hi"), system([text("x-anthropic-billing-header: 1"), text("late")])], [user([text("hi"), NOTE])]),
        ([user(7), system("late")], [user(7), user([NOTE])]),
    ],
)
def test_the_text_joins_the_users_turn(messages, expected):
    _, data = edited(messages)
    assert json.loads(data)["messages"] == expected


@pytest.mark.parametrize(
    "messages",
    [
        [user("hi"), REPLY],
        [system("first"), user("hi")],
        [user("hi"), system([REMOVAL])],
        [user("hi"), system(7)],
        [],
        [1],
        [{}],
        [user("hi"), system("late")] * MAX_MESSAGES,
        None,
        "hi",
    ],
)
def test_any_other_body_keeps_its_bytes(messages):
    body, data = edited(messages)
    assert data is body.data


@pytest.mark.parametrize(
    ("fleet", "is_edited"),
    [({"system_first": True}, True), ({}, False), ({"system_first": True, "engine": "sglang"}, False)],
)
async def test_reminders_keep_the_cache_and_only_a_vllm_that_moves_them_gets_another_body(fleet, is_edited):
    async with rig(1, fleet=fleet) as r:
        r.records = records_of(r)
        conversation = Conversation(r, DEFAULT_MODEL)
        first = await conversation.turn(3000, reminder=True)
        second = await conversation.turn(reminder=True)
        assert second.cached_tokens > first.prompt_tokens - r.router.config.block_size
        assert (last_body(r.fleet.workers[0])["messages"] != conversation.messages) == is_edited
        counted = await r.ask("/v1/messages/count_tokens", conversation.body())
        assert counted.json["input_tokens"] == second.prompt_tokens


async def test_without_the_router_that_vllm_loses_the_conversation():
    async with rig(1, fleet={"system_first": True}) as r:
        r.records = records_of(r)
        conversation = Conversation(r, DEFAULT_MODEL, stream=False)
        await conversation.turn(3000)
        conversation.messages.append(system("late"))
        async with r.client.post(f"{r.fleet.urls[0]}/v1/messages", json=conversation.body()) as reply:
            assert (await reply.json())["usage"]["cache_read_input_tokens"] < 1500


async def test_slices_hold_the_same_prompt_as_the_request():
    async with slicing(fleet={"system_first": True}) as r:
        (worker,) = r.fleet.workers
        before = worker.counters.computed_tokens
        record = await Conversation(r, DEFAULT_MODEL).turn(8000, reminder=True)
        assert record.slices > 1
        assert worker.counters.computed_tokens - before < 1.3 * record.prompt_tokens  # it caches only whole blocks


async def test_both_legs_of_a_handoff_get_the_same_prompt():
    async with rig(1, 1, fleet={"system_first": True}, policy="threshold") as r:
        r.records = records_of(r)
        assert (await Conversation(r, DEFAULT_MODEL).turn(6000, reminder=True)).prefill_worker
        prefill_leg, decode_leg = map(last_body, r.fleet.workers)
        assert prefill_leg["messages"] == decode_leg["messages"]
        assert len(decode_leg["messages"]) == 1


@pytest.mark.parametrize(("status", "is_known"), [(404, True), (400, True), (503, False)])
async def test_a_server_that_cannot_count_is_up_and_is_asked_again_only_if_that_may_pass(status, is_known, monkeypatch):
    async def call(client, url, *arguments):
        return (status, b"{}") if url.endswith("count_tokens") else await real_call(client, url, *arguments)

    real_call = EngineClient.call
    monkeypatch.setattr(EngineClient, "call", call)
    async with rig(1, fleet={"system_first": True}) as r:
        backend = r.backend(r.fleet.workers[0])
        assert backend.worker.up
        assert backend.flags.known == is_known
        assert not backend.flags.moves_late_system
        monkeypatch.undo()
        await until(lambda: backend.flags.known)
        assert backend.flags.moves_late_system != is_known


async def test_a_restart_with_another_template_is_followed():
    async with rig(1, fleet={"system_first": True}) as r:
        (worker,) = r.fleet.workers
        assert r.backend(worker).flags.moves_late_system
        await worker.restart(system_first=False)
        await until(lambda: not r.backend(worker).flags.moves_late_system)
