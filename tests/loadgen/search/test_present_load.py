import pytest

from loadgen.runs.score import LatencyLimits
from loadgen.search.advice import describe_fit
from loadgen.search.present_load import fit_load, present_load
from loadgen.search.sweep import LoadSweep
from loadgen.search.traffic import measure_traffic
from loadgen.simulate.deployment import Deployment
from loadgen.traces.workload import open_source
from tests.loadgen.search.made_up import PROFILE, TRAFFIC, MadeUpRunner

MEASURED = PROFILE.model_copy(update={"name": "calibrated"})
FIRST_HOUR_S = list(range(0, 3600, 12))  # 300 requests
TEN_HOURS_S = [*FIRST_HOUR_S, *range(7200, 36_001, 288)]  # 401 requests, so 40 in a mean hour


def fit_in_words(profile, load, tp=1):
    """Eight workers carry a load of 1, and four carry under half of that."""

    def capacity_of(deployment):
        return (deployment.workers / 8) ** 1.2 / deployment.mixed[0].slowdown

    choice = LoadSweep(Deployment("aggregate", profile, workers=8), first_load=1, tp=tp, capacity_step=0)
    return describe_fit("It", fit_load(choice, load, MadeUpRunner(capacity_of)), choice)


@pytest.mark.parametrize(
    ("load", "tp", "words"),
    [
        (0.5, 1, "It fits, with 100% headroom. It needs 5 GPUs."),
        (0.95, None, "It fits, with 5% headroom. It needs 8 workers."),
        (0.2, 1, "It fits, with headroom for 5 times as much. It needs 3 GPUs."),
        (0.001, 2, "It fits, with headroom for 1,000 times as much. It needs 2 GPUs."),
        (2.5, 2, "It does not fit: it is 150% too much. It needs about 40 GPUs."),
    ],
)
def test_the_present_load_gets_the_smallest_fleet_that_carries_it(load, tp, words):
    assert fit_in_words(MEASURED, load, tp) == words


@pytest.mark.parametrize(
    ("load", "words"),
    [
        (0.5, "It fits, with 100% headroom. It needs 6 GPUs, even with GPUs that are 20% slower"),
        (0.95, "It may not fit. It has 5% headroom, but misses the SLO if the GPUs are 20% slower"),
        (2.5, "It does not fit: it is 150% too much. It needs about 24 GPUs, allowing for"),
    ],
)
def test_on_an_unmeasured_profile_a_load_must_fit_on_slower_workers_too(load, words):
    assert fit_in_words(PROFILE, load).startswith(words)


def log_of(folder, times_s):
    path = folder / "log.csv"
    rows = "".join(f"{time_s},1000,10\n" for time_s in times_s)
    path.write_text(f"timestamp,input_tokens,output_tokens\n{rows}")
    return measure_traffic(open_source(str(path), time_unit="s"), PROFILE, 8, LatencyLimits(), seeds=(1,))


def test_a_long_log_is_sized_for_its_busiest_hour(tmp_path):
    assert present_load(log_of(tmp_path, TEN_HOURS_S), load=None, agents=None).load == pytest.approx(300 / 40)


def test_a_short_log_is_sized_for_its_recorded_rate(tmp_path):
    assert present_load(log_of(tmp_path, FIRST_HOUR_S), load=None, agents=None).load == 1


@pytest.mark.parametrize("minutes", [30, 180])
def test_agents_that_all_start_early_are_counted_once(tmp_path, minutes):
    """120 agents start in the first minute, and each then sends a request a minute."""
    path = tmp_path / "log.csv"
    rows = [f"{60 * minute + agent / 2},a{agent},1000,10\n" for minute in range(minutes) for agent in range(120)]
    path.write_text("timestamp,session_id,input_tokens,output_tokens\n" + "".join(rows))
    traffic = measure_traffic(open_source(str(path), time_unit="s"), PROFILE, 8, LatencyLimits(), seeds=(1,))
    assert present_load(traffic, load=None, agents=None).name == "Your trace's load (120 agents at once)"


def test_a_given_load_replaces_the_logs_own(tmp_path):
    assert present_load(log_of(tmp_path, TEN_HOURS_S), load=2, agents=None).load == 2


def test_a_count_of_agents_is_a_load():
    assert present_load(TRAFFIC, load=None, agents=60).load == 0.6


def test_a_trace_with_no_clock_has_no_present_load():
    assert present_load(TRAFFIC, load=None, agents=None) is None
