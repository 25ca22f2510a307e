import pytest

from loadgen.runs.score import LatencyLimits
from loadgen.search.seed_run import SeedRunSpec, run_seed
from loadgen.search.traffic import measure_traffic
from loadgen.simulate.deployment import Deployment
from loadgen.traces.workload import open_source
from router.profiles import load_profile


@pytest.mark.parametrize(
    ("profile_changes", "limits", "cause"),
    [
        ({"kv_tokens": 140_000}, LatencyLimits(ttft_s=1e-9, tpot_s=9), "no longer in"),
        ({}, LatencyLimits(ttft_s=1e9, tpot_s=0.001), "TPOT limit"),
    ],
)
def test_a_hopeless_run_stops_early_and_names_the_cause(profile_changes, limits, cause):
    deployment = Deployment("round-robin", load_profile().model_copy(update=profile_changes))
    traffic = measure_traffic(open_source("agentic"), deployment.profile, 8, limits, seeds=(1,))
    summary = run_seed(SeedRunSpec(deployment, load=0.1, seed=1, span_s=150, may_stop=True), traffic)
    assert summary.stopped_early
    assert cause in max(summary.late_causes, key=summary.late_causes.get)
