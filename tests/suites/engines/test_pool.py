"""The router in front of two real vLLM engines on a Mooncake store, and then of two real SGLang servers."""

import asyncio
import itertools
import random
import secrets
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from router.kvcache import chain_seed, chain_tokens
from router.profiles import load_profile
from tests.rig import PATHS, Answer, until
from tests.router.proxy.keys import records_of
from tests.router.proxy.sliced import counts
from tests.suites.engines import mooncake, sglang, vllm
from tests.suites.engines.processes import CONTEXT, KV_TOKEN_BYTES, Pair, metric, prose
from tests.suites.engines.routed import KEYS, WAIT_S, check, greedy, prove_isolation, routed

pytestmark = pytest.mark.timeout(3600)
WORDS = 400  # SGLang asks a store for no less than 256 tokens


@dataclass
class Pooled:
    engine: str
    pair: Pair
    store: mooncake.Store
    profile: Path

    def routed(self, **settings):
        return routed(self.pair, kv_pool=mooncake.METRICS, profile=str(self.profile), **settings)

    def as_peers(self, **settings):
        return self.routed(aggregators=[], workers=[self.pair.aggregator, self.pair.home], **settings)

    async def tokens(self, url):
        """Prompt tokens that it has `computed` and `loaded`, by its own counters. Subtract two readings."""
        if self.engine == "sglang":
            computed = await metric(url, "sglang:realtime_tokens_total", mode="prefill_compute")
            return Counter(computed=computed, loaded=await metric(url, "sglang:prefetched_tokens_total"))
        keys = await metric(url, "vllm:mooncake_store_operation_keys_total", operation="load_get", status="ok")
        return Counter(computed=(await vllm.tokens_by_source(url))["local_compute"], loaded=keys * self.pair.block_size)

    def only(self, engine):
        if self.engine != engine:
            pytest.skip(f"about {engine}")


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def pooled(request, tmp_path_factory):
    logs = tmp_path_factory.mktemp(request.param)
    (logs / "profile.yaml").write_text(yaml.safe_dump(load_profile().model_dump() | {"kv_token_bytes": KV_TOKEN_BYTES}))
    engines = vllm.pooled_pair(logs, 8300) if request.param == "vllm" else sglang.pooled_pair(logs, 8400)
    with mooncake.started_store(logs) as store, engines as pair:
        yield Pooled(request.param, pair, store, logs / "profile.yaml")


async def first_turn(rig, pair, session):
    """Returns the next turn, once the pool has this one and its home is being drained."""
    before = await metric(mooncake.METRICS, "master_batch_put_end_items_total")
    first = await rig.ask("chat", greedy(pair, "chat", question := prose(WORDS)), session)
    async with asyncio.timeout(WAIT_S):
        while await metric(mooncake.METRICS, "master_batch_put_end_items_total") < before + WORDS // pair.block_size:
            await asyncio.sleep(0.2)
    await asyncio.sleep(2)  # a person's pause, in which the router too comes to believe it
    rig.router.scheduler.set_draining(rig.router.registry.backends[first.worker].worker, True)
    return greedy(pair, "chat", question, first.text, "More.")


async def test_ten_of_ten_handoffs_arrive(pooled):
    pair = pooled.pair
    async with pooled.routed() as rig:
        assert await rig.metric("kv_pool_capacity_tokens") == int(0.8775 * mooncake.BYTES / KV_TOKEN_BYTES)
        for dialect, stream in zip([*PATHS, *PATHS, "chat", "messages"], itertools.cycle([True, False, True])):
            before = await pooled.tokens(pair.home)
            answer = await rig.ask(dialect, greedy(pair, dialect, prose(WORDS), tokens=2, stream=stream))
            assert answer.status == 200
            assert answer.headers["x-router-prefill-worker"] == pair.aggregator
            counted = await pooled.tokens(pair.home) - before
            assert counted["computed"] <= pair.block_size
            assert counted["loaded"] >= WORDS - 2 * pair.block_size
        await until(lambda: rig.count("transfers_total", result="arrived") == 10, WAIT_S)
        print(f"the mean wait for a write was {rig.count('handoff_seconds_sum', leg='write') / 10:.3f} s")


async def test_a_session_that_moves_loads_its_kv(pooled):
    pair = pooled.pair
    records = []
    async with pooled.as_peers() as rig:
        rig.on_ended(lambda record, _: records.append(record))
        second = await first_turn(rig, pair, "one")
        before = {url: await pooled.tokens(url) for url in (pair.aggregator, pair.home)}
        answer = await rig.ask("chat", second, "one")
        assert answer.status == 200
        assert answer.reason == "moved"
        counted = await pooled.tokens(answer.worker) - before[answer.worker]
        assert counted["loaded"] >= WORDS - pair.block_size
        assert counted["computed"] <= 2 * pair.block_size
        await until(lambda: len(records) == 2)
        assert abs(records[1].predicted_cached_tokens - records[1].cached_tokens) <= 2 * pair.block_size
        assert await rig.metric("kv_pool_loads_total", result="loaded") == 1


