"""The options that describe a node, and their agreement with `router deploy`."""

from dataclasses import replace

import pytest

from loadgen.cli.hardware_options import STACK_ENGINES, takes_hardware
from loadgen.profiles.host_memory import host_kv_gb
from router.deploy.host_memory import MemoryBudget
from router.deploy.machine import Machine
from router.deploy.model import DerivedSettings, derive_settings
from router.deploy.read_settings import read_settings
from router.deploy.stacks import STACKS
from tests.loadgen.profiles.configs import DEFAULT_MODEL, saved


def hardware_of(**options):
    received = []

    def command(hardware):
        received.append(hardware)

    run = takes_hardware(command)
    defaults = {name: parameter.default for name, parameter in run.__signature__.parameters.items()}
    run(**defaults | options)
    return received[0]


@pytest.mark.parametrize("text", ["1024", "1,024", "1024GB", "1024 GiB", "1024g", "1T", "1.0 tb"])
def test_ram_is_read_however_it_is_written(text):
    [split] = hardware_of(ram=text).splits
    assert split.profile.host_kv_tokens == 63 * 10**9 // 98_304


def test_ram_that_holds_less_kv_than_the_gpus_is_not_used():
    [split] = hardware_of(ram="256").splits
    assert split.profile.host_kv_tokens == 0


def test_every_tp_size_has_the_same_host_memory_for_each_gpu(tmp_path):
    model = str(saved(tmp_path, DEFAULT_MODEL))
    splits = hardware_of(model=model, gpu="h20", host_kv=1_000_000).splits
    # At TP 8, two GPUs keep a copy of each of the model's four KV heads.
    assert [split.profile.host_kv_tokens for split in splits] == [1e6, 2e6, 4e6, 4e6]


@pytest.mark.parametrize("pool", ["", "mooncake"])
@pytest.mark.parametrize("gpus", [1, 2, 8])
@pytest.mark.parametrize("ram_gb", [128, 250, 512, 2048])
def test_deploy_gives_kv_the_ram_that_was_sized(ram_gb, gpus, pool):
    sized_gb = host_kv_gb(ram_gb, gpus)
    node = replace(read_settings([]), gpus=gpus, host_cache_gb=sized_gb, kv_pool=pool)
    machine = Machine(memory_gb=ram_gb, shm_gb=ram_gb // 2, rdma=True)
    budget = MemoryBudget(node, "vllm", machine, DerivedSettings(), aggregator_count=0)
    assert budget.cache_gb == sized_gb
    assert budget.problem() is None
    assert budget.warning() is None


@pytest.mark.parametrize("stack", STACK_ENGINES)
@pytest.mark.parametrize(("aggregators", "pool"), [(0, ""), (1, ""), (1, "mooncake")])
def test_deploy_expects_the_gpu_kv_that_was_sized(tmp_path, stack, aggregators, pool):
    model = str(saved(tmp_path, DEFAULT_MODEL))
    [split] = hardware_of(model=model, gpu="h200", tp=[1], stack=stack).splits
    node = replace(read_settings([]), model=model, aggregators=aggregators, kv_pool=pool, tool_parser="")
    deployed = derive_settings(node, STACKS[stack], "H200").estimate
    assert split.profile_for(aggregators, bool(pool)).kv_tokens == deployed["kv_tokens"]
