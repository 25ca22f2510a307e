"""The policy matrix compares like with like, and reuses only the runs that are still true."""

from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from bench.policy import saved_runs as saving
from bench.policy.__main__ import app
from bench.policy.compare import best_capacity, capacity, measure, race
from bench.policy.fleets import RULES, Scenario
from bench.policy.rows import ROWS
from bench.policy.runs import count_window
from bench.policy.saved_runs import Bench
from loadgen.runs.clients import unsent
from loadgen.runs.records import Record
from loadgen.traces.workload.agentic import agentic
from router.inputs import InputError
from router.profiles import load_profile

RAG = Scenario("rag", "h20", "gpu")


@pytest.fixture
def bench(tmp_path):
    return Bench(Path(), tmp_path / "out", seeds=(4, 5), span_share=0.05)


def count_saved(bench, folder):
    return len(list((bench.out / folder).glob("*.msgpack")))


def test_every_policy_of_a_row_has_the_same_fleet_and_only_ours_starts_from_the_default_profile():
    for row in ROWS.values():
        ours = row.scenario.ours()
        assert ours.router_profile == load_profile()
        for rule in row.scenario.rules().values():
            assert rule.profile == ours.profile
            assert rule.workers == ours.workers
            assert rule.pool_tokens == ours.pool_tokens
            assert rule.unstreamed == ours.unstreamed
            assert rule.router_profile is None


def test_private_tiers_and_the_pool_are_the_same_memory():
    private = Scenario("agentic", "h20", "private").ours()
    pooled = Scenario("agentic", "h20", "pool").ours()
    assert private.workers * private.profile.host_kv_tokens == pooled.pool_tokens
    assert private.pool_tokens == 0
    assert pooled.profile.host_kv_tokens == 0


def test_a_race_drops_rules_but_finds_the_same_best_figures_as_running_them_all(bench):
    scenario = Scenario("agentic", "h20", "gpu")
    survivors = race(bench, scenario, 0.4)
    assert count_saved(bench, "rules") < len(RULES) * len(bench.seeds)
    everyone = [measure(bench, scenario, rule, 0.4) for rule in scenario.rules().values()]
    assert min(rule.latency_s for rule in survivors.values()) == min(rule.latency_s for rule in everyone)
    assert max(rule.on_time for rule in survivors.values()) == max(rule.on_time for rule in everyone)


def test_a_hopeless_run_is_stopped_and_carries_nothing(bench):
    outcome = measure(bench, RAG, RAG.rules()["lmetric"], 40, may_stop=True)
    assert len(outcome.runs) == 1
    assert outcome.score.requests < 40 * 9 / 2
    assert not outcome.carried


def test_a_rule_that_the_race_dropped_can_still_have_the_best_capacity(bench, monkeypatch):
    monkeypatch.setattr("bench.policy.fleets.RULES", ("threshold", "lmetric"))
    rules = RAG.rules()
    survivors = {"threshold": measure(bench, RAG, rules["threshold"], 1)}
    name, load = best_capacity(bench, RAG, survivors, 5)
    assert name == "lmetric"
    assert load > capacity(bench, RAG, rules["threshold"], 5)
    assert measure(bench, RAG, rules[name], load).score.meets_slo


def test_a_reply_stalls_for_its_neighbours_prefill(bench):
    rules = RAG.rules()
    assert measure(bench, RAG, rules["round-robin"], 5).stall_p99_s > 0.4
    assert measure(bench, RAG, rules["disaggregated"], 2).stall_p99_s < 0.1


def test_a_batch_is_retried_until_it_is_served_and_scored_by_its_last_reply(bench):
    scenario = Scenario("rollouts", "h20", "gpu")
    ours = scenario.ours()
    cramped = replace(ours, settings=ours.settings.model_copy(update={"max_active": 1, "max_queue": 0}))
    outcome = measure(replace(bench, seeds=(4,)), scenario, cramped, 16)
    assert outcome.score.failed == 0
    assert outcome.refused == 0.5
    assert outcome.latency_s == outcome.runs[0].sample.latency_s.max()


