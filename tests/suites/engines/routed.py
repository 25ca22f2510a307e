"""The router in front of a real pair, and the proofs that every handoff must pass."""

import asyncio
import json
import secrets
import sys
from contextlib import asynccontextmanager

import aiohttp

from router import Config, serve
from router.engines.client import EngineClient
from router.engines.endpoint import Endpoint
from router.engines.handoffs import HANDOFFS
from router.engines.handoffs.base import KvSender
from tests.rig import METRICS_KEY, PATHS, Answer, Rig, body, until
from tests.router.proxy.keys import as_key, key
from tests.suites.engines.processes import metric, prose, until_metric
from tests.suites.engines.vllm import tokens_by_source

HEAVY_WORDS = 200
WAIT_S = 120
KEYS = [key("ann"), key("bob")]
SETTINGS = {
    "policy": "threshold",  # which hands off whatever it costs
    "metrics_key": METRICS_KEY,
    "block_size": 32,
    "heavy_threshold": 128,
    # The shipped profile is a GPU's, by which every prefill here would be late.
    "failures": {"handoff_grace_s": 300, "probe_timeout_s": 30, "hang_s": 600, "shutdown_grace_s": 1},
}


@asynccontextmanager
async def routed(pair, **settings):
    fleet = {"aggregators": [pair.aggregator], "workers": [pair.home]}
    async with (
        serve(Config(port=0, access_log=False, **fleet | SETTINGS | settings)) as running,
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as client,
    ):
        rig = Rig(None, running, client)
        async with asyncio.timeout(60):
            while await rig.metric("worker_up") < len(rig.router.registry.backends):
                await asyncio.sleep(0.2)
        yield rig
        await rig.settled()


def greedy(pair, dialect, *turns, tokens=6, **fields):
    length = "max_output_tokens" if dialect == "responses" else "max_tokens"
    return body(dialect, *turns, model=pair.model, temperature=0, **{length: tokens}, **fields)


async def prove_handoff(pair, dialect, stream, results=("arrived",), **settings):
    question = prose(HEAVY_WORDS) + "\nDescribe the house:"
    first = greedy(pair, dialect, question, stream=stream)
    async with routed(pair, **settings) as rig:
        at_start, sent_before = await tokens_by_source(pair.home), await tokens_by_source(pair.aggregator)
        answer = await rig.ask(dialect, first, session="one")
        assert answer.text
        assert answer.headers["x-router-prefill-worker"] == pair.aggregator
        assert answer.worker == pair.home
        after_first, sent = await tokens_by_source(pair.home), await tokens_by_source(pair.aggregator)
        assert (sent - sent_before)["local_compute"] >= HEAVY_WORDS - pair.block_size
        assert (after_first - at_start)["external_kv_transfer"] >= HEAVY_WORDS - pair.block_size
        assert (after_first - at_start)["local_compute"] <= 1
        await until_metric(pair.aggregator, "vllm:kv_cache_usage_perc", lambda share: share == 0, timeout_s=20)

        second = await rig.ask(dialect, greedy(pair, dialect, question, answer.text, " More.", stream=stream), "one")
        assert second.status == 200
        assert "x-router-prefill-worker" not in second.headers
        turn_two = await tokens_by_source(pair.home) - after_first
        assert turn_two["local_cache_hit"] > (after_first - at_start).total() - pair.block_size
        assert turn_two["external_kv_transfer"] == 0
        assert await tokens_by_source(pair.aggregator) == sent

        # The salt makes the home compute all of it again.
        plain = first | {"cache_salt": secrets.token_hex()}
        async with rig.client.post(pair.home + PATHS[dialect], json=plain) as reply:
            assert Answer(reply.status, reply.headers, await reply.read()).text == answer.text
        assert await rig.metric("handoffs_total", outcome="completed") == 1
        await until(lambda: sum(rig.count("transfers_total", result=result) for result in results) == 1, WAIT_S)


async def prefill_leg(client, pair, name, prompt):
    """Returns the handoff and the fields of its decode leg, which is not sent."""
    handoff = HANDOFFS[name](client, KvSender(Endpoint(url=pair.aggregator)))
    leg = {"prompt": prompt, "max_tokens": 1, "ignore_eos": True} | await handoff.prefill_fields()
    _, reply = await client.call(pair.aggregator + "/v1/completions", json.dumps(leg).encode())
    return handoff, handoff.decode_fields(json.loads(reply))


async def prove_release(pair, name):
    async with EngineClient() as client:
        handoff, fields = await prefill_leg(client, pair, name, prose(100))
        await asyncio.sleep(2)
        assert await metric(pair.aggregator, "vllm:kv_cache_usage_perc") > 0
        before = await tokens_by_source(pair.home)
        await handoff.release(Endpoint(url=pair.home), fields)
        # Sooner than the shortest lease, of 30 s, could have run out.
        await until_metric(pair.aggregator, "vllm:kv_cache_usage_perc", lambda share: share == 0, timeout_s=20)
        assert await tokens_by_source(pair.home) == before


async def command(module, *arguments):
    """Returns its exit status and its JSON document."""
    line = [sys.executable, "-m", f"{module}.cli", *map(str, arguments), "--json"]
    process = await asyncio.create_subprocess_exec(*line, stdout=asyncio.subprocess.PIPE)
    out, _ = await process.communicate()
    print(out.decode())
    return process.returncode, json.loads(out)


async def router_check(*options):
    """Run `router check`. Return its exit status, and the last finding of each check by the check's name."""
    status, report = await command("router", "check", *options)
    return status, {finding["check"]: finding for finding in report["findings"]}


async def check(pair, handoff, *options):
    """Run `router check` on an aggregator and a home. The findings that it returns are about the home."""
    fleet = "--aggregator", pair.aggregator, "--worker", pair.home, "--heavy-threshold", 128
    return await router_check(*fleet, "--handoff", handoff, *options)


async def prove_isolation(rig, pair, dialect, computed, words=HEAVY_WORDS):
    """A key's KV is handed off and used again, and another key that sends the same prompt has it computed anew.

    `rig` has the API keys of KEYS, and `computed(url)` reads how many prompt tokens an engine has computed.
    """
    question = prose(words)
    for name in "ann", "bob":
        before = {url: await computed(url) for url in (pair.aggregator, pair.home)}
        first = await rig.ask(dialect, greedy(pair, dialect, question, tokens=2), "one", as_key(name))
        assert first.headers["x-router-prefill-worker"] == pair.aggregator
        later = greedy(pair, dialect, question, first.text, " More.", tokens=2)
        assert (await rig.ask(dialect, later, "one", as_key(name))).reason == "home"
        assert await computed(pair.aggregator) - before[pair.aggregator] >= words
        assert await computed(pair.home) - before[pair.home] < words / 2
