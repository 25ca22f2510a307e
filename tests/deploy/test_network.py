"""What `router deploy` leaves open to other hosts. tests/suites/deploy/test_firewall.py runs the rules themselves."""

import json
import re
import socket
import subprocess
from pathlib import Path

import pytest

from router.deploy.machine import read_machine
from tests.deploy.support import (
    HEALTHY_DOCKER,
    KEYS,
    OPEN_POOL,
    POOL,
    PROMETHEUS_CREDENTIAL,
    PROMETHEUS_KEY,
    RDMA_POOL,
    STACKS,
    TCP_HANDOFF,
    compose_services,
    dry_run,
    flag,
    mounts,
    node_with,
    router_config,
    text_open_to_others,
    up,
)

SLICE = "prefill-engines.slice"
FIRST = OPEN_POOL + "NODES=10.0.0.2, 10.0.0.16/28\n"
SECOND = "NODE_ADDRESS=10.0.0.2/24"
LAYOUTS = {
    "default": ("", {}),
    "pool": (POOL, {}),
    "tcp": (TCP_HANDOFF, {}),
    "rdma": ("", {"rdma": True}),
    "rdma pool": (RDMA_POOL, {"rdma": True}),
    "first node": (FIRST, {}),
    "old docker": ("", {"docker_version": 27}),
}


def engines(services):
    return [service for name, service in services.items() if name not in ("router", "grafana", "prometheus")]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("stack", [name for name in STACKS if name != "simulated"])
def test_under_compose_an_engine_is_in_a_closed_bridge_or_behind_the_firewall(tmp_path, stack, layout):
    settings, machine = LAYOUTS[layout]
    for service in engines(compose_services(tmp_path, stack, settings, **machine)):
        assert "ports" not in service
        if "network_mode" in service or layout == "old docker":
            assert service["network_mode"] == "host"
            assert service["cgroup_parent"] == SLICE
            assert (tmp_path / "out/units" / SLICE).exists()


def test_on_an_old_docker_the_simulated_stack_stays_on_loopback_and_needs_no_firewall(tmp_path):
    services = compose_services(tmp_path, "simulated", docker_version=27)
    assert {service["network_mode"] for service in services.values()} == {"host"}
    assert "0.0.0.0" not in json.dumps(services)
    assert SLICE not in json.dumps(services)


def test_under_systemd_every_engine_unit_is_behind_the_firewall(tmp_path):
    units = dry_run(tmp_path, "vllm-nixl", "--systemd", settings=POOL) / "units"
    for kind in "worker@", "store", "pool":
        assert f"\nSlice={SLICE}\n" in (units / f"prefill-{kind}.service").read_text()
    assert "\nRequires=prefill-firewall.service\nAfter=prefill-firewall.service\n" in (units / SLICE).read_text()


@pytest.mark.parametrize("stack", STACKS)
def test_a_joined_node_is_behind_the_same_firewall_as_the_first(tmp_path, stack):
    first = dry_run(tmp_path / "first", stack, "--systemd", settings=FIRST)
    services = compose_services(tmp_path, stack, SECOND, "--settings", first / "join.env")
    assert {service["cgroup_parent"] for service in services.values()} == {SLICE}
    assert (tmp_path / "out/firewall/rules.nft").read_text() == (first / "firewall/rules.nft").read_text()


def test_a_node_that_is_not_listed_is_told_how_to_join(tmp_path):
    given = dry_run(tmp_path / "first", "vllm-nixl", settings=FIRST) / "join.env"
    result = up(tmp_path, "vllm-nixl", "--dry-run", "--settings", given, settings="NODE_ADDRESS=10.0.0.3/24")
    assert "add 10.0.0.3 to NODES on the first node" in result.stderr

    given.write_text(re.sub(r"(?m)^NODES=.*\n", "", given.read_text()))
    result = up(tmp_path, "vllm-nixl", "--dry-run", "--settings", given, settings=SECOND)
    assert "copy its join.env again" in result.stderr


def test_a_new_node_changes_the_rules_and_no_service(tmp_path):
    before = compose_services(tmp_path, "vllm-nixl", FIRST)
    assert compose_services(tmp_path, "vllm-nixl", FIRST.replace("NODES=", "NODES=10.0.0.3,")) == before
    assert "10.0.0.3/32" in (tmp_path / "out/firewall/rules.nft").read_text()


def node_with_a_firewall(folder, **changes):
    """Return an environment whose programs only say that they ran."""
    scripts = {name: f"echo ran {name}" for name in ("install", "systemctl", "systemd_run")}
    return node_with(folder, **scripts | {"docker": HEALTHY_DOCKER} | changes)


@pytest.mark.parametrize(
    ("machine", "advice"),
    [
        ({"lacks": ("nft",)}, "install the nftables package"),
        ({"lacks": ("systemd-run",)}, "this node has no systemd"),
        ({"cgroup_v2": False}, "systemd.unified_cgroup_hierarchy=1"),
        ({"docker_uses_systemd": False}, "native.cgroupdriver=systemd"),
        ({"docker_version": None}, "`docker info` gives no version"),
    ],
)
def test_a_node_that_cannot_close_its_ports_runs_nothing(tmp_path, machine, advice):
    env = node_with_a_firewall(tmp_path)
    result = up(tmp_path, "vllm-nixl", settings=RDMA_POOL + "GPUS=2", env=env, rdma=True, **machine)
    assert result.returncode == 2
    assert advice in result.stderr
    assert not result.stdout


