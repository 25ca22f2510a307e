"""The official SDKs, through the router."""

import json

import anthropic
import openai
import pytest

from loadgen.fleet import DEFAULT_MODEL, expected_reply
from tests.rig import HEAVY, PATHS, body, rig, words

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
ASK = words(2 * HEAVY) + ' [[call weather {"city": "Oslo"}]]'
ARGUMENTS = {"city": "Oslo"}


@pytest.fixture(params=[("vllm", "nixl"), ("sglang", "store")], ids=["vllm", "sglang"])
def routed(request):
    engine, handoff = request.param
    return rig(2, 1, {"engine": engine}, handoff=handoff)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK frowns on completions
async def test_openai_chat_and_completions(routed):
    async with routed as r, openai.AsyncOpenAI(base_url=r.url + "/v1", api_key="none") as client:
        assert [model.id async for model in client.models.list()] == [DEFAULT_MODEL]
        asked = body("chat", ASK, tools=[{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}])
        chunks = [chunk async for chunk in await client.chat.completions.create(**asked, stream=True)]
        calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
        assert json.loads("".join(call.function.arguments or "" for call in calls)) == ARGUMENTS

        message = (await client.chat.completions.create(**asked)).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
        asked["messages"] += [message.model_dump(exclude_none=True), result]
        last = await client.chat.completions.create(**asked)
        assert last.choices[0].message.content == expected_reply(PATHS["chat"], asked)
        assert last.usage.prompt_tokens_details.cached_tokens >= 2 * HEAVY - 512

        asked = body("completions", "Once")
        text = "".join([chunk.choices[0].text async for chunk in await client.completions.create(**asked, stream=True)])
        assert text == (await client.completions.create(**asked)).choices[0].text
        with pytest.raises(openai.NotFoundError):
            await client.completions.create(**asked | {"model": "nope"})


async def test_openai_responses(routed):
    async with routed as r, openai.AsyncOpenAI(base_url=r.url + "/v1", api_key="none") as client:
        asked = body("responses", ASK, tools=[{"type": "function", "name": "weather", "parameters": SCHEMA}])
        async with client.responses.stream(**asked) as stream:
            (call,) = (await stream.get_final_response()).output
        assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)
        asked["input"] += [
            {"type": "function_call", "call_id": call.call_id, "name": call.name, "arguments": call.arguments},
            {"type": "function_call_output", "call_id": call.call_id, "output": "rain"},
        ]
        last = await client.responses.create(**asked)
        assert last.output_text == expected_reply(PATHS["responses"], asked)
        assert last.usage.input_tokens_details.cached_tokens >= 2 * HEAVY - 512


async def test_anthropic_messages(routed):
    async with routed as r, anthropic.AsyncAnthropic(base_url=r.url, api_key="none") as client:
        asked = body("messages", ASK, tools=[{"name": "weather", "input_schema": SCHEMA}])
        async with client.messages.stream(**asked) as stream:
            (call,) = (await stream.get_final_message()).content
        assert (call.name, call.input) == ("weather", ARGUMENTS)
        asked["messages"] += [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.input}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "rain"}]},
        ]
        last = await client.messages.create(**asked)
        assert last.content[0].text == expected_reply(PATHS["messages"], asked)
        assert last.usage.cache_read_input_tokens >= 2 * HEAVY - 512
        with pytest.raises(anthropic.NotFoundError) as error:
            await client.messages.create(**asked | {"model": "nope"})
        assert error.value.body["error"]["type"] == "not_found_error"
