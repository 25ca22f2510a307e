"""The router in front of two real vLLM engines with NIXL."""

import asyncio
import json
import random
from dataclasses import replace

import pytest

from router.profiles import load_profile
from router.scheduling import Phase
from tests.rig import PATHS, until
from tests.suites.engines.processes import CONTEXT, TOOLS, metric, prose, until_metric
from tests.suites.engines.routed import (
    HEAVY_WORDS,
    KEYS,
    WAIT_S,
    check,
    command,
    greedy,
    prove_handoff,
    prove_isolation,
    prove_release,
    routed,
)
from tests.suites.engines.vllm import launched, tokens_by_source

pytestmark = pytest.mark.timeout(3600)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("dialect", PATHS)
async def test_a_heavy_first_turn_is_handed_off_and_the_second_hits_at_home(vllm, dialect, stream):
    await prove_handoff(vllm, dialect, stream)


async def test_the_release_call_frees_pinned_kv(vllm):
    await prove_release(vllm, "nixl")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_a_client_that_leaves_stops_the_home(vllm, stream):
    async with routed(vllm) as rig:
        before = await metric(vllm.home, "vllm:generation_tokens_total")
        endless = greedy(vllm, "chat", prose(10), tokens=3000, ignore_eos=True, stream=stream)
        asking = asyncio.create_task(rig.ask("chat", endless))
        await until_metric(vllm.home, "vllm:generation_tokens_total", lambda tokens: tokens >= before + 3)
        asking.cancel()
        await until_metric(vllm.home, "vllm:num_requests_running", lambda requests: requests == 0, timeout_s=30)
        assert await metric(vllm.home, "vllm:generation_tokens_total") < before + 100


async def test_a_client_that_leaves_in_the_prefill_leg_leaves_nothing_pinned(vllm):
    async with routed(vllm) as rig:
        before, steps = (
            await tokens_by_source(vllm.home),
            await metric(vllm.aggregator, "vllm:prefix_cache_queries_total"),
        )
        asking = asyncio.create_task(rig.ask("chat", greedy(vllm, "chat", prose(2 * HEAVY_WORDS), stream=True)))
        await until_prefilling(rig, vllm)
        asking.cancel()
        await until_metric(vllm.aggregator, "vllm:prefix_cache_queries_total", lambda tokens: tokens > steps)
        await until_metric(vllm.aggregator, "vllm:kv_cache_usage_perc", lambda share: share == 0, timeout_s=20)
        assert await rig.metric("handoffs_total", outcome="abandoned") == 1
        assert await tokens_by_source(vllm.home) == before


@pytest.mark.parametrize("dialect", PATHS)
@pytest.mark.parametrize("words", [CONTEXT + 10, 100 * CONTEXT])
async def test_a_prompt_over_the_context_comes_back_as_the_dialects_own_error(vllm, dialect, words):
    async with routed(vllm) as rig:
        answer = await rig.ask(dialect, greedy(vllm, dialect, prose(words)))
    assert answer.status == 400
    error = answer.json["error"]
    assert str(CONTEXT) in error["message"]
    if dialect == "messages":
        assert error["message"].startswith("prompt is too long")
    else:
        assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize("prompts", ["tokens", "chat"])