def test_no_engine_starts_until_the_rules_have_loaded(tmp_path):
    result = up(tmp_path, "vllm-nixl", settings=RDMA_POOL + "GPUS=2", env=node_with_a_firewall(tmp_path), rdma=True)
    assert result.stdout.index("ran systemd_run") < result.stdout.index("ran up")

    env = node_with_a_firewall(tmp_path, systemd_run="exit 3")
    result = up(tmp_path, "vllm-nixl", settings=RDMA_POOL + "GPUS=2", env=env, rdma=True)
    assert result.returncode == 1
    assert "ran up" not in result.stdout


@pytest.mark.parametrize(
    ("answer", "version"), [("28.0.1 systemd [name=cgroupns]", 28), ("26.1.5+dfsg1 systemd []", 26)]
)
def test_dockers_version_and_the_running_stack_come_from_docker(tmp_path, monkeypatch, answer, version):
    projects = json.dumps([{"Name": "prefill-router", "ConfigFiles": "/srv/generated/compose.yaml"}])
    docker = f"case $1 in info) echo '{answer}';; compose) echo '{projects}';; esac"
    monkeypatch.setenv("PATH", node_with(tmp_path, docker=docker)["PATH"])
    machine = read_machine(tmp_path, ask_docker=True)
    assert machine.docker_version == version
    assert machine.docker_uses_systemd
    assert str(machine.compose_file) == "/srv/generated/compose.yaml"


def test_a_port_in_use_is_seen():
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert server.getsockname() in read_machine().listeners


@pytest.mark.parametrize(("settings", "allowed"), [("", "true"), (KEYS + "LISTEN=0.0.0.0", "false")])
def test_the_router_itself_refuses_to_serve_the_network_without_keys(tmp_path, settings, allowed):
    assert (
        compose_services(tmp_path, "simulated", settings)["router"]["environment"]["ROUTER_ALLOW_ANONYMOUS"] == allowed
    )


@pytest.mark.parametrize(
    ("settings", "address", "anonymous"),
    [
        ("", "127.0.0.1", "true"),
        (KEYS, "127.0.0.1", "false"),
        (KEYS + "LISTEN=0.0.0.0", "127.0.0.1", "false"),
        ("GRAFANA_LISTEN=0.0.0.0", "0.0.0.0", "false"),
    ],
)
def test_grafana_is_opened_only_when_asked_and_shows_keys_only_after_a_login(tmp_path, settings, address, anonymous):
    grafana = compose_services(tmp_path, "simulated", settings)["grafana"]
    assert grafana["ports"] == [f"{address}:3000:3000"]
    assert grafana["environment"]["GF_AUTH_ANONYMOUS_ENABLED"] == anonymous


@pytest.mark.parametrize("settings", ["", "ROUTER_METRICS_KEY=my-own-key"])
def test_prometheus_gets_the_routers_metrics_key_and_no_other_user_or_node_does(tmp_path, settings):
    mounts = compose_services(tmp_path, "vllm-nixl", FIRST + settings)["prometheus"]["volumes"]
    out = dry_run(tmp_path, "vllm-nixl", "--systemd", settings=FIRST + settings)
    key = router_config(tmp_path)["metrics_key"]
    assert (key == "my-own-key") == bool(settings)
    assert (out / PROMETHEUS_KEY).read_text() == key
    assert {mount["target"]: mount["source"] for mount in mounts}[PROMETHEUS_CREDENTIAL] == str(out / PROMETHEUS_KEY)
    unit = (out / "units/prefill-prometheus.service").read_text()
    assert f"LoadCredential=metrics-key:/etc/prefill-router/{PROMETHEUS_KEY}\n" in unit
    assert key not in text_open_to_others(out)
    assert key not in (out / "join.env").read_text()


def test_a_keys_file_counts_as_keys_and_must_be_valid(tmp_path):
    file = tmp_path / "keys/keys.yaml"
    file.parent.mkdir(0o755)
    file.write_text("version: 1\nkeys: []\n")
    settings = f"LISTEN=0.0.0.0\nROUTER_KEYS_FILE={file}"
    services = compose_services(tmp_path, "simulated", settings)
    mounted = Path(router_config(tmp_path)["keys_file"])
    assert Path(mounts(services["router"])[str(mounted.parent)], mounted.name) == file
    assert services["grafana"]["environment"]["GF_AUTH_ANONYMOUS_ENABLED"] == "false"
    script = "API_KEY=mine; . ./client.env; printenv ANTHROPIC_AUTH_TOKEN"
    assert subprocess.check_output(["sh", "-c", script], cwd=tmp_path / "out") == b"mine\n"

    file.write_text("keys: 5")
    assert f"error: {file}: " in up(tmp_path, "simulated", settings=settings).stderr


def test_vllm_publishes_events_only_on_its_own_address_and_reports_no_usage(tmp_path):
    first = compose_services(tmp_path / "first", "vllm-nixl", FIRST + "ROUTER_KV_EVENTS=true")
    second = compose_services(tmp_path, "vllm-nixl", SECOND, "--settings", tmp_path / "first/out/join.env")
    for worker, address in (first["worker-0"], "127.0.0.1"), (second["worker-0"], "10.0.0.2"):
        events = json.loads(flag(worker, "--kv-events-config"))
        assert events["endpoint"] == "tcp://*:0"
        assert events["replay_endpoint"] == f"tcp://{address}:5701"
        assert worker["environment"]["VLLM_HOST_IP"] == address
        assert worker["environment"]["VLLM_NO_USAGE_STATS"] == "1"
