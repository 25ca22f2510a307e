"""`loadgen capacity` on tiny fleets."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from loadgen.runs.folder import load_results
from loadgen.search import trials
from loadgen.search.seed_run import run_seed
from router import load_config
from router.deploy.read_settings import read_settings
from router.inputs import InputError
from router.profiles import load_profile
from tests.loadgen.invoke import document, invoke
from tests.loadgen.profiles.configs import DEFAULT_MODEL, LARGE, saved
from tests.loadgen.traces.samples import HEADER, lines, row

TINY = ["--policy", "sticky", "--span", 100, "--max-turns", 1]
SEARCH = ["capacity", "agentic", *TINY, "--workers", 2]


@dataclass
class RunLog:
    """The runs that a search has made. It presses Ctrl-C when there are `limit` of them."""

    specs: list = field(default_factory=list)
    limit: int | None = None

    def run_seed(self, spec, traffic):
        if len(self.specs) == self.limit:
            raise KeyboardInterrupt
        self.specs.append(spec)
        return run_seed(spec, traffic)

    def interrupt(self, *words, after=6):
        """Run a command, stop it after some runs, and return its result."""
        self.specs.clear()
        self.limit = after
        result = invoke(*words, "--json")
        self.limit = None
        assert result.exit_code == 130
        return result


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def runs(monkeypatch):
    """Make a search quick and observable: its runs are made in a thread and logged, and it draws no page."""

    def thread_pool(*_, initargs, **__):
        [traffic_file] = initargs
        monkeypatch.setattr(trials, "_traffic", pickle.loads(traffic_file.read_bytes()), raising=False)
        return ThreadPoolExecutor(1)

    log = RunLog()
    monkeypatch.setattr(trials, "ProcessPoolExecutor", thread_pool)
    monkeypatch.setattr(trials, "run_seed", log.run_seed)
    monkeypatch.setattr("loadgen.report.page.write_page", lambda *_: None)
    return log


def search_result(*words):
    [search] = document(*words)["searches"]
    return search


def test_a_search_in_real_processes_ends_with_a_config_that_the_router_accepts():
    fleet = ["--policy", "aggregate", "--workers", 3, "--aggregators", 1, "--rdma"]
    traffic = ["--span", 20, "--max-turns", 2, "--ttft-limit", 3]
    search = search_result("capacity", "agentic", *fleet, *traffic, "--out", "out")

    assert search["contenders"][0]["score"]["requests"] > 0
    policies = sorted(result["policy"] for result in search["contenders"])
    assert {"aggregate", "aggregate + host KV"} <= set(policies)
    node = read_settings([Path("out/node.env")])
    assert node.aggregators == 1
    assert node.worker_count == 3
    config = load_config(Path("out/router.yaml"))
    assert [worker.url for worker in config.aggregators] == ["http://127.0.0.1:8100"]
    assert [worker.url for worker in config.workers] == ["http://127.0.0.1:8101", "http://127.0.0.1:8102"]
    assert config.policy == "aggregate"
    assert config.ttft_target_s == 3


@pytest.mark.parametrize("options", [[], ["--full"]], ids=["quick", "full"])
def test_a_search_that_was_stopped_shows_what_it_had_and_resumes(runs, options):
    uninterrupted = search_result(*SEARCH, *options, "--out", "whole")

    stopped = runs.interrupt(*SEARCH, *options, after=len(set(map(repr, runs.specs))) - 4)
    assert "was stopped after" in json.loads(stopped.stdout)["verdict"]
    [folder] = Path("runs").iterdir()
    _, [partial] = load_results(folder)
    assert partial.contenders
    assert not (folder / "router.yaml").exists()

    earlier_runs = runs.specs.copy()
    runs.specs.clear()
    resumed = search_result(*SEARCH, *options)
    assert [spec for spec in runs.specs if spec in earlier_runs] == []
    assert resumed["contenders"] == uninterrupted["contenders"]
    assert resumed["verdict"] == uninterrupted["verdict"]
    assert (folder / "router.yaml").exists()
    assert not list(folder.glob("unfinished-*"))


def test_a_damaged_run_is_made_again(runs):
    runs.interrupt(*SEARCH, "--out", "out")
    for path in Path("out").glob("unfinished-*/*"):
        path.write_bytes(path.read_bytes()[:-9])
    assert search_result(*SEARCH, "--out", "out")["verdict"].startswith("About")
    assert runs.specs.count(runs.specs[0]) == 2


@pytest.mark.parametrize(
    "other", [["--seed", 2], ["--tpot-limit", 31], ["--max-output", 99], ["--host-kv", 900_000], ["--max-wait", 9]]
)
def test_other_settings_never_resume_a_search(runs, other):
    runs.interrupt(*SEARCH, "--out", "out", after=1)
    with pytest.raises(InputError, match="unfinished search with another trace, other options"):
        invoke(*SEARCH, *other, "--out", "out")


def test_a_trace_that_has_changed_never_resumes_a_search(runs):
    def request(timestamp, hash_ids):
        return {"timestamp": timestamp, "input_length": 1024, "output_length": 9, "hash_ids": hash_ids}

    unchanged = [request(number, [1, number + 9]) for number in range(9)]
    for last in request(9, [1, 7]), request(9, [0, 8]):
        Path("log.jsonl").write_text(lines(*unchanged, last))
        stopped = runs.interrupt("capacity", "log.jsonl", *TINY, "--workers", 1, after=1)
        assert "Resuming" not in stopped.stderr
    assert len(list(Path("runs").iterdir())) == 2


def search_of_a_log(sessions, gap_s):
    rows = (row(gap_s * number, 20_000, [], session_id=number) for number in range(sessions))
    Path("log.jsonl").write_text(lines(HEADER, *rows))
    return search_result("capacity", "log.jsonl", *TINY, "--workers", 1, "--host-kv", 0, "--out", "out")


@pytest.mark.parametrize(("sessions", "gap_s", "size"), [(99, 4, "99 sessions"), (100, 3, "297 s")])
def test_a_short_trace_gets_no_verdict_and_only_a_first_guess(runs, sessions, gap_s, size):
    search = search_of_a_log(sessions, gap_s)
    assert search["verdict"].startswith(f"No verdict: the trace is short ({size}).")
    assert "the span is under 300 s" not in search["verdict"]
    assert search["need"] is None
    assert Path("out/router.yaml").read_text().startswith("# A first guess")
    assert Path("out/node.env").read_text().startswith("# A first guess")


def test_a_trace_that_is_just_long_enough_gets_a_verdict(runs):
    search = search_of_a_log(sessions=100, gap_s=4)
    assert "can work at once on 1 GPU. Your trace's load (" in search["verdict"]
    assert "Recommended: 1 combined worker, no aggregator, no host memory, policy `sticky`." in search["verdict"]
    assert "the span is under 300 s" in search["verdict"]
    assert search["need"] is not None
    assert "first guess" not in Path("out/router.yaml").read_text()
    assert "first guess" not in Path("out/node.env").read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--sessions 20", "No verdict: the trace is short (20 sessions)"),
        ("--tpot-limit 5", "No load will meet the SLO"),
        ("--seed 2", "Give --agents"),
        ("--seed 2", "the host memory is a guess"),
    ],
)
def test_what_would_prevent_a_verdict_is_said_before_any_run(runs, options, words):
    assert words in runs.interrupt(*SEARCH, *options.split(), after=0).stderr


def test_the_ram_that_was_sized_is_deployed_and_the_router_keeps_its_own_profile(runs):
    search = search_result(*SEARCH, "--ram", 256, "--agents", 1, "--out", "out")
    assert "on 2 GPUs with 256 GB of RAM. Your load of 1 agent " in search["verdict"]
    assert search["setup"]["profile"]["host_bytes_per_s"] == 10e9

    node = read_settings([Path("out/node.env")])
    assert node.host_cache_gb == 63
    assert node.kv_pool == ""
    deployed = load_profile(node.router_profile)
    assert deployed.host_kv_tokens == search["setup"]["profile"]["host_kv_tokens"]
    assert deployed.host_bytes_per_s == 25e9


def test_tp_sizes_are_compared_on_the_same_gpus(runs, tmp_path):
    model = saved(tmp_path, DEFAULT_MODEL, "my #1")
    hardware = ["--model", model, "--gpu", "h20", "--gpus", 2, "--kv-dtype", "fp8", "--host-kv", 0]
    search = search_result("capacity", "agentic", *TINY, *hardware, "--load", 0.001, "--out", "out")
    assert "Also tried, and no better: TP" in search["verdict"]
    assert "the profile is an estimate" in search["verdict"]

    config = load_config(Path("out/router.yaml"))
    tp = 2 // len(config.workers)
    assert f"-tp{tp}-" in load_profile(config.profile).name
    assert search["need"]["gpus"] == tp

    node = read_settings([Path("out/node.env")])
    assert node.gpus_in_use == 2
    assert node.gpus_per_worker == tp
    assert node.model == str(model)
    assert node.router_profile == config.profile
    assert node.context == load_profile(config.profile).context
    assert node.kv_dtype == "fp8"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gpu h20", "give --model too"),
        ("--model model", "needs --gpu"),
        ("--model model --gpu h20 --profile h20-qwen3-coder-30b", "not both"),
        ("--model model --gpu h20 --tp 1", "does not fit"),
        ("--model model --gpu h20 --tp 4 --gpus 6", "does not divide 6 GPUs"),
        ("--model model --gpu h20 --tp 2 --tp 4 --workers 2", "same GPUs"),
        ("--workers 2 --gpus 2", "not both"),
        ("--ram 512 --host-kv 0", "not both"),
        ("--agents 60 --load 1", "not both"),
        ("--stack sglang-store --aggregators 1", "needs RDMA"),
        ("--stack vllm-mooncake --policy threshold", "needs RDMA"),
        ("--ram lots", "such as 512 or 1.5TB"),
        ("--host-kv 280000", "over 280,000"),
        ("--stack sglang", "sglang-store"),
    ],
)
def test_an_impossible_fleet_is_refused(tmp_path, options, message):
    saved(tmp_path, LARGE)
    with pytest.raises(InputError, match=message):
        invoke("capacity", "agentic", *options.split())
    assert not Path("runs").exists()
