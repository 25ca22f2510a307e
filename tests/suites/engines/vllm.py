"""Two real vLLM engines on the CPU, serving SmolLM2-135M-Instruct. They prefill about 100 tokens a second."""

import asyncio
import json
import os
import random
import signal
import subprocess
import time
import urllib.request
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

TOOLS = Path(__file__).parents[3] / ".tools"
MODEL, CONTEXT, BLOCK_SIZE = "smol", 4096, 32
START_S = 900
WORDS = "the small house holds a red lamp and blue book from old boat near this door with green coat".split()
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_CACHE_ROOT": str(TOOLS / "vllm/cache"),
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "PYTHONDONTWRITEBYTECODE": "",
}


@dataclass
class Pair:
    aggregator: str
    home: str
    aggregator_process: subprocess.Popen | None = None
    """None where the suite did not start it."""
    model: str = MODEL
    block_size: int = BLOCK_SIZE


@contextmanager
def started_pair(logs, port, connector, **extra_config):
    """The ports are fixed, since the suite has a network to itself."""

    def flags(own_port, **role):
        transfer = {"kv_connector": connector, "kv_connector_extra_config": extra_config, **role}
        sockets = {"endpoint": f"tcp://*:{own_port + 1000}", "replay_endpoint": f"tcp://*:{own_port + 2000}"}
        events = json.dumps({"enable_kv_cache_events": True, **sockets})
        return (
            "--enable-prompt-tokens-details",
            "--kv-transfer-config",
            json.dumps(transfer),
            "--kv-events-config",
            events,
        )

    with (
        launched(logs, port, *flags(port, kv_role="kv_producer")) as aggregator,
        launched(logs, port + 1, *flags(port + 1, kv_role="kv_consumer", kv_load_failure_policy="recompute")) as home,
    ):
        yield Pair(url_once_up(aggregator, logs, port), url_once_up(home, logs, port + 1), aggregator)


@contextmanager
def launched(logs, port, *flags):
    common = (
        f"--served-model-name {MODEL} --host 127.0.0.1 --port {port} --max-model-len {CONTEXT} --enforce-eager "
        f"--block-size {BLOCK_SIZE} --dtype float32 --kv-cache-memory-bytes {2**30}"
    )
    # `vllm serve` looks for a distribution named vllm, which this build is not.
    command = [TOOLS / "vllm/venv/bin/python", "-m", "vllm.entrypoints.openai.api_server", "--model", TOOLS / "model"]
    env = os.environ | ENVIRONMENT | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 3000)}
    with (logs / f"{port}.log").open("w") as log:
        process = subprocess.Popen(
            [*command, *common.split(), *flags], env=env, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield process
    finally:
        kill(process)


def url_once_up(process, logs, port):
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_S
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), direct.open(url + "/health", timeout=10):
            return url
        time.sleep(1)
    raise AssertionError(f"the engine did not start; see {logs}/{port}.log")


def kill(process):
    """With its children: the engine's core is a process of its own."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def prose(words):
    """About a token a word. Unseeded, so that engines which outlive a run have not cached it."""
    return " ".join(random.choices(WORDS, k=words))


async def _samples(url, name):
    async with aiohttp.ClientSession() as http, http.get(url + "/metrics") as reply:
        lines = [line for line in (await reply.text()).splitlines() if line.startswith(f"vllm:{name}{{")]
    return [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]


async def metric(url, name):
    (sample,) = await _samples(url, name)
    return sample.value


async def until_metric(url, name, condition, timeout_s=120):
    async with asyncio.timeout(timeout_s):
        while not condition(await metric(url, name)):
            await asyncio.sleep(0.2)


async def tokens_by_source(url):
    """Prompt tokens so far, by `local_compute`, `local_cache_hit` and `external_kv_transfer`. Subtract two readings."""
    return Counter({s.labels["source"]: int(s.value) for s in await _samples(url, "prompt_tokens_by_source_total")})
