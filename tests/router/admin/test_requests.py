"""From a complaint to a cause: `router requests`, and the history that it searches."""

import asyncio
import json
from datetime import datetime

import pytest

from router.admin.causes import WAITS, describe_ended
from router.admin.client import RouterClient
from router.scheduling import Wait
from router.telemetry import Outcome, RequestRecord, history
from tests.rig import ADMIN_KEY, body, rig, words
from tests.router.commands import router
from tests.router.proxy.keys import as_key, key
from tests.router.proxy.test_overload import crowded

SESSION = "0b5c7f0e-3d52-4c0b-9d55-5d3c1a2b7e11"


async def find(r, query="", problems_only=False, limit=100):
    async with RouterClient(r.url, ADMIN_KEY) as client:
        return (await client.requests(query, problems_only, limit)).requests


async def ids_found(r, query="", **options):
    return [request.record["request_id"] for request in await find(r, query, **options)]


async def say(r, request_id, key_name="ann", headers=None, **fields):
    headers = as_key(key_name) | {"x-request-id": request_id} | (headers or {})
    return await r.ask("messages", body("messages", "The code word is swordfish", **fields), headers=headers)


async def test_requests_are_found_by_whatever_a_user_can_quote():
    claude_code = {"x-claude-code-session-id": SESSION}
    async with rig(1, api_keys=[key("ann"), key("bob")], admin_key=ADMIN_KEY) as r:
        await say(r, "main", headers=claude_code)
        await say(r, "sub-agent", headers=claude_code | {"x-claude-code-agent-id": "a1"})
        await say(r, "child", headers={"thread-id": "t2", "x-codex-parent-thread-id": SESSION})
        await say(r, "in-body", metadata={"user_id": json.dumps({"session_id": SESSION})})
        await say(r, "other", "bob", {"x-session-id": "another"})
        await r.settled()

        assert await ids_found(r, f" {SESSION} ") == ["in-body", "child", "sub-agent", "main"]
        assert await ids_found(r, "t2") == ["child"]
        assert await ids_found(r, "bob") == ["other"]
        assert await ids_found(r, "nobody") == []
        assert await ids_found(r, limit=2) == ["other", "in-body"]
        (other,) = await find(r, "other")
        assert await ids_found(r, other.record["session"]) == ["other"]
        assert await ids_found(r, other.record["engine_request_id"]) == ["other"]
        everything = await r.send("GET", "/status/requests", headers={"x-api-key": ADMIN_KEY})

    assert sum(other.record["time_s"].values()) == pytest.approx(other.elapsed_s, abs=0.005)
    for private in "swordfish", "ann-secret", ADMIN_KEY, SESSION:
        assert private.encode() not in everything.data


@pytest.mark.parametrize(
    ("key_name", "error"),
    [("stranger", "invalid_api_key"), ("ann", "model_not_found"), ("bob", "model_not_allowed")],
)
async def test_a_request_that_was_refused_before_it_was_parsed_is_found_by_its_session(key_name, error):
    async with rig(1, api_keys=[key("ann"), key("bob", models=["small"])], admin_key=ADMIN_KEY) as r:
        await say(r, "refused", key_name, {"x-claude-code-session-id": SESSION}, model="unknown")
        (refused,) = await find(r, SESSION)
    assert refused.record["error"] == error


async def test_a_request_that_its_keys_quota_refused_is_found_by_its_session():
    async with rig(1, api_keys=[key("ann", tokens_per_minute=1)], admin_key=ADMIN_KEY) as r:
        for request_id in "served", "refused":
            await say(r, request_id, headers={"x-session-id": SESSION})
        (refused,) = await find(r, SESSION, problems_only=True)
    assert refused.record["request_id"] == "refused"
    assert refused.summary == "Refused: its key was over its tokens_per_minute."


async def test_open_requests_come_first_and_say_what_they_wait_for():
    async with crowded() as r:
        (queued,) = await find(r, "queued")
        await r.ask("chat", body("chat", words(1000, 1)))
        states = [request.state for request in await find(r)]
    assert queued.summary == "Waiting for a worker with free KV memory."
    assert "outcome" not in queued.record
    assert states == ["open", "open", "overloaded"]


