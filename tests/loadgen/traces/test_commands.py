import json

import pytest
from typer.testing import CliRunner

from loadgen.cli import build_cli
from loadgen.traces.read import read_trace
from loadgen.traces.workload import open_source
from router.inputs import InputError
from tests.loadgen.traces.samples import CHAT, HEADER, conversation, lines, outline, row, save


def run(*words):
    result = CliRunner().invoke(build_cli(("analyze", "convert")), list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def small(tmp_path):
    """Blocks of 1,000 tokens; block 0 is a system prompt."""
    rows = [
        row(0, 4000, [0, 1, 2, 3], session_id="long"),
        row(1, 4000, [0, 4, 5, 6], session_id="once"),
        row(2, 1500, [0, 7], session_id="light"),
        row(3, 9000, [0, 1, 2, 3, 10, 11, 12, 13, 14], session_id="long"),
        row(10, 1500, [0, 7], session_id="light"),
    ]
    return save(tmp_path, lines(*rows)), "--block-size", 1000, "--heavy-threshold", 3000


def test_analyze_offloads_heavy_first_turns_only(small):
    analysis = json.loads(run("analyze", *small, "--combined", 1, "--json"))
    rule = analysis["rule"]
    assert (rule["offloaded_requests"], rule["colocated_requests"]) == (2, 3)
    assert (rule["offloaded_single_turn_sessions"], rule["offloaded_multi_turn_sessions"]) == (1, 1)
    assert (rule["later_turns"], rule["later_turn_input_tokens"]) == (1, 9000)
    assert (rule["transfer_tokens"], rule["transfer_share"], rule["transfer_reduction"]) == (8000, 0.4, 0.6)
    assert [rule["offloaded_new_tokens"][key] for key in ("p50", "p90", "total")] == [4000, 4000, 7000]
    assert [rule["colocated_new_tokens"][key] for key in ("p50", "p90", "total")] == [500, 5000, 5500]
    assert rule["aggregator_busy"] == pytest.approx((48e-6 * 7000 + 6e-9 * (4000 * 2000 + 3000 * 2500)) / 10)
    assert analysis["shape"]["ideal_hit_ratio"] == 0.375
    assert [(one["heavy_threshold"], one["offloaded_requests"]) for one in analysis["sweep"][:3]] == [
        (2000, 2),
        (3000, 2),
        (5000, 0),
    ]
    assert analysis["warnings"] == []


def test_each_home_has_its_own_cache(small):
    analysis = json.loads(run("analyze", *small, "--combined", 1000, "--json"))
    assert analysis["rule"]["offloaded_new_tokens"]["total"] == 8000
    assert analysis["shape"]["ideal_hit_ratio"] == 0.375


def test_analyze_warns_when_the_aggregator_cannot_keep_up(small):
    text = run("analyze", *small, "--load", 100)
    assert "One aggregator cannot keep up" in text and "Blocks of 1000 tokens" in text


def test_analyze_takes_one_request_with_nothing_to_offload(tmp_path):
    rule = json.loads(run("analyze", save(tmp_path, lines(row(0, 5))), "--json"))["rule"]
    assert rule["aggregator_busy"] is None and rule["offloaded_new_tokens"]["p50"] is None


@pytest.mark.parametrize(
    "content",
    [lines(*CHAT), lines(*(row(3000 * i, one["input_length"], one["hash_ids"]) for i, one in enumerate(CHAT)))],
)
@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.zst"])
def test_a_converted_trace_reads_back_the_same(tmp_path, content, name):
    path = save(tmp_path, content)
    run("convert", path, "--out", tmp_path / name)
    before, after = read_trace(path), read_trace(tmp_path / name)
    assert outline(after) == outline(before) and after.inferred == before.inferred


def test_converted_conversations_get_a_clock_and_stay_apart(tmp_path):
    for name in "ab":
        save(tmp_path, conversation(name), f"in/{name}.json")
    out = tmp_path / "out.jsonl"
    assert json.loads(run("convert", tmp_path / "in", "-o", out, "--load", 0.5, "--json"))["requests"] == 10
    assert json.loads(out.read_text().splitlines()[0]) == {**HEADER, "block_size": 64}
    expected = open_source(str(tmp_path / "in")).workload(0.5)
    assert [entry[1:] for entry in outline(read_trace(out))] == [entry[1:] for entry in outline(expected)]


def test_a_sample_holds_whole_sessions(tmp_path):
    run("convert", "agentic", "--span", 100, "--sample", 7, "-o", tmp_path / "out.jsonl")
    whole = {s.id: len(s.turns) for s in open_source("agentic").workload(span_s=100).sessions}
    sample = {s.id: len(s.turns) for s in read_trace(tmp_path / "out.jsonl").sessions}
    assert len(sample) == 7 and sample.items() <= whole.items() and list(sample) != list(whole)[:7]


def test_convert_replaces_a_file_only_when_told_to(tmp_path):
    path = save(tmp_path, lines(*CHAT))
    with pytest.raises(InputError, match="--force"):
        run("convert", path, "-o", path, "--limit", 1)
    assert read_trace(path).requests == 4
    run("convert", path, "-o", path, "--limit", 1, "--force")
    assert read_trace(path).requests == 1
