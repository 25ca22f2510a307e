"""The real Codex CLI and OpenCode, and what Claude Code must do as they do."""

import asyncio
import base64
import json

import pytest

from loadgen.fleet.api.replies import ResponsesWriter
from router.proxy import Routes
from tests import client_shapes
from tests.rig import until, words
from tests.router.proxy.test_clients import busy
from tests.router.proxy.test_overload import crowded
from tests.suites.clients.programs import ALIASES, ClaudeCode, Codex, OpenCode, nginx
from tests.suites.clients.watch import assert_stays_home, first_token_after, last_reply, received, turns, watched

pytestmark = pytest.mark.timeout(600)
both = pytest.mark.parametrize("agent", [Codex, OpenCode])
all_three = pytest.mark.parametrize("agent", [ClaudeCode, Codex, OpenCode])


@pytest.fixture
def arrivals(monkeypatch):
    """The method, encoding and status of each request for a response, as the router met it."""
    seen = []
    handle = Routes.handle

    async def noted(self, http):
        reply = await handle(self, http)
        if http.path == "/v1/responses":
            seen.append((http.method, http.headers.get("content-encoding"), reply.status))
        return reply

    monkeypatch.setattr(Routes, "handle", noted)
    return seen


@both
async def test_a_conversation_with_a_tool_call_stays_home(agent, tmp_path):
    async with watched(3, 1) as r:
        client = agent(tmp_path, r.url)
        for text in words(1500), agent.shell, "Thank you.":
            said = await client.say(text)
            assert last_reply(r) in said
        assert b"42-lamps" in received(r)[-1].body
        records = turns(r, least_tokens=5000)
        assert records[0].reason == "heavy"
        assert {record.identified_by for record in records} == {"header"}
        assert_stays_home(records, 4)
        client_shapes.keep(agent.__name__.lower(), received(r))


@both
@pytest.mark.parametrize("heartbeat_s", [1, 8], ids=["in time", "too seldom"])
async def test_heartbeats_count_as_activity(agent, heartbeat_s, tmp_path):
    async with watched(2, failures={"heartbeat_s": heartbeat_s}) as r, first_token_after(r, 20, b'"tools"'):
        await agent(tmp_path, r.url, idle_s=5).say("Hello.")
        await until(lambda: turns(r))
        assert turns(r)[0].outcome == ("ok" if heartbeat_s == 1 else "client_left")


@all_three
async def test_a_session_that_was_refused_gets_in_later(agent, tmp_path):
    async with crowded(watched, speed=10, model_aliases=ALIASES) as r:
        client = agent(tmp_path, r.url, **({"stream_max_retries": 5} if agent is Codex else {}))  # its default
        saying = asyncio.create_task(client.say("Hello."))
        await until(lambda: turns(r) or saying.done(), timeout=None)
        r.leave()
        said = await saying
        records = [record for record in turns(r) if record.estimated_tokens < 40_000]
        assert records[0].status == 429, said
        assert records[-1].status == 200, said
        assert last_reply(r) in said, said


async def test_opencode_compacts_when_told_that_the_context_is_full(tmp_path):
    async with watched(2, fleet={"context": 16_000}) as r:
        client = OpenCode(tmp_path, r.url)
        for seed in 1, 2:
            await client.say(words(5000, seed))
        records = turns(r, least_tokens=6000)
        full = next(i for i, record in enumerate(records) if record.error == "context_length_exceeded")
        assert records[-1].outcome == "ok"
        assert records[-1].estimated_tokens < records[full].estimated_tokens


@pytest.mark.parametrize("status", [400, 200], ids=["at once", "after a heartbeat"])
async def test_codex_says_that_the_context_is_full(status, tmp_path, unknown_context):
    async with watched(1, fleet={"context": 4000}, max_active=1, failures={"heartbeat_s": 1}) as r:
        client = Codex(tmp_path, r.url)
        if status == 400:
            said = await client.say("Hello.")
        else:
            async with busy(r) as release:
                saying = asyncio.create_task(client.say("Hello."))
                await until(r.queued_jobs, timeout=None)
                await asyncio.sleep(4)
                release()
                said = await saying
        assert "ran out of room in the model's context window" in said
        assert [record.status for record in turns(r)] == [status]


