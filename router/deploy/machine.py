"""Finds out what this node has: memory, GPUs, RDMA, Docker, addresses, and a stack that runs already."""

import json
import os
import pwd
import re
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

GB = 10**9
FIRST_DOCKER_WITH_CLOSED_BRIDGES = 28
"""Earlier ones let a neighbouring host route to a container, even to a port that is published only on loopback."""
COMPOSE_PROJECT = "prefill-router"
EVERY_ADDRESS = "0.0.0.0"
_LISTENING = "0A"  # a socket's state in /proc/net/tcp
_NOBODY = 65534


@dataclass(frozen=True)
class Machine:
    """The facts about this node that its deployment depends on."""

    memory_gb: int
    shm_gb: int
    """The size of /dev/shm. It is not the free space, since a running stack already uses its share."""
    rdma: bool
    """Whether an RDMA port is active."""
    has_peermem: bool = True
    """Whether the kernel has loaded nvidia-peermem, one of two ways for RDMA to reach a GPU's memory."""
    gpu: str = ""
    """The name of the first GPU."""
    gpu_drivers: tuple[int, ...] = ()
    """The driver's major version, once for each GPU."""
    root: str = "/"
    """The folder under which an earlier run has installed its files."""
    is_root_user: bool = True
    python_folder: str = "/usr"
    """The Python installation that a new venv would link to."""
    cgroup_v2: bool = True
    listeners: frozenset[tuple[str, int]] = frozenset()
    """The address and port of each TCP socket that listens."""
    docker_version: int | None = FIRST_DOCKER_WITH_CLOSED_BRIDGES
    """Docker's major version, or None if Docker does not answer."""
    docker_uses_systemd: bool = True
    """Whether the host's systemd makes the containers' cgroups, so that they can be put in its slices."""
    compose_file: Path | None = None
    """The file from which Compose last started a stack, if its containers still exist."""
    has_grafana_data: bool = False
    """Whether an earlier stack's Grafana has left its database."""

    def path(self, absolute: str) -> Path:
        """Return where one of this node's absolute paths lies under `root`."""
        return Path(self.root, absolute.removeprefix("/"))

    def has_program(self, name: str) -> bool:
        # A user's own PATH often leaves out the folders of root's programs.
        return bool(shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin"))

    def has_address(self, address: str) -> bool:
        """Return whether a process of this node can listen on the address."""
        with socket.socket() as probe:
            try:
                probe.bind((address, 0))
            except OSError:
                return False
        return True

    def can_read_as(self, user: str, file: Path) -> bool:
        """Return whether a service's user can read the file. Only root can try that, so others get True."""
        if not self.is_root_user:
            return True
        try:
            account = pwd.getpwnam(user)
            user_id = account.pw_uid
            groups = os.getgrouplist(user, account.pw_gid)
        except KeyError:  # the account is yet to be made, and will own nothing
            user_id = _NOBODY
            groups = [_NOBODY]
        return subprocess.run(["test", "-r", file], user=user_id, group=groups[0], extra_groups=groups).returncode == 0


def read_machine(root: Path = Path("/"), ask_docker: bool = False) -> Machine:
    """Return the facts about this node."""
    shm = root / "dev/shm"
    docker_version, docker_uses_systemd = _ask_docker() if ask_docker else (None, False)
    return Machine(
        memory_gb=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // GB,
        shm_gb=shutil.disk_usage(shm).total // GB if shm.is_dir() else 0,
        rdma=_has_active_rdma_port(root),
        has_peermem=any((root / "sys/module" / name).exists() for name in ("nvidia_peermem", "nv_peer_mem")),
        gpu=_query_gpus("name").partition("\n")[0].strip(),
        gpu_drivers=tuple(map(int, re.findall(r"(?m)^(\d+)\.", _query_gpus("driver_version")))),
        root=str(root),
        is_root_user=os.geteuid() == 0,
        python_folder=sys.base_prefix,
        cgroup_v2=(root / "sys/fs/cgroup/cgroup.controllers").exists(),
        listeners=_listeners(root),
        docker_version=docker_version,
        docker_uses_systemd=docker_uses_systemd,
        compose_file=_compose_file() if ask_docker else None,
        has_grafana_data=_has_grafana_volume() if ask_docker else (root / "var/lib/prefill-grafana").is_symlink(),
    )


def _has_active_rdma_port(root: Path) -> bool:
    if not (root / "dev/infiniband").is_dir():
        return False
    return any("ACTIVE" in state.read_text() for state in root.glob("sys/class/infiniband/*/ports/*/state"))


def _listeners(root: Path) -> frozenset[tuple[str, int]]:
    """Return the listening sockets that can be in the way of one on IPv4."""
    listeners = set()
    for table in root.glob("proc/net/tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local, _, state, *_ = line.split()
            address, port = (bytes.fromhex(part) for part in local.split(":"))
            if state != _LISTENING:
                continue
            if not any(address):  # in IPv6 too, this usually covers every IPv4 address
                listeners.add((EVERY_ADDRESS, int.from_bytes(port)))
            elif len(address) == 4:
                listeners.add((str(IPv4Address(int.from_bytes(address, sys.byteorder))), int.from_bytes(port)))
    return frozenset(listeners)


def _ask_docker() -> tuple[int | None, bool]:
    """Return Docker's major version, and whether the host's systemd makes its cgroups."""
    answer = output_of("docker", "info", "--format", "{{.ServerVersion}} {{.CgroupDriver}} {{.SecurityOptions}}")
    match = re.match(r"v?(\d+)\.", answer)
    version = int(match[1]) if match else None
    uses_systemd = " systemd " in answer and "rootless" not in answer
    return version, uses_systemd


def _compose_file() -> Path | None:
    with suppress(ValueError):  # Compose is missing, which a later step reports
        for project in json.loads(output_of("docker", "compose", "ls", "--all", "--format", "json")):
            if project["Name"] == COMPOSE_PROJECT:
                return Path(project["ConfigFiles"].partition(",")[0])
    return None


def _has_grafana_volume() -> bool:
    return f"{COMPOSE_PROJECT}_grafana" in output_of("docker", "volume", "ls", "--quiet").split()


def _query_gpus(field: str) -> str:
    """Return one of nvidia-smi's fields, with a line for each GPU."""
    return output_of("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")


def output_of(*command: str) -> str:
    """Return what the command prints, or nothing if it is missing or fails."""
    if not shutil.which(command[0]):
        return ""
    result = subprocess.run(command, capture_output=True, text=True)
    return "" if result.returncode else result.stdout


def address_towards(host: str, port: int) -> str:
    """Return the address from which this node would call a host. Connecting a UDP socket sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))
        return str(probe.getsockname()[0])
