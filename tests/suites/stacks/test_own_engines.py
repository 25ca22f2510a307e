"""The unit that `router deploy --export` writes, under real systemd, in front of engines that its user runs."""

import json
import re

import pytest

from tests.suites.stacks.clients import KEY, REFUSED, WHOLE, Stream, load, short_reply
from tests.suites.stacks.machine import wait_until
from tests.suites.stacks.stack import ROUTER_PORT, TEAM, VENV, WORKER_PORT, Stack

pytestmark = pytest.mark.timeout(1800)

CONFIG = {"workers": [f"127.0.0.1:{WORKER_PORT}"], "api_keys": [TEAM]}
INSTALLED_CONFIG = "/etc/router/router.yaml"


def commands_in_header(stack):
    """Return the commands that the unit's first lines give: those that install it, and then the one that upgrades."""
    unit = stack.machine.path("/root/files/systemd/router.service").read_text()
    return re.findall(r"(?m)^#   (.+)$", unit)


@pytest.fixture(scope="module")
def alone(wheel):
    """The router alone, installed just as its unit says."""
    stack = Stack("systemd")
    machine = stack.machine
    try:
        machine.erase()
        stack.install(wheel)
        machine.run(f"systemd-run --unit engines {VENV}/bin/loadgen fleet --workers 1 --port {WORKER_PORT}")
        machine.run("router deploy --export files")
        machine.path("/root/files/systemd/YOUR-CONFIG.yaml").write_text(json.dumps(CONFIG))
        *install, _ = commands_in_header(stack)
        machine.run("\n".join(["cd files/systemd", *install]))
        stack.wait_until_ready()
        yield stack
    finally:
        machine.cut_power()


def test_reload_fails_for_a_wrong_config_and_applies_a_right_one(alone):
    config = alone.machine.path(INSTALLED_CONFIG)
    newcomer = {"name": "newcomer", "key": "the-new-key-0123456789"}
    router = alone.listeners(ROUTER_PORT)

    config.write_text(json.dumps(CONFIG | {"block_size": "16k"}))
    assert alone.machine.attempt("systemctl reload router").returncode != 0
    assert short_reply(alone, KEY) == WHOLE
    assert short_reply(alone, newcomer["key"]) == REFUSED

    config.write_text(json.dumps(CONFIG | {"api_keys": [TEAM, newcomer]}))
    alone.machine.run("systemctl reload router")
    wait_until(lambda: short_reply(alone, newcomer["key"]) == WHOLE, "the new key is accepted")
    assert alone.listeners(ROUTER_PORT) == router


def test_upgrade_has_no_gap_and_the_restart_after_it_cuts_no_stream(alone, next_wheel):
    def process_names():
        return {process.name for process in alone.listeners(ROUTER_PORT)}

    *_, upgrade = commands_in_header(alone)
    alone.install(next_wheel)

    with load(alone.machine) as outcomes:
        alone.machine.run(upgrade)
        wait_until(lambda: process_names() == {"next-router"}, "the new router has taken over")

    assert set(outcomes) == {WHOLE}
    stream = Stream(alone.machine)
    assert stream.is_open
    alone.machine.run("systemctl restart router")
    assert stream.outcome == WHOLE
    alone.wait_until_ready()
