import json
import os
import re
import signal
import subprocess
import sys
import time
from urllib.request import urlopen

import pytest

from loadgen.replay.demo import CUTS, LOAD, POLICIES, SPAN_S, WORKERS, router_config
from loadgen.runs.folder import load_results
from loadgen.runs.score import LatencyLimits, sample, score
from loadgen.simulate.deployment import Deployment
from loadgen.simulate.simulation import simulate
from loadgen.traces.workload import open_source
from router.profiles import load_profile


def test_the_demo_compares_three_policies_through_the_router_from_any_folder(tmp_path):
    command = [sys.executable, "-m", "loadgen.cli", "demo", "--span", "20", "--speed", "50", "--json"]
    document = json.loads(subprocess.check_output(command, cwd=tmp_path))
    page = tmp_path / document["report"]
    saved_runs, _ = load_results(page.parent)
    runs = {run.setup.name: run for run in saved_runs}
    assert set(runs) == {"aggregate", "cache-aware", "least-prefill"}
    assert len({run.score.requests for run in runs.values()}) == 1
    served = [record for run in runs.values() for record in run.records if not record.error]
    assert len(served) > runs["aggregate"].score.requests
    assert all(record.worker for record in served)
    assert all(record.reason for record in served)
    assert any(record.longest_stall_s for record in served)
    assert "not GPUs" in page.read_text()


def test_the_demo_ends_with_a_table_that_says_which_load_it_was(tmp_path):
    options = ["--span", "20", "--speed", "50", "--load", "0.2", "--out", tmp_path]
    output = subprocess.check_output([sys.executable, "-m", "loadgen.cli", "demo", *options], text=True)
    words = " ".join(output.split())
    assert "This router cache-aware least-prefill" in words
    assert "starting at 12 a minute, on 8 simulated H20 GPUs" in words
    assert output.splitlines()[-1].endswith(str(tmp_path / "report.html"))


@pytest.mark.parametrize("seed", [1, 2])
def test_the_demos_load_shows_a_difference_in_the_simulator(seed):
    workload = open_source("agentic", CUTS).workload(LOAD, seed, SPAN_S)
    runs = [simulate(workload, Deployment(policy, load_profile(), WORKERS)) for policy in POLICIES]
    ours, *rivals = [score(sample(records, LatencyLimits())).on_time_share for records in runs]
    assert ours > max(rivals) + 0.05


def test_ctrl_c_ends_every_process_and_keeps_what_had_ended(tmp_path):
    command = [sys.executable, "-m", "loadgen.cli", "demo", "--out", tmp_path, "--json"]
    demo = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True)
    while demo.poll() is None and not any(path.stat().st_size for path in tmp_path.glob("*/records.jsonl")):
        time.sleep(0.02)
    os.killpg(demo.pid, signal.SIGINT)  # as a terminal does
    output, errors = demo.communicate()  # returns only when the children have let go of the pipes too
    assert demo.returncode == 130
    assert b"Traceback" not in errors
    assert sum(run["score"]["requests"] for run in json.loads(output)["runs"]) > 0


def test_the_demo_points_to_a_status_page_while_it_runs(tmp_path):
    command = [sys.executable, "-m", "loadgen.cli", "demo", "--out", tmp_path]
    as_in_a_terminal = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=as_in_a_terminal, **options) as demo:
        try:
            urls = (re.search(r"watch it at (http://[\d.:]+)", line) for line in demo.stderr)
            with urlopen(next(filter(None, urls))[1] + "/status/activity") as reply:
                assert len(json.load(reply)["workers"]) == 8
        finally:
            os.killpg(demo.pid, signal.SIGINT)
            demo.communicate()


@pytest.mark.parametrize("policy", POLICIES)
def test_only_the_default_policy_has_admission_and_slices(policy):
    config = router_config(policy, ["http://127.0.0.1:8100"], speed=1)
    assert config.admits_sessions == (policy == "aggregate")
    assert config.paces_prefills == (policy == "aggregate")
