"""What runs on the node: each process's command and variables, whether Compose or systemd starts it."""

from __future__ import annotations

import json
import shlex
from dataclasses import dataclass
from typing import NamedTuple

from node import Node

VLLM, SGLANG, NIXL, MOONCAKE = "0.35.0", "1.0.1", "1.5.2", "0.3.13.post1"
SIDE_CHANNEL_PORT, EVENTS_PORT, BOOTSTRAP_PORT, STORE_PORT = 5600, 5700, 8998, 50051
LEASE_S = 30
"""NIXL's default. Without a lease, Mooncake pins the KV of an abandoned handoff for 480 s."""


class Stack(NamedTuple):
    engine: str
    handoff: str
    image: str = ""
    packages: tuple[str, ...] = ()
    """For a node without containers."""


_VLLM_IMAGE, _MOONCAKE = f"vllm/vllm-openai:v{VLLM}", f"mooncake-transfer-engine-cuda13=={MOONCAKE}"
STACKS = {
    "vllm-nixl": Stack("vllm", "nixl", _VLLM_IMAGE, (f"vllm=={VLLM}", f"nixl=={NIXL}")),
    "vllm-mooncake": Stack("vllm", "mooncake", _VLLM_IMAGE, (f"vllm=={VLLM}", _MOONCAKE)),
    "sglang-store": Stack("sglang", "store", f"lmsysorg/sglang:v{SGLANG}", (f"sglang=={SGLANG}", _MOONCAKE)),
    "simulated": Stack("simulated", "nixl"),
}


class Process(NamedTuple):
    command: list[str]
    env: dict[str, str]


