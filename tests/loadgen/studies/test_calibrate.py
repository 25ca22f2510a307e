import asyncio
import json
import socket
from contextlib import asynccontextmanager

import pytest

from loadgen.fleet import SimulatedFleet
from loadgen.replay.client import Target, connect
from loadgen.studies.calibrate import TransferSource, calibrate_worker
from loadgen.studies.calibrate.fit import ProbeTiming
from loadgen.studies.calibrate.probes import ChunkArrival, ProbedWorker, ProbeError, Prober, new_prompt, shared_step
from router.engines import HANDOFFS, Endpoint, EngineClient
from router.inputs import InputError
from router.profiles import load_profile
from tests.loadgen.invoke import invoke
from tests.virtual_time import run_in_virtual_time


def profile_with(**changes):
    return load_profile().model_copy(update=changes)


# Slow enough that a busy machine's delays are small beside it.
SLOW = profile_with(prefill_token_s=1e-3, step_base_s=0.03, context=1200, block_size=128, kv_tokens=12_800)
SMALL_GPU = {"kv_tokens": 51_200, "context": 9000, "load_base_s": 0.02}


async def run_command(*options):
    return await asyncio.to_thread(invoke, "calibrate", *options)


@pytest.fixture
def calibrate(monkeypatch):
    """A function that calibrates, in virtual time, a simulated worker whose true profile is given."""

    async def run(truth, base=None, budget_s=30, with_aggregator=False, failing_loads=0, **settings):
        async with SimulatedFleet(2 if with_aggregator else 1, profile=truth, **settings) as fleet:
            fleet.pool.fail_loads(failing_loads)
            target = Target(fleet.urls[0], fleet.model)
            sender = TransferSource(Endpoint(url=fleet.urls[1]), HANDOFFS["nixl"]) if with_aggregator else None
            return await calibrate_worker(target, sender, base or load_profile(), budget_s, speed=1)

    return lambda truth, **options: run_in_virtual_time(run(truth, **options), monkeypatch)


@asynccontextmanager
async def probing(fleet):
    """Yield a prober of the first worker, and the second worker as its aggregator."""
    target = Target(fleet.urls[0], fleet.model)
    async with connect(target) as http, EngineClient() as client:
        worker = await ProbedWorker.connect(client, Endpoint(url=fleet.urls[0]))
        endpoint = Endpoint(url=fleet.urls[1], bootstrap_url=fleet.workers[1].bootstrap_url)
        yield Prober(http, target, worker, speed=1), await ProbedWorker.connect(client, endpoint)


def test_the_times_found_over_http_are_the_engines_true_ones(calibrate):
    truth = profile_with(
        prefill_token_s=2e-4,
        prefill_pair_s=3e-8,
        step_base_s=0.02,
        step_token_s=2e-7,
        transfer_base_s=0.1,
        link_bytes_per_s=5e8,
        context=9000,
    )
    found = calibrate(truth, with_aggregator=True).profile
    for tokens in 1000, 8000:
        assert found.prefill_s(tokens) == pytest.approx(truth.prefill_s(tokens), rel=0.03)
        assert found.transfer_s(tokens) == pytest.approx(truth.transfer_s(tokens), rel=0.03)
    for batch, tokens in (1, 100), (1, 8000), (8, 1000):
        assert found.step_s(batch, tokens) == pytest.approx(truth.step_s(batch, tokens), rel=0.03)


def test_every_time_of_an_estimated_profile_is_replaced(calibrate):
    truth = profile_with(context=9000, prefill_step_s=0.04)
    estimate = profile_with(context=9000, estimated=True, prefill_step_s=0.1, step_request_s=0.01)
    found = calibrate(truth, base=estimate, budget_s=10).profile
    assert not found.estimated
    assert found.prefill_step_s == pytest.approx(0.04, rel=0.05)
    assert found.step_s(8, 1000) == pytest.approx(truth.step_s(8, 1000), rel=0.03)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_loads_from_private_host_memory_are_timed(calibrate, engine):
    truth = profile_with(**SMALL_GPU, host_kv_tokens=204_800, host_bytes_per_s=2e9)
    found = calibrate(truth, engine=engine, handoff="none")
    assert found.origins["host_bytes_per_s"] == "fitted"
    assert found.origins["pool_bytes_per_s"] == "kept"
    assert found.profile.reload_s(20_000) == pytest.approx(truth.reload_s(20_000), rel=0.03)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_loads_from_a_pool_are_timed(calibrate, engine):
    truth = profile_with(**SMALL_GPU, pool_bytes_per_s=2e9)
    found = calibrate(truth, engine=engine, handoff="store", kv_pool=10**6)
    assert found.profile.pool_load_s(20_000) == pytest.approx(truth.pool_load_s(20_000), rel=0.03)


@pytest.mark.parametrize(
    ("options", "warning"), [({"budget_s": 1}, "a --budget of"), ({"failing_loads": 1000}, "only 0 of")]
)
def test_loads_that_cannot_be_timed_keep_the_base_profiles_speed(calibrate, options, warning):
    found = calibrate(profile_with(**SMALL_GPU), handoff="store", kv_pool=10**6, **options)
    assert found.origins["pool_bytes_per_s"] == "kept"
    assert warning in found.warnings[-1]


