"""A real Prometheus, with the shipped config, scrapes two routers and a simulated fleet during a replay with faults."""

import asyncio
import json
import math
import re
import shutil
import time
from collections import Counter
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from loadgen.fleet import SimulatedFleet
from loadgen.replay.client import Target
from loadgen.replay.replay import replay
from loadgen.runs.folder import RunSetup, RunWriter
from loadgen.traces.workload import Cuts, open_source
from router import Config, serve
from router.profiles import load_profile
from tests.deploy.support import DEPLOY, ROOT, alert_rules, panels
from tests.rig import Rig, body, until, words
from tests.suites.deploy.support import PATIENCE_S, get, give_credential, logged, run, running, wait_for

pytestmark = pytest.mark.timeout(900)

SPEED = 20
WORKERS = 4
MOST_ROUNDS = 12
METRICS_KEY = "for-prometheus"
# No timeout may fire on a busy machine, and no heartbeat may send the headers before the plan is final.
FAILURES = {"probe_interval_s": 4, "probe_timeout_s": 60} | dict.fromkeys(
    ("heartbeat_s", "hang_s", "max_silence_s", "handoff_grace_s"), 1e5
)


@dataclass
class Scraped:
    """A running Prometheus, and the records of the requests whose metrics it has scraped."""

    url: str
    began: float
    records: list
    ended: float = 0
    killed: str = ""

    def now(self, query):
        """Return the latest value of each series of a query, by its label values."""
        found = get(f"{self.url}/api/v1/query", query=query, time=self.ended or time.time())["data"]["result"]
        return {" ".join(series["metric"].values()): float(series["value"][1]) for series in found}

    def counts(self, query):
        return +Counter(self.now(query))

    def total(self, series):
        return self.now(f"sum({series})").get("")

    def history(self, query):
        """Return every finite value of a query, with Grafana's variables as it fills them in."""
        query = query.replace("$__rate_interval", "1m").replace("$namespace", ".*")
        span = {"start": self.began, "end": self.ended, "step": (self.ended - self.began) / 100}
        found = get(f"{self.url}/api/v1/query_range", query=query, **span)["data"]["result"]
        return [float(value) for series in found for _, value in series["values"] if math.isfinite(float(value))]

    def empty(self, panels):
        """Return the title and the query of each of these panels' queries that never had a value."""
        queries = [(panel["title"], target["expr"]) for panel in panels for target in panel["targets"]]
        return [(title, query) for title, query in queries if not self.history(query)]

    def shown(self, name):
        """Return every value of the figure with this name."""
        targets = [target for panel in panels() for target in panel["targets"]]
        return self.history(next(target["expr"] for target in targets if target.get("legendFormat") == name))

    def answer(self, question):
        """Return the words that a verdict shows."""
        panel = next(panel for panel in panels() if panel["title"] == question)
        (mapping,) = panel["fieldConfig"]["defaults"]["mappings"]
        (number,) = self.now(panel["targets"][0]["expr"].replace("$namespace", ".*")).values()
        return mapping["options"][f"{number:.0f}"]["text"]

    async def until(self, query):
        await asyncio.to_thread(wait_for, lambda: self.now(query))


@contextmanager
def prometheus(folder):
    shutil.copy(DEPLOY / "prometheus/alerts.yaml", folder)
    config = (DEPLOY / "prometheus/prometheus.yaml").read_text()
    (folder / "prometheus.yaml").write_text(re.sub(r"_interval: \w+", "_interval: 2s", config))
    (folder / "metrics-key").write_text(METRICS_KEY)
    give_credential(folder / "prometheus.yaml", folder / "metrics-key")
    command = "prometheus --config.file=prometheus.yaml --storage.tsdb.path=data --web.listen-address=127.0.0.1:0"
    with running(folder / "log", *command.split(), cwd=folder):
        address = logged(folder / "log", r'"Listening on" address=(\S+)')
        yield Scraped(f"http://{address}", time.time(), [])