async def test_in_a_replay_predicted_hits_are_within_a_block_of_the_engines(vllm, prompts, tmp_path):
    rows = [{"format": "prefill-router-trace", "version": 1, "block_size": vllm.block_size, "time_unit": "s"}]
    for session, lengths in enumerate([(210, 270, 345), (100, 150, 230), (90, 140)]):
        for turn, tokens in enumerate(lengths):
            blocks = [0, *range(100 * session + 1, 100 * session + tokens // vllm.block_size)]  # one is shared
            times = {"timestamp": 15 * session + turn, "think_time": 0}
            rows.append(
                {"session_id": session, "input_length": tokens, "output_length": 3, "hash_ids": blocks, **times}
            )
    trace = tmp_path / "trace.jsonl"
    trace.write_text("\n".join(map(json.dumps, rows)))

    records = []
    async with routed(vllm) as rig:
        rig.on_ended(lambda record, _: records.append(record))
        options = "--prompts", prompts, "--salt", random.getrandbits(31), "--out", tmp_path / "run"
        await command("loadgen", "replay", trace, "--url", rig.url, *options)
    assert [record.outcome for record in records] == ["ok"] * 8
    assert any(record.prefill_worker for record in records)
    hits = [(r.predicted_cached_tokens, r.cached_tokens) for r in records if not r.prefill_worker]
    print("predicted and real cached tokens:", hits)
    assert sum(real >= 64 for _, real in hits) >= 5
    assert max(abs(predicted - real) for predicted, real in hits) <= vllm.block_size


async def test_check_passes_a_pair_that_hands_off(vllm):
    status, findings = await check(vllm, "nixl")
    assert status == 0
    for name in "prefix cache", "usage details", "Messages turn", "handoff":
        assert findings[name]["result"] == "ok"
    assert "--enable-auto-tool-choice" in findings["tool calls"]["advice"]


async def test_check_fails_a_handoff_that_answers_but_moves_no_kv(vllm):
    status, findings = await check(vllm, "store")
    assert status == 1
    assert findings["handoff"]["result"] == "failed"
    assert findings["handoff"]["detail"].startswith("0 of ")


async def test_check_names_what_a_wrongly_started_engine_lacks(vllm, tmp_path):
    """It has no connector and no usage details, and its template wants system messages first, as Qwen's does."""
    template = tmp_path / "system-first.jinja"
    guard = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('system comes first') }}{% endfor %}"
    template.write_text(guard + json.loads((TOOLS / "model/tokenizer_config.json").read_text())["chat_template"])
    tools = "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    with launched(tmp_path, 8110, "--chat-template", template, *tools) as engine:
        home = engine.once_up("/health")
        status, findings = await check(replace(vllm, home=home), "nixl")
    advice = {name: finding["advice"] for name, finding in findings.items() if finding["result"] == "failed"}
    assert status == 1
    assert advice.keys() == {"usage details", "handoff"}
    assert "--enable-prompt-tokens-details" in advice["usage details"]
    assert findings["Messages turn"]["result"] == "ok"  # the router keeps late system messages in place
    assert "NixlConnector" in advice["handoff"]


async def test_calibrate_writes_a_profile_of_this_engine(vllm, tmp_path):
    out = tmp_path / "cpu.yaml"
    pair = "--url", vllm.home, "--aggregator", vllm.aggregator, "--handoff", "nixl"
    status, _ = await command("loadgen", "calibrate", *pair, "--budget", 45, "--out", out)
    assert status == 0
    profile = load_profile(str(out))
    assert profile.block_size == vllm.block_size
    assert profile.context == CONTEXT
    assert profile.kv_tokens == 23_296
    assert profile.prefill_s(256) > 10 * load_profile("h20-qwen3-coder-30b").prefill_s(256)


@pytest.mark.parametrize("dialect", PATHS)
async def test_a_keys_kv_is_handed_off_and_no_other_key_finds_it(vllm, dialect):
    async def computed(url):
        return (await tokens_by_source(url))["local_compute"]

    async with routed(vllm, api_keys=KEYS) as rig:
        await prove_isolation(rig, vllm, dialect, computed)


async def test_a_killed_aggregator_fails_no_request_and_the_kv_lost_behind_a_warm_prefix_counts_as_lost(vllm):
    """Last, since the pair does not survive it. One request is between its legs, and one in its prefill leg."""
    if not vllm.aggregator_server.process:
        pytest.skip("these engines are not the suite's to kill")

    def kill_before_a_decode_leg(job):
        if job.plan.prefill_worker and job.phase is Phase.PREFILLING:
            vllm.aggregator_server.kill()

    async with routed(vllm) as rig:
        prefix = prose(100)
        async with rig.client.post(vllm.home + PATHS["chat"], json=greedy(vllm, "chat", prefix, tokens=1)):
            before = await tokens_by_source(vllm.home)
        rig.watch(leg_sent=kill_before_a_decode_leg)
        between = rig.begin("chat", greedy(vllm, "chat", f"{prefix} {prose(2 * HEAVY_WORDS)}", stream=True))
        await until_prefilling(rig, vllm)
        behind = await rig.ask("messages", greedy(vllm, "messages", prose(2 * HEAVY_WORDS)))
        assert (await between).text
        assert (await between).headers["x-router-prefill-worker"] == vllm.aggregator
        assert behind.text
        assert behind.reason == "fallback"
        assert await rig.metric("handoffs_total", outcome="prefill_failed") == 1

        counted = await tokens_by_source(vllm.home) - before
        assert counted["local_cache_hit"] >= 96
        assert counted["local_compute"] >= 4 * HEAVY_WORDS
        assert await metric(vllm.home, "vllm:nixl_num_failed_transfers_total") >= 1
        await until(lambda: rig.count("transfers_total", result="recomputed") == 1, WAIT_S)
        assert await rig.metric("transfers_total") == 1


async def until_prefilling(rig, vllm):
    """The engine reports a step only at its end, so this goes by the router's account."""
    async with asyncio.timeout(60):
        while not await rig.metric("worker_active_requests", worker=vllm.aggregator):
            await asyncio.sleep(0.05)
    await asyncio.sleep(0.5)