async def test_a_worker_and_its_aggregator_give_a_profile_that_loads(tmp_path):
    async with SimulatedFleet(2, profile=SLOW, api_key="secret", ranks=2) as fleet:
        urls = ("--url", fleet.urls[0], "--aggregator", fleet.urls[1], "--api-key", "secret")
        result = await run_command(*urls, "--budget", 0.1, "--out", tmp_path / "mine.yaml")
    assert result.exit_code == 0, result.output
    profile = load_profile(str(tmp_path / "mine.yaml"))
    assert profile.name == fleet.model
    assert profile.context == 1200
    assert profile.block_size == 128
    assert profile.kv_tokens == 12_800
    for name in ("prefill", "step", "transfer"):
        assert f"The {name} fit's error" in result.stdout


async def test_a_failed_transfer_keeps_the_rest_of_the_profile(tmp_path):
    async with SimulatedFleet(2, profile=SLOW, handoff="none") as fleet:
        urls = ("--url", fleet.urls[0], "--aggregator", fleet.urls[1])
        result = await run_command(*urls, "--budget", 0.1, "--out", tmp_path, "--json")
    found = json.loads(result.stdout)
    assert result.exit_code == 1
    assert "NixlConnector" in found["transfer_error"]
    assert found["origins"]["prefill_token_s"] == "fitted"
    assert found["origins"]["kv_tokens"] == "reported"
    assert found["origins"]["link_bytes_per_s"] == "kept"
    # With no time to spend it takes the fewest probes that fit a curve, and says what that leaves unknown.
    assert [point["tokens"] for point in found["fits"]["prefill"]["points"]] == [33, 65, 129]
    assert any("proves nothing" in warning for warning in found["warnings"])
    assert any("beyond 129 tokens is extrapolated" in warning for warning in found["warnings"])
    assert any("kv_token_bytes cannot be measured" in warning for warning in found["warnings"])
    assert load_profile(found["file"]).model_dump() == found["profile"]


@pytest.mark.parametrize(("engine", "handoff"), [("vllm", "nixl"), ("vllm", "mooncake"), ("sglang", "store")])
async def test_each_handoff_is_timed_and_leaves_nothing_pinned(engine, handoff):
    profile = profile_with(transfer_base_s=0.5, load_base_s=0.5)
    async with (
        SimulatedFleet(2, profile=profile, engine=engine, handoff=handoff) as fleet,
        probing(fleet) as (prober, sender),
    ):
        decode_leg_s, _ = await prober.time_handoff(new_prompt(513), sender, HANDOFFS[handoff])
        assert decode_leg_s >= 0.5
        assert not fleet.workers[1].pinned


async def test_a_prompt_that_the_worker_prefilled_itself_is_not_taken_for_a_transfer():
    async with SimulatedFleet(2, speed=50) as fleet, probing(fleet) as (prober, sender):
        with pytest.raises(ProbeError, match="only 0 of 513 tokens"):
            await prober.time_handoff(new_prompt(513), sender, HANDOFFS["store"])


async def test_an_earlier_profile_is_not_overwritten(tmp_path):
    (tmp_path / "profile.yaml").write_text("mine")
    async with SimulatedFleet(1) as fleet:
        with pytest.raises(InputError, match="already exists"):
            await run_command("--url", fleet.urls[0], "--out", tmp_path)
    assert (tmp_path / "profile.yaml").read_text() == "mine"


async def test_an_aggregator_that_is_down_is_found_before_any_probe(tmp_path):
    async with SimulatedFleet(1) as fleet:
        with socket.socket() as unused, pytest.raises(InputError, match="no worker answers"):
            unused.bind(("127.0.0.1", 0))
            down = f"127.0.0.1:{unused.getsockname()[1]}"
            await run_command("--url", fleet.urls[0], "--aggregator", down, "--out", tmp_path)
        assert fleet.workers[0].counters.requests == 0


def stream(*times_and_tokens):
    return [ChunkArrival(time_s, tokens) for time_s, tokens in times_and_tokens]


def test_a_step_is_timed_only_while_every_stream_decodes():
    # Alone a stream takes 1 s a token, and with the other 2 s. One chunk is late, and one holds two tokens.
    early = stream((0, 1), (1, 2), (2, 3), (4, 4), (7.5, 5), (8, 6), (10, 7), (12, 8))
    late = stream((2, 1), (4, 2), (8, 4), (10, 5), (12, 6), (13, 7), (14, 8))
    assert shared_step([early, late], prompt_tokens=100) == ProbeTiming(tokens=109, seconds=2, batch=2)


def test_streams_served_one_after_the_other_give_no_step():
    assert shared_step([stream((0, 1), (1, 2)), stream((2, 1), (3, 2))], prompt_tokens=100) is None


def test_a_stream_that_comes_in_one_chunk_gives_no_step():
    assert shared_step([stream((0, 8))], prompt_tokens=100) is None
