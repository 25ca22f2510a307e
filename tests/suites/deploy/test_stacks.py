"""Compose and systemd accept what up.py writes, and the units' own commands bring up the simulated stack."""

import json
import os
import random
import re
import shlex
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from router.config import load_config
from tests.deploy.support import ROOT, STACKS, up, written
from tests.suites.deploy.support import get, run, running, wait_for

OPEN = 'LISTEN=0.0.0.0\nROUTER_API_KEYS=[{"name": "team", "key": "secret"}]\n'
AWKWARD = "a $HOME ${B} `c` \\ %i 'd' \"e\""


def compose(folder, stack, settings=""):
    file = written(folder, stack, settings=settings) / "compose.yaml"
    done = run(ROOT / ".tools/deploy/bin/docker-compose", "-f", file, "config", "--format", "json")
    assert not done.stderr
    return json.loads(done.stdout.replace("$$", "$"))["services"]


@pytest.mark.parametrize("stack", STACKS)
def test_compose_accepts_the_stack_and_its_engines_are_private(tmp_path, stack, monkeypatch):
    services = compose(tmp_path, stack, OPEN)
    published = {
        name: [port["host_ip"] for port in each["ports"]] for name, each in services.items() if "ports" in each
    }
    assert published == {"router": ["0.0.0.0"], "grafana": ["0.0.0.0"], "prometheus": ["127.0.0.1"]}
    for name, service in services.items():
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"]) and "network_mode" not in service
        assert "healthcheck" in service or name == "router"  # its image has one
        assert all(Path(mount["source"]).exists() for mount in service.get("volumes", []) if mount["type"] == "bind")
    for name, value in services["router"]["environment"].items():
        monkeypatch.setenv(name, value)
    config = load_config()
    assert (len(config.aggregators), len(config.workers)) == (1, 7)
    assert all(re.match(r"http://(.+):", each.url)[1] in services for each in config.aggregators + config.workers)


@pytest.mark.parametrize("stack", ["vllm-mooncake", "sglang-store"])
def test_rdma_takes_the_hosts_network_and_binds_loopback(tmp_path, stack):
    services = compose(tmp_path, stack, "TRANSPORT=rdma")
    assert {service["network_mode"] for service in services.values()} == {"host"}
    assert "/dev/infiniband" in str(services["worker-7"]["devices"]) and "0.0.0.0" not in json.dumps(services)


def test_settings_reach_the_engine_as_typed(tmp_path):
    settings = f"HF_TOKEN={AWKWARD}\nENGINE_ARGS=--chat-template {shlex.quote(AWKWARD)}\nMODEL={tmp_path}"
    worker = compose(tmp_path, "vllm-nixl", settings)["worker-1"]
    assert worker["environment"]["HF_TOKEN"] == worker["entrypoint"][-1] == AWKWARD
    assert str(tmp_path) in [mount["target"] for mount in worker["volumes"]]
    out = written(tmp_path, "vllm-nixl", "--systemd", settings=settings)
    assert variables(out / "worker-1.env")["HF_TOKEN"] == shlex.split((out / "worker-1.sh").read_text())[-1] == AWKWARD


@pytest.mark.parametrize("stack", STACKS)
def test_systemd_accepts_every_unit(tmp_path, stack):
    out = written(tmp_path, stack, "--systemd")
    wanted = " ".join(re.findall(r"(?m)^Wants=(.*)", (out / "units/prefill.target").read_text())).split()
    done = run("systemd-analyze", "verify", *(out / "units" / unit for unit in ("prefill.target", *wanted)))
    assert "prefill" not in done.stdout + done.stderr  # an unknown key is only a warning
    for unit in wanted:
        for name in re.findall(r"/etc/prefill-router/(\S+)", unit_text(out, unit)):
            assert (out / name).is_file()
    run("promtool", "check", "config", out / "prometheus/prometheus.yaml")


@pytest.mark.timeout(600)
def test_the_units_commands_bring_up_a_checked_and_scraped_fleet(tmp_path):
    """systemd itself does not run: each unit's command is started with its variables, and with its paths moved here."""
    port = free_ports(6)
    settings = f"GPUS=3\nPORT={port}\nPROMETHEUS_PORT={port + 1}\nWORKER_PORT={port + 3}\nENGINE_ARGS=--speed 10"
    out = written(tmp_path, "simulated", "--systemd", settings=settings)
    steps = up(tmp_path, "simulated", "--systemd", "--dry-run", settings=settings).stdout.splitlines()
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def command(unit, key, **more):
        text = unit_text(out, unit).replace("/etc/prefill-router", str(out)).replace("/var/lib", str(tmp_path))
        values = dict(re.findall(r"(?m)^(\w+)=(.*)", text))
        env = variables(values["EnvironmentFile"]) | path | more
        return shlex.split(re.sub(r"\$\{(\w+)\}", lambda found: env[found[1]], values[key])), env

    with ExitStack() as stack:
        for unit in "prefill-router.service", "prefill-prometheus.service", "prefill-worker@all.service":
            words, env = command(unit, "ExecStart")
            process = stack.enter_context(running(tmp_path / f"{unit}.log", *words, env=env, cwd=tmp_path))
        words, env = command(unit, "ExecStartPost", MAINPID=str(process.pid))
        run(*words, env=env)
        for probe in [step for step in steps if step.startswith("curl") and step.endswith("ready")]:
            run(*shlex.split(probe))
        run("router", "check", env=variables(out / "router.env") | path, cwd=tmp_path)
        query = f"http://127.0.0.1:{port + 1}/api/v1/query"
        wait_for(lambda: get(query, query="sum(up) == 4 and sum(router_worker_up) == 3")["data"]["result"])


def unit_text(out, unit):
    name, instance = re.fullmatch(r"([^@]+@?)(.*)\.service", unit).groups()
    return (out / f"units/{name}.service").read_text().replace("%i", instance)


def variables(file):
    """systemd reads a double-quoted value as a shell does."""
    listing = run("/bin/sh", "-ac", '. "$0"; /usr/bin/env', file, env={}).stdout
    return dict(line.split("=", 1) for line in listing.splitlines())


def free_ports(count):
    """The first of a row, below the ports that the kernel hands out."""
    while True:
        first = random.randrange(20_000, 30_000)
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
