"""The real nginx and LiteLLM, between the official SDKs and the router."""

import asyncio
import json

import anthropic
import openai
import pytest
import pytest_asyncio

from loadgen.fleet import DEFAULT_MODEL, expected_reply
from tests import client_shapes
from tests.rig import HEAVY, PATHS, body, until, words
from tests.router.proxy.test_clients import BILLING, streamed
from tests.suites.clients.programs import ALIASES, KEY, litellm, nginx
from tests.suites.clients.watch import assert_stays_home, first_token_after, received, turns, watched

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.filterwarnings("ignore:deprecated"),
]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CALL = '[[call weather {"city": "Oslo"}]]'


async def chat(url, first):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    asked = body("chat", first, tools=tools)
    async with openai.AsyncOpenAI(base_url=url + "/v1", api_key=KEY, max_retries=0) as sdk:
        for text in CALL, None, "Thank you.", None:
            chunks = [chunk async for chunk in await sdk.chat.completions.create(**asked, stream=True)]
            deltas = [choice.delta for chunk in chunks for choice in chunk.choices]
            reply = {"role": "assistant", "content": "".join(delta.content or "" for delta in deltas)}
            then = {"role": "user", "content": text}
            if calls := [call for delta in deltas for call in delta.tool_calls or ()]:
                arguments = "".join(call.function.arguments or "" for call in calls)
                function = {"name": calls[0].function.name, "arguments": arguments}
                reply["tool_calls"] = [{"id": calls[0].id, "type": "function", "function": function}]
                then = {
                    "role": "tool",
                    "tool_call_id": calls[0].id,
                    "content": "Rain in " + json.loads(arguments)["city"],
                }
            asked["messages"] += [reply, then]


async def claude_code(url, first):
    """The `anthropic` SDK, sending what Claude Code's gateway documentation says that it sends."""
    mark = {"cache_control": {"type": "ephemeral"}}
    asked = {
        "model": "claude-sonnet",
        "max_tokens": 1000,
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "metadata": {"user_id": json.dumps({"device_id": "d", "session_id": "one"})},
        "extra_headers": {"x-claude-code-session-id": "one", "anthropic-beta": "claude-code-20250219"},
    }
    messages = []
    part = {"type": "text", "text": first}
    async with anthropic.AsyncAnthropic(base_url=url, api_key=KEY, max_retries=0) as sdk:
        for turn, text in enumerate([CALL, None, "Thank you.", None]):
            billing = BILLING | {"text": BILLING["text"].replace("1a2b3", f"{turn:05}")}
            system = [billing, {"type": "text", "text": words(500), **mark}]
            marked = [*messages, {"role": "user", "content": [part | mark]}]
            async with sdk.beta.messages.stream(**asked, system=system, messages=marked) as stream:
                reply = [block.to_dict() for block in (await stream.get_final_message()).content]
            reply = [{k: v for k, v in block.items() if v is not None} for block in reply]
            messages += [{"role": "user", "content": [part]}, {"role": "assistant", "content": reply}]
            part = {"type": "text", "text": text}
            if (call := reply[-1])["type"] == "tool_use":
                part = {"type": "tool_result", "tool_use_id": call["id"], "content": "Rain in " + call["input"]["city"]}


async def assert_conversation_stays_home(r, converse, url, seed):
    r.ended.clear()
    await converse(url, words(2 * HEAVY, seed))
    await until(lambda: len(r.ended) == 4)
    assert b"Rain in Oslo" in received(r)[-1].body
    assert turns(r)[0].reason == "heavy"
    assert_stays_home(turns(r), 4)


@pytest.mark.parametrize("converse", [chat, claude_code])
async def test_a_conversation_through_nginx_stays_home(converse, tmp_path):
    async with watched(3, 1, model_aliases=ALIASES) as r, nginx(tmp_path, r.url) as url:
        await assert_conversation_stays_home(r, converse, url, "nginx")
        if converse is claude_code:
            client_shapes.keep("anthropic-sdk-as-claude-code", received(r))


async def test_two_minutes_before_the_first_token_survive_a_default_nginx(tmp_path):
    async with watched(1) as r, nginx(tmp_path, r.url) as url, first_token_after(r, 120):
        streams = asyncio.gather(*(streamed(url, name, body(name, "Hello")) for name in PATHS))
        async with r.client.post(url + PATHS["chat"], json=body("chat", "Hello")) as not_streamed:
            assert not_streamed.status == 504  # it can have no heartbeat, and shows that nginx does time out
        assert await streams == [expected_reply(path, body(name, "Hello")) for name, path in PATHS.items()]
        assert all(record.ttft_s > 110 for record, _ in r.ended if record.outcome == "ok")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def behind_litellm(tmp_path_factory):
    async with watched(3, 1, fleet={"context": 16_000}, failures={"heartbeat_s": 1}) as r:
        models = {DEFAULT_MODEL: {}, "claude-*": {}, "impatient": {"timeout": 5, "stream_timeout": 5}}
        models["untranslated"] = {"model": f"anthropic/{DEFAULT_MODEL}", "api_base": r.url}
        async with litellm(tmp_path_factory.mktemp("litellm"), r.url, **models) as url:
            yield r, url


@pytest.mark.parametrize("converse", [chat, claude_code])
async def test_a_conversation_through_litellm_stays_home(behind_litellm, converse):
    r, front = behind_litellm
    await assert_conversation_stays_home(r, converse, front, converse.__name__)
    client_shapes.keep(f"litellm-{converse.__name__.replace('_', '-')}", received(r))


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
async def test_litellm_counts_heartbeats_as_activity(behind_litellm, dialect):
    r, front = behind_litellm
    async with first_token_after(r, 12):
        text = await streamed(front, dialect, body(dialect, "Hello", model="impatient"), key=KEY)
    assert text == expected_reply(PATHS[dialect], body(dialect, "Hello"))


async def test_litellm_recognises_a_full_context(behind_litellm):
    _, front = behind_litellm
    with pytest.raises(openai.BadRequestError, match="ContextWindowExceededError"):
        await streamed(front, "chat", body("chat", words(17_000)), key=KEY)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        await streamed(front, "messages", body("messages", words(17_000), model="untranslated"), key=KEY)
