"""How a run's "on time" relates to the figure in `router status`."""

from loadgen.report.on_time import explain_on_time
from loadgen.runs.folder import RecordedRun
from tests.loadgen.runs.samples import record, setup


def test_the_routers_measure_is_given_beside_the_score():
    records = [
        record(),
        record(end_s=60),  # its later tokens were slow
        record(input_tokens=60_000, cached_tokens=0, first_token_s=15, end_s=16),  # it missed the cache
        record(input_tokens=60_000, cached_tokens=59_000, first_token_s=15, end_s=16),
        record(first_token_s=None, error="HTTP 429", refused=True),
    ]
    run = RecordedRun(setup(), records)
    assert run.score.on_time_share == 0.2
    assert explain_on_time([run]) == [
        "On time means TTFT ≤ 2 s + 2 × ideal prefill, and TPOT ≤ 30 ms. A failed or refused request is late.",
        "`router status` counts only first tokens, and allows more time for a cache miss or for slower engines. "
        "At the profile's speed, it would show about 75.0%.",
    ]
