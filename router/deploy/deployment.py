"""One stack on one node: which processes run, and where each listens, whether Compose or systemd starts it."""

from dataclasses import dataclass
from ipaddress import IPv4Address

from router.deploy.host_memory import MemoryBudget
from router.deploy.machine import FIRST_DOCKER_WITH_CLOSED_BRIDGES, Machine
from router.deploy.model import DerivedSettings
from router.deploy.node import STORE_METRICS_PORT, STORE_PORT, NodeSettings
from router.deploy.stack_secrets import Secrets
from router.deploy.stacks import MOONCAKE_VERSIONS, NIXL_VERSION, SGLANG_VERSION, VLLM_VERSION, Stack

BOOTSTRAP_PORT = 8998
MIN_WORKERS_FOR_AGGREGATOR = 4
"""With fewer workers, an aggregator would take a third or more of the GPUs away from sessions."""
ETC = "/etc/prefill-router"
"""Where the services find the generated files."""


@dataclass(frozen=True)
class NodeDeployment:
    """All that the generated files depend on."""

    node: NodeSettings
    stack: Stack
    systemd: bool
    """Whether systemd starts the processes. If not, Docker Compose does."""
    machine: Machine
    secrets: Secrets
    has_new_secrets: bool
    """Whether this run made them, since it found none from an earlier run."""
    address: str | None
    """This node's address on the network that it shares with other nodes, or None for a single node."""
    derived: DerivedSettings

    # What runs

    @property
    def is_simulated(self) -> bool:
        return self.stack.engine == "simulated"

    @property
    def takes_tools(self) -> bool:
        """Whether the engines accept requests with tools. Claude Code cannot work without them."""
        return self.is_simulated or bool(self.derived.tool_parser)

    @property
    def memory(self) -> MemoryBudget:
        return MemoryBudget(self.node, self.stack.engine, self.machine, self.derived, self.aggregator_count)

    @property
    def aggregator_count(self) -> int:
        """The number of workers that only prefill. A pool needs none, since any worker can prefill for another."""
        node = self.node
        if node.aggregators is not None:
            return node.aggregators
        if node.kv_pool or node.worker_count < MIN_WORKERS_FOR_AGGREGATOR:
            return 0
        return 1 if self.has_fast_handoff else 0

    @property
    def has_fast_handoff(self) -> bool:
        """Whether a handoff would beat prefilling at home. NIXL has CUDA IPC, but Mooncake needs RDMA for that."""
        return self.stack.handoff == "nixl" or (self.transport == "rdma" and self.machine.rdma)

    @property
    def handoff(self) -> str | None:
        """How KV moves between workers, or None if it never does."""
        if self.node.kv_pool:
            return "store"
        return self.stack.handoff if self.aggregator_count else None

    @property
    def uses_mooncake(self) -> bool:
        return self.handoff in ("mooncake", "store") and not self.is_simulated

    @property
    def runs_master(self) -> bool:
        """Whether this node runs the master of a Mooncake store."""
        return self.uses_mooncake and self.handoff == "store" and not self.node.join

    @property
    def transport(self) -> str:
        """How Mooncake moves KV. TCP can be slower than moving none, so it is used only if the user asks for it."""
        return self.node.transport or "rdma"

    @property
    def uses_rdma(self) -> bool:
        return self.uses_mooncake and self.transport == "rdma"

    @property
    def engine_packages(self) -> list[str]:
        """What pip installs for the engines, on a node without containers."""
        if self.is_simulated:
            return []
        packages = [f"vllm=={VLLM_VERSION}" if self.stack.engine == "vllm" else f"sglang=={SGLANG_VERSION}"]
        if self.uses_mooncake:
            packages.append(f"mooncake-transfer-engine-cuda13=={MOONCAKE_VERSIONS[self.stack.engine]}")
        elif self.stack.name == "vllm-nixl":
            packages.append(f"nixl=={NIXL_VERSION}")
        return packages

    # The network

    @property
    def on_host_network(self) -> bool:
        """Whether the processes use the host's network. Neither RoCE nor other nodes reach into a bridge network."""
        return self.systemd or self.uses_rdma or bool(self.address) or self.bridge_is_open

    @property
    def bridge_is_open(self) -> bool:
        """Whether this node's Docker would let other hosts into a bridge network."""
        version = self.machine.docker_version
        return version is not None and version < FIRST_DOCKER_WITH_CLOSED_BRIDGES

    @property
    def needs_firewall(self) -> bool:
        """Whether the engines run behind the firewall of firewall.py. Their systemd units always do."""
        if self.systemd:
            return True
        if self.is_simulated:  # unlike a real engine, it listens only where it is told to
            return not IPv4Address(self.worker_listen).is_loopback
        return self.on_host_network

    def host(self, process: str) -> str:
        """Return the host name by which this node's other processes reach a process."""
        return "127.0.0.1" if self.on_host_network else process

    def bind_address(self, reachable_at: str = "127.0.0.1") -> str:
        """Return the address that a process binds. In a bridge network, the published ports decide who reaches it."""
        return reachable_at if self.on_host_network else "0.0.0.0"

    def mooncake_host(self, process: str) -> str:
        """Return the host name by which the store's other users, on any node, reach a process."""
        return self.address or self.host(process)

    @property
    def master_address(self) -> str:
        first_node = self.node.first_node
        host = first_node.ip if first_node else self.host("store")
        return f"{host}:{STORE_PORT}"

    @property
    def master_metrics_address(self) -> str:
        """Where the pool's metrics are served. A simulated fleet serves them on the port below its workers'."""
        if self.is_simulated:
            return f"{self.worker_host(0)}:{self.node.worker_port - 1}"
        return f"{self.host('store')}:{STORE_METRICS_PORT}"

    @property
    def master_metrics_url(self) -> str:
        path = "/pool/metrics" if self.is_simulated else "/metrics"
        return f"http://{self.master_metrics_address}{path}"

    @property
    def router_address(self) -> str:
        """Where this node's other processes reach the router."""
        bound = self.bind_address(self.node.listen)
        host = self.host("router") if bound == "0.0.0.0" else bound
        return f"{host}:{self.node.port}"

    @property
    def worker_listen(self) -> str:
        """Where the workers listen. That is loopback, unless this node joins another, whose router calls them."""
        return self.address if self.address and self.node.join else "127.0.0.1"

    def worker_host(self, number: int) -> str:
        if self.on_host_network:
            return self.worker_listen
        return "worker-all" if self.is_simulated else f"worker-{number}"

    def worker_address(self, number: int) -> str:
        return f"{self.worker_host(number)}:{self.node.worker_port + number}"

    def endpoints(self) -> list[dict[str, str]]:
        """Return the workers as the router's config lists them. The aggregators come first."""
        endpoints = []
        for number in range(self.node.worker_count):
            endpoint = {"url": f"http://{self.worker_address(number)}"}
            if self.address:
                endpoint["node"] = self.address
            if self.handoff == "mooncake" and number < self.aggregator_count:
                endpoint["bootstrap_url"] = f"http://{self.worker_host(number)}:{BOOTSTRAP_PORT + number}"
            endpoints.append(endpoint)
        return endpoints

    # Keys

    @property
    def fleet_keys(self) -> dict[str, str]:
        """The keys that nodes share: one to join the router, and one to call the workers that have joined."""
        if not self.address:
            return {}
        worker_key = self.node.router_env.get("ROUTER_WORKER_API_KEY") or self.secrets.worker_key
        return {"ROUTER_ADMIN_KEY": self.admin_key, "ROUTER_WORKER_API_KEY": worker_key}

    @property
    def admin_key(self) -> str:
        return self.node.router_env.get("ROUTER_ADMIN_KEY") or self.secrets.admin_key

    @property
    def must_reset_grafana_password(self) -> bool:
        """Whether Grafana has a password that is lost. It reads its variable only as it makes its database."""
        return self.has_new_secrets and self.machine.has_grafana_data

    @property
    def worker_key(self) -> str | None:
        """The key that this node's workers ask for, if any."""
        return self.fleet_keys["ROUTER_WORKER_API_KEY"] if self.node.join else None

    @property
    def metrics_key(self) -> str:
        """The key that Prometheus sends the router, to read each API key's usage."""
        return self.node.router_env.get("ROUTER_METRICS_KEY") or self.secrets.metrics_key
