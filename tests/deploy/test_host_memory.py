"""How much host memory holds KV. The node has 8 GPUs, 1,000 GB of memory and 500 GB of /dev/shm, by default."""

import json

import pytest

from router.deploy.machine import read_machine
from tests.deploy.support import (
    GB,
    POOL,
    RDMA_POOL,
    ROOT,
    TCP_HANDOFF,
    compose_services,
    connectors,
    dry_run,
    flag,
    mounts,
    up,
)


def connectors_of(worker):
    return connectors(flag(worker, "--kv-transfer-config"))


def store_config(worker):
    return json.loads(flag(worker, "--hicache-storage-backend-extra-config") or "{}")


@pytest.mark.parametrize(
    ("stack", "settings", "names"),
    [
        ("vllm-nixl", "", ["NixlConnector", "OffloadingConnector"]),
        ("vllm-mooncake", TCP_HANDOFF, ["MooncakeConnector", "OffloadingConnector"]),
        ("vllm-nixl", "AGGREGATORS=0", ["OffloadingConnector"]),
        ("vllm-nixl", "HOST_CACHE_GB=0", ["NixlConnector"]),
        ("vllm-nixl", "HOST_CACHE_GB=0\nAGGREGATORS=0", []),
        ("vllm-nixl", POOL, ["MooncakeStoreConnector"]),
        ("vllm-mooncake", POOL + "AGGREGATORS=1", ["MooncakeStoreConnector"]),
    ],
)
def test_vllm_lists_the_handoff_before_the_host_tier(tmp_path, stack, settings, names):
    services = compose_services(tmp_path, stack, settings)
    assert list(connectors_of(services["worker-0"])) == list(connectors_of(services["worker-7"])) == names


