"""Reloads and upgrades, through real processes and signals."""

import asyncio
import gzip
import json
import os
import platform
import socket
import ssl

import aiohttp
import psutil
import pytest
import trustme

from loadgen.fleet import SimulatedFleet
from tests.rig import ADMIN_KEY, PATHS, body, until, words
from tests.router.proxy.keys import as_key, key
from tests.router_process import router_process


def ask(r, name, **fields):
    return r.ask("chat", body("chat", "hi", **fields), headers=as_key(name))


async def test_a_reload_changes_keys_workers_aliases_limits_and_policy_under_an_open_stream(tmp_path):
    async with SimulatedFleet(3, speed=100, overrides={1: {"api_key": "new"}, 2: {"api_key": "new"}}) as fleet:
        old, *new = fleet.workers
        async with router_process(tmp_path, workers=[old.url], api_keys=[key("a")], admin_key=ADMIN_KEY) as r:
            old.freeze()
            stream = asyncio.create_task(ask(r, "a", stream=True))
            await until(lambda: old.active)
            changes = {"workers": [worker.url for worker in new], "api_keys": [key("b")], "policy": "round-robin"}
            changes |= {"worker_api_key": "new", "model_aliases": {"x": fleet.model}, "limits": {"max_json_depth": 8}}
            logged = await r.reload(**changes, block_size=256)
            assert logged.endswith("these need a restart: block_size")
            assert "limits.max_json_depth" in logged
            assert "secret" not in r.log
            assert not await r.metric("config_applied")

            assert (await ask(r, "a")).status == 401
            assert {(await ask(r, "b", model="x")).worker for _ in range(2)} == {worker.url for worker in new}
            assert (await ask(r, "b", deep=json.loads("[" * 9 + "]" * 9))).error["code"] == "json_too_deep"
            old.thaw()
            assert (await stream).text
            assert (await stream).data.endswith(b"[DONE]\n\n")

            for broken, hint in (
                ({"polcy": "sticky"}, "did you mean 'policy'"),
                ({"workers": [{"url": old.url, "profile": "none.yaml"}]}, "no profile"),
            ):
                (tmp_path / "router.yaml").write_text(json.dumps(r.config | {"api_keys": []} | broken))
                assert hint in await r.reload()
                assert hint in (await r.reload_by_admin()).error["message"]
                assert (await ask(r, "a")).status == 401
                assert (await ask(r, "b")).worker != old.url

            await r.admin("POST", "drain", url=new[0].url)
            await r.ask("chat", body("chat", words(3000)), headers=as_key("b"))
            await r.reload(workers=[{"url": worker.url, "node": "n"} for worker in new])
            assert await r.metric("worker_draining") == 1
            assert await r.metric("worker_index_fill_ratio")
            await r.admin("DELETE", "drain", url=new[0].url)

            r.write(block_size=512, models={fleet.model: {"policy": "sticky"}})
            assert (await r.reload_by_admin()).json == {"changed": ["models"], "need_restart": []}
            turns = [await r.ask("chat", body("chat", "a", "b", "c"), "s", as_key("b")) for _ in range(3)]
            assert len({turn.worker for turn in turns}) == 1
            assert await r.metric("config_applied")


async def test_a_renewed_certificate_is_served_after_a_reload_and_a_broken_one_is_not(tmp_path):
    def issue():
        """Write a certificate from a new authority, and return a context that trusts only that authority."""
        authority = trustme.CA()
        trusting = ssl.create_default_context()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "router.pem")
        authority.configure_trust(trusting)
        return trusting

    async def is_served(trusting):
        async with aiohttp.ClientSession() as client, client.get(r.url + "/health", ssl=trusting) as reply:
            return reply.status == 200

    first = issue()
    async with router_process(tmp_path, admin_key=ADMIN_KEY, tls={"cert": tmp_path / "router.pem"}) as r:
        second = issue()
        assert await is_served(first)
        assert await r.reload() == "changed no key"
        assert await is_served(second)
        with pytest.raises(aiohttp.ClientSSLError):
            await is_served(first)
        (tmp_path / "router.pem").write_text("half written")
        assert "changed nothing" in await r.reload()
        assert await is_served(second)


async def test_an_upgrade_refuses_and_cuts_nothing_and_sessions_keep_their_homes(tmp_path):
    async def converse(number):
        """Take turns until the test is done, and return the workers that served them."""
        session = str(number) if number > 1 else None  # two are known only by their prompts
        turns = [words(1500, number)]
        homes = set()
        while not done.is_set():
            answer = await r.ask("chat", body("chat", *turns, stream=number % 2 == 0), session)
            turns = [*turns, answer.text, "More"]
            homes.add(answer.worker)
            await asyncio.sleep(0.05)
        return homes

    done = asyncio.Event()
    failures = {"shutdown_grace_s": 0}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{tmp_path.name}{os.getpid()}")
        options = {"env": os.environ | {"NOTIFY_SOCKET": f"@{tmp_path.name}{os.getpid()}"}}
        async with SimulatedFleet(4, speed=100, overrides={3: {"model": "slow"}}) as fleet:
            slow = fleet.workers[3]
            config = {"workers": fleet.urls, "policy": "sticky", "failures": failures}
            async with router_process(tmp_path, options, state_file=tmp_path / "state.json", **config) as r:
                talks = [asyncio.create_task(converse(number)) for number in range(6)]
                slow.freeze()
                stream = r.begin("chat", body("chat", "hi", model="slow", stream=True))
                await until(lambda: slow.active)

                r.write(policy="stiky")
                assert not await r.upgrade()
                assert "did you mean 'sticky'" in r.log
                r.write(policy="sticky", block_size=512, admin_key=ADMIN_KEY)
                assert await r.upgrade()
                assert systemd.recv(100) == f"MAINPID={r.pid}".encode()
                assert not await r.upgrade()
                assert r.process.returncode is None

                async with aiohttp.ClientSession(headers={"x-api-key": ADMIN_KEY}) as client:
                    assert (await client.get(r.url + "/admin/workers")).status == 200
                slow.thaw()
                assert (await stream).data.endswith(b"[DONE]\n\n")
                assert await r.process.wait() == 0
                await asyncio.sleep(0.2)
                done.set()
                assert [len(homes) for homes in await asyncio.gather(*talks)] == [1] * 6


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left as they are")
async def test_the_memory_that_large_bodies_took_is_given_back(tmp_path):
    mib = 2**20
    headers = {"Content-Encoding": "gzip"}
    async with SimulatedFleet(1, speed=100) as fleet, router_process(tmp_path, workers=[fleet.workers[0].url]) as r:
        process = psutil.Process(r.pid)
        before = process.memory_info().rss
        for size_mib in 24, 20, 20:
            document = json.dumps(body("chat", "x" * size_mib * mib, model="unknown"))
            compressed = gzip.compress(document.encode(), compresslevel=1)
            async with r.client.post(r.url + PATHS["chat"], data=compressed, headers=headers) as reply:
                assert reply.status == 404
        await until(lambda: process.memory_info().rss < before + 12 * mib)
