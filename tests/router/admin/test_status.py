"""`router status`, and the `/status` route that it reads."""

import asyncio
import json
import re
import subprocess
import sys

import pytest
from prometheus_client.samples import Sample

from router.admin.client import RouterClient
from router.admin.misses import CacheMisses, MissGroup
from router.admin.readings import Reading
from router.admin.snapshot import RECENT_S, build_status
from router.admin.status import show_status, watch_status
from router.inputs import InputError
from tests.manual_clock import ManualClock
from tests.rig import ADMIN_KEY, HEAVY, METRICS_KEY, body, rig, until, words
from tests.router.commands import router
from tests.router.proxy.keys import as_key, key


async def status_of(r, key=None, recent=False):
    async with RouterClient(r.url, key) as client:
        return await client.status(recent)


async def test_status_shows_each_worker_and_the_traffic_since_the_start(capsys):
    async with rig(workers=2, aggregators=1, policy="threshold") as r:
        first = await r.ask("chat", body("chat", words(2 * HEAVY), stream=True), "a")
        await r.ask("chat", body("chat", words(2 * HEAVY), first.text, "More", stream=True), "a")
        assert await show_status(r.url + "/v1/", as_json=True)
        status = json.loads(capsys.readouterr().out)

    assert [worker["role"] for worker in status["workers"]] == ["aggregator", "combined", "combined"]
    assert [worker["state"] for worker in status["workers"]] == ["up", "up", "up"]
    (home,) = (worker for worker in status["workers"] if worker["sessions"])
    assert home["worker"] == first.worker
    assert home["index_fill_ratio"] > 0
    assert status["traffic"]["requests"] == {"ok": 2}
    assert status["traffic"]["handoffs"] == {"completed": 1}
    assert status["traffic"]["hit_ratio"] > 0.9
    assert status["traffic"]["predicted_hit_ratio"] > 0.8
    assert status["traffic"]["mean_ttft_s"] > 0
    tokens = status["traffic"]["tokens"]["none"]
    assert 0.45 < tokens["cached"] / tokens["prompt"] < 0.55


async def test_a_fleet_with_no_handoffs_shows_its_cache_without_a_word_of_them(capsys):
    async with rig(1) as r:
        await r.ask("chat", body("chat", "Hello"))
        await r.settled()
        await show_status(r.url, as_json=False)
    shown = capsys.readouterr().out
    assert "cache fill" in shown
    assert "0% of the prompt tokens;" in shown


