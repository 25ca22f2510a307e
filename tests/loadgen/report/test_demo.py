from loadgen.report.demo import conclusion, demo_table
from loadgen.runs.folder import RecordedRun, RunSetup
from loadgen.runs.records import Record
from router.profiles import load_profile


def run_with_waits(policy, waits_s, sent_s=0):
    """Return a run of one session, whose turns waited this long for their first tokens."""
    records = [
        Record(
            session="a",
            turn=turn,
            due_s=0,
            sent_s=sent_s,
            first_token_s=wait_s,
            end_s=wait_s + 1,
            longest_stall_s=turn / 4,
            input_tokens=1000,
            output_tokens=100,
            ideal_prefill_s=1,
            ideal_latency_s=2,
        )
        for turn, wait_s in enumerate(waits_s)
    ]
    return RecordedRun(
        RunSetup(name=policy, source="simulated fleet", trace="agentic", profile=load_profile()), records
    )


def test_the_table_keeps_first_turns_apart_from_follow_ups():
    table = demo_table([run_with_waits("aggregate", [30, 1, 6, 2])])
    assert table.header == ["", "This router"]
    assert dict(table.rows) == {
        "Follow-ups that waited over 5 s": "1",
        "Longest wait of a follow-up": "6.00 s",
        "Longest pause in mid-reply": "750 ms",
        "Mean wait of a first turn": "30.0 s",
        "Longest wait of a first turn": "30.0 s",
        "Requests on time": "50.0%",
        "Requests refused or unfinished": "0",
    }


def test_the_conclusion_gives_the_figures_even_when_this_router_loses():
    late, _, cost = conclusion([run_with_waits("aggregate", [30, 7, 6]), run_with_waits("cache-aware", [20, 1, 9])])
    assert late == "With this router, 3 of 3 requests were late, against 2 with cache-aware."
    assert "30.0 s, against 20.0 s with cache-aware." in cost


def test_a_machine_that_fell_behind_gets_a_warning_and_no_conclusion():
    lines = conclusion([run_with_waits("aggregate", [3, 2], sent_s=1), run_with_waits("cache-aware", [3, 9])])
    assert lines[0] == "These figures do not give a fair comparison:"
    assert not any("With this router" in line for line in lines)
