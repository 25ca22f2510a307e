"""The router under test: a real `router serve`, whose access log goes through a pipe to another process."""

import asyncio
import json
import os
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from bench.soak.clients import CLIENT_COUNT
from loadgen.fleet import SimulatedFleet, SimulatedWorker
from loadgen.runs.folder import save_profile
from router.scheduling import Profile
from tests.rig import ADMIN_KEY, until

WORKERS = 4  # the first is the aggregator
FLEET_SPEED = 100
START_TIMEOUT_S = 60
SETTINGS = {
    "heavy_threshold": 1000,
    "slice_s": 0.11,
    "max_active": CLIENT_COUNT // 2,  # so that requests queue whenever two workers are out
    "max_sessions": 500,
    "warmup_s": 1,
    "drain_moves_per_s": 10,
    "failures": {
        "max_attempts": WORKERS,  # the aggregator can be a home too, so a request may meet three faulty workers
        "probe_interval_s": 0.5,
        "probe_timeout_s": 2,
        "heartbeat_s": 1,
        "hang_s": 2,
        "handoff_grace_s": 1,
        "bar_s": 2,
    },
}


@dataclass
class RouterUnderTest:
    url: str
    config_file: Path
    process: psutil.Process
    log_shipper: psutil.Process  # it reads the access log

    async def set_policy(self, client: aiohttp.ClientSession, policy: str) -> None:
        """Change the policy in the config file, and have the router reload it."""
        config = json.loads(self.config_file.read_text())
        self.config_file.write_text(json.dumps(config | {"policy": policy}))
        await call_admin(client, "POST", "reload")


async def call_admin(client: aiohttp.ClientSession, method: str, route: str, **document: object) -> None:
    async with client.request(method, f"/admin/{route}", json=document, headers={"x-api-key": ADMIN_KEY}) as reply:
        reply.raise_for_status()


def endpoint_of(worker: SimulatedWorker) -> dict[str, str | None]:
    return {"url": worker.url, "bootstrap_url": worker.bootstrap_url}


@asynccontextmanager
async def start_router(fleet: SimulatedFleet, folder: Path, violations: list[str]) -> AsyncIterator[RouterUnderTest]:
    """Run a router in front of the fleet. When it has stopped, add its errors and any bad exit to `violations`."""
    config_file = _write_config(fleet, folder)
    log_file = folder / "router.log"
    read_end, write_end = os.pipe()
    with (folder / "access.log").open("w") as access_log:
        log_shipper = await asyncio.create_subprocess_exec("cat", stdin=read_end, stdout=access_log)
    os.close(read_end)
    with log_file.open("w") as log:
        command = sys.executable, "-m", "router.cli", "serve", "--config", config_file
        process = await asyncio.create_subprocess_exec(*command, stdout=write_end, stderr=log)
    os.close(write_end)

    try:
        await until(lambda: "serving on" in log_file.read_text() or process.returncode is not None, START_TIMEOUT_S)
        serving = re.search(r"serving on (\S+)", log_file.read_text())
        assert serving, log_file.read_text()
        yield RouterUnderTest(serving[1], config_file, psutil.Process(process.pid), psutil.Process(log_shipper.pid))
    finally:
        if process.returncode is None:
            process.terminate()
        status = await process.wait()
        if status != 0:
            violations.append(f"the router exited with status {status}")
        await log_shipper.wait()
        # A full disk and a blocked log are faults of our own making, which the router is right to report.
        for line in re.findall(r".* ERROR (?!the log cannot be written).*", log_file.read_text()):
            violations.append(f"the router logged: {line}")


def _write_config(fleet: SimulatedFleet, folder: Path) -> Path:
    profile_file = folder / "profile.yaml"
    save_profile(_sped_up(fleet.profile), profile_file)
    aggregator, *workers = map(endpoint_of, fleet.workers)
    config: dict[str, Any] = {
        "aggregators": [aggregator],
        "workers": workers,
        "handoff": fleet.settings.connector,
        "port": 0,
        "admin_key": ADMIN_KEY,
        "state_file": str(folder / "state.json"),
        "profile": str(profile_file),
        **SETTINGS,
    }
    config_file = folder / "router.yaml"
    config_file.write_text(json.dumps(config))
    return config_file


def _sped_up(profile: Profile) -> Profile:
    """Return a profile with the prefill and transfer times that the router will see of the sped-up fleet."""
    changes = {
        "prefill_token_s": profile.prefill_token_s / FLEET_SPEED,
        "prefill_pair_s": profile.prefill_pair_s / FLEET_SPEED,
        "transfer_base_s": profile.transfer_base_s / FLEET_SPEED,
        "link_bytes_per_s": profile.link_bytes_per_s * FLEET_SPEED,
    }
    return profile.model_copy(update=changes)
