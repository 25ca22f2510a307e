"""A pool with a second node. One machine plays both: systemd runs the first node, and Compose the one that joins."""

import json

import pytest

from router.deploy.firewall_guard import PROBE_ADDRESS
from tests.suites.stacks.clients import ROUTER_URL, WHOLE, short_reply
from tests.suites.stacks.machine import wait_until
from tests.suites.stacks.stack import FOLDER, WORKER_COUNT, WORKER_PORT, Stack

pytestmark = pytest.mark.timeout(1800)

FIRST = "10.0.0.1"
SECOND = "10.0.0.2"


@pytest.fixture
def nodes(wheel):
    second = Stack("compose")
    first = Stack("systemd", second.machine)
    try:
        second.install(wheel)
        second.remove()
        for address in FIRST, SECOND:
            second.machine.run(f"ip address add {address}/24 dev lo")
        yield first, second
        second.remove()
        first.remove()
    finally:
        second.machine.cut_power()


def test_joined_node_serves_through_the_first_and_is_closed_to_outsiders(nodes):
    first, second = nodes
    first.deploy(KV_POOL="mooncake", LISTEN="0.0.0.0", NODE_ADDRESS=f"{FIRST}/24", NODES=SECOND)
    second.machine.run(f"echo NODE_ADDRESS={SECOND}/24 > own.env")

    second.machine.run(f"router deploy simulated --settings {FOLDER}/join.env --settings own.env --out /root/second")

    admin = ["--header", f"Authorization: Bearer {first.machine.run(f'cat {FOLDER}/admin-key')}"]
    workers = json.loads(first.fetch(f"{ROUTER_URL}/admin/workers", *admin))["workers"]
    assert [worker["state"] for worker in workers] == ["up"] * 2 * WORKER_COUNT

    health_url = f"http://{SECOND}:{WORKER_PORT}/health"
    assert first.fetch(health_url, "--interface", FIRST) is not None
    assert first.fetch(health_url, "--interface", PROBE_ADDRESS) is None

    first.machine.run("systemctl stop prefill-worker@all")
    wait_until(lambda: short_reply(first) == WHOLE, "the second node's workers serve")
