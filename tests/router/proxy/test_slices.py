"""Slices on the wire: each test decides where they end, whatever the scheduler would."""

import asyncio
import json
import random

import pytest

from loadgen.fleet import DEFAULT_MODEL
from router.core import Cause
from router.dialects import ReplyReader
from router.engines.slices import TokenIds
from router.proxy.slices import Slices
from router.proxy.upstream import LegFailed
from tests.rig import body, rig, until, words
from tests.router.proxy.keys import as_key, key, records_of

BLOCK = 512
PROMPT = words(3000)
IDS = list(range(3000))
ENDS = (1024, 2560)
TOOL = {"name": "read", "description": "Reads a file.", "input_schema": {"type": "object"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
EMBEDDING = {"type": "image_embeds", "image_embeds": "AAAA"}
SLICED = {
    "vllm chat": ("chat", body("chat", PROMPT, tools=[{"type": "function", "function": TOOL}])),
    "vllm completions": ("completions", body("completions", PROMPT)),
    "vllm list of one": ("completions", body("completions", prompt=[PROMPT])),
    "vllm completions ids": ("completions", body("completions", prompt=[IDS])),
    "vllm messages": ("messages", body("messages", PROMPT, system="Be brief.", tools=[TOOL])),
    "vllm responses": ("responses", body("responses", PROMPT, instructions="Be brief.")),
    "vllm generate ids": ("/inference/v1/generate", {"token_ids": IDS, "sampling_params": {"max_tokens": 9}}),
    "sglang chat": ("chat", body("chat", PROMPT, extra_key="tenant")),
    "sglang chat ids": ("chat", body("chat", "unused", input_ids=IDS)),
    "sglang completions": ("completions", body("completions", PROMPT)),
    "sglang list of one": ("completions", body("completions", prompt=[PROMPT])),
    "sglang generate": ("/generate", {"text": PROMPT}),
    "sglang generate ids": ("/generate", {"input_ids": IDS}),
}


def before_each_leg(r, prepare):
    """Runs `prepare(slices, ctx, member)` ahead of every leg of a client's own."""
    upstream = r.router.proxy.upstream
    slices = Slices(upstream)
    send = upstream.send

    async def prepared_send(ctx, member, edits, read):
        try:
            await prepare(slices, ctx, member)
        finally:
            slices.release(ctx)
        await send(ctx, member, edits, read)

    upstream.send = prepared_send


def in_slices(r):
    """Returns a list that gains each request's count of ids, and then the usage of each of its slices."""
    seen = []

    async def prepare(slices, ctx, member):
        count = await slices.tokenize(ctx, member)
        seen.append(count)
        for end in ENDS if count else ():
            seen.append(await slices.send(ctx, member, end))

    before_each_leg(r, prepare)
    return seen


def tell_clients(monkeypatch, cached_tokens):
    def reader(*arguments, **options):
        return ReplyReader(*arguments, **options | {"cached_tokens": cached_tokens})

    monkeypatch.setattr("router.proxy.exchange.ReplyReader", reader)


def paths(r):
    return [received.path for received in r.fleet.workers[0].requests if received.path != "/detokenize"]


def counts(answer):
    """Every count of tokens in a reply, in order."""

    def found(value):
        fields = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        for name, each in fields:
            if isinstance(each, int) and str(name).endswith(("_tokens", "device", "host", "storage")):
                yield name, each
            yield from found(each)

    if answer.data.startswith(b"{"):
        return list(found(answer.json))
    # A stream's chunks depend on timing, so a repeated count is taken once.
    return list(dict.fromkeys(pair for pair in found(answer.events) if pair[0] != "completion_tokens"))


@pytest.mark.parametrize("case", SLICED)
async def test_each_slice_and_then_the_request_find_the_last_slice_cached(case):
    dialect, document = SLICED[case]
    async with rig(1, fleet={"engine": case.split()[0]}, api_keys=[key("ann"), key("bob")]) as r:
        seen = in_slices(r)
        records = records_of(r)
        for name in "ann", "bob":  # the second finds none of the first's slices
            seen.clear()
            answer = await r.ask(dialect, document | {"stream": True}, headers=as_key(name))
            await r.settled()
            count, first, second = seen
            assert answer.status == 200
            assert count == records[-1].prompt_tokens
            assert (first.prompt_tokens, first.cached_tokens) == (ENDS[0], 0)
            assert (second.prompt_tokens, second.cached_tokens) == (ENDS[1], ENDS[0])
            assert records[-1].cached_tokens == ENDS[1]
        assert len(paths(r)) == 2 * (3 if case.endswith("ids") else 4)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", [case for case in SLICED if "list" not in case])
async def test_a_sliced_request_gets_the_text_and_the_counts_of_one_piece(monkeypatch, case, stream):
    dialect, document = SLICED[case]
    document = document | {"stream": stream, "return_cached_tokens_details": True}
    if stream:
        document["stream_options"] = {"include_usage": True}
    async with rig(1, fleet={"engine": case.split()[0]}) as r:
        whole = await r.ask(dialect, document | {"cache_salt": "whole"})
        in_slices(r)
        tell_clients(monkeypatch, 0)
        records = records_of(r)
        sliced = await r.ask(dialect, document | {"cache_salt": "sliced"})
        await r.settled()
    assert records[0].cached_tokens == ENDS[1]
    assert sliced.text == whole.text
    assert counts(whole)
    assert counts(sliced) == counts(whole)


@pytest.mark.parametrize("case", ["vllm chat", "vllm messages", "vllm responses", "sglang generate"])
async def test_a_reply_too_large_to_parse_gets_the_counts_of_one_piece_too(monkeypatch, case):
    monkeypatch.setattr("router.proxy.relay.WHOLE_REPLY_BYTES", 1)
    dialect, document = SLICED[case]
    lengths = {"min_tokens": 60_000, "max_tokens": 60_000, "max_output_tokens": 60_000}
    document = document | lengths | {"tools": []}
    async with rig(1, fleet={"engine": case.split()[0]}, fleet_speed=1e6) as r:
        whole = await r.ask(dialect, document | {"cache_salt": "whole"})
        in_slices(r)
        tell_clients(monkeypatch, 0)
        sliced = await r.ask(dialect, document | {"cache_salt": "sliced"})
    assert "Content-Length" not in sliced.headers
    assert counts(sliced) == counts(whole)


@pytest.mark.parametrize("dialect", ["chat", "completions"])
async def test_vllm_without_render_gives_the_same_ids_through_tokenize(dialect):
    async with rig(1, fleet={"scale_out": False}) as r:
        in_slices(r)
        records = records_of(r)
        await r.ask(dialect, body(dialect, PROMPT))
        await r.settled()
        assert paths(r)[1] == "/tokenize"
    assert records[0].cached_tokens == ENDS[1]


@pytest.mark.parametrize(
    ("fleet", "dialect", "fields", "calls"),
    [
        ({"engine": "plain"}, "chat", {}, 0),
        ({"engine": "sglang"}, "messages", {}, 0),
        ({"engine": "sglang"}, "responses", {}, 0),
        ({"scale_out": False}, "messages", {}, 1),
        ({"scale_out": False}, "chat", {"reasoning_effort": "low"}, 1),
    ],
)
async def test_a_request_whose_ids_cannot_be_had_goes_in_one_piece(fleet, dialect, fields, calls):
    async with rig(1, fleet=fleet) as r:
        seen = in_slices(r)
        answer = await r.ask(dialect, body(dialect, PROMPT, **fields))
        assert len(paths(r)) == calls + 1
    assert seen == [None]
    assert answer.status == 200


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_prompt_that_is_too_long_is_refused_with_no_slice(engine, unknown_context):
    async with rig(1, fleet={"engine": engine, "context": 2048}) as r:
        seen = in_slices(r)
        answer = await r.ask("chat", body("chat", PROMPT))
    assert seen == [None]
    assert answer.error["code"] == "context_length_exceeded"


async def test_no_slice_carries_an_id_that_sglang_would_die_of():
    async with rig(1, fleet={"engine": "sglang"}) as r:
        seen = in_slices(r)
        answer = await r.ask("/generate", {"input_ids": [2**31 + 5, *IDS]})
        assert r.fleet.workers[0].up
    assert seen == [None]
    assert answer.error["code"] == "invalid_token_id"


async def test_a_tokenizer_that_is_slow_or_gone_raises_nothing(monkeypatch):
    async with rig(1) as r:
        results = []

        async def prepare(slices, ctx, member):
            monkeypatch.setattr("router.proxy.slices.TOKENIZE_TIMEOUT_S", 0)
            results.append(await slices.tokenize(ctx, member))
            monkeypatch.undo()
            r.fleet.workers[0].kill()
            results.append(await slices.tokenize(ctx, member))
            results.append(ctx.leg)

        before_each_leg(r, prepare)
        await r.ask("chat", body("chat", PROMPT))
    assert results[:3] == [None, None, None]


async def test_a_slice_has_its_requests_adapter_salt_priority_tag_and_rank_and_nothing_else():
    fleet = {"loras": "tuned", "ranks": 2, "kv_events": "map", "api_key": "inner"}
    config = {"api_keys": [key("ann", priority="batch")], "kv_events": True, "worker_api_key": "inner"}
    async with rig(1, fleet=fleet, **config) as r:
        await until(lambda: sum(member.tags_sessions for member in r.router.pool.members.values()) == 2)
        in_slices(r)
        records = records_of(r)
        fields = {"model": "tuned", "store": True, "kv_transfer_params": {"do_remote_decode": True}}
        await r.ask("responses", body("responses", PROMPT, **fields), "one", as_key("ann"))
        await r.settled()
        render, first, second, request = r.fleet.workers[0].requests
    own = json.loads(request.body)
    sent = json.loads(first.body)
    assert len(sent.pop("prompt")) == ENDS[0]
    assert sent == {
        "model": "tuned",
        "cache_salt": own["cache_salt"],
        "stream": False,
        "max_tokens": 1,
        "ignore_eos": True,
    }
    for header in "Authorization", "X-Vllm-Priority", "X-Session-ID", "X-Data-Parallel-Rank":
        assert first.headers[header] == request.headers[header]
    assert "kv_transfer_params" not in json.loads(render.body)
    assert len({each.headers["X-Request-Id"] for each in (first, second, request)}) == 3
    assert records[0].engine_request_id == own["request_id"]


async def test_sglangs_generate_is_sliced_on_its_rank_and_under_ids_of_the_routers():
    async with rig(1, fleet={"engine": "sglang", "ranks": 2}) as r:
        in_slices(r)
        await r.ask("/generate", {"text": PROMPT, "rid": "mine", "lora_path": "tuned"})
        first, second, request = (json.loads(each.body) for each in r.fleet.workers[0].requests[-3:])
    assert first["routed_dp_rank"] == request["routed_dp_rank"]
    assert first["lora_path"] == "tuned"
    assert request["rid"] == "mine"
    assert len({first["rid"], second["rid"], request["rid"]}) == 3


async def test_the_ids_count_against_the_memory_limit_until_they_are_released():
    async with rig(1) as r:
        held = []

        async def prepare(slices, ctx, member):
            limiter = r.router.limiter
            held.append(limiter.buffered_bytes)
            for _ in range(2):
                await slices.tokenize(ctx, member)
                held.append(limiter.buffered_bytes)
            slices.release(ctx)
            held.append(limiter.buffered_bytes)
            limiter.limits = limiter.limits.model_copy(update={"max_held_bytes": held[1] - 1})
            held.append(await slices.tokenize(ctx, member))

        before_each_leg(r, prepare)
        await r.ask("completions", body("completions", prompt=IDS))
    with_ids = held[0] + len(",".join(map(str, IDS)))
    assert held[1] == pytest.approx(with_ids, abs=5)
    assert held[2:] == [held[1], held[0], None]


@pytest.mark.parametrize(
    ("fault", "cause", "status"),
    [
        (lambda worker: worker.fail(503), Cause.STATUS, 503),
        (lambda worker: worker.fail(200), Cause.STATUS, 502),
        (lambda worker: worker.abort(), Cause.STATUS, 502),
    ],
)
async def test_a_failed_slice_raises_as_any_leg_does(fault, cause, status):
    async with rig(1) as r:
        failures = []

        async def prepare(slices, ctx, member):
            await slices.tokenize(ctx, member)
            fault(r.fleet.workers[0])
            with pytest.raises(LegFailed) as failed:
                await slices.send(ctx, member, BLOCK)
            failures.append((failed.value.cause, failed.value.error.status, failed.value.as_sent, ctx.leg.member))

        before_each_leg(r, prepare)
        await r.ask("chat", body("chat", PROMPT))
        assert failures == [(cause, status, None, r.member(r.fleet.workers[0]))]


async def test_a_client_that_leaves_stops_its_slice():
    async with rig(1) as r:
        worker = r.fleet.workers[0]
        in_slices(r)
        worker.freeze()
        asking = r.begin("chat", body("chat", PROMPT))
        await until(lambda: worker.active)
        assert len(r.member(worker).legs) == 1
        asking.cancel()
        await asyncio.gather(asking, return_exceptions=True)
        await until(lambda: not worker.active)
        assert paths(r) == ["/v1/chat/completions/render", "/v1/completions"]


async def test_the_parser_says_which_requests_may_be_sliced():
    never = [
        ("chat", body("chat", messages=[{"role": "user", "content": [IMAGE]}])),
        ("chat", body("chat", messages=[{"role": "user", "content": [IMAGE]}], input_ids=IDS)),
        ("chat", body("chat", messages=[{"role": "user", "content": [EMBEDDING]}])),
        ("chat", body("chat", "hi", truncate_prompt_tokens=-1)),
        ("chat", body("chat", "hi", prompt_logprobs=0)),
        ("chat", body("chat", "hi", use_beam_search=True)),
        ("completions", body("completions", prompt=["a", "b"])),
        ("completions", body("completions", prompt=["a"], cache_salt=["s"])),
        ("completions", body("completions", "hi", prompt_embeds="AAAAAAAA")),
        ("responses", body("responses", "hi", truncation="auto")),
        ("responses", body("responses", "hi", background=True)),
        ("/generate", {"text": "hi", "image_data": "AAAAAAAA"}),
        ("/generate", {"text": "hi", "session_params": {"id": "a"}}),
        ("/inference/v1/generate", {"token_ids": IDS, "sampling_params": {"skip_reading_prefix_cache": True}}),
        ("/v1/embeddings", {"model": DEFAULT_MODEL, "input": "hi"}),
    ]
    unset = {"previous_response_id": None, "background": False, "truncation": "disabled"}
    always = [*SLICED.values(), ("responses", body("responses", "hi", **unset)), ("chat", body("chat", "hi", n=2))]
    async with rig(1) as r:
        requests = []

        async def prepare(slices, ctx, member):
            requests.append(ctx.parsed.request)

        before_each_leg(r, prepare)
        for expected, cases in (False, never), (True, always):
            for dialect, document in cases:
                requests.clear()
                await r.ask(dialect, document)
                assert requests[0].may_slice is expected, document
        assert requests[0].dialect == "chat"


async def test_clients_reach_none_of_the_routes_that_slices_use_and_they_do_not():
    hidden = [f"/v1/{name}/render" for name in ("chat/completions", "completions", "messages", "responses")]
    hidden += ["/v1/chat/completions/derender", "/v1/completions/derender", "/cohere/v2/chat/render"]
    hidden += ["/inference/v1/abort_requests", "/abort_requests"]
    async with rig(1) as r:
        for path in hidden:
            assert (await r.ask(path, body("chat", "hi"))).status == 404, path
        assert not paths(r)


def test_every_prefix_of_the_ids_is_cut_exactly():
    chance = random.Random(0)
    for count in 1, 1023, 1024, 1025, 5000:
        ids = [chance.randrange(10 ** chance.randrange(1, 7)) for _ in range(count)]
        kept = TokenIds(json.dumps(ids).encode())
        for end in 1, 1023, 1024, 1025, 2048, count - 1, count, *chance.choices(range(count), k=20):
            assert json.loads(bytes(kept.prefix(end))) == ids[:end]