async def test_the_history_is_bounded_and_no_flood_pushes_out_peoples_turns(monkeypatch):
    for bound in "MAX_INTERACTIVE", "MAX_BATCH", "MAX_UNSENT":
        monkeypatch.setattr(history, bound, 2)
    async with rig(1, api_keys=[key("ann"), key("evals", priority="batch")], admin_key=ADMIN_KEY) as r:
        for key_name in "ann", "evals", "stranger":
            for number in range(3):
                await say(r, f"{key_name}{number}", key_name)
        assert await ids_found(r) == ["stranger2", "stranger1", "evals2", "evals1", "ann2", "ann1"]


async def test_the_command_shows_where_the_time_went():
    async with rig(1, admin_key=ADMIN_KEY) as r:

        async def run(*arguments, key=ADMIN_KEY):
            return await asyncio.to_thread(router, "requests", "--url", r.url, "--key", key, *arguments)

        answer = await r.ask("chat", body("chat", words(2000), stream=True), SESSION)
        await r.settled()
        shown = await run(SESSION)
        as_json = await run(SESSION, "--json")
        nothing = await run("--problems")
        no_key = await run(key="")
        too_many = await run("--limit", "5000")

    assert shown.status == 0
    for expected in answer.headers["x-request-id"], answer.worker, "prefill ", "first token after":
        assert expected in " ".join(shown.out.split())
    assert [request["state"] for request in json.loads(as_json.out)["requests"]] == ["ok"]
    assert nothing.status == 1
    assert "No late or failed request" in nothing.err
    assert no_key.status == 2
    assert "ROUTER_ADMIN_KEY" in no_key.err
    assert "limit" in too_many.err


async def test_a_request_of_an_earlier_day_is_shown_with_its_date():
    async with rig(1) as r:
        r.on_ended(lambda record, job: setattr(record, "time", datetime(2026, 3, 4, 12).timestamp()))
        await r.ask("chat", body("chat", "Hello"))
        await r.settled()
        shown = await asyncio.to_thread(router, "requests", "--url", r.url)
    assert shown.out.startswith("2026-03-04 12:00:00 ")


@pytest.mark.parametrize(
    ("outcome", "fields", "summary"),
    [
        ("ok", {"time_s": {"prefill": 0.2, "decode": 4}}, "Spent 4.0 s generating its reply."),
        (
            "ok",
            {"on_time": False, "held_for": "prefill_queue", "time_s": {"hold": 9.1, "prefill": 2, "decode": 30}},
            "Late first token: 9.1 s waiting for its turn to prefill.",
        ),
        (
            "ok",
            {"on_time": False, "prompt_tokens": 90_000, "time_s": {"prefill": 16}},
            "Late first token: 16.0 s prefilling a prompt of 90,000 tokens, with 512 cached.",
        ),
        (
            "ok",
            {"on_time": False, "prompt_tokens": 9000, "time_s": {"prefill": 4.8}, "predicted_s": {"prefill": 0.4}},
            "Late first token: 4.8 s prefilling a prompt of 9,000 tokens, with 512 cached. "
            "Its prefill took 12.0 times as long as predicted.",
        ),
        (
            "ok",
            {"time_s": {"prefill": 0.5, "decode": 9}, "predicted_s": {"prefill": 0.1, "decode": 3}},
            "Spent 9.0 s generating its reply. Its decode took 3.0 times as long as predicted.",
        ),
        ("ok", {"time_s": {"decode": 9}, "predicted_s": {"decode": 5}}, "Spent 9.0 s generating its reply."),
        (
            "client_left",
            {"time_s": {"admission": 30}},
            "The client left, after 30.0 s waiting for room for a new session.",
        ),
        ("cut", {"error": "worker_hung"}, "Failed: the worker stopped making progress."),
        ("bad_request", {"status": 422}, "Refused: the worker answered 422."),
        ("bad_request", {"error": "invalid_json"}, "Refused: invalid_json."),
    ],
)
def test_a_summary_names_the_cause(outcome, fields, summary):
    assert describe_ended(RequestRecord(0, "id", "chat", Outcome(outcome), **fields), reused_tokens=512) == summary


def test_every_wait_has_its_words():
    assert set(WAITS) == set(Wait)
