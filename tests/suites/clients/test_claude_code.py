"""The real Claude Code. test_agents.py has its retries after a refusal, and test_logs.py its logs."""

import asyncio
import json
import re

import pytest

from loadgen.fleet import DEFAULT_MODEL
from tests import client_shapes
from tests.rig import ADMIN_KEY, words
from tests.router.commands import router
from tests.router.proxy.keys import key
from tests.suites.clients.programs import ALIASES, CONTEXT, KEY, ClaudeCode, litellm, nginx
from tests.suites.clients.watch import assert_stays_home, first_token_after, last_reply, received, turns, watched

pytestmark = pytest.mark.timeout(600)
both_engines = pytest.mark.parametrize("engine", ["vllm", "sglang"])

SMALL_CONTEXT = 40_000
"""Claude Code's own prompt has 12,000 tokens, so this holds three turns of 8,000 and not four."""


async def requests_found(r, query):
    """Return the records that `router requests` finds."""
    found = await asyncio.to_thread(router, "requests", query, "--url", r.url, "--key", ADMIN_KEY, "--json")
    return [request["record"] for request in json.loads(found.out)["requests"]]


async def assert_compacts_after_a_context_error(r, client):
    for seed in range(4):
        said = await client.say(words(8000, seed))
    records = turns(r)
    (too_long,) = [record for record in records if record.error == "context_length_exceeded"]
    assert last_reply(r) in said
    assert records[-1].prompt_tokens < too_long.estimated_tokens / 2


@both_engines
async def test_a_conversation_with_a_tool_call_stays_home(engine, tmp_path):
    async with watched(3, 1, fleet={"engine": engine}, model_aliases=ALIASES) as r:
        client = ClaudeCode(tmp_path, r.url)
        for text in words(1500), client.shell, "Thank you.":
            said = await client.say(text)
            assert last_reply(r) in said
        assert b"42-lamps" in received(r)[-1].body
        assert {record.identified_by for record in turns(r)} == {"header"}
        assert_stays_home(turns(r), 4)
        if engine == "vllm":
            client_shapes.keep("claude-code", received(r))


async def test_a_sub_agent_is_a_session_of_its_own(tmp_path):
    async with watched(3, model_aliases=ALIASES) as r:
        client = ClaudeCode(tmp_path, r.url)
        await client.say(client.delegate)
        first, *later = turns(r)
        (sub_agent,) = [record for record in later if record.session != first.session]
        later.remove(sub_agent)
        assert sub_agent.reason == "new"
        assert sub_agent.outcome == "ok"
        assert {record.reason for record in later} == {"home"}


async def test_the_ids_that_it_knows_find_its_requests(tmp_path):
    async with watched(2, model_aliases=ALIASES, api_keys=[key("ann")], admin_key=ADMIN_KEY) as r:
        client = ClaudeCode(tmp_path, r.url, "ann-secret")
        await client.say(client.delegate)
        own = turns(r)
        await ClaudeCode(tmp_path, r.url, "ann-secret").say("Another session.")

        found = await requests_found(r, client.session_id)
        assert len({record["session"] for record in found}) == 2  # the sub-agent's too
        assert {record["request_id"] for record in found} == {record.request_id for record in own}

        (transcript,) = tmp_path.rglob(f"{client.session_id}.jsonl")
        logged_id = re.search(r'"requestId":"(\w+)"', transcript.read_text())[1]
        assert [record["request_id"] for record in await requests_found(r, logged_id)] == [own[0].request_id]


async def test_without_an_alias_it_fails_and_its_session_id_finds_why(tmp_path):
    async with watched(1, admin_key=ADMIN_KEY) as r:
        client = ClaudeCode(tmp_path, r.url)
        assert "There's an issue with the selected model" in await client.say("Hello.")
        assert {record["error"] for record in await requests_found(r, client.session_id)} == {"model_not_found"}


async def test_a_wrong_key_is_reported_at_once(tmp_path):
    async with watched(1, model_aliases=ALIASES, api_keys=[key("ann")]) as r:
        assert "does not know this API key" in await ClaudeCode(tmp_path, r.url, "wrong").say("Hello.")
        assert [record.status for record, _ in r.ended] == [401]


async def test_it_waits_for_a_quota_that_takes_over_a_minute_to_refill(tmp_path):
    async with watched(1, model_aliases=ALIASES, api_keys=[key("ann", tokens_per_minute=10_000)]) as r:
        client = ClaudeCode(tmp_path, r.url, "ann-secret")
        await client.say(client.shell)  # its first request is larger than the quota, and its second follows at once
        errors = [record.error for record, _ in r.ended]
        assert errors[1] == "key_tokens"
        assert errors[-1] is None


@pytest.mark.parametrize("heartbeat_s", [1, 8], ids=["in time", "too seldom"])
async def test_heartbeats_count_as_activity(heartbeat_s, tmp_path):
    settings = {"model_aliases": ALIASES, "failures": {"heartbeat_s": heartbeat_s}}
    async with watched(2, **settings) as r, first_token_after(r, 12, b'"tools"'):
        await ClaudeCode(tmp_path, r.url, API_TIMEOUT_MS="5000").say("Hello.")
        assert turns(r)[0].outcome == ("ok" if heartbeat_s == 1 else "client_left")


@both_engines
async def test_it_compacts_in_time_when_it_knows_the_context_and_keeps_its_home(engine, tmp_path):
    async with watched(2, fleet={"engine": engine, "context": CONTEXT}, model_aliases=ALIASES) as r:
        client = ClaudeCode(tmp_path, r.url)
        for seed in range(6):  # together they are longer than the context
            await client.say(words(20_000, seed))
        assert {record.outcome for record in turns(r)} == {"ok"}
        assert {record.reason for record in turns(r)[1:]} == {"home"}
        assert turns(r)[-1].prompt_tokens < CONTEXT / 2


async def test_it_compacts_when_told_that_the_context_is_full(tmp_path):
    async with watched(2, fleet={"context": SMALL_CONTEXT}, model_aliases=ALIASES) as r:
        await assert_compacts_after_a_context_error(r, ClaudeCode(tmp_path, r.url))


async def test_it_asks_for_a_shorter_reply_when_sglang_has_no_room_for_it(tmp_path):
    async with watched(1, fleet={"engine": "sglang", "context": SMALL_CONTEXT}, model_aliases=ALIASES) as r:
        said = await ClaudeCode(tmp_path, r.url).say(words(16_000))
        assert [record.error for record in turns(r)] == ["max_tokens_too_large", None]
        assert last_reply(r) in said


async def test_it_works_through_nginx(tmp_path):
    async with watched(3, 1, model_aliases=ALIASES) as r, nginx(tmp_path, r.url) as url:
        client = ClaudeCode(tmp_path, url)
        assert (await client.say(client.shell)).strip() == last_reply(r).strip()
        assert_stays_home(turns(r), 2)


@pytest.mark.parametrize(("provider", "path"), [("anthropic", ""), ("hosted_vllm", "/v1")])
async def test_through_litellm_it_compacts_and_its_session_id_finds_its_requests(provider, path, tmp_path):
    async with watched(2, fleet={"context": SMALL_CONTEXT}, admin_key=ADMIN_KEY) as r:
        models = {"claude-*": {"model": f"{provider}/{DEFAULT_MODEL}", "api_base": r.url + path}}
        async with litellm(tmp_path, r.url, **models) as url:
            client = ClaudeCode(tmp_path, url, KEY)
            await assert_compacts_after_a_context_error(r, client)
        assert len(await requests_found(r, client.session_id)) == len(turns(r))
