"""Slices on a real vLLM: its render routes give the very ids that the request computes."""

import secrets

import pytest

from bench.testbed.fleet import MODEL
from router import Config
from router.check import check_fleet
from tests.conversations import new_text
from tests.router.proxy.sliced import counts
from tests.suites.engines.vllm import tokens_by_source
from tests.suites.testbed.support import KEYS, as_key, request, served

SYSTEM = "You are a coding agent."
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOL = {"name": "read", "description": "Reads a file."}


def agent_request(dialect, text):
    """A request with a system prompt and a tool, where the dialect has them."""
    if dialect == "/inference/v1/generate":
        return {"model": MODEL, "token_ids": list(text.encode()[:3000]), "sampling_params": {"max_tokens": 4}}
    document = request(dialect, text)
    if dialect == "chat":
        document["messages"].insert(0, {"role": "system", "content": SYSTEM})
        document["tools"] = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    if dialect == "messages":
        billing = f"x-anthropic-billing-header: cch={secrets.token_hex(3)};"
        document["system"] = [{"type": "text", "text": text} for text in (billing, SYSTEM)]
        document["tools"] = [TOOL | {"input_schema": SCHEMA}]
    if dialect == "responses":
        document["instructions"] = SYSTEM
        document["tools"] = [{"type": "function", **TOOL, "parameters": SCHEMA}]
    return document


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", ["chat", "completions", "messages", "responses", "/inference/v1/generate"])
async def test_a_request_finds_its_slices_cached_and_its_client_is_not_told_so(router, fleet, dialect, stream):
    document = agent_request(dialect, new_text(3000)) | {"stream": stream, "cache_salt": secrets.token_hex()}
    if stream and dialect not in ("messages", "responses"):
        document["stream_options"] = {"include_usage": True}
    async with router(1, api_keys=KEYS, slice_s=0) as r:
        whole = await r.ask(dialect, document | {"cache_salt": secrets.token_hex()}, headers=as_key("a"))
    async with router(1, api_keys=KEYS, slice_s=0.05) as r:
        await served(r, "chat", request("chat", "hi"), "another session", as_key("a"))
        for name in "a", "b":  # the second finds none of the first's slices
            before = await tokens_by_source(fleet.urls[0])
            sliced = await r.ask(dialect, document, headers=as_key(name))
            await r.settled()
            counted = await tokens_by_source(fleet.urls[0]) - before
            record = r.records[-1]
            assert record.slices >= 1
            assert record.cached_tokens == 0
            assert counted["local_compute"] == record.prompt_tokens
            assert counts(sliced) == counts(whole)


async def test_router_check_finds_that_slices_work_in_every_dialect(fleet):
    report = await check_fleet(Config(workers=fleet.urls[:1]))
    (found,) = [finding for finding in report.findings if finding.check == "slices"]
    assert found.detail == "they work in chat, completions, messages, responses, generate_tokens"