@pytest.mark.parametrize(
    ("changed", "keep_baselines", "ours", "rules"),
    [
        ("docs/benchmarks.md", False, 1, 1),
        ("router/scheduling/policies/aggregate.py", False, 0, 1),
        ("router/scheduling/policies/plain.py", False, 0, 0),
        ("loadgen/fleet/model/engine.py", False, 0, 0),
        ("loadgen/simulate/simulation.py", False, 0, 0),
        ("router/scheduling/scheduler.py", False, 0, 0),
        ("router/scheduling/scheduler.py", True, 0, 1),
    ],
)
def test_saved_runs_last_until_their_code_changes(bench, tmp_path, monkeypatch, changed, keep_baselines, ours, rules):
    assert (saving.ROOT / changed).exists()
    monkeypatch.setattr(saving, "ROOT", tmp_path)
    file = tmp_path / changed
    file.parent.mkdir(parents=True)
    file.write_text("before")
    bench.discard_stale_runs()
    for deployment in (RAG.ours(), RAG.rules()["sticky"]):
        bench.run(RAG, deployment, 1, 4)
    file.write_text("after")
    bench.discard_stale_runs(keep_baselines)
    assert count_saved(bench, "ours") == ours
    assert count_saved(bench, "rules") == rules


def test_a_saved_run_is_not_simulated_again(bench, monkeypatch):
    first = measure(bench, RAG, RAG.ours(), 2)
    monkeypatch.delattr("bench.policy.runs.Simulation")
    assert measure(bench, RAG, RAG.ours(), 2).score == first.score


def test_a_window_counts_the_last_two_thirds_and_no_turn_that_was_never_sent():
    def record(due_s, turn=0, ttft_s=1, tokens=100, **fields):
        times = {"due_s": due_s, "sent_s": due_s, "first_token_s": due_s + ttft_s, "end_s": due_s + ttft_s}
        ideal = {"ideal_prefill_s": 0, "ideal_latency_s": 0}
        return Record(session="s", turn=turn, input_tokens=tokens, output_tokens=1, **times, **ideal, **fields)

    records = [
        record(5),
        record(12),
        record(13, turn=1),
        record(14, turn=2, ttft_s=20),
        record(15, tokens=50_000, error="refused", refused=True),
        *unsent(agentic(1, 1, 10).sessions[0], 0, 15),
    ]
    window = count_window(records, span_s=30)
    assert window.served == 2
    assert window.on_time == 2
    assert window.length_s == 20
    assert window.later_turns == 2
    assert window.later_turns_on_time == 1
    assert window.sessions == 2
    assert window.sessions_admitted == 1
    assert window.big_sessions == 1
    assert window.big_sessions_admitted == 0


def test_admission_refuses_sessions_past_capacity_and_a_crowd_keeps_working(bench):
    scenario = Scenario("agentic", "h20", "private")
    surge = bench.overload(scenario, scenario.ours(), 4, seed=4, keys=3)
    assert 0 < surge.sessions_admitted < surge.sessions
    few, many = (bench.overload(scenario, scenario.rules()["sticky"], 0, seed=4, crowd=agents) for agents in (2, 16))
    assert 0 < 2 * few.served < many.served


def command(tmp_path, *words):
    return CliRunner().invoke(app, ["--out", str(tmp_path), "--processes", "1", *words], catch_exceptions=False)


def test_the_command_runs_one_row(tmp_path):
    result = command(tmp_path, "--quick", "--row", "reasoning/dense/*")
    rows = [line for line in result.stdout.splitlines() if line.startswith("|")][2:]
    assert [row.split(" | ")[:3] for row in rows] == [["| reasoning", "dense", "gpu"]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--row", "rag/h20/gpus"], "did you mean 'rag/h20/gpu'"),
        (["--row", "mooncake/*"], "need --traces"),
        (["--traces", "nowhere"], "nowhere has no claude_code_traces.tar.xz"),
    ],
)
def test_the_command_says_what_to_change(tmp_path, words, message):
    with pytest.raises(InputError, match=message):
        command(tmp_path, *words)
