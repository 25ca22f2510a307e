"""A key's models and its tokens a minute, and what is counted by model and key."""

import asyncio
import json

import pytest

from loadgen.fleet import DEFAULT_MODEL
from loadgen.traces.workload import open_source
from router.profiles import load_profile
from router.proxy import ApiKey, OverQuota, TokenQuotas
from tests.manual_clock import ManualClock
from tests.rig import HEAVY, body, rig, until, words

KEY = {"x-api-key": "secret"}
TWO_MODELS = {"overrides": {1: {"model": "other", "loras": "ours,theirs"}}}


def keys(**fields):
    return [{"name": "team", "key": "secret", **fields}]


async def test_a_key_reaches_only_its_models_by_any_name():
    aliases = {"big": DEFAULT_MODEL, "small": "other"}
    async with rig(2, fleet=TWO_MODELS, api_keys=keys(models=["o*"]), model_aliases=aliases) as r:
        for model in "other", "ours", "small":
            assert (await r.ask("chat", body("chat", "hi", model=model), headers=KEY)).status == 200
        refused = [{"model": name} for name in (DEFAULT_MODEL, "big", "theirs", "other:theirs", "nothing", None)]
        for fields in *refused, {"model": "other", "lora_path": "theirs"}:
            answer = await r.ask("chat", body("chat", "hi", **fields), headers=KEY)
            assert answer.status == 403
            assert DEFAULT_MODEL not in answer.error["message"]
        listed = (await r.send("GET", "/v1/models", headers=KEY)).json["data"]
        assert sorted(entry["id"] for entry in listed) == ["other", "ours", "small"]


async def test_a_key_past_its_tokens_a_minute_is_told_when_to_come_back_and_failures_cost_it_nothing():
    async with rig(1, api_keys=keys(tokens_per_minute=3000)) as r:
        r.fleet.workers[0].fail(500, 3)
        statuses = [(await r.ask("chat", body("chat", words(2000)), headers=KEY)).status for _ in range(4)]
        refused = await r.ask("chat", body("chat", words(2900)), headers=KEY)
        assert statuses == [500, 500, 500, 200]
        assert refused.error["code"] == "key_tokens"
        assert refused.status == 429
        assert 10 < int(refused.headers["Retry-After"]) <= 45


async def test_a_key_is_never_told_to_wait_so_long_that_claude_code_gives_up():
    async with rig(1, api_keys=keys(tokens_per_minute=100)) as r:
        await r.ask("chat", body("chat", words(2000)), headers=KEY)
        refused = await r.ask("chat", body("chat", "hi"), headers=KEY)
    assert refused.headers["Retry-After"] == "60"
    assert refused.headers["Retry-After-Ms"] == "60000"


async def test_a_wrong_key_is_told_not_to_retry():
    async with rig(1, api_keys=keys()) as r:
        refused = await r.ask("messages", body("messages", "hi"), headers={"x-api-key": "wrong"})
    assert refused.status == 401
    assert refused.headers["x-should-retry"] == "false"
    assert "x-api-key" not in refused.error["message"]  # Claude Code would tell its user to log in


async def test_a_quota_refills_by_the_second_and_a_large_prompt_is_paid_off():
    clock = ManualClock()
    key = ApiKey(name="a", tokens_per_minute=600)
    quotas = TokenQuotas(clock)
    quotas.settle(key, quotas.take(key, 1000), 1200)
    with pytest.raises(OverQuota) as refused:
        quotas.take(key, 100)
    assert refused.value.wait_s == 70
    await clock.advance(70)
    assert quotas.take(key, 100) == 100


async def test_tokens_are_counted_by_model_and_key(tmp_path):
    async with rig(2, fleet=TWO_MODELS, api_keys=keys(), capture=tmp_path / "trace.jsonl") as r:
        models = DEFAULT_MODEL, DEFAULT_MODEL, "ours"
        usage = [(await r.ask("chat", body("chat", words(1500), model=m), headers=KEY)).json["usage"] for m in models]
        await r.settled()
        assert r.count("cached_tokens_total", model=DEFAULT_MODEL, key="team") == 1024
        assert r.count("tokens_total", model="other", key="team", kind="prompt") == usage[2]["prompt_tokens"]
        assert await r.metric("tokens_total") == sum(counts["total_tokens"] for counts in usage)
        assert not await r.metric("requests_total", model="ours")
    assert tuple(json.loads(row)["model"] for row in (tmp_path / "trace.jsonl").read_text().splitlines()[1:]) == models
    assert "model (its 2 are taken for one)" in open_source(str(tmp_path / "trace.jsonl")).trace.guesses


async def test_a_handoffs_tokens_are_not_counted_as_cached():
    async with rig(1, 1, policy="threshold") as r:
        assert (await r.ask("chat", body("chat", words(2 * HEAVY)))).reason == "heavy"
        await r.settled()
        assert not await r.metric("cached_tokens_total")


async def test_a_model_has_its_own_profile_policy_and_settings(tmp_path, caplog):
    own = tmp_path / "own.yaml"
    own.write_text(load_profile().model_copy(update={"step_base_s": 1}).model_dump_json())
    models = {"other": {"profile": str(own), "policy": "Round_Robin", "max_active": 1}, "othr": {}}
    async with rig(3, fleet={"overrides": {n: {"model": "other"} for n in (1, 2)}}, models=models) as r:
        turns = [await r.ask("chat", body("chat", "a", "b", "c", model="other"), "s") for _ in range(2)]
        assert turns[0].worker != turns[1].worker
        assert "did you mean 'other'" in caplog.text
        fleet = r.router.scheduler.fleet
        assert [fleet.models[name].cost.profile.step_base_s for name in ("other", DEFAULT_MODEL)] == [1, 0.0055]
        for worker in r.fleet.workers:
            worker.freeze()
        asking = [r.begin("chat", body("chat", "hi", model=model)) for model in ["other", DEFAULT_MODEL] * 3]
        await until(lambda: [worker.active for worker in r.fleet.workers] == [3, 1, 1] and r.queued_jobs())
        for worker in r.fleet.workers:
            worker.thaw()
        assert all(answer.text for answer in await asyncio.gather(*asking))
