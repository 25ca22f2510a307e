"""`loadgen simulate`: its hardware options and its exit status."""

import json
import tempfile

import pytest

from router.inputs import InputError
from router.profiles import DEFAULT_PROFILE
from tests.loadgen.invoke import document
from tests.loadgen.profiles.configs import DEFAULT_MODEL


@pytest.fixture
def simulate(tmp_path):
    """Return a function that simulates a short run with some options, and returns that run."""

    def simulate(*options):
        out = tempfile.mkdtemp(dir=tmp_path)
        (run,) = document("simulate", "agentic", "--span", 20, "--out", out, *options)["runs"]
        return run

    return simulate


def test_host_memory_reaches_the_workers(simulate):
    assert simulate("--host-kv", 900_000)["setup"]["profile"]["host_kv_tokens"] == 900_000


def test_host_memory_reaches_workers_with_a_profile_of_their_own(simulate):
    options = "--workers", 2, "--policy", "sticky", "--load", 1, "--span", 150
    uniform = simulate(*options, "--host-kv", 900_000)["score"]
    mixed = simulate(*options, "--host-kv", 900_000, "--mix", f"2:{DEFAULT_PROFILE}")["score"]
    assert mixed == uniform
    assert mixed != simulate(*options)["score"]


def test_the_run_says_why_a_smaller_tp_size_was_passed_over(simulate, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEFAULT_MODEL))
    setup = simulate("--model", tmp_path, "--gpu", "A100-40GB")["setup"]
    assert "is left out, since its context" in setup["notes"][0]


def test_the_fleet_can_be_a_model_on_some_gpus(simulate, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEFAULT_MODEL))
    setup = simulate("--model", tmp_path, "--gpu", "H20", "--gpus", 4, "--tp", 2, "--ram", "1TB")["setup"]
    assert setup["settings"]["workers"] == "2"
    assert setup["profile"]["host_kv_tokens"] > setup["profile"]["kv_tokens"]


def test_a_node_that_cannot_hand_off_has_no_aggregator(simulate):
    assert simulate("--stack", "sglang-store")["setup"]["settings"]["aggregators"] == "0"
    with pytest.raises(InputError, match="only with --rdma"):
        simulate("--stack", "sglang-store", "--policy", "threshold")


def test_refusals_do_not_fail_the_command(simulate):
    assert simulate("--workers", 1, "--load", 5)["score"]["refused"] > 0
