"""Rows that repeat or add up other requests are never counted as more traffic."""

import pytest

from router.inputs import InputError
from tests.loadgen.traces.samples import iso_time, lines, table, totals

UUID = "22fdf76a-b81b-4741-88f3-487b421d0163"


def request(sent_s, input_tokens=1000, output_tokens=10, **more):
    return {"timestamp": iso_time(sent_s), "input_tokens": input_tokens, "output_tokens": output_tokens, **more}


@pytest.mark.parametrize("saved_as", [lines, table])
def test_a_table_with_both_a_span_and_its_parent_is_refused(read, saved_as):
    calls = [request(sent_s, span_id=f"call{sent_s}", parent_span_id="agent") for sent_s in (1, 2)]
    assert totals(read(saved_as(*calls))) == (2, 2000, 20)
    with pytest.raises(InputError, match="would count twice"):
        read(saved_as(*calls, request(0, 2000, 20, span_id="agent")))


def test_an_agents_result_for_several_turns_is_refused(read):
    with pytest.raises(InputError, match="num_turns: the row sums several requests"):
        read(lines(request(0, type="result", num_turns=3)))


def test_counts_that_are_called_running_totals_get_no_advice_to_read_them(read):
    usage = {"accumulated_token_usage": {"prompt_tokens": 900, "completion_tokens": 10}}
    with pytest.raises(InputError, match="They are running totals"):
        read(lines({"timestamp": iso_time(0), "llm_metrics": usage}))


def test_counts_that_only_ever_rise_are_doubted(read):
    rising = [request(turn, 1000 * turn, 10 * turn, session_id="a") for turn in range(1, 12)]
    assert "token counts" in read(lines(*rising)).guesses
    assert "token counts" not in read(lines(*rising, request(12, 13_000, 5, session_id="a"))).guesses


def test_the_advice_for_a_list_of_steps_reads_the_steps_and_not_their_total(read):
    steps = [{"metrics": {"prompt_tokens": 900, "completion_tokens": 10}}] * 2
    with pytest.raises(InputError, match=r"jq -c '\.steps\[\]'"):
        read(lines({"name": "a", "steps": steps, "final_metrics": {"total_prompt_tokens": 1800}}))


def test_a_line_that_is_written_again_counts_once(read):
    first = request(0, id=UUID)
    assert read(lines(first, first | {"toolCalls": []}, request(5, id=UUID))).requests == 2