def list_targets(folder, **jobs):
    for job, urls in jobs.items():
        (folder / f"{job}.json").write_text(json.dumps([{"targets": [url.partition("//")[2] for url in urls]}]))


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def scraped(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with prometheus(folder) as scraped:
        asyncio.run(rehearse(request.param, folder, scraped))
        yield scraped


async def rehearse(engine, folder, scraped):
    """Replay traffic through two routers, until Prometheus has seen each kind of fault."""
    async with AsyncExitStack() as stack:
        fleet = await stack.enter_async_context(SimulatedFleet(WORKERS, engine=engine, speed=SPEED, lease_s=1e6))
        aggregator, *homes = fleet.workers
        layout = {"aggregators": fleet.urls[:1], "workers": fleet.urls[1:], "handoff": fleet.settings.connector}
        layout["metrics_key"] = METRICS_KEY
        config = Config(
            **layout, speed=SPEED, port=0, access_log=False, capture=folder / "trace.jsonl", failures=FAILURES
        )
        routers = [(await stack.enter_async_context(serve(config))).url for _ in range(2)]
        list_targets(folder, routers=routers, workers=fleet.urls)
        await scraped.until(f"sum(router_worker_up) == {2 * WORKERS} and sum(up) == {2 + WORKERS}")

        source = open_source("agentic", Cuts(max_turns=3, max_think_s=2, max_output=100))
        seeds = iter(range(1, 100))

        async def play(url):
            seed = next(seeds)
            setup = RunSetup(name="test", source="live", trace="agentic", profile=load_profile())
            writer = RunWriter(folder / f"run-{seed}", setup)
            await replay(source.workload(0.15, seed, 40), Target(url, fleet.model), writer, SPEED, seed)
            scraped.records += writer.run.records

        async def play_until(*queries, fault=lambda: None):
            """Play rounds until every query has a value, calling `fault` before each. Not every round meets a fault."""
            for _ in range(MOST_ROUNDS):
                fault()
                await asyncio.gather(*map(play, routers))
                await scraped.until(f"sum(router_requests_total) >= {len(scraped.records)}")
                if all([await asyncio.to_thread(scraped.now, query) for query in queries]):
                    return
            pytest.fail(f"never saw {[query for query in queries if not scraped.now(query)]}")

        await play_until('router_transfers_total{result="arrived"} > 0')
        # A slice that fails is followed by the rest in one piece, so each worker fails twice.
        await play_until('router_handoffs_total{outcome="prefill_failed"} > 0', fault=lambda: aggregator.fail(500, 2))
        for home in homes:
            home.lose_transfers(1)
            home.cut(1)
            home.fail(500, 2)
        await play_until(
            'router_transfers_total{result="recomputed"} > 0',
            'router_requests_total{outcome="cut"} > 0',
            "router_retries_total > 0",
            'router_slices_total{result="done"} > 0',
        )
        last_round = asyncio.create_task(play_until())
        await until(lambda: any(home.active for home in homes), PATIENCE_S)
        victim = max(homes, key=lambda home: home.active)
        victim.kill()
        scraped.killed = victim.url
        await last_round
        await scraped.until(
            f'sum(router_worker_up) == {2 * WORKERS - 2} and on () ALERTS{{alertname="RouterWorkerDown"}}'
        )
        await scraped.until(f"count(timestamp(router_sessions) > {time.time()}) == 2")
        scraped.ended = time.time()
        text = (await asyncio.to_thread(run, "curl", "-fs", "--noproxy", "*", f"{routers[0]}/metrics")).stdout
        run("promtool", "check", "metrics", input=text)


def test_every_query_of_every_panel_returns_data(scraped):
    empty = scraped.empty(panels("overview", "aggregation", "workers", "models"))
    need_more_load = {"Sessions refused a minute, by key", "GPU time lost a minute, by cause"}
    assert {title for title, _ in empty} <= need_more_load


async def test_the_pools_panels_and_alerts_see_its_loads_and_its_death(tmp_path):
    """The master is a recording of a real one."""

    async def recorded(_):
        return web.Response(text=(ROOT / "tests/wire/pool/mooncake-master.metrics").read_text())

    async with AsyncExitStack() as stack:
        scraped = stack.enter_context(prometheus(tmp_path))
        master = await stack.enter_async_context(RawTestServer(recorded))
        fleet = await stack.enter_async_context(SimulatedFleet(2, speed=SPEED, kv_pool=1_024_000))
        layout = {"aggregators": fleet.urls[:1], "workers": fleet.urls[1:], "kv_pool": fleet.pool_url}
        layout["metrics_key"] = METRICS_KEY
        config = Config(**layout, policy="threshold", speed=SPEED, port=0, access_log=False, failures=FAILURES)
        routers = [await stack.enter_async_context(serve(config)) for _ in range(2)]
        rig = Rig(fleet, routers[0], await stack.enter_async_context(aiohttp.ClientSession()))
        list_targets(tmp_path, routers=[router.url for router in routers], stores=[f"http://127.0.0.1:{master.port}"])
        await scraped.until('sum(router_kv_pool_up) == 2 and on () up{job="store"} == 1')
        for seed in range(2):
            assert (await rig.ask("chat", body("chat", words(2 * config.heavy_threshold, seed), stream=True))).text
        await scraped.until("rate(router_kv_pool_loads_total[1m]) > 0")
        fleet.pool.kill()
        await scraped.until('ALERTS{alertname="RouterPoolDown"}')
        scraped.ended = time.time()

        assert scraped.empty(panels("pool")) == []
        assert scraped.answer("Is the pool working?") == "Pool down"
        assert max(scraped.shown("Capacity, in tokens")) == pytest.approx(1_024_000, rel=0.01)  # once, for two replicas
        assert set(scraped.shown("Loads missed")) == {0}
        for selector in selectors(pool=True):
            assert scraped.history(selector), selector


def selectors(pool):
    """Return the series that the alerts select: those of the alerts on a pool, or else those of the others."""
    queries = " ".join(rule["expr"] for name, rule in alert_rules().items() if name.startswith("RouterPool") == pool)
    return set(re.findall(r"(?:router_\w+|\bup)(?:\{.*?\})?", queries))


def test_panels_count_a_worker_once_however_many_replicas_see_it(scraped):
    assert scraped.shown("Workers down")[-1] == 1
    assert 0 < scraped.shown("Handoffs completed")[-1] < 1
    assert 0 < scraped.shown("Failed")[-1] < 1


def test_the_health_tile_shows_the_dead_worker_and_then_the_stopped_routers(scraped):
    assert scraped.answer("Is it healthy?") == "Worker down"
    afterwards = replace(scraped, ended=0)
    wait_for(lambda: afterwards.now('sum(up{job="router"}) == 0'))
    assert afterwards.answer("Is it healthy?") == "Router down"


def test_counts_agree_with_the_replays_records(scraped):
    records = scraped.records
    served = [record for record in records if not record.error]
    local = [record for record in served if not record.prefill_worker]
    assert len(records) > len(served) > len(local) > 0
    assert scraped.total("router_requests_total") == len(records)
    assert scraped.counts('sum by (reason) (router_requests_total{outcome="ok"})') == Counter(r.reason for r in served)
    assert scraped.total('router_requests_total{outcome=~"error|cut|overloaded"}') == len(records) - len(served)
    assert scraped.total('router_tokens_total{kind="prompt"}') == sum(record.input_tokens for record in served)
    assert scraped.total('router_tokens_total{kind="output"}') == sum(record.output_tokens for record in served)
    assert scraped.total("router_reported_cached_tokens_total") == sum(record.cached_tokens or 0 for record in local)
    assert scraped.total("router_latency_seconds_count") == len(served)

    begun = [record for record in records if record.first_token_s is not None]
    assert scraped.total("router_ttft_seconds_count") == len(begun)
    assert scraped.total("router_first_tokens_total") == len(begun)
    assert scraped.total('router_handoffs_total{outcome="completed"}') == sum(bool(r.prefill_worker) for r in begun)
    by_worker = scraped.counts("sum by (worker) (router_worker_requests_total)")
    assert Counter(r.worker for r in begun) <= by_worker
    assert by_worker.total() <= len(records)


def test_alerts_watch_series_that_exist_and_notice_the_faults(scraped):
    optional = {"router_valkey_up", "router_kubernetes_up", 'router_kv_index_drops_total{cause="gap"}'}
    for selector in selectors(pool=False) - optional:
        assert scraped.history(selector), selector
    assert scraped.now('count by (worker) (ALERTS{alertname="RouterWorkerDown"})') == {scraped.killed: 1}
    assert not scraped.history('ALERTS{alertname="RouterHasNoWorkers"}')
    (group,) = get(f"{scraped.url}/api/v1/rules")["data"]["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
