"""Real vLLM engines on the CPU, serving SmolLM2-135M-Instruct. They prefill about 100 tokens a second."""

import json
from collections import Counter
from contextlib import contextmanager

from tests.suites.engines.mooncake import MASTER
from tests.suites.engines.processes import CONTEXT, MODEL, TOOLS, Pair, running, samples

BLOCK_SIZE = 32
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CACHE_ROOT": str(TOOLS / "vllm/cache"),
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
}


def direct_pair(logs, port, connector, **extra_config):
    transfer = {"kv_connector": connector, "kv_connector_extra_config": extra_config}
    return _pair(logs, port, transfer | {"kv_role": "kv_producer"}, transfer | {"kv_role": "kv_consumer"})


def pooled_pair(logs, port):
    """On the store of mooncake.py."""
    store = {"mode": "standalone-store", "global_segment_size": 0, "local_buffer_size": "128MB", "protocol": "tcp"}
    config = logs / "pool.json"
    config.write_text(json.dumps(store | {"metadata_server": "P2PHANDSHAKE", "master_server_address": MASTER}))

    def transfer(number):
        extra = {"save_decode_cache": True, "lookup_async": True, "lookup_rpc_port": number}
        return {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}

    return _pair(logs, port, transfer(1), transfer(2), MOONCAKE_CONFIG_PATH=str(config))


@contextmanager
def _pair(logs, port, sends, receives, **environment):
    def engine(own_port, transfer):
        sockets = {"endpoint": f"tcp://*:{own_port + 1000}", "replay_endpoint": f"tcp://*:{own_port + 2000}"}
        events = "--kv-events-config", json.dumps({"enable_kv_cache_events": True, **sockets})
        connector = "--kv-transfer-config", json.dumps(transfer | {"kv_load_failure_policy": "recompute"})
        return launched(logs, own_port, "--enable-prompt-tokens-details", *connector, *events, **environment)

    with engine(port, sends) as aggregator, engine(port + 1, receives) as home:
        yield Pair(aggregator.once_up("/health"), home.once_up("/health"), BLOCK_SIZE, aggregator)


def launched(logs, port, *flags, **environment):
    common = (
        f"--served-model-name {MODEL} --host 127.0.0.1 --port {port} --max-model-len {CONTEXT} --enforce-eager "
        f"--block-size {BLOCK_SIZE} --dtype float32 --kv-cache-memory-bytes {2**30} --enable-scale-out"
    )
    # `vllm serve` looks for a distribution named vllm, which this build is not.
    command = [TOOLS / "vllm/venv/bin/python", "-m", "vllm.entrypoints.openai.api_server", "--model", TOOLS / "model"]
    environment |= ENVIRONMENT | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 3000)}
    return running(logs, port, [*command, *common.split(), *flags], **environment)


async def tokens_by_source(url):
    """Prompt tokens so far, by `local_compute`, `local_cache_hit` and `external_kv_transfer`. Subtract two readings."""
    return Counter({s.labels["source"]: int(s.value) for s in await samples(url, "vllm:prompt_tokens_by_source_total")})
