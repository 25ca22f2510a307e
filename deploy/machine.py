"""What this node has."""

from __future__ import annotations

import os
import re
import shutil
import socket
import subprocess
from pathlib import Path
from typing import NamedTuple

GB = 10**9


class Machine(NamedTuple):
    memory_gb: int
    shm_gb: int
    """The size of /dev/shm, and not what is free: a stack that runs already holds its share."""
    rdma: bool
    gpu: str = ""
    """The first one's name."""
    root: str = "/"
    """Under which an earlier run has installed its files."""


def read_machine(root: Path = Path("/")) -> Machine:
    shm, ports = root / "dev/shm", root.glob("sys/class/infiniband/*/ports/*/state")
    return Machine(
        memory_gb=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // GB,
        shm_gb=shutil.disk_usage(shm).total // GB if shm.is_dir() else 0,
        rdma=(root / "dev/infiniband").is_dir() and any("ACTIVE" in port.read_text() for port in ports),
        gpu=_of_each_gpu("name").partition("\n")[0].strip(),
        root=str(root),
    )


def gpu_drivers() -> list[int]:
    """The driver's major version, once for each GPU."""
    return [int(major) for major in re.findall(r"(?m)^(\d+)\.", _of_each_gpu("driver_version"))]


def _of_each_gpu(field: str) -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    done = subprocess.run(command, capture_output=True, text=True)
    return "" if done.returncode else done.stdout


def address_towards(host: str, port: int) -> str:
    """Only asks the routing table: connecting a UDP socket sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))
        return str(probe.getsockname()[0])


def has_address(address: str) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((address, 0))
        except OSError:
            return False
    return True