@pytest.mark.parametrize("columns", [40, 80])
async def test_a_workers_row_stays_whole_in_a_narrow_terminal(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    async with rig(workers=1, aggregators=1) as r:
        await show_status(r.url, as_json=False)
        aggregator = r.fleet.workers[0].url

    first_row = capsys.readouterr().out.splitlines()[1]
    assert first_row.split() == [aggregator, "aggregator", "up", "0", "0.0", "s", "0%", "0%", "0"]


async def test_recent_traffic_is_that_of_the_last_minute():
    clock = ManualClock()
    async with rig(1, clock=clock, failures={"probe_interval_s": 1e4}) as r:
        await r.ask("chat", body("chat", "Hello"))
        await r.settled()
        await clock.advance(RECENT_S + 2)
        await r.ask("chat", body("chat", "Hello", model="unknown"))
        recent = await status_of(r, recent=True)
        whole = await status_of(r)
    assert recent.traffic.requests == {"bad_request": 1}
    assert recent.traffic.tokens == {}
    assert recent.period_s == 57
    assert whole.traffic.requests == {"ok": 1, "bad_request": 1}


async def test_a_keys_name_and_usage_are_shown_only_to_itself_and_to_operators():
    async with rig(1, api_keys=[key("ann"), key("bob")], admin_key=ADMIN_KEY) as r:
        for name in "ann", "bob":
            await r.ask("chat", body("chat", "Hello", max_tokens=3, min_tokens=3), headers=as_key(name))
        readers = {None: {""}, "ann-secret": {"ann", ""}, METRICS_KEY: {"ann", "bob"}, ADMIN_KEY: {"ann", "bob"}}
        for secret, names in readers.items():
            traffic = (await status_of(r, secret)).traffic
            assert set(traffic.tokens) == names
            assert set(traffic.admitted) == names
            assert sum(tokens["output"] for tokens in traffic.tokens.values()) == 6
        assert b"bob" not in (await r.send("GET", "/status", headers=as_key("ann"))).data
        with pytest.raises(InputError, match="does not know that key"):
            await status_of(r, "wrong")


async def test_a_teams_keys_fit_on_a_screen_and_a_key_at_its_own_limit_is_no_problem(capsys):
    names = [f"dev{number}" for number in range(20)]
    async with rig(1, api_keys=[key(name, tokens_per_minute=1) for name in names]) as r:
        for name in names:
            await r.ask("chat", body("chat", words(500 if name == "dev7" else 5), max_tokens=1), headers=as_key(name))
        assert (await r.ask("chat", body("chat", "Again"), headers=as_key("dev7"))).status == 429
        await show_status(r.url, as_json=False, key=METRICS_KEY)
    shown = capsys.readouterr().out
    assert len(shown.splitlines()) < 24
    assert re.search(r"tokens .* 20 output.*\n +dev7 ", shown)
    assert "15 more" in shown
    assert "!" not in shown


async def test_a_barred_pair_is_unhealthy(capsys):
    async with rig(workers=2, aggregators=1, fleet={"overrides": {1: {"version": "0.18.1"}}}) as r:
        await until(lambda: r.count("handoff_barred", aggregator=r.fleet.urls[0], worker=r.fleet.urls[1]))
        assert not await show_status(r.url, as_json=False)
        assert "No handoffs from" in capsys.readouterr().out


async def test_a_worker_that_is_down_is_unhealthy(capsys):
    async with rig(workers=2) as r:
        worker = r.fleet.workers[0]
        worker.kill()
        await until(lambda: r.backend(worker).state == "down")
        assert not await show_status(r.url, as_json=False)
        assert " down " in capsys.readouterr().out


async def test_an_address_that_is_no_router_is_explained():
    async with rig(workers=1) as r:
        worker = r.fleet.workers[0]
        with pytest.raises(InputError, match="not a worker's"):
            await show_status(worker.url, as_json=False)
        worker.kill()
        with pytest.raises(InputError, match="no router answers"):
            await watch_status(worker.url)
    with pytest.raises(InputError, match="--url must be"):
        await show_status("ftp://[", as_json=False)


async def test_a_live_table_follows_the_traffic(monkeypatch):
    frames = []

    def record_frame(status, title):
        frames.append(status)
        return title

    monkeypatch.setattr("router.admin.status._draw", record_frame)
    async with rig(workers=1) as r:
        watching = asyncio.create_task(watch_status(r.url))
        await until(lambda: frames)
        await r.ask("chat", body("chat", "Hello"))
        await until(lambda: frames[-1].traffic.requests == {"ok": 1})
        watching.cancel()


async def test_a_live_table_has_the_problems_first_so_that_a_short_screen_shows_them(monkeypatch):
    frames = []
    monkeypatch.setattr("rich.live.Live.update", lambda self, frame, refresh: frames.append(frame))
    async with rig(workers=2) as r:
        r.fleet.workers[0].kill()
        await until(lambda: r.backend(r.fleet.workers[0]).state == "down")
        watching = asyncio.create_task(watch_status(r.url))
        await until(lambda: frames)
        watching.cancel()
    assert "is down" in frames[0].renderables[0].plain


def test_serve_does_not_load_check_or_status():
    code = "import sys, router.cli; sys.exit(bool({'router.check', 'router.admin.status'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_status_and_the_admin_api_show_a_pool_and_its_death(capsys):
    async with rig(fleet={"kv_pool": 512_000}, admin_key=ADMIN_KEY) as r:
        assert await show_status(r.url, as_json=False)
        assert "KV pool default: 0 of 512,000 tokens, loads 101,725 tokens/s" in capsys.readouterr().out
        r.fleet.pool.kill()
        await until(lambda: not r.count("kv_pool_up", pool="default"))
        assert not await show_status(r.url, as_json=True)
        status = json.loads(capsys.readouterr().out)
        listing = (await r.admin("GET", "workers")).json
    assert [pool["state"] for pool in status["kv_pools"]] == ["down"]
    (pool,) = listing["kv_pools"]
    assert pool["state"] == "down"
    assert pool["capacity_tokens"] == 512_000
    assert pool["problem"] == "/pool/metrics answered 503"
    assert [worker["kv_pool"] for worker in listing["workers"]] == ["default", "default"]


def test_percentiles_are_interpolated_as_prometheus_does():
    counts = {"0.5": 0, "1.0": 50, "2.0": 50, "5.0": 98, "+Inf": 100}
    now = Reading({"x_bucket": [Sample("x_bucket", {"le": bound}, count) for bound, count in counts.items()]})
    assert now.percentiles("x") == {"p50": 1, "p90": 2 + 3 * 40 / 48, "p99": 5}
    assert now.since(now).percentiles("x") == {}


async def test_status_tells_models_apart_and_flags_what_is_wrong(capsys):
    slow_second_model = {"overrides": {1: {"model": "m2", "slowdown": 300}}}
    async with rig(2, fleet=slow_second_model, models={"m2": {"ttft_target_s": 0}}, ttft_target_s=60) as r:
        for model in [r.fleet.model, "m2"] * 10:
            await r.ask("chat", body("chat", "hi", model=model, stream=True, max_tokens=2))
        await r.ask("chat", body("chat", "hi", model="unknown"))
        await r.settled()
        status = await status_of(r)
        await show_status(r.url, as_json=False)
    shares = {model: speeds.on_time_share for model, speeds in status.traffic.models.items()}
    assert shares == {r.fleet.model: 1, "m2": 0}
    assert status.traffic.overall.on_time_share == 0.5
    assert status.traffic.overall.requests == 20
    assert status.traffic.tokens["none"]["output"] == 40
    assert {worker.model for worker in status.workers} == set(shares)
    assert "! 100% of m2's first tokens were late" in capsys.readouterr().out


def test_late_batch_work_is_no_problem():
    now = Reading({"worker_up": [Sample("", {"worker": "w", "role": "combined"}, 1)]})
    period = {
        "requests_total": [Sample("", {"model": "m", "outcome": "ok"}, 20)],
        "first_tokens_total": [Sample("", {"model": "m", "priority": "batch", "timing": "late"}, 20)],
    }
    status = build_status(now, Reading(period), period_s=60, cache_misses=CacheMisses(60, []))
    assert status.problems == []
    assert status.traffic.overall.on_time_share is None


async def test_a_router_that_has_yet_to_be_upgraded_is_explained():
    async with rig(1) as r:
        del r.router.routes.pages["/status"]
        with pytest.raises(InputError, match="older release"):
            await status_of(r)


@pytest.mark.parametrize("command", ["status", "usage"])
async def test_a_key_is_read_as_the_router_reads_it(command):
    async with rig(1, api_keys=[key("ann")], admin_key=ADMIN_KEY) as r:
        from_a_file = await asyncio.to_thread(router, command, "--url", r.url, "--key", f"{ADMIN_KEY}\r\n")
        two_lines = await asyncio.to_thread(router, command, "--url", r.url, "--key", "one\ntwo")
    assert from_a_file.status == 0
    assert two_lines.status == 2
    assert "printable" in two_lines.err


def test_names_stay_text_in_the_terminal(monkeypatch):
    name = "a\x1b[2Jb"
    worker = {"worker": "http://gpu", "role": "combined"}
    other = worker | {"worker": "http://other"}
    gauges = {
        "worker_up": [Sample("", worker, 1), Sample("", other, 1)],
        "worker_model": [Sample("", worker | {"model": name}, 1), Sample("", other | {"model": "m"}, 1)],
    }
    counters = {
        "requests_total": [Sample("", {"model": model, "outcome": "ok"}, 20) for model in (name, "m")],
        "first_tokens_total": [Sample("", {"model": name, "priority": "interactive", "timing": "late"}, 20)],
    }
    misses = CacheMisses(1, [MissGroup(name, "evicted", 1, 1.0, "reason", "advice")])

    async def status(self):
        return build_status(Reading(gauges), Reading(counters), 1, misses)

    monkeypatch.setattr(RouterClient, "status", status)
    shown = router("status").out
    assert "\x1b[2J" not in shown
    assert shown.count("a\\x1b[2Jb") == 4
