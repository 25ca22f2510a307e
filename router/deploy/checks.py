"""Checks that this node can run a deployment, before anything is changed. A dry run makes the same checks."""

import re
from pathlib import Path

from router.deploy.deployment import NodeDeployment
from router.deploy.machine import EVERY_ADDRESS
from router.deploy.plan import InstallPlan
from router.deploy.stacks import MIN_DRIVER_VERSION
from router.inputs import InputError

WORKER_USER = "prefill"


def check_node(deployment: NodeDeployment, plan: InstallPlan) -> None:
    """Raise InputError for the first thing that this node lacks."""
    machine = deployment.machine
    programs = plan.programs if deployment.is_simulated else [*plan.programs, "nvidia-smi"]
    if missing := [name for name in programs if not machine.has_program(name)]:
        advice = 'see "What the node needs" in the repository\'s docs/deployment.md'
        raise InputError(f"this node has no {', '.join(missing)}; {advice}")
    if deployment.systemd:
        _check_users(deployment)
    elif machine.docker_version is None:
        raise InputError("`docker info` gives no version, so Docker may leave ports open; start it, or use sudo")
    if not deployment.is_simulated:
        _check_gpus(deployment)
        if problem := deployment.memory.problem():
            raise InputError(problem)
    if deployment.uses_rdma and not machine.rdma:
        where = " on every node" if deployment.node.first_node else ""
        raise InputError(
            "this node has no active RDMA port for Mooncake; load its drivers and bring a link up, or do without a "
            f"pool and aggregators. Over TCP they can be slower than none: to accept that, set TRANSPORT=tcp{where}"
        )
    if deployment.needs_firewall and (problem := _problem_with_firewall(deployment)):
        raise InputError(f"the engines' ports cannot be closed without a firewall, but {problem}")
    _check_addresses(deployment)
    _check_ports(deployment, plan.running_files)


def _check_users(deployment: NodeDeployment) -> None:
    """Check that units can be installed, and that their users can read their Python and the engines' inputs."""
    machine = deployment.machine
    node = deployment.node
    if not machine.is_root_user:
        raise InputError("--systemd needs root; run it with sudo")
    if f"{machine.python_folder}/".startswith(("/root/", "/home/")):
        raise InputError(
            f"the services cannot enter a home folder, where this Python is ({machine.python_folder}); install the "
            "router in a venv of another Python, such as /usr/bin/python3"
        )
    for path in () if deployment.is_simulated else node.engine_inputs:
        if not machine.can_read_as(WORKER_USER, Path(path)):
            raise InputError(f"the engines' user, {WORKER_USER}, cannot read {path}; move it, or open its folders")


def _check_gpus(deployment: NodeDeployment) -> None:
    node = deployment.node
    drivers = deployment.machine.gpu_drivers
    if len(drivers) < node.gpus_in_use:
        raise InputError(f"the workers need {node.gpus_in_use} GPUs, but nvidia-smi lists {len(drivers)}; lower GPUS")
    uses_pinned_engine = deployment.systemd or not node.image
    if uses_pinned_engine and drivers[0] < MIN_DRIVER_VERSION:
        advice = "upgrade it" if deployment.systemd else "upgrade it, or set IMAGE to a build for CUDA 12"
        raise InputError(
            f"the engines use CUDA 13, which needs NVIDIA driver {MIN_DRIVER_VERSION} or later, and this node has "
            f"{drivers[0]}; {advice}"
        )


def _problem_with_firewall(deployment: NodeDeployment) -> str | None:
    """Return what this node lacks to run the engines behind a firewall, and how to get it."""
    machine = deployment.machine
    if not machine.has_program("nft"):
        return "this node has no nft; install the nftables package"
    if not machine.has_program("systemd-run"):
        return "this node has no systemd, which puts the engines behind it; use a node that has"
    if not machine.cgroup_v2:
        return "this node does not use cgroup v2; boot it with systemd.unified_cgroup_hierarchy=1"
    if not deployment.systemd and not machine.docker_uses_systemd:
        return (
            "Docker is rootless or does not use systemd's cgroups; run it as root, with "
            '"exec-opts": ["native.cgroupdriver=systemd"] in /etc/docker/daemon.json'
        )
    return None


def _check_addresses(deployment: NodeDeployment) -> None:
    node = deployment.node
    addresses = {"NODE_ADDRESS": deployment.address}
    if not node.join:
        addresses |= {"LISTEN": node.listen, "GRAFANA_LISTEN": node.grafana_listen}
    for name, address in addresses.items():
        if address and not deployment.machine.has_address(address):
            raise InputError(f"{name} is {address}, which is not one of this node's addresses")


def _check_ports(deployment: NodeDeployment, running_files: str | None) -> None:
    """Refuse a port that another program listens on. A port is taken to be the running stack's if its files name it."""
    if running_files is None:
        return
    own_ports = set(map(int, re.findall(r"\b\d{4,5}\b", running_files)))
    if deployment.is_simulated and deployment.node.worker_port in own_ports:  # one process, which names only its first
        own_ports.update(port for name, _, port in _wanted_ports(deployment) if name == "WORKER_PORT")
    for name, address, port in _wanted_ports(deployment):
        taken_on = {other for other, other_port in deployment.machine.listeners if other_port == port}
        clashes = taken_on if address == EVERY_ADDRESS else taken_on & {address, EVERY_ADDRESS}
        if clashes and port not in own_ports:
            raise InputError(f"another program listens on port {port}; stop it, or change {name}")


def _wanted_ports(deployment: NodeDeployment) -> list[tuple[str, str, int]]:
    """Return the setting, address and number of each port that the stack opens on the host."""
    node = deployment.node
    ports = []
    if not node.join:
        ports.append(("PORT", node.listen, node.port))
        ports.append(("GRAFANA_PORT", node.grafana_listen, node.grafana_port))
        ports.append(("PROMETHEUS_PORT", "127.0.0.1", node.prometheus_port))
    if deployment.on_host_network:
        for number in range(node.worker_count):
            ports.append(("WORKER_PORT", deployment.worker_listen, node.worker_port + number))
    return ports
