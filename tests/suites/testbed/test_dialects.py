"""Every dialect, and the requests of real clients, through the router to a real vLLM."""

import pytest

from bench.testbed.fleet import MODEL
from tests import client_shapes
from tests.conversations import new_text
from tests.rig import PATHS
from tests.suites.testbed.support import assert_hit, request, served


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("dialect", PATHS)
async def test_a_reply_arrives_whole_and_its_usage_is_read(router, dialect, stream):
    async with router() as r:
        answer = await r.ask(dialect, request(dialect, new_text(1_000), tokens=20, stream=stream))
        await r.settled()
        (record,) = r.records
        assert answer.text == " the" * 20
        assert record.outcome == "ok"
        assert record.output_tokens == 20
        assert 1_000 <= record.prompt_tokens <= 1_100


@pytest.mark.parametrize("dialect", PATHS)
async def test_a_prompt_over_the_context_is_the_clients_error(router, dialect):
    async with router() as r:
        answer = await r.ask(dialect, request(dialect, new_text(30_000)))
        assert answer.status == 400
        assert answer.error["message"]


# For each request, the conversation that it belongs to: main, title or sub-agent.
CLIENTS = {
    "../../suites/testbed/claude-code": "mmmmmsm",  # Claude Code 2.1.358: a greeting, a command and a sub-agent
    "litellm-claude-code": "mmmm",
    "litellm-chat": "mmmm",
    "codex": "mmmm",
    "opencode-sub-agent": "tmsm",
}


@pytest.mark.parametrize("client", CLIENTS, ids=lambda client: client.rpartition("/")[2])
async def test_a_real_clients_later_turns_stay_home_and_hit_the_cache(router, client):
    async with router(model_aliases={"claude-*": MODEL, "Qwen/*": MODEL}) as r:
        latest = {}
        for conversation, sent in zip(CLIENTS[client], client_shapes.load(client), strict=True):
            limit = "max_output_tokens" if "responses" in sent["path"] else "max_tokens"
            record = await served(r, sent["path"], sent["body"] | {limit: 16}, headers=sent["headers"])
            assert record.outcome == "ok"
            if earlier := latest.get(conversation):
                assert record.worker == earlier.worker
                assert record.reason == "home"
                assert_hit(record, earlier)
            latest[conversation] = record
        assert "s" not in latest or latest["s"].session != latest["m"].session
