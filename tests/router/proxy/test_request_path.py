"""The request path, judged by the fleet's own counters and by what the engines received."""

import json
from copy import copy
from itertools import product

import pytest

from loadgen.fleet import DEFAULT_MODEL, expected_reply
from tests.rig import HEAVY, PATHS, body, rig, until, words

SETUPS = [("nixl", "vllm"), ("mooncake", "vllm"), ("store", "vllm"), ("store", "sglang")]


@pytest.mark.parametrize("policy", ["threshold", "aggregate"])
@pytest.mark.parametrize(("handoff", "engine"), SETUPS)
async def test_a_heavy_first_turn_moves_once_and_later_turns_hit_the_home(handoff, engine, policy):
    async with rig(2, 1, {"engine": engine}, handoff=handoff, policy=policy) as r:
        aggregator = r.fleet.workers[0]
        for seed, (dialect, stream) in enumerate(product(PATHS, (False, True))):
            prompt = words(2 * HEAVY, seed)
            session = f"s{seed}" if stream else None
            before = {worker.url: copy(worker.counters) for worker in r.fleet.workers}
            first_body = body(dialect, prompt, stream=stream)
            first = await r.ask(dialect, first_body, session)
            home = r.worker(first.worker)
            assert first.text == expected_reply(PATHS[dialect], first_body)
            assert (first.reason, first.headers["x-router-prefill-worker"]) == ("heavy", aggregator.url)
            assert aggregator.counters.computed_tokens - before[aggregator.url].computed_tokens >= 2 * HEAVY
            assert home.counters.computed_tokens - before[home.url].computed_tokens <= 512
            assert home.counters.pulled_tokens - before[home.url].pulled_tokens >= 2 * HEAVY - 512

            pulled = home.counters.pulled_tokens
            cached = home.counters.cached_tokens
            legs = len(aggregator.requests)
            second = await r.ask(dialect, body(dialect, prompt, first.text, " and more", stream=stream), session)
            assert (second.worker, second.reason) == (home.url, "home")
            assert "x-router-prefill-worker" not in second.headers
            assert home.counters.cached_tokens - cached >= 2 * HEAVY - 512
            assert (home.counters.pulled_tokens, len(aggregator.requests)) == (pulled, legs)
        assert aggregator.counters.generated_tokens == 8
        assert not aggregator.pinned
        assert await r.metric("handoffs_total", outcome="completed") == 8
        await until(lambda: r.count("transfers_total", result="arrived") == 8)


