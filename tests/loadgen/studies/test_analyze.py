import pytest

from tests.loadgen.invoke import document, run
from tests.loadgen.runs.samples import PROFILE
from tests.loadgen.traces.samples import lines, row, save


@pytest.fixture
def trace_options(tmp_path):
    """Two sessions that open heavily, and a light one. Blocks have 1,000 tokens; block 0 is a system prompt."""
    rows = [
        row(0, 4000, [0, 1, 2, 3], session_id="long"),
        row(1, 4000, [0, 4, 5, 6], session_id="once"),
        row(2, 1500, [0, 7], session_id="light"),
        row(3, 9000, [0, 1, 2, 3, 10, 11, 12, 13, 14], session_id="long"),
        row(10, 1500, [0, 7], session_id="light"),
    ]
    return save(tmp_path, lines(*rows)), "--block-size", 1000, "--heavy-threshold", 3000


@pytest.fixture
def analysis(trace_options):
    return document("analyze", *trace_options, "--combined", 1)


def test_the_default_policys_figures_come_first(trace_options):
    text = run("analyze", *trace_options)
    assert text.index("What matters for the default policy") < text.index("The `threshold` policy")


def test_prefills_are_grouped_by_their_new_tokens_and_their_turn(analysis):
    demands = analysis["demands"]
    assert demands["light"]["requests"] == 2
    assert demands["heavy_first_turns"]["requests"] == 2
    assert demands["heavy_later_turns"]["requests"] == 1
    assert demands["heavy_later_turns"]["total_s"] == pytest.approx(5000 * (48e-6 + 6e-9 * 6500))
    assert demands["sessions_per_worker"] == PROFILE.kv_tokens / 4000
    assert demands["pause_p90_s"] == 8


def test_only_the_default_policys_figures_are_of_the_compacted_trace(tmp_path):
    rows = [row(0, 100_000, session_id="a"), row(9, 150_000, session_id="a")]
    analysis = document("analyze", save(tmp_path, lines(*rows)), "--time-unit", "s")
    assert analysis["demands"]["notes"][0].startswith("Compacted 1 of 1 session")
    assert analysis["demands"]["heavy_later_turns"]["requests"] == 2
    assert analysis["shape"]["input_tokens"]["total"] == 250_000


def test_analyze_takes_a_trace_in_which_nothing_fits_the_context(tmp_path):
    assert "1 requests are over" in run("analyze", save(tmp_path, lines(row(0, 500_000))))


def test_only_heavy_first_turns_are_offloaded(analysis):
    rule = analysis["rule"]
    assert rule["offloaded_requests"] == 2
    assert rule["colocated_requests"] == 3
    assert rule["offloaded_single_turn_sessions"] == 1
    assert rule["offloaded_multi_turn_sessions"] == 1
    assert rule["later_turns"] == 1
    assert rule["later_turn_input_tokens"] == 9000
    assert analysis["warnings"] == []


def test_an_offloaded_prompt_is_transferred_whole(analysis):
    rule = analysis["rule"]
    assert rule["transfer_tokens"] == 8000
    assert rule["transfer_share"] == 0.4
    assert rule["transfer_reduction"] == 0.6


@pytest.mark.parametrize(
    ("side", "p50", "p90", "total"),
    [("offloaded_new_tokens", 4000, 4000, 7000), ("colocated_new_tokens", 500, 5000, 5500)],
)
def test_new_tokens_leave_out_cached_prefixes(analysis, side, p50, p90, total):
    tally = analysis["rule"][side]
    assert tally["p50"] == p50
    assert tally["p90"] == p90
    assert tally["total"] == total


def test_the_aggregators_load_is_its_prefill_time_over_the_traces_duration(analysis):
    token_pairs = 4000 * 2000 + 3000 * 2500
    prefill_s = 48e-6 * 7000 + 6e-9 * token_pairs
    assert analysis["rule"]["aggregator_busy"] == pytest.approx(prefill_s / 10)


def test_the_sweep_has_the_chosen_threshold_in_its_place(analysis):
    offloaded = [(entry["heavy_threshold"], entry["offloaded_requests"]) for entry in analysis["sweep"]]
    assert offloaded[:3] == [(2000, 2), (3000, 2), (5000, 0)]


@pytest.mark.parametrize("combined", [1, 1000])
def test_the_ideal_hit_ratio_does_not_depend_on_the_fleet(trace_options, combined):
    assert document("analyze", *trace_options, "--combined", combined)["shape"]["ideal_hit_ratio"] == 0.375


def test_each_home_has_its_own_cache(trace_options):
    analysis = document("analyze", *trace_options, "--combined", 1000)
    assert analysis["rule"]["offloaded_new_tokens"]["total"] == 8000


def test_analyze_warns_when_the_aggregator_cannot_keep_up(trace_options):
    text = run("analyze", *trace_options, "--load", 100)
    assert "One aggregator cannot keep up" in text


def test_analyze_takes_one_request_with_nothing_to_offload(tmp_path):
    rule = document("analyze", save(tmp_path, lines(row(0, 5))))["rule"]
    assert rule["aggregator_busy"] is None
    assert rule["offloaded_new_tokens"]["p50"] is None
