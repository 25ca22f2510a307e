"""The simulated stack's life, under real systemd and under a real Docker engine. Only a crash may cut a stream."""

import json
import re
import subprocess

import pytest

from tests.suites.stacks.clients import CUT, KEY, REFUSED, ROUTER_URL, WHOLE, Stream, load, short_reply
from tests.suites.stacks.machine import PROJECT, wait_until
from tests.suites.stacks.stack import FOLDER, ROUTER_PORT, TEAM, WORKER_PORT

pytestmark = pytest.mark.timeout(1800)

EARLIER_RELEASE = "dcead4a"
"""The last commit whose stacks were started by deploy/up.py."""
DOCKER_THAT_SAYS_28 = """#!/bin/sh
[ "$1" = info ] || exec /usr/bin/docker "$@"
/usr/bin/docker "$@" | sed 's/^[0-9]*/28/'
"""
"""A stack uses Compose's own network only from Docker 28 on, and Debian has 26."""


def test_first_start_serves_and_is_monitored(any_stack, wheel):
    stack = any_stack
    stack.machine.erase()
    stack.install(wheel)

    stack.deploy()

    assert short_reply(stack) == WHOLE
    assert short_reply(stack, key="not-a-key") == REFUSED
    stack.wait_until_monitored()


def test_claude_codes_model_name_is_served(stack):
    body = {"model": "claude-sonnet-4-5", "max_tokens": 8, "messages": [{"role": "user", "content": "Hello"}]}

    reply = stack.fetch(f"{ROUTER_URL}/v1/messages", "--header", f"x-api-key: {KEY}", "--json", json.dumps(body))

    assert reply is not None
    assert json.loads(reply)["type"] == "message"


def test_printed_commands_can_be_pasted(stack):
    assert "chat.completion" in stack.paste("Try it")
    assert str(WORKER_PORT) in stack.paste("Status")
    assert "router" in stack.paste("Logs")
    assert "draining" in stack.paste("Drain")


def test_printed_traffic_is_served(stack):
    served_before = stack.requests_served()
    stack.machine.path("/root/traffic.sh").write_text(stack.printed["Send traffic"])

    stack.machine.run("systemd-run --unit traffic --collect bash /root/traffic.sh")

    wait_until(lambda: stack.requests_served() > served_before, "the router has served some of it")
    stack.machine.run("systemctl stop traffic")


def test_change_of_keys_restarts_nothing(stack):
    newcomer = {"name": "newcomer", "key": "the-new-key-0123456789"}
    router = stack.listeners(ROUTER_PORT)
    assert short_reply(stack, newcomer["key"]) == REFUSED

    with load(stack.machine) as outcomes:
        stack.deploy(ROUTER_API_KEYS=json.dumps([TEAM, newcomer]))

    assert set(outcomes) == {WHOLE}
    assert short_reply(stack, newcomer["key"]) == WHOLE
    assert stack.listeners(ROUTER_PORT) == router


def test_change_of_engines_cuts_no_stream(stack):
    with load(stack.machine) as outcomes:
        stack.deploy(CONTEXT=100_000)

    assert outcomes[CUT] == 0
    models = json.loads(stack.fetch(f"http://127.0.0.1:{WORKER_PORT}/v1/models"))
    assert models["data"][0]["max_model_len"] == 100_000
    assert short_reply(stack) == WHOLE


def test_typo_is_refused_and_the_last_good_config_stays(stack):
    router = stack.listeners(ROUTER_PORT)

    with load(stack.machine) as outcomes:
        dry_run = stack.attempt_deploy("--dry-run", ROUTER_BLOCK_SIZE="16k")
        real_run = stack.attempt_deploy(ROUTER_BLOCK_SIZE="16k")

    for result in dry_run, real_run:
        assert result.returncode == 2, result.stdout
        assert "block_size" in result.stdout.lower()
    assert set(outcomes) == {WHOLE}
    assert stack.listeners(ROUTER_PORT) == router

    stack.kill_listener(ROUTER_PORT)  # the next one reads whatever is installed
    stack.wait_until_ready()


def test_engine_that_cannot_start_shows_its_reason(stack):
    result = stack.attempt_deploy(ENGINE_ARGS="--misspelt")

    assert result.returncode != 0
    assert "No such option" in result.stdout
    stack.machine.run(re.search(r"(?m)^Go back: +(.+)$", result.stdout)[1])
    assert short_reply(stack) == WHOLE


def test_keys_file_is_refused_until_the_routers_user_can_read_it_and_is_then_followed(stack):
    keys_file = "/etc/router-keys/keys.yaml"
    router = stack.listeners(ROUTER_PORT)
    stack.machine.run("rm -rf /etc/router-keys; mkdir -m 700 /etc/router-keys")
    ann = add_key(stack, keys_file, "ann")

    for flags in ["--dry-run"], []:
        result = stack.attempt_deploy(*flags, ROUTER_KEYS_FILE=keys_file)
        assert result.returncode == 2, result.stdout
        assert "keys.yaml: permission denied" in result.stdout
    assert stack.listeners(ROUTER_PORT) == router

    stack.machine.run("chmod 755 /etc/router-keys")
    stack.deploy(ROUTER_KEYS_FILE=keys_file)
    assert short_reply(stack, ann) == WHOLE

    bob = add_key(stack, keys_file, "bob")
    stack.machine.run(f"router keys revoke ann --keys-file {keys_file}")
    wait_until(lambda: short_reply(stack, ann) == REFUSED, "the revoked key is refused")
    assert short_reply(stack, bob) == WHOLE