@dataclass(frozen=True)
class Deployment:
    node: Node
    stack: Stack
    systemd: bool

    @property
    def simulated(self) -> bool:
        return self.stack.engine == "simulated"

    @property
    def handoff(self) -> str | None:
        return self.stack.handoff if self.node.aggregators else None

    @property
    def rdma(self) -> bool:
        return self.handoff in ("mooncake", "store") and self.node.transport == "rdma"

    @property
    def on_host(self) -> bool:
        """Whether the processes use the host's network. RoCE does not work from inside a bridge network."""
        return self.systemd or self.rdma

    def host(self, process: str) -> str:
        return "127.0.0.1" if self.on_host else process

    def bind(self, address: str = "127.0.0.1") -> str:
        """In a bridge network, it is the list of published ports that keeps a process private."""
        return address if self.on_host else "0.0.0.0"

    @property
    def router_address(self) -> str:
        listen = self.bind(self.node.listen)
        return f"{self.host('router') if listen == '0.0.0.0' else listen}:{self.node.port}"

    def worker_host(self, number: int) -> str:
        return self.host("worker-all" if self.simulated else f"worker-{number}")

    def worker_address(self, number: int) -> str:
        return f"{self.worker_host(number)}:{self.node.worker_port + number}"

    def router_env(self) -> dict[str, str]:
        node = self.node
        endpoints = [{"url": f"http://{self.worker_address(number)}"} for number in range(node.workers)]
        if self.handoff == "mooncake":
            for number in range(node.aggregators):
                endpoints[number]["bootstrap_url"] = f"http://{self.worker_host(number)}:{BOOTSTRAP_PORT + number}"
        return {
            "ROUTER_HOST": self.bind(node.listen),
            "ROUTER_PORT": str(node.port),
            "ROUTER_HANDOFF": self.stack.handoff,
            "ROUTER_AGGREGATORS": json.dumps(endpoints[: node.aggregators]),
            "ROUTER_WORKERS": json.dumps(endpoints[node.aggregators :]),
            "ROUTER_STATE_FILE": "state.json",
        } | node.router_env

    def grafana_env(self, password: str) -> dict[str, str]:
        return {
            "GF_SERVER_HTTP_ADDR": self.bind(self.node.listen),
            "GF_SERVER_HTTP_PORT": str(self.node.grafana_port),
            "GF_SECURITY_ADMIN_PASSWORD": password,
            "GF_AUTH_ANONYMOUS_ENABLED": str(self.node.private).lower(),  # as a viewer
            "GF_PATHS_PROVISIONING": "/etc/prefill-router/grafana/provisioning",
            "GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH": "/etc/prefill-router/grafana/dashboards/overview.json",
            "GF_ANALYTICS_REPORTING_ENABLED": "false",
            "PROMETHEUS_URL": f"http://{self.host('prometheus')}:{self.node.prometheus_port}",
        }

    def engines(self) -> dict[str, Process]:
        """The workers, and the store if there is one, by name."""
        node = self.node
        if self.simulated:
            command = ["loadgen", "fleet", "--workers", str(node.workers), "--model", node.model]
            command += ["--host", self.bind(), "--port", str(node.worker_port), "--set", f"context={node.context}"]
            command += ["--set", "kv_events=map"] if node.kv_events else []
            return {
                "worker-all": Process(command + shlex.split(node.engine_args), {"WORKER_PORT": str(node.worker_port)})
            }
        processes = {f"worker-{number}": self._worker(number) for number in range(node.workers)}
        if self.handoff == "store":
            command = ["mooncake_master", f"--rpc_address={self.bind()}", f"--rpc_port={STORE_PORT}"]
            processes["store"] = Process(command, {})
        return processes

    def _worker(self, number: int) -> Process:
        node, port = self.node, str(self.node.worker_port + number)
        command, env = self._vllm(number) if self.stack.engine == "vllm" else self._sglang(number)
        command += ["--host", self.bind(), "--port", port, "--served-model-name", node.model]
        if node.kv_events:
            events = {"enable_kv_cache_events": True} if self.stack.engine == "vllm" else {"publisher": "zmq"}
            live = EVENTS_PORT + 2 * number  # an engine binds only a wildcard address
            ports = {"endpoint": f"tcp://*:{live}", "replay_endpoint": f"tcp://*:{live + 1}"}
            command += ["--kv-events-config", json.dumps({**events, **ports})]
        gpus = range(number * node.gpus_per_worker, (number + 1) * node.gpus_per_worker)
        env |= {"CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus)), "WORKER_PORT": port}
        if self.on_host:
            env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "lo"}
            env |= {f"{self.stack.engine.upper()}_HOST_IP": "127.0.0.1"}
        return Process(command + shlex.split(node.engine_args), env | node.engine_env)

    def _vllm(self, number: int) -> Process:
        node = self.node
        command = ["vllm", "serve", node.model, "--enable-prompt-tokens-details"]
        command += ["--tensor-parallel-size", str(node.gpus_per_worker), "--max-model-len", str(node.context)]
        command += ["--enable-auto-tool-choice", "--tool-call-parser", node.tool_parser] if node.tool_parser else []
        if not self.handoff:
            return Process(command, {})
        transfer: dict[str, object] = {"kv_role": "kv_producer"}
        if number >= node.aggregators:
            transfer = {"kv_role": "kv_consumer", "kv_load_failure_policy": "recompute"}
        if self.handoff == "nixl":
            transfer["kv_connector"] = "NixlConnector"
            env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": self.worker_host(number)}
            env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(SIDE_CHANNEL_PORT + number)
        else:
            extra = {
                "kv_lease_duration": LEASE_S,
                "mooncake_protocol": node.transport,
                "device_name": node.rdma_devices,
            }
            transfer |= {"kv_connector": "MooncakeConnector", "kv_connector_extra_config": extra}
            env = {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(BOOTSTRAP_PORT + number)}
        return Process([*command, "--kv-transfer-config", json.dumps(transfer)], env)

    def _sglang(self, number: int) -> Process:
        node = self.node
        command = ["python3", "-m", "sglang.launch_server", "--model-path", node.model, "--page-size", "64"]
        command += ["--enable-metrics", "--enable-cache-report"]
        command += ["--tp-size", str(node.gpus_per_worker), "--context-length", str(node.context)]
        command += ["--tool-call-parser", node.tool_parser] if node.tool_parser else []
        if self.handoff:
            store = {
                "master_server_address": f"{self.host('store')}:{STORE_PORT}",
                "metadata_server": "P2PHANDSHAKE",
                "local_hostname": self.worker_host(number),
                "protocol": node.transport,
                "device_name": node.rdma_devices,
                "global_segment_size": f"{node.store_gb}gb",
            }
            command += ["--enable-hierarchical-cache", "--hicache-size", str(node.host_cache_gb)]
            command += ["--hicache-write-policy", "write_through", "--hicache-storage-prefetch-policy", "wait_complete"]
            command += ["--hicache-storage-backend", "mooncake"]
            command += ["--hicache-storage-backend-extra-config", json.dumps(store)]
        return Process(command, {})
