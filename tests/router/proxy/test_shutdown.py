"""SIGTERM, on the real process."""

import asyncio
import json
import re
import signal
import sys
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import pytest

from loadgen.fleet import SimulatedFleet, expected_reply
from tests.rig import PATHS, Answer, Rig, body, endless, rig, until


@asynccontextmanager
async def router_process(fleet, *options):
    command = sys.executable, "-m", "router.cli", "serve", "--port", "0", "--worker", fleet.urls[0], *options
    process = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE)
    try:
        log = await process.stderr.readuntil(b"status page")
        async with aiohttp.ClientSession() as client:
            url = re.search(r"serving on (\S+)", log.decode())[1]
            yield Rig(fleet, SimpleNamespace(url=url, _router=None), client), process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


@pytest.mark.parametrize("second_signal", [False, True])
async def test_sigterm_fails_ready_lets_open_requests_finish_and_exits_0(tmp_path, second_signal):
    state = tmp_path / "state.json"
    async with SimulatedFleet(1, speed=100) as fleet, router_process(fleet, "--state-file", state) as (r, process):
        fleet.workers[0].freeze()
        documents = [body("chat", "hi", stream=stream) for stream in (False, True)]
        asking = [r.begin("chat", document, "s") for document in documents]
        await until(lambda: fleet.workers[0].active == 2)
        process.send_signal(signal.SIGTERM)
        await process.stderr.readuntil(b"shutting down")
        assert [(await r.send("GET", path)).status for path in ("/ready", "/health")] == [503, 200]
        refused = await r.ask("chat", documents[0])
        assert (refused.status, refused.headers["Connection"]) == (503, "close")
        if second_signal:
            process.send_signal(signal.SIGTERM)
        else:
            fleet.workers[0].thaw()
        for answer in await asyncio.gather(*asking):
            if second_signal:
                assert answer.error["code"] == "shutting_down"
            else:
                assert answer.text == expected_reply(PATHS["chat"], documents[0])
        access_log, log = await process.communicate()
        assert process.returncode == 0
        assert b"Traceback" not in log
        assert len(access_log.splitlines()) == 3
        assert bool(json.loads(state.read_bytes())["sessions"]) != second_signal  # only a served turn is kept


async def test_streams_that_outlast_the_grace_period_end_with_an_error_event():
    async with aiohttp.ClientSession() as client:
        async with rig(1, fleet_speed=1, failures={"shutdown_grace_s": 0.1}) as r:
            replies = [await client.post(r.url + path, json=endless(dialect, "hi")) for dialect, path in PATHS.items()]
            r.settled = lambda: asyncio.sleep(0)  # leave while they are open
        for reply in replies:
            assert "shut down" in Answer(200, {}, await reply.read()).error["message"]