async def test_a_sliced_request_gets_the_text_and_the_cached_tokens_of_one_piece(pooled):
    pair = pooled.pair
    dialects = list(PATHS) if pooled.engine == "vllm" else ["chat", "completions"]
    profile = pooled.profile.with_name("cpu.yaml")  # at this speed, each slice is the shortest: 256 tokens
    profile.write_text(yaml.safe_dump(yaml.safe_load(pooled.profile.read_text()) | {"prefill_token_s": 0.01}))
    settings = {"aggregators": [], "policy": "aggregate", "profile": str(profile), "slice_s": 0.1}
    async with routed(pair, **settings) as rig:
        records = records_of(rig)
        await rig.ask("chat", greedy(pair, "chat", "Hello", tokens=1), "another session")
        for dialect in dialects:
            opening = prose(2 * pair.block_size)
            document = greedy(pair, dialect, f"{opening} {prose(600)}\nDescribe the house:", tokens=12)
            whole_salt = {"cache_salt": secrets.token_hex()}
            sliced_salt = {"cache_salt": secrets.token_hex()}
            for salt in whole_salt, sliced_salt:
                await ask_directly(rig, pair.home, dialect, greedy(pair, dialect, opening, tokens=1) | salt)
            whole = await ask_directly(rig, pair.home, dialect, document | whole_salt)

            before = await pooled.tokens(pair.home)
            sliced = await rig.ask(dialect, document | sliced_salt)
            computed = (await pooled.tokens(pair.home) - before)["computed"]
            await rig.settled()
            record = records[-1]
            print(f"{dialect}: {record.slices} slices, {computed} computed, {counts(sliced)}, {sliced.text!r}")
            assert record.slices >= 2
            assert computed <= record.prompt_tokens
            assert sliced.text
            assert sliced.text == whole.text
            assert counts(sliced) == counts(whole)
            assert pair.block_size <= record.cached_tokens <= 3 * pair.block_size


async def ask_directly(rig, url, dialect, document):
    async with rig.client.post(url + PATHS[dialect], json=document) as reply:
        return Answer(reply.status, reply.headers, await reply.read())


async def test_check_passes_the_pair(pooled):
    status, findings = await check(pooled.pair, "store", "--kv-pool", mooncake.METRICS, "--profile", pooled.profile)
    assert status == 0
    for name in "metrics", "prefix cache", "usage details", "Messages turn", "pool load":
        assert findings[name]["result"] == "ok"


async def test_the_writers_events_feed_the_pools_index(pooled):
    pooled.only("vllm")
    pair = pooled.pair
    prompt = random.choices(range(500, 700), k=140)
    async with pooled.as_peers(kv_events=True) as rig:
        await until(lambda: all(backend.tags_sessions for backend in rig.router.registry.backends.values()), WAIT_S)
        await asyncio.sleep(3)  # for the replay of earlier events
        async with rig.client.post(pair.home + PATHS["completions"], json={"prompt": prompt, "max_tokens": 4}):
            pass
        (pool,), blocks = rig.router.scheduler.fleet.kv_pools, chain_tokens(chain_seed(pair.model), prompt, 32)
        await until(lambda: pool.index.match(blocks) == 4, WAIT_S)
        assert not rig.router.registry.backends[pair.home].worker.host_index.capacity_tokens


async def test_sglangs_quirks_do_no_harm(pooled):
    pooled.only("sglang")
    pair = pooled.pair
    records = []
    async with pooled.as_peers() as rig:
        answer = await rig.ask("completions", greedy(pair, "completions", prompt=[5, 49_152]))
        assert answer.status == 400
        assert answer.error["code"] == "invalid_token_id"
        assert (await rig.ask("completions", greedy(pair, "completions", prompt=[5, 49_151], tokens=1))).status == 200

        await until(lambda: all(backend.reports_hits for backend in rig.router.registry.backends.values()), WAIT_S)
        rig.on_ended(lambda record, _: records.append(record))
        answer = await rig.ask("messages", greedy(pair, "messages", prose(20), tokens=1))
        await until(lambda: records)
        assert "cache_read_input_tokens" not in answer.json["usage"]
        assert records[0].cached_tokens == 0

        for words, opening in (CONTEXT + 10, "prompt is too long: 41"), (3000, "input length and `max_tokens` exceed"):
            answer = await rig.ask("messages", greedy(pair, "messages", prose(words), tokens=2000))
            assert answer.status == 400
            assert answer.error["message"].startswith(opening)


@pytest.mark.parametrize("dialect", PATHS)
async def test_a_keys_kv_moves_through_the_pool_and_no_other_key_finds_it(pooled, dialect):
    async def computed(url):
        return (await pooled.tokens(url))["computed"]

    async with pooled.routed(api_keys=KEYS) as rig:
        await prove_isolation(rig, pooled.pair, dialect, computed, WORDS)


async def test_a_killed_pool_fails_no_request(pooled):
    """Last, since the store does not survive it. Its memory goes first, while its master still lists the blocks."""
    pair = pooled.pair
    store = pooled.store
    if not store.master.process:
        pytest.skip("this store is not the suite's to kill")
    async with pooled.as_peers() as peers:
        second = await first_turn(peers, pair, "one")
        store.owner.kill()
        answer = await peers.ask("chat", second, "one")
        assert answer.text
        assert answer.reason == "moved"
        await until(lambda: peers.count("kv_pool_loads_total", pool="default", result="missed"), WAIT_S)

    async with routed(pair, kv_pool=100_000) as unaware, pooled.routed() as rig:
        asking = unaware.begin("chat", greedy(pair, "chat", prose(WORDS), stream=True))
        await until(lambda: unaware.router.registry.backends[pair.aggregator].legs, WAIT_S)
        store.master.kill()
        assert (await asking).text
        await until(lambda: unaware.count("transfers_total", result="recomputed") == 1, WAIT_S)

        await until(lambda: not rig.count("kv_pool_up", pool="default"), WAIT_S)
        for dialect in "responses", "messages":
            assert (await rig.ask(dialect, greedy(pair, dialect, prose(WORDS), stream=True))).text
