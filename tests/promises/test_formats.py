"""Files that each format version wrote. They are never edited, and every later version must open them whole."""

import json
import shutil
import time
from pathlib import Path

import pytest

from loadgen.fleet import SimulatedFleet, expected_reply
from loadgen.report.tables import capacity_table
from loadgen.runs.folder import load_results
from loadgen.traces.workload import open_source
from router import load_config
from router.keys.file import read_keys
from router.profiles import load_profile
from tests.rig import METRICS_KEY, PATHS, body, rig, routed, words

V1 = Path(__file__).with_name("v1")


def test_a_config():
    config = load_config(V1 / "config.yaml")
    assert config.policy == "threshold"
    assert config.handoff == "mooncake"
    assert config.heavy_threshold == 12_000
    assert [worker.id for worker in config.workers] == ["http://a:8101", "http://a:8102#1"]
    assert config.api_keys[0].priority == "batch"
    assert config.limits.max_body_bytes == 1000
    assert config.tuner.table == [(16, 8)]


def test_a_config_that_writes_out_the_old_default_for_the_batch_wait(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text((V1 / "config.yaml").read_text() + "\nbatch_max_wait_s: null\n")
    assert load_config(path).batch_wait_limit_s == 3600


def test_a_profile():
    profile = load_profile(str(V1 / "profile.yaml"))
    assert round(profile.prefill_s(65_536), 1) == 16.0
    assert round(profile.transfer_s(32_768), 3) == 1.066
    assert round(profile.step_s(1, 16_384), 4) == 0.007
    assert profile.kv_tokens == 280_000


async def test_a_keys_file():
    ann, evals = read_keys(V1 / "keys.yaml")
    assert ann.own_settings == {}
    assert str(ann.created) == "2027-01-02"
    assert evals.own_settings == {
        "priority": "batch",
        "weight": 0.5,
        "on_overload": "wait",
        "max_concurrency": 4,
        "models": ["Qwen/*"],
        "tokens_per_minute": 9000,
        "cache_group": "lab",
        "gateway": True,
    }
    async with rig(1, keys_file=V1 / "keys.yaml") as r:
        assert (await r.ask("chat", body("chat", "hi"), headers={"x-api-key": "ann-secret"})).status == 200


async def test_a_usage_folder(tmp_path):
    shutil.copytree(V1 / "usage", tmp_path / "usage")
    async with rig(1, usage_dir=tmp_path / "usage") as r:
        report = (await r.send("GET", "/usage", headers={"x-api-key": METRICS_KEY})).json
    assert report["warnings"] == []
    columns = "day", "key", "requests", "prompt_tokens", "cached_tokens", "output_tokens", "gpu_seconds"
    assert [[row[column] for column in columns] for row in report["rows"]] == [
        ["2027-01-02", "ann", 4, 13_536, 8192, 54, 0.637],
        ["2027-01-02", "evals", 1, 1509, 0, 9, 0.142],
    ]


def test_a_capture():
    sessions = open_source(str(V1 / "capture.jsonl")).trace.sessions
    turns = [(session.named, turn.input_tokens, turn.output_tokens) for session in sessions for turn in session.turns]
    assert turns == [(True, 4008, 15), (True, 4633, 19), (False, 1508, 19), (False, 2137, 24)]


def test_a_run_and_a_capacity_search():
    (run,), _ = load_results(V1 / "run")
    assert run.complete is True
    assert len(run.records) == 4
    assert round(run.score.hit_ratio, 3) == 0.375
    assert not any(record.slices for record in run.records)
    _, (search,) = load_results(V1 / "search")
    (best,) = search.contenders
    assert best.policy == "sticky"
    assert best.capacity == 0.0932
    assert len(best.curve) == 7


def test_a_run_with_refusals_and_a_search_that_sizes_a_fleet():
    (run,), _ = load_results(V1 / "refused-run")
    assert len(run.records) == 97
    assert sum(record.refused for record in run.records) == 77
    assert sum(record.unsent for record in run.records) == 29
    assert max(record.retries for record in run.records) == 2
    _, (search,) = load_results(V1 / "sized-search")
    assert search.need.load == 0.05
    assert search.need.gpus == 2
    assert search.contenders[0].policy == "sticky + KV pool"


@pytest.mark.parametrize(
    ("folder", "title", "headline"),
    [
        ("v1/search", "Sessions", "Run sticky"),
        ("v1/sized-search", "Sessions", "Run sticky"),
        ("v2/search", "Agents", "About 6.8 agents"),
    ],
)
def test_a_search_keeps_its_verdict_and_the_meaning_of_its_counts(folder, title, headline):
    _, (search,) = load_results(V1.parent / folder)
    assert search.verdict.startswith(headline)
    assert title in capacity_table(search).header
    assert search.config


@pytest.mark.parametrize("version", [1, 2, 3])
async def test_a_state_file_whose_session_goes_on_at_home(tmp_path, version):
    """This also pins how prompts are hashed and sessions are named, since the file is made of those."""
    text = (V1.with_name(f"v{version}") / "state.json").read_text()
    turns = [words(4000, 4000)]
    for turn in range(2):
        turns += [expected_reply(PATHS["responses"], body("responses", *turns)), words(600, turn)]
    async with SimulatedFleet(3, speed=100) as fleet:
        for old, new in zip(json.loads(text)["workers"], fleet.urls, strict=True):
            text = text.replace(f'"{old}"', f'"{new}"')
        state = json.loads(text) | {"saved_at": time.time()}
        (tmp_path / "state.json").write_text(json.dumps(state))
        keys = [{"name": name, "key": "secret", "tokens_per_minute": 15_000} for name in state.get("key_tokens", ())]
        config = {"workers": fleet.urls, "policy": "sticky", "state_file": tmp_path / "state.json", "api_keys": keys}
        async with routed(fleet, **config) as r:
            assert r.router.proxy.quotas.used() == pytest.approx(state.get("key_tokens", {}), rel=0.5)
            costs = state["costs"] if version == 1 else state["costs"][fleet.model]
            cost = r.router.scheduler.fleet.statistics(fleet.model).cost
            # These files have no time for each request of a step, and none to tokenize. The profile gives both.
            costs["decode"].append(cost.profile.step_request_s)
            costs["tokenize"] = [0, cost.profile.tokenize_token_s]
            assert cost.snapshot() == costs
            assert dict(r.router.responses.owners) == state["response_owners"] != {}
            answer = await r.ask("responses", body("responses", *turns), "a", {"x-api-key": "secret"})
            saved_session = state["sessions"][0]
            assert answer.worker == saved_session["home"]
            assert answer.reason == "home"
            assert r.router.scheduler.fleet.sessions.get(saved_session["id"]).turns == 3
