"""Two real SGLang servers on the CPU, with HiCache on the store of mooncake.py."""

import json
from contextlib import contextmanager
from pathlib import Path

from tests.suites.engines.mooncake import MASTER
from tests.suites.engines.processes import CONTEXT, MODEL, TOOLS, Pair, running

PAGE_SIZE = 64
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parent / "sglang_on_cpu"),
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_CACHE_DIR": str(TOOLS / "sglang/cache"),
}
ON_CPU = (
    "--device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch --grammar-backend none "
    "--disable-overlap-schedule --disable-decode-cuda-graph --disable-prefill-cuda-graph --sleep-on-idle "
    "--hicache-io-backend direct --hicache-mem-layout page_first_direct"
)
POOLED = (
    "--enable-hierarchical-cache --hicache-host-memory-mode buffer_only --hicache-size 1 "
    "--hicache-storage-backend mooncake --hicache-storage-prefetch-policy wait_complete"
)


@contextmanager
def pooled_pair(logs, port):
    with _launched(logs, port) as aggregator, _launched(logs, port + 1) as home:
        yield Pair(aggregator.once_up("/health"), home.once_up("/health"), PAGE_SIZE, aggregator)


def _launched(logs, port):
    own = (
        f"--served-model-name {MODEL} --host 127.0.0.1 --port {port} --nccl-port {port + 3000} --page-size {PAGE_SIZE} "
        f"--context-length {CONTEXT} --max-total-tokens 8192 --enable-metrics --enable-cache-report "
        "--tool-call-parser qwen"
    )
    store = {"global_segment_size": 0, "metadata_server": "P2PHANDSHAKE", "protocol": "tcp"}
    store |= {"master_server_address": MASTER, "local_hostname": "127.0.0.1"}
    sockets = {"endpoint": f"tcp://*:{port + 1000}", "replay_endpoint": f"tcp://*:{port + 2000}"}
    command = [TOOLS / "sglang/venv/bin/python", "-m", "sglang.launch_server", "--model-path", TOOLS / "model"]
    command += [*f"{own} {ON_CPU} {POOLED}".split(), "--hicache-storage-backend-extra-config", json.dumps(store)]
    command += ["--kv-events-config", json.dumps({"publisher": "zmq", **sockets})]
    return running(logs, port, command, **ENVIRONMENT)
