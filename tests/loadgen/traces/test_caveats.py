"""What a verdict admits about its trace."""

import pytest

from loadgen.traces.workload import Cuts, open_source
from tests.loadgen.traces.samples import HEADER, lines, row, save


@pytest.fixture
def path(tmp_path):
    """Return a trace of 200 sessions over 2,000 s. Each has a turn of 512 tokens, and one of 1,024 a second later."""
    rows = []
    for session in range(200):
        rows.append(row(10 * session + 1, 512, [session], session_id=session))
        rows.append(row(10 * session + 2, 1024, [session, 0], session_id=session))
    return str(save(tmp_path, lines(HEADER, *rows)))


@pytest.mark.parametrize(
    ("cuts", "expected"),
    [
        (Cuts(), []),
        (Cuts(sessions=160), []),
        (Cuts(max_output=5), ["cuts took 50% of the output tokens"]),
        (Cuts(max_think_s=0.25), ["cuts took 75% of the pauses"]),
    ],
)
def test_only_a_large_cut_is_admitted(path, cuts, expected):
    assert open_source(path, cuts).caveats() == expected


def test_what_cannot_be_compacted_adds_to_the_cuts(path):
    source = open_source(path, Cuts(sessions=160)).within_context(600)
    assert source.caveats()[0].startswith("cuts took 60% of the requests, 73% of the input tokens")


def test_the_span_adds_to_the_cuts_and_can_make_a_trace_short(path):
    source = open_source(path, Cuts(sessions=160))
    short, cut = source.caveats(source.workload(span_s=200))
    assert short == "the trace is short (20 sessions, 191 s)"
    assert cut.startswith("cuts took 90% of the requests")


def test_the_built_in_workload_is_judged_by_what_was_drawn():
    source = open_source("agentic").within_context(131_072)
    assert source.caveats() == []
    assert source.caveats(source.workload(span_s=20))[0].startswith("the trace is short")
    assert open_source("agentic", Cuts(max_turns=1)).caveats()[0].startswith("cuts took")
