"""The settings of one node, and what follows directly from them. read_settings.py reads and checks them."""

import os
import shlex
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from pathlib import Path

# Settings whose names start like this are passed on as environment variables.
MOONCAKE_PREFIXES = ("MC_", "MOONCAKE_", "WITH_NVIDIA_PEERMEM")
ENGINE_PREFIXES = ("HF_", "VLLM_", "SGLANG_", "UCX_", "NCCL_", *MOONCAKE_PREFIXES)

STORE_PORT = 50051
POOL_PORT = 50052
STORE_METRICS_PORT = 9003
LOOPBACK = IPv4Network("127.0.0.0/8")


@dataclass(frozen=True)
class NodeSettings:
    """The values of node.env, which explains each field. A number is None where the user left it empty."""

    gpus: int
    gpus_per_worker: int
    workers: int | None
    gpu_name: str
    aggregators: int | None
    model: str
    tool_parser: str
    reasoning_parser: str
    context: int | None
    """The context that ENGINE_ARGS gives, or else CONTEXT."""
    weights: str
    kv_dtype: str
    engine_args: str
    image: str
    host_cache_gb: int | None
    kv_pool: str
    store_gb: int
    transport: str
    rdma_devices: str
    listen: str
    port: int
    grafana_listen: str
    grafana_port: int
    prometheus_port: int
    worker_port: int
    node_address: str
    nodes: str
    join: str

    as_text: dict[str, str]
    """Every setting as it was typed, including the variables for the router and the engines."""

    @property
    def worker_count(self) -> int:
        """The number of workers, including aggregators."""
        return self.workers or self.gpus // self.gpus_per_worker

    @property
    def gpus_in_use(self) -> int:
        return self.worker_count * self.gpus_per_worker

    @property
    def served_name(self) -> str:
        """The model's name for clients."""
        return self.engine_flag("--served-model-name") or self.model

    @property
    def router_env(self) -> dict[str, str]:
        return self.variables("ROUTER_")

    @property
    def router_profile(self) -> str:
        """The name or absolute path of the profile that the user chose, or "" if they chose none."""
        return self.router_env.get("ROUTER_PROFILE", "")

    @property
    def listens_on_loopback(self) -> bool:
        return IPv4Address(self.listen).is_loopback

    @property
    def has_api_keys(self) -> bool:
        return bool(self.router_env.get("ROUTER_API_KEYS", "").strip("[] \t") or self.keys_file)

    @property
    def keys_file(self) -> Path | None:
        """The file that `router keys` keeps. The router reads the user's own, to follow each change."""
        path = self.router_env.get("ROUTER_KEYS_FILE")
        return Path(path) if path else None

    @property
    def kv_events(self) -> bool:
        return self.router_env.get("ROUTER_KV_EVENTS", "").lower() in ("1", "on", "t", "true", "y", "yes")

    @property
    def has_local_model(self) -> bool:
        return self.model.startswith("/")

    @property
    def engine_inputs(self) -> list[str]:
        """The host's paths that the engines read: a local model, and files in ENGINE_ARGS, such as a chat template."""
        # Path.is_file would raise for a path that only a container's root can enter.
        files = [word for word in self._engine_words if word.startswith("/") and os.path.isfile(word)]  # noqa: PTH113
        return [self.model, *files] if self.has_local_model else files

    @property
    def first_node(self) -> IPv4Interface | None:
        """The address of the node with the router and the pool's master, or None if no node can join it."""
        address = self.join or self.node_address
        return IPv4Interface(address) if address else None

    @property
    def listed_nodes(self) -> list[IPv4Network]:
        """The entries of NODES. A single address is a network of one."""
        return [IPv4Network(entry) for entry in self.nodes.replace(",", " ").split()]

    @property
    def fleet_networks(self) -> list[IPv4Network]:
        """The addresses that may reach the engines and the pool."""
        if not self.first_node:
            return [LOOPBACK]
        return [LOOPBACK, IPv4Network(self.first_node.ip), *self.listed_nodes]

    def variables(self, *prefixes: str) -> dict[str, str]:
        """Return the settings whose names start with one of these prefixes."""
        return {name: text for name, text in self.as_text.items() if name.startswith(prefixes)}

    def engine_flag(self, name: str) -> str | None:
        """Return the last value that ENGINE_ARGS gives a flag, or None. The engines read `_` in a flag as `-`."""
        words = self._engine_words
        value = None
        for position, word in enumerate(words[:-1]):
            if word.replace("_", "-") == name:
                value = words[position + 1]
        return value

    @property
    def _engine_words(self) -> list[str]:
        """The flags and values of ENGINE_ARGS, whether a space or `=` stands between them."""
        return [part for word in shlex.split(self.engine_args) for part in word.split("=", 1)]
