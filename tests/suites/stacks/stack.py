"""The simulated stack on a machine, handled as an operator would: with a wheel, a settings file and `router deploy`."""

import json
import re
import subprocess
from typing import NamedTuple

from tests.suites.stacks.clients import KEY, ROUTER_URL
from tests.suites.stacks.images import build_stand_ins
from tests.suites.stacks.machine import TOOLS, Machine, wait_until

ROUTER_PORT = 8000
WORKER_PORT = 8100
WORKER_COUNT = 4
PROMETHEUS_URL = "http://127.0.0.1:9091"
GRAFANA_URL = "http://127.0.0.1:3000"
VENV = "/opt/operator"
FOLDER = "/root/.local/state/prefill-router/stack"
TEAM = {"name": "team", "key": KEY}
SETTINGS = {"GPUS": WORKER_COUNT, "ROUTER_API_KEYS": json.dumps([TEAM])}


class Process(NamedTuple):
    name: str
    pid: int


class Stack:
    """The stack under one manager, `systemd` or `compose`, on a machine of its own."""

    def __init__(self, manager, machine=None):
        self.uses_systemd = manager == "systemd"
        masked_units = ["prometheus.service"]  # the manual asks for the package's own service to be off
        if self.uses_systemd:
            masked_units += ["docker.service", "docker.socket", "containerd.service"]
        self.machine = machine or Machine(TOOLS / "disks" / manager, masked_units)
        self.printed = {}
        """The labelled lines that the last successful `router deploy` ended with."""

    def install(self, wheel):
        """Install the `router` command from this wheel, in place of any other. It starts nothing."""
        machine = self.machine
        if not machine.is_on:
            machine.boot()
        if not machine.path(f"{VENV}/bin/pip").exists():
            if not self.uses_systemd:
                build_stand_ins(machine)
            machine.run(f"python3 -m venv {VENV}; ln -s {VENV}/bin/router /usr/local/bin/")
        machine.path(f"/root/{wheel.name}").write_bytes(wheel.read_bytes())
        # pip would keep a wheel of the same version.
        machine.run(f"{VENV}/bin/pip uninstall --yes prefill-router; {VENV}/bin/pip install --quiet {wheel.name}")

    def remove(self):
        """Stop the stack if it runs, and delete its files and data. The `router` command and Docker's cache stay."""
        if self.uses_systemd:
            self.machine.attempt("systemctl disable --now prefill.target; systemctl stop 'prefill*'")
            self.machine.run("rm -rf {/etc,/opt,/var/lib,/var/lib/private,/etc/systemd/system}/prefill*")
            self.machine.run("systemctl daemon-reload")
        else:
            self.machine.run("docker compose --project-name prefill-router down --volumes")
        self.machine.run(f"rm -rf {FOLDER}")

    def attempt_deploy(self, *flags, program="router deploy", **settings):
        """Run `router deploy` with these settings on top of the usual ones, and return how it ended."""
        lines = [f"{name}={value}\n" for name, value in (SETTINGS | settings).items()]
        self.machine.path("/root/node.env").write_text("".join(lines))
        command = [program, "simulated --settings node.env", *flags]
        if self.uses_systemd:
            command.append("--systemd")
        return self.machine.attempt(" ".join(command))

    def deploy(self, *flags, **settings):
        result = self.attempt_deploy(*flags, **settings)
        assert result.returncode == 0, result.stdout
        self.printed = dict(re.findall(r"(?m)^([A-Z][A-Za-z ]+): +(.+)$", result.stdout))

    def paste(self, label):
        """Run a command that `router deploy` printed, and return its output."""
        return self.machine.run(self.printed[label])

    def listeners(self, port):
        """Return the machine's processes that listen on a port."""
        sockets = self.machine.run(f"ss --listening --tcp --processes --no-header sport = :{port}")
        return {Process(name, int(pid)) for name, pid in re.findall(r'"([^"]+)",pid=(\d+)', sockets)}

    def kill_listener(self, port):
        (process,) = self.listeners(port)
        self.machine.run(f"kill -KILL {process.pid}")

    def fetch(self, url, *options):
        """Return the body at a URL of the machine, or None unless it answers with success."""
        result = subprocess.run(self.machine.curl("--fail", *options, url), capture_output=True, text=True)
        return None if result.returncode else result.stdout

    def requests_served(self):
        metrics = self.fetch(f"{ROUTER_URL}/metrics")
        return sum(map(float, re.findall(r'(?m)^router_requests_total\{.*outcome="ok".*\} (\S+)$', metrics)))

    def is_ready(self):
        return self.machine.is_on and self.fetch(f"{ROUTER_URL}/ready") is not None

    def wait_until_ready(self):
        wait_until(self.is_ready, "the router is ready")

    def wait_until_monitored(self):
        """Wait until Grafana's port answers, and Prometheus has scraped the router and every worker."""
        wait_until(lambda: self.fetch(f"{GRAFANA_URL}/api/health") is not None, "Grafana's port answers")
        wait_until(lambda: self._target_health() == ["up"] * (1 + WORKER_COUNT), "Prometheus has scraped them all")

    def _target_health(self):
        reply = self.fetch(f"{PROMETHEUS_URL}/api/v1/targets")
        targets = json.loads(reply)["data"]["activeTargets"] if reply else []
        return [target["health"] for target in targets]