async def test_codex_compacts_in_time_when_it_knows_the_context(tmp_path):
    async with watched(2, fleet={"context": 16_000}) as r:
        client = Codex(tmp_path, r.url, context=16_000)
        await client.say(words(8500))
        assert "context compacted" in await client.say("Go on.")
        assert [record.outcome for record in turns(r)] == ["ok"] * 3


@pytest.mark.parametrize("proxied", [False, True], ids=["direct", "behind nginx"])
async def test_codex_gives_up_on_websockets_at_once(proxied, arrivals, tmp_path):
    async with watched(1) as r, nginx(tmp_path, r.url) as front:
        said = await Codex(tmp_path, front if proxied else r.url, supports_websockets=True).say("Hello.")
        assert arrivals == [("GET", None, 426), ("POST", None, 200)]
        assert last_reply(r) in said


async def test_codex_s_zstd_bodies_are_read(arrivals, tmp_path):
    """It compresses only for a provider named OpenAI, under a ChatGPT login. This one is made up."""
    async with watched(1) as r:
        client = Codex(tmp_path, r.url, name="OpenAI", requires_openai_auth=True)
        token = f"e30.{base64.urlsafe_b64encode(b'{ }').decode()}.none"
        tokens = {"id_token": token, "access_token": token, "refresh_token": "none", "account_id": "none"}
        login = {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": "2100-01-01T00:00:00Z"}
        (tmp_path / ".codex/auth.json").write_text(json.dumps(login))
        said = await client.say("Hello.")
        assert arrivals == [("POST", "zstd", 200)], said
        assert last_reply(r) in said, said


@both
async def test_a_sub_agent_is_a_session_of_its_own(agent, tmp_path, monkeypatch):
    # Codex offers its agent tools in a namespace, which the simulated fleet takes for one tool.
    item = ResponsesWriter._item
    spawn = {"namespace": "multi_agent_v1", "name": "spawn_agent"}
    monkeypatch.setattr(
        ResponsesWriter, "_item", lambda self, done: item(self, done) | (spawn if self.output.tool_call else {})
    )
    delegate = {
        Codex: '[[call multi_agent_v1 {"message": "Count the kites."}]]',
        OpenCode: '[[call task {"description": "Kites", "prompt": "Count the kites.", "subagent_type": "general"}]]',
    }
    async with watched(3, fleet_speed=0.1 if agent is Codex else 100) as r:  # Codex does not wait for its sub-agent
        await agent(tmp_path, r.url).say(delegate[agent])
        records = turns(r)
        main = [record for record in records if record.session == records[0].session]
        assert_stays_home(main, 2)
        assert [record.reason for record in records if record not in main] == ["new"]
        client_shapes.keep(f"{agent.__name__.lower()}-sub-agent", received(r))


@all_three
async def test_a_refusal_that_follows_a_heartbeat_is_retried(agent, tmp_path):
    queueing = {"max_active": 1, "max_wait_s": 2, "failures": {"heartbeat_s": 0.5}}
    async with watched(1, model_aliases=ALIASES, **queueing) as r, busy(r) as release:
        client = agent(tmp_path, r.url, **({"stream_max_retries": 5} if agent is Codex else {}))  # its default
        saying = asyncio.create_task(client.say("Hello."))
        await until(lambda: turns(r) or saying.done(), timeout=None)
        release()
        said = await saying
        refused, *_, served = turns(r)
        assert refused.status == 200
        assert refused.error == "fleet_busy"
        assert served.outcome == "ok"
        assert last_reply(r) in said