@pytest.mark.parametrize(
    ("settings", "machine", "worker_gb"),
    [
        ("", {"shm_gb": 1000}, 600 // 8),
        ("", {}, 500 // 8 - 1),
        ("GPUS_PER_WORKER=2", {}, 2 * 61),
        ("", {"memory_gb": 128, "shm_gb": 64}, (128 - 16) // 8 - 8),
        ("HOST_CACHE_GB=48\nGPUS_PER_WORKER=2", {}, 96),
    ],
)
def test_vllms_tier_follows_the_nodes_memory_and_shm(tmp_path, settings, machine, worker_gb):
    tier = connectors_of(compose_services(tmp_path, "vllm-nixl", settings, **machine)["worker-1"])[
        "OffloadingConnector"
    ]
    assert tier == {"role": "kv_both", "cpu_bytes_to_use": worker_gb * GB, "offload_prompt_only": False}


@pytest.mark.parametrize(
    ("settings", "size", "mode", "lent"),
    [
        (TCP_HANDOFF, "75", None, "16gb"),
        ("AGGREGATORS=0", "75", None, None),
        (TCP_HANDOFF + "HOST_CACHE_GB=48\nGPUS_PER_WORKER=2", "48", None, "16gb"),  # its flag is for each GPU too
        (TCP_HANDOFF + "HOST_CACHE_GB=0", "20", "buffer_only", "16gb"),  # 1.5 contexts of 12.9 GB
        ("HOST_CACHE_GB=0\nAGGREGATORS=0", None, None, None),
        (POOL, "20", "buffer_only", 0),
        (POOL + "GPUS_PER_WORKER=2\nCONTEXT=65536", "5", "buffer_only", 0),
    ],
)
def test_sglang_has_a_tier_or_only_stages_for_a_store(tmp_path, settings, size, mode, lent):
    services = compose_services(tmp_path, "sglang-store", settings)
    worker = services["worker-1"]
    assert flag(worker, "--hicache-size") == size
    assert flag(worker, "--hicache-host-memory-mode") == mode
    assert store_config(worker).get("global_segment_size") == lent
    assert ("store" in services) == (lent is not None)


def test_sglangs_staging_buffer_follows_the_profiles_token_size(tmp_path):
    shipped = (ROOT / "router/profiles/h20-qwen3-coder-30b.yaml").read_text()
    (tmp_path / "mine.yaml").write_text(shipped.replace("98304", "200_000"))
    services = compose_services(tmp_path, "sglang-store", f"{POOL}CONTEXT=100000\nROUTER_PROFILE={tmp_path}/mine.yaml")
    assert flag(services["worker-0"], "--hicache-size") == "30"


@pytest.mark.parametrize(("rdma", "protocol", "master"), [(False, "tcp", "store"), (True, "rdma", "127.0.0.1")])
@pytest.mark.parametrize("stack", ["vllm-nixl", "sglang-store"])
def test_one_setting_makes_the_memory_a_pool_that_all_agree_on(tmp_path, stack, rdma, protocol, master):
    services = compose_services(tmp_path, stack, RDMA_POOL if rdma else POOL, rdma=rdma)
    pool = services["pool"]
    worker = services["worker-7"]
    router = services["router"]["environment"]
    assert flag(pool, "--global_segment_size") == str(600 * GB)
    if stack == "vllm-nixl":
        file = mounts(worker)[worker["environment"]["MOONCAKE_CONFIG_PATH"]]
        client = json.loads((tmp_path / file).read_text())
        assert client["mode"] == "standalone-store"
        extras = [connectors_of(services[f"worker-{number}"])["MooncakeStoreConnector"] for number in range(8)]
        assert len({extra.pop("lookup_rpc_port") for extra in extras}) == 8
        assert extras == [{"role": "kv_both", "save_decode_cache": True, "lookup_async": True}] * 8
    else:
        client = store_config(worker)
    assert client["global_segment_size"] == 0
    assert client["protocol"] == flag(pool, "--protocol") == protocol
    assert client["master_server_address"] == flag(pool, "--master_server_address") == f"{master}:50051"
    assert ("devices" in pool) == ("devices" in worker) == rdma
    assert worker["depends_on"].keys() == {"store", "pool"}
    assert router["ROUTER_HANDOFF"] == "store"
    assert router["ROUTER_KV_POOL"] == f"http://{master}:9003/metrics"
    assert json.loads((tmp_path / "out/prometheus/stores.json").read_text()) == [{"targets": [f"{master}:9003"]}]


def test_finding_rdma_does_not_put_a_stack_with_no_mooncake_on_the_hosts_network(tmp_path):
    assert "network_mode" not in compose_services(tmp_path, "vllm-nixl", rdma=True)["worker-0"]


def test_under_systemd_a_vllm_pool_brings_mooncake_and_its_units(tmp_path):
    steps = up(tmp_path, "vllm-nixl", "--systemd", "--dry-run", settings=POOL).stdout
    assert "mooncake-transfer-engine-cuda13==0.3.14" in steps
    assert "nixl==" not in steps
    wanted = (dry_run(tmp_path, "vllm-nixl", "--systemd", settings=POOL) / "units/prefill.target").read_text().split()
    assert {"prefill-store.service", "prefill-pool.service"} <= set(wanted)


@pytest.mark.parametrize(
    ("stack", "settings", "most"),
    [
        ("vllm-nixl", POOL, 125 - 2 - 5),
        ("sglang-store", TCP_HANDOFF, 125 - 2 - 16),
        ("sglang-store", POOL, 125 - 2 - 20),
    ],
)
def test_a_size_that_cannot_fit_is_refused_with_the_most_that_can(tmp_path, stack, settings, most):
    result = up(tmp_path, stack, settings=f"{settings}HOST_CACHE_GB={most + 1}")
    assert result.returncode == 2
    assert f"set HOST_CACHE_GB to {most} or less" in result.stderr
    assert "this node's 1000 GB" in result.stderr
    assert not (tmp_path / "out").exists()
    assert up(tmp_path, stack, "--dry-run", settings=f"{settings}HOST_CACHE_GB={most}").returncode == 0


@pytest.mark.parametrize(("stack", "message"), [("sglang-store", ""), ("vllm-nixl", "mount -o remount,size=392G")])
def test_the_sizes_that_were_the_default_still_start_on_512_gib(tmp_path, stack, message):
    result = up(tmp_path, stack, "--dry-run", settings="HOST_CACHE_GB=48", memory_gb=540, shm_gb=270)
    assert result.returncode == 0
    assert message in result.stderr


def test_a_larger_shm_is_not_advised_where_the_node_lacks_the_memory(tmp_path):
    result = up(tmp_path, "vllm-nixl", "--dry-run", settings="HOST_CACHE_GB=63", memory_gb=256, shm_gb=128)
    assert "cut from 63 to 15 GB for each GPU, since this node has only 256 GB of RAM" in result.stderr
    assert "remount" not in result.stderr


@pytest.mark.parametrize(
    ("stack", "settings", "memory_gb", "message"),
    [
        ("sglang-store", TCP_HANDOFF, 200, "set AGGREGATORS=0"),
        ("sglang-store", TCP_HANDOFF, 256, "set AGGREGATORS=0"),
        ("sglang-store", TCP_HANDOFF + "HOST_CACHE_GB=6", 1000, "unless HOST_CACHE_GB is 20"),
        ("vllm-nixl", "ROUTER_KV_POOL=8000000", 1000, "no engine uses"),
        ("vllm-nixl", POOL + "WORKER_PORT=9000", 1000, "9003 is the pool's"),
    ],
)
def test_settings_that_would_give_a_broken_stack_are_named(tmp_path, stack, settings, memory_gb, message):
    assert message in up(tmp_path, stack, "--dry-run", settings=settings, memory_gb=memory_gb).stderr


@pytest.mark.parametrize(("state", "found"), [(None, False), ("1: DOWN", False), ("4: ACTIVE", True)])
def test_rdma_counts_only_with_a_port_that_is_up(tmp_path, state, found):
    if state:
        (tmp_path / "dev/infiniband").mkdir(parents=True)
        port = tmp_path / "sys/class/infiniband/mlx5_0/ports/1"
        port.mkdir(parents=True)
        (port / "state").write_text(state + "\n")
    assert read_machine(tmp_path).rdma == found
