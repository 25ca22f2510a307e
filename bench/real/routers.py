"""The routers that are compared, the settings that are tried for each, and how each is started."""

import json
import shlex
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.processes import running
from bench.proxy import contenders
from bench.real.traffic import Workload
from bench.testbed.fleet import MODEL, PROFILE, VllmFleet, answers, environment, wait_until
from bench.testbed.paths import DYNAMO_VENV
from loadgen.runs.folder import save_profile

PORT = 8000
URL = f"http://127.0.0.1:{PORT}"
DYNAMO = "dynamo"


class RouterSetting(NamedTuple):
    """One way to run a router."""

    router: str  # its row in the table
    label: str
    flags: str

    @property
    def name(self) -> str:
        return f"{self.router}.{self.label}"

    @property
    def program(self) -> str:
        return PROGRAMS[self.router]

    @property
    def needs_kv_events(self) -> bool:
        return self.program == DYNAMO or "kv_aware" in self.flags


PROGRAMS = {
    "ours": contenders.OURS,
    "ours-sticky": contenders.OURS,
    "smg": "smg",
    "vllm-router-hash": "vllm-router",
    "vllm-router-sessions": "vllm-router",
    "dynamo": DYNAMO,
}
RIVALS = [router for router, program in PROGRAMS.items() if program != contenders.OURS]
OUR_POLICIES = {"ours": "aggregate", "ours-sticky": "sticky"}


def settings(router: str, workload: Workload, servers: int) -> list[RouterSetting]:
    """Return the settings that tuning tries. The first is used until the router has been tuned."""
    if router in OUR_POLICIES:
        flags = {"default": f"--policy {OUR_POLICIES[router]}"}
    elif workload == "claude-code":
        flags = _flags_for_sessions(servers)[router]
    else:
        flags = _flags_for_single_turns()[router]
    return [RouterSetting(router, label, text) for label, text in flags.items()]


def _flags_for_sessions(servers: int) -> dict[str, dict[str, str]]:
    by_session = "--routing-key-headers x-session-id"
    sticky = f"--policy manual {by_session} --assignment-mode min_load"
    # The scheduler's own guide starts from 95% of a worker's KV capacity.
    gpu_tokens = round(0.95 * PROFILE.kv_tokens)
    host_tokens = round(0.95 * PROFILE.host_kv_tokens)
    affinity = "--router-mode kv --router-session-affinity-ttl-secs 3600"
    return {
        "smg": {
            "sticky": sticky,
            "sticky-even": f"--policy manual {by_session} --assignment-mode min_group",
            "sticky-capped": f"{sticky} --max-concurrent-requests {3 * servers}",
            "cache-aware": "--policy cache_aware",
        },
        "vllm-router-hash": {"default": "--policy consistent_hash"},
        "vllm-router-sessions": {
            "host-sized": _session_scheduler(host_tokens),
            "gpu-sized": _session_scheduler(gpu_tokens),
            "binding-only": _session_scheduler(host_tokens, binding_only=True),
        },
        "dynamo": {
            "affinity": affinity,
            "kv": "--router-mode kv",
            "kv-credit": "--router-mode kv --router-kv-overlap-score-credit 4 --router-host-cache-hit-weight 1",
            "affinity-queue": f"{affinity} --router-queue-threshold 1 --router-queue-policy wspt",
        },
    }


def _flags_for_single_turns() -> dict[str, dict[str, str]]:
    scheduler = partial(_session_scheduler, PROFILE.kv_tokens)
    return {
        "smg": {
            "cache-aware": "--policy cache_aware",
            "cache-aware-even": "--policy cache_aware --balance-abs-threshold 4 --balance-rel-threshold 1.2",
            "prefix-hash": "--policy prefix_hash",
        },
        "vllm-router-hash": {"default": "--policy consistent_hash"},
        # A request that names no session passes the scheduler by, and is placed by --policy.
        "vllm-router-sessions": {
            "cache-aware": scheduler(policy="cache_aware"),
            "cache-aware-even": f"{scheduler(policy='cache_aware')} --balance-abs-threshold 4",
            "kv-aware": scheduler(policy="kv_aware"),
        },
        "dynamo": {
            "kv": "--router-mode kv",
            "kv-credit": "--router-mode kv --router-kv-overlap-score-credit 4 --router-host-cache-hit-weight 1",
        },
    }