async def test_a_light_first_turn_is_not_moved():
    async with rig(2, 1) as r:
        answer = await r.ask("chat", body("chat", words(HEAVY // 2)))
        assert answer.reason == "new"
        assert not r.fleet.workers[0].requests
        assert r.worker(answer.worker).counters.computed_tokens >= HEAVY // 2


@pytest.mark.parametrize("fields", [{"n": 2}, {"prompt": [words(HEAVY), words(HEAVY, 1)]}])
async def test_several_samples_or_prompts_are_not_handed_off(fields):
    async with rig(1, 1) as r:
        await r.ask("completions", body("completions", words(2 * HEAVY), **fields))
        assert not r.fleet.workers[0].requests
        assert r.fleet.workers[1].requests


@pytest.mark.parametrize("engine", ["vllm", "sglang", "plain"])
async def test_a_body_that_needs_no_edit_arrives_byte_for_byte(engine):
    data = b'{ "messages":[{"role":"user","content":"caf\\u00e9"}],\n "model":"%s", "new_field":[1.50, 1e3]}' % (
        DEFAULT_MODEL.encode()
    )
    async with rig(1, fleet={"engine": engine}) as r:
        headers = {"anthropic-beta": "x", "x-request-id": "mine-1", "x-override-model": "y"}
        answer = await r.send("POST", PATHS["chat"] + "?beta=true&a=%2F%20", data=data, headers=headers)
        (received,) = r.fleet.workers[0].requests
        assert (answer.status, answer.headers["x-request-id"]) == (200, "mine-1")
        assert received.body == data
        assert received.path.startswith(PATHS["chat"] + "?beta=true&a=")
        assert received.headers["anthropic-beta"] == "x"
        assert "x-override-model" not in received.headers
        assert r.router.registry.backends[answer.worker].engine == engine


async def test_a_clients_own_transfer_fields_are_removed():
    params = {"do_remote_prefill": True}
    transfer = {"kv_transfer_params": params, "ec_transfer_params": params, "bootstrap_host": "h"}
    extra = transfer | {"vllm_xargs": transfer | {"a": 1}, "sampling_params": {"extra_args": transfer | {"b": 2}}}
    kept = {"vllm_xargs": {"a": 1}, "sampling_params": {"extra_args": {"b": 2}}}
    async with rig(1) as r:
        await r.ask("chat", body("chat", "hi", **extra))
        assert json.loads(r.fleet.workers[0].requests[0].body) == body("chat", "hi", **kept)


@pytest.mark.parametrize("asked", [False, True])
async def test_usage_is_read_from_every_stream_and_shown_only_to_clients_that_asked(asked):
    async with rig(1) as r:
        options = {"stream_options": {"include_usage": True}} if asked else {}
        answer = await r.ask("chat", body("chat", words(100), stream=True, **options))
        assert any(event.get("usage") for event in answer.events) == asked
        assert answer.data.endswith(b"data: [DONE]\n\n")
        assert await r.metric("tokens_total", kind="prompt") == r.fleet.workers[0].counters.prompt_tokens
        assert await r.metric("tokens_total", kind="output") == r.fleet.workers[0].counters.generated_tokens


@pytest.mark.parametrize("dialect", PATHS)
async def test_predicted_hits_follow_the_engines(dialect):
    async with rig(2) as r:
        turns = [words(8000)]
        for turn in range(4):
            answer = await r.ask(dialect, body(dialect, *turns, stream=bool(turn % 2)))
            turns += [answer.text, words(700, turn + 1)]
        reported = await r.metric("reported_cached_tokens_total", dialect=dialect)
        assert reported >= 3 * 7680
        assert await r.metric("mispredicted_cached_tokens_total", dialect=dialect) <= 3 * 512
        assert await r.metric("ttft_seconds_count", path="local") == 2
        assert await r.metric("latency_seconds_count", path="local") == 4


async def test_routes_that_generate_nothing_are_proxied():
    async with rig(1) as r:
        tokens = (await r.ask("/tokenize", {"model": DEFAULT_MODEL, "prompt": words(5)})).json["tokens"]
        answers = [
            await r.ask("/detokenize", {"model": DEFAULT_MODEL, "tokens": tokens}),
            await r.ask("/v1/embeddings", {"model": DEFAULT_MODEL, "input": "hello"}),
            await r.ask("/v1/messages/count_tokens", body("messages", words(50))),
        ]
        assert len(tokens) == 5
        assert {(answer.status, answer.reason) for answer in answers} == {(200, "stateless")}
        assert await r.metric("sessions") == 0
        assert await r.metric("tokens_total") == answers[1].json["usage"]["prompt_tokens"]


@pytest.mark.parametrize("stream", [False, True])
async def test_sglang_generate_names_no_model_and_is_handed_off(stream):
    async with rig(1, 1, {"engine": "sglang"}, handoff="store") as r:
        answer = await r.ask("/generate", {"text": words(2 * HEAVY), "stream": stream})
        assert (answer.status, answer.reason) == (200, "heavy")
        assert r.fleet.workers[0].counters.generated_tokens == 1
        assert await r.metric("tokens_total", kind="output") == r.fleet.workers[1].counters.generated_tokens


async def test_a_request_goes_only_to_workers_that_list_its_model():
    async with rig(3, fleet={"overrides": {2: {"model": "other"}}}, policy="round-robin") as r:
        listed = {entry["id"] for entry in (await r.send("GET", "/v1/models")).json["data"]}
        others = {(await r.ask("chat", body("chat", "hi", model="other"))).worker for _ in range(3)}
        usual = {(await r.ask("chat", body("chat", "hi"))).worker for _ in range(4)}
        assert listed == {DEFAULT_MODEL, "other"}
        assert others == {r.fleet.urls[2]}
        assert usual == set(r.fleet.urls[:2])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stored_response_is_used_only_on_the_worker_that_made_it(stream):
    async with rig(3, 1, {"response_store": True}, policy="round-robin") as r:
        first = await r.ask("responses", body("responses", "hi", stream=stream))
        response_id = first.events[0]["response"]["id"] if stream else first.json["id"]
        for _ in range(2):
            later = await r.ask("responses", body("responses", words(2 * HEAVY), previous_response_id=response_id))
            read = await r.send("GET", f"/v1/responses/{response_id}")
            cancel = await r.send("POST", f"/v1/responses/{response_id}/cancel")
            assert (later.status, later.reason, read.json["id"]) == (200, "pinned", response_id)
            assert later.worker == read.worker == cancel.worker == first.worker
            r.router.responses.owners.clear()  # as after a restart
        assert (await r.send("GET", "/v1/responses/resp_unknown")).status == 404
