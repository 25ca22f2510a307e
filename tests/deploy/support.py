"""Runs `router deploy` as if on a made-up node, and reads what it wrote."""

import json
import os
import shutil
import tempfile
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import yaml

from router.cli import cli
from router.console import run_cli
from router.deploy.machine import Machine

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
STACKS = "vllm-nixl", "vllm-mooncake", "sglang-store", "simulated"
KEYS = 'ROUTER_API_KEYS=[{"name": "team", "key": "secret"}]\n'
RDMA_POOL = "KV_POOL=mooncake\n"
POOL = RDMA_POOL + "TRANSPORT=tcp\n"
TCP_HANDOFF = "AGGREGATORS=1\nTRANSPORT=tcp\n"
OTHER_MODEL = "MODEL=org/model\nTOOL_PARSER=hermes\n"
OPEN_POOL = f"{POOL}{KEYS}LISTEN=0.0.0.0\nNODE_ADDRESS=10.0.0.1/24\n"
"""The settings of the first node of several, without its NODES."""
MACHINE = {"memory_gb": 1000, "shm_gb": 500, "rdma": False, "gpu_drivers": (580,) * 8}
GB = 10**9
CONFIG = "private/router.yaml"
PROMETHEUS_KEY = "private/prometheus-key"
PROMETHEUS_CREDENTIAL = "/run/credentials/prefill-prometheus.service/metrics-key"
HEALTHY_DOCKER = """
case $1 in inspect)
  for name in router grafana prometheus store pool worker-all worker-0 worker-1; do echo "$name 0 running healthy"; done
  exit;;
esac
echo "ran $4"
"""
"""A script that stands in for Docker, for a stack of up to two workers."""


@dataclass(frozen=True)
class MadeUpMachine(Machine):
    """A node that has every program and address, but for those that it is said to lack."""

    lacks: tuple[str, ...] = ()

    def has_program(self, name):
        return name not in self.lacks

    def has_address(self, address):
        return address not in self.lacks

    def can_read_as(self, user, file):
        return str(file) not in self.lacks


class Result(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


def up(folder, *arguments, settings="", env=None, calls_first_node=False, tries_config=False, **machine):
    """Run `router deploy` as if on MACHINE, with these changes to it. It writes to `folder / "out"`.

    Its steps find no program but those in `env`'s PATH, and it never asks Hugging Face for a model.
    """
    folder.mkdir(exist_ok=True)
    (folder / "settings").write_text(settings, encoding="utf-8")
    node = MadeUpMachine(**MACHINE | {"root": str(folder)} | machine)
    words = ["router", "deploy", *arguments, "--settings", folder / "settings", "--out", folder / "out"]
    variables = {"PATH": str(folder), "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder)} | (env or {})
    with ExitStack() as stack:
        stdout, stderr = (stack.enter_context(tempfile.TemporaryFile("a+", encoding="utf-8")) for _ in range(2))
        stack.enter_context(redirect_stdout(stdout))
        stack.enter_context(redirect_stderr(stderr))
        stack.enter_context(patch.dict(os.environ, variables, clear=True))
        stack.enter_context(patch("sys.argv", list(map(str, words))))
        stack.enter_context(patch("router.deploy.machine.read_machine", lambda **_: node))
        stack.enter_context(patch("router.deploy.startup.POLL_S", 0))
        if not calls_first_node:
            stack.enter_context(patch("router.deploy.join.FirstRouter.check"))
        if not tries_config:
            stack.enter_context(patch("router.deploy.up.try_config"))
        try:
            run_cli(cli)
        except SystemExit as exit:
            status = exit.code
        stdout.seek(0)
        stderr.seek(0)
        return Result(status, stdout.read(), stderr.read())


def dry_run(folder, *arguments, **options):
    """Make a dry run, put its files where a real run would have, and return that folder."""
    result = up(folder, "--dry-run", *arguments, **options)
    assert result.returncode == 0, result.stderr
    shutil.copytree(folder / "out/dry-run", folder / "out", dirs_exist_ok=True)
    shutil.rmtree(folder / "out/dry-run")
    return folder / "out"


def compose_services(folder, stack, settings="", *arguments, **machine):
    """Return the Compose services that a dry run writes, by name."""
    out = dry_run(folder, stack, *arguments, settings=settings, **machine)
    return json.loads((out / "compose.yaml").read_text())["services"]


def router_config(folder):
    """Return the router's config that was last written there."""
    return json.loads((folder / "out" / CONFIG).read_text())


def text_open_to_others(out):
    """Return the text of all the files that other users can read, but for the copy of the code."""

    def is_open(path):
        if path == out / "source":
            return False
        return path == out or (path.stat().st_mode & 0o055 and is_open(path.parent))

    return "".join(path.read_text() for path in out.rglob("*") if path.is_file() and is_open(path))


def mounts(service):
    """Return the host's path for each path in a container, but for the script that orders their stops."""
    return {mount["target"]: mount["source"] for mount in service["volumes"] if not mount["target"].endswith(".sh")}


def flag(service, name):
    """Return the value of a flag in a service's command, or None if the flag is absent."""
    words = []
    for word in service["command"]:
        words += word.split("=", 1) if word.startswith("--") else [word]
    return words[words.index(name) + 1] if name in words else None


def connectors(transfer_config):
    """Return the role and the extra config of each connector in a --kv-transfer-config, by name and in order."""
    if not transfer_config:
        return {}
    outermost = json.loads(transfer_config)
    assert outermost["kv_load_failure_policy"] == "recompute"  # vLLM reads it only there
    listed = outermost["kv_connector_extra_config"].get("connectors", [outermost])
    return {
        connector["kv_connector"]: {"role": connector["kv_role"], **connector["kv_connector_extra_config"]}
        for connector in listed
    }


def node_with(folder, **scripts):
    """Return an environment whose only programs are these shell scripts, and `install`."""
    scripts = {"install": f'exec {shutil.which("install", path=os.defpath)} "$@"'} | scripts
    for name, script in scripts.items():
        program = folder / name.replace("_", "-")
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
    return {"PATH": str(folder)}


def alert_rules():
    (group,) = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"]
    return {rule["alert"]: rule for rule in group["rules"]}


def panels(*names):
    """Of these dashboards, or of all."""
    folder = DEPLOY / "grafana/dashboards"
    boards = [json.loads(path.read_text()) for path in [folder / f"{name}.json" for name in names] or folder.iterdir()]
    return [panel for board in boards for panel in board["panels"] if panel["type"] != "row"]