def _session_scheduler(capacity_tokens: int, policy: str = "consistent_hash", binding_only: bool = False) -> str:
    """Return the flags of vllm-router's session scheduler, with cost models taken from the servers' profile."""
    # Its step time is linear in the batch, so it gets the line that best fits the profile's curve.
    batches = range(1, 9)
    request_s, fixed_s = np.polyfit(batches, [PROFILE.step_s(batch, 0) for batch in batches], deg=1)
    config = {
        "program_scheduling_enable_key": "auto",
        "global_queue": True,
        "binding_only": binding_only,
        "binding_strategy": "least_program_count",
        "token_capacity_per_dp_rank": capacity_tokens,
        "stats_window_size": 20,  # it protects no session until a worker has had this many requests, 100 by default
        "prefill_cost_model": {
            "intercept_seconds": PROFILE.step_base_s,
            "linear_seconds_per_1k_tokens": round(PROFILE.prefill_token_s * 1e3, 6),
            "quadratic_seconds_per_1k_tokens_squared": round(PROFILE.prefill_pair_s * 1e6 / 2, 6),
            "decode_throughput_alpha": 0.15,  # its default
        },
        "decode_throughput_model": {
            "fixed_step_seconds": round(fixed_s, 6),
            "batch_step_seconds_per_request": round(request_s, 6),
            "context_step_seconds_per_token": PROFILE.step_token_s,
        },
    }
    text = shlex.quote(json.dumps(config, separators=(",", ":")))
    return f"--policy {policy} --enable-program-scheduling --program-scheduling-config-json {text}"


@contextmanager
def start_router(setting: RouterSetting, fleet: VllmFleet, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Start a router at `URL`, and wait until it can use every server."""
    env = environment(fleet.scratch) if setting.program == DYNAMO else None
    count_ready = _READY_SERVERS[setting.program]
    with (
        log.open("wb") as output,
        running(_command(setting, fleet), env=env, stdout=output, stderr=output) as process,
    ):
        wait_until(lambda: count_ready() == fleet.size, [process, fleet.process], log.parent)
        yield process


def _command(setting: RouterSetting, fleet: VllmFleet) -> list[object]:
    if setting.program == DYNAMO:
        frontend = [DYNAMO_VENV / "bin/python", "-m", "dynamo.frontend", "--http-port", PORT]
        return [*frontend, "--router-min-initial-workers", fleet.size, *shlex.split(setting.flags)]
    flags = [setting.flags]
    if setting.program == contenders.OURS:
        # This vLLM does not report the size of its host memory, so the router is told of it in the profile.
        profile_path = fleet.scratch / "profile.yaml"
        save_profile(fleet.profile, profile_path)
        flags.append(f"--profile {profile_path}")
    elif setting.needs_kv_events:
        flags.append(f"--kv-event-model {MODEL}")
        for url, port in zip(fleet.urls, fleet.event_ports, strict=True):
            flags.append(f"--kv-event-source {url}=tcp://127.0.0.1:{port}")
            flags.append(f"--kv-event-replay-source {url}=tcp://127.0.0.1:{port + 1}")
    return contenders.command(setting.program, PORT, fleet.urls, " ".join(flags))


def _ready_behind_ours() -> int:
    lines = (answers(f"{URL}/metrics") or b"").splitlines()
    return sum(line.startswith(b"router_worker_up{") and line.endswith(b" 1.0") for line in lines)


def _ready_behind_peer() -> int:
    listed = json.loads(answers(f"{URL}/workers") or "{}")
    return sum(worker["is_healthy"] for worker in listed.get("workers", []))


def _ready_behind_dynamo() -> int:
    if MODEL.encode() not in (answers(f"{URL}/v1/models") or b""):
        return 0
    health = json.loads(answers(f"{URL}/health") or "{}")
    return sum(instance["endpoint"] == "generate" for instance in health.get("instances", []))


_READY_SERVERS: dict[str, Callable[[], int]] = {
    contenders.OURS: _ready_behind_ours,
    "smg": _ready_behind_peer,
    "vllm-router": _ready_behind_peer,
    DYNAMO: _ready_behind_dynamo,
}
