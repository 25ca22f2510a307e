"""Reads and checks the node's settings. Like the rest of up.py, it needs only the standard library of Python 3.9."""

from __future__ import annotations

import difflib
import ipaddress
import re
import shlex
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

DEPLOY = Path(__file__).resolve().parent
DEFAULTS = DEPLOY / "node.env"
MOST_GPUS = 64
ENGINE_PREFIXES = ("HF_", "VLLM_", "SGLANG_", "UCX_", "NCCL_", "MC_")
RESERVED = {
    "ROUTER_HOST": "set LISTEN",
    "ROUTER_PORT": "set PORT",
    "ROUTER_WORKERS": "set GPUS",
    "ROUTER_AGGREGATORS": "set AGGREGATORS",
    "ROUTER_HANDOFF": "choose another stack",
    "ROUTER_TLS__CERT": "end TLS in a proxy, since the health check and Prometheus speak plain HTTP",
}


class InputError(Exception):
    """Says what to change."""


@dataclass(frozen=True)
class Node:
    """node.env explains each field."""

    gpus: int
    gpus_per_worker: int
    aggregators: int
    model: str
    tool_parser: str
    context: int
    engine_args: str
    image: str
    transport: str
    rdma_devices: str
    host_cache_gb: int
    store_gb: int
    listen: str
    port: int
    grafana_port: int
    prometheus_port: int
    worker_port: int
    router_env: dict[str, str]
    engine_env: dict[str, str]

    @property
    def workers(self) -> int:
        """Aggregators included."""
        return self.gpus // self.gpus_per_worker

    @property
    def private(self) -> bool:
        return ipaddress.IPv4Address(self.listen).is_loopback

    @property
    def kv_events(self) -> bool:
        return self.router_env.get("ROUTER_KV_EVENTS", "").lower() in ("1", "on", "t", "true", "y", "yes")

    @property
    def local_model(self) -> bool:
        return self.model.startswith("/")


def read_node(file: Path) -> Node:
    given = _read_lines(DEFAULTS) | _read_lines(file)
    values: dict[str, Any] = {"router_env": {}, "engine_env": {}}
    kinds = {field.name.upper(): field.type for field in fields(Node) if field.name not in values}
    for key, text in given.items():
        if key in RESERVED:
            raise InputError(f"{file}: {key} cannot be set here; {RESERVED[key]}")
        if key.startswith(("ROUTER_", *ENGINE_PREFIXES)):
            values["router_env" if key.startswith("ROUTER_") else "engine_env"][key] = text
        elif key not in kinds:
            close = difflib.get_close_matches(key, kinds, n=1)
            raise InputError(
                f"{file}: unknown setting {key}; " + (f"is it {close[0]}?" if close else f"see {DEFAULTS}")
            )
        elif kinds[key] != "int":
            values[key.lower()] = text.lower() if key == "TRANSPORT" else text
        elif re.fullmatch(r"[0-9]{1,9}", text) and (int(text) or key == "AGGREGATORS"):
            values[key.lower()] = int(text)
        else:
            raise InputError(f"{file}: {key} must be a whole number{' above 0' * (key != 'AGGREGATORS')}")
    node = Node(**values)
    if problem := _problem_with_engines(node) or _problem_with_addresses(node):
        raise InputError(f"{file}: {problem}")
    return node


def _read_lines(file: Path) -> dict[str, str]:
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except UnicodeError:
        raise InputError(f"{file}: save it as UTF-8 text") from None
    settings: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        # A value in one pair of quotes loses them. Any other is kept as typed, so that JSON needs no escapes.
        found = re.fullmatch(r"""(?a)(?:export +)?(\w+)\s*=(?:\s*"([^"]*)"|\s*'([^']*)'|(.*?))(?:\s+#.*)?""", line)
        if not found:
            raise InputError(f"{file}, line {number}: expected NAME=value")
        if found[1].upper() in settings:
            raise InputError(f"{file}, line {number}: {found[1]} is given twice")
        settings[found[1].upper()] = found[2] or found[3] or (found[4] or "").strip()
    return settings


def _problem_with_engines(node: Node) -> str | None:
    if node.gpus > MOST_GPUS or node.gpus % node.gpus_per_worker:
        return f"GPUS must be a multiple of GPUS_PER_WORKER, and at most {MOST_GPUS}"
    if node.aggregators >= node.workers:
        return f"AGGREGATORS must be at most {node.workers - 1}, to leave a combined worker"
    if not (Path(node.model).is_dir() if node.local_model else re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", node.model)):
        return "MODEL must be a Hugging Face name, or the absolute path of a folder that exists"
    if node.transport not in ("tcp", "rdma"):
        return "TRANSPORT must be tcp or rdma"
    try:
        shlex.split(node.engine_args)
    except ValueError:
        return "ENGINE_ARGS has a quote that is not closed"
    profile = node.router_env.get("ROUTER_PROFILE", "")
    if ("/" in profile or profile.endswith((".yaml", ".yml"))) and not (profile[0] == "/" and Path(profile).is_file()):
        return "ROUTER_PROFILE must be a shipped profile's name, or the absolute path of a file that exists"
    return None


def _problem_with_addresses(node: Node) -> str | None:
    try:
        if not node.private and not node.router_env.get("ROUTER_API_KEYS", "").strip("[] "):
            return f"LISTEN={node.listen} opens the router to the network, so set ROUTER_API_KEYS too"
    except ValueError:
        return "LISTEN must be an IPv4 address, such as 127.0.0.1 or 0.0.0.0"
    ports = [node.port, node.grafana_port, node.prometheus_port, *(node.worker_port + n for n in range(node.workers))]
    if len(set(ports)) < len(ports) or not 1024 <= min(ports) <= max(ports) <= 65535:
        return f"the ports must all differ, and lie from 1024 to 65535; the workers take {node.workers} in a row"
    return None
