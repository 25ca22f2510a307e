"""The logs that the real agents and LiteLLM write, read by loadgen and compared with what the router served."""

import json
import re

import pytest

from loadgen.fleet import DEFAULT_MODEL
from loadgen.fleet.api.replies import ResponsesWriter
from loadgen.traces.read import read_trace
from router.proxy import Routes
from tests.loadgen.traces.samples import hits, save, table
from tests.rig import until, words
from tests.suites.clients.programs import AGENTS, ALIASES, ClaudeCode, Codex, OpenCode, litellm, run
from tests.suites.clients.test_gateways import chat, claude_code
from tests.suites.clients.watch import BLOCK, turns, watched

pytestmark = [pytest.mark.timeout(600), pytest.mark.filterwarnings("ignore:deprecated")]


def assert_as_served(trace, rig, least_tokens=0):
    """The same requests in the same sessions, and prefixes within a block of what the workers had cached."""
    served = [record for record, _ in rig.ended if record.outcome == "ok" and record.prompt_tokens >= least_tokens]
    read = {
        turn.input_tokens: (session.id, turn, hit)
        for (_, session, turn), hit in zip(trace.requests_in_order(), hits(trace), strict=True)
    }
    assert sorted(read) == sorted(record.prompt_tokens for record in served)
    assert trace.requests == len(served)
    names = set()
    for record in served:
        session, turn, hit = read[record.prompt_tokens]
        assert turn.output_tokens == record.output_tokens
        assert (turn.logged_cached_tokens or 0) == record.cached_tokens
        assert abs(hit - record.cached_tokens) <= BLOCK
        names.add((session, record.session))
    assert len(names) == len(trace.sessions) == len({record.session for record in served})


@pytest.fixture
def spawning(tmp_path, monkeypatch):
    """Codex does not wait for its sub-agent, so its next request is held until the sub-agent has logged a reply."""
    item = ResponsesWriter._item
    handle = Routes.handle
    asked = []

    def named(self, done):
        if (made := item(self, done)).get("name") != "multi_agent_v1":
            return made
        asked.append(made)
        return made | {"namespace": "multi_agent_v1", "name": "spawn_agent"}

    def answered():
        return sum('"token_usage_record"' in log.read_text() for log in tmp_path.rglob("rollout-*.jsonl")) > 1

    async def held(self, http):
        if asked and "x-codex-parent-thread-id" not in http.headers:
            await until(answered, timeout=None)
        return await handle(self, http)

    monkeypatch.setattr(ResponsesWriter, "_item", named)
    monkeypatch.setattr(Routes, "handle", held)


async def test_claude_code_s_logs_with_a_sub_agent_add_up_to_the_router_s_usage(tmp_path):
    async with watched(1, model_aliases=ALIASES) as r:
        client = ClaudeCode(tmp_path, r.url)
        for text in words(1500), client.shell, client.delegate, "Thank you.":
            await client.say(text)
        trace = read_trace(tmp_path / ".claude/projects")
        usage = (await r.send("GET", "/usage")).json["total"]

    assert_as_served(trace, r)
    assert [session.parent for session in trace.sessions] == [None, client.session_id]
    logged = [turn for session in trace.sessions for turn in session.turns]
    assert usage["requests"] == len(logged)
    assert usage["prompt_tokens"] == sum(turn.input_tokens for turn in logged)
    assert usage["cached_tokens"] == sum(turn.logged_cached_tokens for turn in logged)
    assert usage["output_tokens"] == sum(turn.output_tokens for turn in logged)


async def test_claude_code_s_compaction_is_read_as_a_request_though_its_usage_is_not_logged(tmp_path):
    async with watched(1, model_aliases=ALIASES) as r:
        client = ClaudeCode(tmp_path, r.url)
        for text in words(20_000), "Go on.", "/compact", "Thank you.":
            await client.say(text)

    (session,) = read_trace(tmp_path / ".claude/projects").sessions
    _, _, compaction, after = session.turns
    assert compaction.input_tokens == pytest.approx(turns(r)[2].prompt_tokens, rel=0.05)  # it lacks the instructions
    assert after.input_tokens == turns(r)[-1].prompt_tokens
    assert after.input_tokens < compaction.input_tokens / 2


async def test_codex_s_rollouts_with_a_sub_agent_a_fork_and_a_compaction(tmp_path, spawning):
    async with watched(1) as r:
        client = Codex(tmp_path, r.url, context=16_000)
        await client.say(words(1500))
        await client.say(client.shell)
        main = next(tmp_path.rglob("rollout-*.jsonl")).stem[-36:]
        await client.say('[[call multi_agent_v1 {"message": "Count the kites.", "fork_context": true}]]')
        codex = AGENTS / "codex", "exec", "--skip-git-repo-check"
        await run(tmp_path, *codex, "fork", main, words(300, 2))
        await run(tmp_path, *codex, words(8500, 3))
        assert "context compacted" in await client.say("Go on.")
        trace = read_trace(tmp_path / ".codex")
        assert_as_served(trace, r)
        assert [session.parent for session in trace.sessions] == [None, main, None, None]


async def test_opencode_s_exports_with_a_sub_agent(tmp_path):
    async with watched(1) as r:
        client = OpenCode(tmp_path, r.url)
        await client.say(client.shell)
        await client.say(
            '[[call task {"description": "Count", "prompt": "Count the kites.", "subagent_type": "general"}]]'
        )
        main = re.search(r"ses_\w+", await client.command("session", "list"))[0]
        exported = await client.command("export", main)
        save(tmp_path, exported, "exports/main.json")
        assert "sub-agents" in read_trace(tmp_path / "exports").guesses
        (sub_agent,) = set(re.findall(r'"sessionId": "(ses_\w+)"', exported)) - {main}
        save(tmp_path, await client.command("export", sub_agent), "exports/sub-agent.json")

        trace = read_trace(tmp_path / "exports")
        assert_as_served(trace, r, least_tokens=2000)  # the request for a title is shorter, and is not exported
        assert [session.parent for session in trace.sessions] == [None, main]


async def test_litellm_s_spend_logs_as_json_and_as_a_table(tmp_path):
    async with watched(1) as r, litellm(tmp_path, r.url, **{DEFAULT_MODEL: {}, "claude-*": {}}) as url:
        await chat(url, words(3000, 1))
        await claude_code(url, words(4000, 2))
        spend = tmp_path / "spend.jsonl"
        await until(lambda: spend.exists() and spend.read_text().count("\n") == 8, timeout=60)
        rows = list(map(json.loads, spend.read_text().splitlines()))
        no_text = [row | {"proxy_server_request": "{}", "response": "{}"} for row in rows]  # its default
        for path, guessed in (
            (spend, False),
            (tmp_path / "callback.jsonl", False),
            (save(tmp_path, table(*rows), "spend.csv"), False),
            (save(tmp_path, json.dumps({"data": no_text[::-1]}), "page.json"), True),
        ):
            trace = read_trace(path)
            assert_as_served(trace, r)
            assert ("prefixes" in trace.guesses) == guessed