def add_key(stack, keys_file, name):
    """Return a new key's secret."""
    return stack.machine.run(f"router keys add {name} --keys-file {keys_file} 2>/dev/null")


def test_crashed_router_comes_back(stack):
    stream = Stream(stack.machine)

    stack.kill_listener(ROUTER_PORT)

    assert stream.outcome == CUT
    stack.wait_until_ready()
    assert short_reply(stack) == WHOLE


def test_crashed_engines_come_back(stack):
    router = stack.listeners(ROUTER_PORT)
    stream = Stream(stack.machine)

    stack.kill_listener(WORKER_PORT)

    assert stream.outcome == CUT
    wait_until(lambda: short_reply(stack) == WHOLE, "the engines serve again")
    assert stack.listeners(ROUTER_PORT) == router


def test_reboot_lets_streams_finish_and_brings_the_stack_back(stack):
    stream = Stream(stack.machine)
    assert stream.is_open

    stack.machine.reboot()

    assert stream.outcome == WHOLE
    stack.wait_until_ready()
    assert short_reply(stack) == WHOLE
    stack.wait_until_monitored()


def test_stop_lets_streams_finish(stack):
    stream = Stream(stack.machine)
    assert stream.is_open

    stack.paste("Stop")

    assert stream.outcome == WHOLE
    wait_until(lambda: not stack.listeners(ROUTER_PORT), "the router has stopped")
    wait_until(lambda: not stack.listeners(WORKER_PORT), "the engines have stopped")


def test_upgrade_under_load_and_the_stop_after_it_cut_no_stream(stack, next_wheel):
    stack.install(next_wheel)

    with load(stack.machine) as outcomes:
        stack.deploy()

    assert outcomes[CUT] == 0
    if stack.uses_systemd:  # Compose restarts the router, so it has a gap
        assert outcomes[REFUSED] == 0
    assert {process.name for process in stack.listeners(ROUTER_PORT)} == {"next-router"}

    # Under systemd the new router is the old one's child, and not systemd's own.
    stream = Stream(stack.machine)
    assert stream.is_open
    stack.paste("Stop")
    assert stream.outcome == WHOLE


def test_on_composes_own_network_only_the_router_and_monitoring_are_published(any_stack, wheel):
    stack = any_stack
    if stack.uses_systemd:
        pytest.skip("only Compose has a network of its own")
    stack.install(wheel)
    stack.machine.run("mkdir -p newer; cat > newer/docker; chmod +x newer/docker", stdin=DOCKER_THAT_SAYS_28)

    stack.deploy(program="PATH=/root/newer:$PATH router deploy")

    assert short_reply(stack) == WHOLE
    assert not stack.listeners(WORKER_PORT)
    stack.wait_until_monitored()
    assert "draining" in stack.paste("Drain")

    stream = Stream(stack.machine)
    assert stream.is_open
    stack.paste("Stop")
    assert stream.outcome == WHOLE


def test_stack_of_the_earlier_release_is_taken_over_under_load(any_stack, wheel):
    stack = any_stack
    stack.install(wheel)
    stack.remove()
    check_out_earlier_release(stack.machine, "/root/checkout")
    settings = {"LISTEN": "0.0.0.0", "KV_POOL": "mooncake", "CONTEXT": 131_072, "ROUTER_HEAVY_THRESHOLD": 9000}
    stack.deploy(program="checkout/deploy/up.py", **settings)
    password = stack.machine.run("cat checkout/deploy/generated/grafana-password")

    with load(stack.machine) as outcomes:
        stack.deploy(**settings)

    assert outcomes[CUT] == 0
    assert stack.machine.run(f"cat {FOLDER}/grafana-password") == password
    assert str(WORKER_PORT) in stack.paste("Status")

    stack.machine.run("rm -r checkout")
    stream = Stream(stack.machine)
    stack.machine.reboot()
    assert stream.outcome == WHOLE
    wait_until(lambda: short_reply(stack) == WHOLE, "the stack serves without the checkout")
    stack.wait_until_monitored()


def check_out_earlier_release(machine, folder):
    archive = machine.path("/root/checkout.tar")
    subprocess.run(["git", "archive", "--output", archive, EARLIER_RELEASE], cwd=PROJECT, check=True)
    machine.run(f"rm -rf {folder}; mkdir {folder}; tar --extract --file checkout.tar --directory {folder}")
    # It asks for 65,536 open files, which can be over this host's limit.
    machine.run(f"sed -i '/ulimits: {{nofile/d' {folder}/deploy/compose/services.yaml")
