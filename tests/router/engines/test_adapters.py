"""What each engine's adapter does to a request. A new quirk of this kind is a row in one of these tables."""

import json

import pytest

from router.engines import ADAPTERS, Endpoint, Engine, ServerFlags, Unhealthy
from router.protocols import CHAT_PATH, DIALECTS, MESSAGES_PATH, REMOVE, Body
from tests.router.engines.pages import serving

BILLING = {"type": "text", "text": "x-anthropic-billing-header: cch=1a2b3;"}
INSTRUCTIONS = {"type": "text", "text": "Be brief."}
THINKING = {"thinking": {"type": "adaptive"}}


def edited(engine, path, request, rank=None, **flags):
    """Return the request as the engine gets it."""
    body = Body(json.dumps(request).encode())
    endpoint = Endpoint(url="http://gpu", rank=rank)
    edits = ADAPTERS[engine].request_edits(DIALECTS[path], body, endpoint, ServerFlags(**flags))
    return json.loads(body.edited(edits))


@pytest.mark.parametrize(
    ("engine", "path", "sent", "worker", "received"),
    [
        (Engine.SGLANG, MESSAGES_PATH, {"system": [BILLING, INSTRUCTIONS]}, {}, {"system": [INSTRUCTIONS]}),
        (Engine.SGLANG, "/v1/messages/count_tokens", {"system": [BILLING]}, {}, {}),
        (Engine.SGLANG, MESSAGES_PATH, THINKING, {"cannot_think": True}, {}),
        (Engine.SGLANG, MESSAGES_PATH, THINKING, {}, THINKING),
        (Engine.SGLANG, "/generate", {"text": "a"}, {"rank": 0}, {"text": "a", "routed_dp_rank": 0}),
        (Engine.SGLANG, CHAT_PATH, {"messages": []}, {"rank": 0}, {"messages": []}),
    ],
)
def test_an_engine_gets_the_edits_that_it_needs_and_the_others_get_none(engine, path, sent, worker, received):
    assert edited(engine, path, sent, **worker) == received
    for other in set(Engine) - {engine}:
        assert edited(other, path, sent, **worker) == sent


@pytest.mark.parametrize(
    ("engine", "own_fields", "headers", "edits"),
    [
        (Engine.VLLM, [], {"X-Session-ID": "tag"}, {}),
        (Engine.VLLM, ["session_id"], {"X-Session-ID": "tag"}, {"session_id": "tag"}),
        (Engine.SGLANG, [], {}, {"session_id": "tag"}),
        (Engine.SGLANG, ["session_id"], {}, {}),
        (Engine.SGLANG, ["session_params"], {}, {}),
    ],
)
def test_a_session_is_tagged_where_the_engine_looks(engine, own_fields, headers, edits):
    assert ADAPTERS[engine].session_marks("tag", own_fields) == (headers, edits)


@pytest.mark.parametrize(
    ("engine", "path", "is_batch", "own_fields", "headers", "edits"),
    [
        (Engine.VLLM, CHAT_PATH, False, [], {}, {}),
        (Engine.VLLM, CHAT_PATH, True, [], {"X-Vllm-Priority": "1"}, {}),
        (Engine.VLLM, CHAT_PATH, True, ["priority"], {"X-Vllm-Priority": "1"}, {"priority": 1}),
        (Engine.SGLANG, CHAT_PATH, False, [], {}, {"priority": 5}),
        (Engine.SGLANG, CHAT_PATH, False, ["priority"], {}, {}),
        (Engine.SGLANG, CHAT_PATH, True, ["priority"], {}, {"priority": REMOVE}),
        (Engine.SGLANG, MESSAGES_PATH, False, [], {}, {}),
        (Engine.GENERIC, CHAT_PATH, True, [], {}, {}),
    ],
)
def test_batch_work_is_put_behind_interactive_work(engine, path, is_batch, own_fields, headers, edits):
    flags = ServerFlags(interactive_priority=5)
    assert ADAPTERS[engine].priority_marks(DIALECTS[path], is_batch, own_fields, flags) == (headers, edits)


@pytest.mark.parametrize(
    ("server_info", "priority"),
    [
        ({}, 0),
        ({"enable_priority_scheduling": True}, 1),
        ({"enable_priority_scheduling": True, "default_priority_value": 7}, 8),
        ({"enable_priority_scheduling": True, "default_priority_value": -1}, 1),
        ({"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}, -1),
    ],
)
async def test_the_interactive_priority_on_sglang_is_ahead_of_its_default(server_info, priority):
    async with serving({"/server_info": json.dumps(server_info)}) as (client, endpoint):
        flags = await ADAPTERS[Engine.SGLANG].read_flags(client, endpoint, "m")
    assert flags.interactive_priority == priority


async def test_a_busy_sglang_is_asked_for_its_flags_again_but_not_one_that_hides_them():
    adapter = ADAPTERS[Engine.SGLANG]
    async with serving({"/server_info": 503}) as (client, endpoint):
        with pytest.raises(Unhealthy):
            await adapter.read_flags(client, endpoint, "m")
    async with serving({"/server_info": 403}) as (client, endpoint):
        assert await adapter.read_flags(client, endpoint, "m") == ServerFlags(known=True)
