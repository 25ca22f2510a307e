"""Made-up trials, for testing a search on deployments whose capacities are known."""

from collections import Counter

from loadgen.runs.score import LatencyLimits, Score
from loadgen.search.candidates import Candidates
from loadgen.search.comparison import Comparison
from loadgen.search.traffic import SearchTraffic
from loadgen.search.trials import Trial
from loadgen.simulate.hardware import GpuSplit
from loadgen.traces.workload import open_source
from router.profiles import load_profile
from router.scheduling import SchedulerSettings

PROFILE = load_profile()
TRAFFIC = SearchTraffic(
    source=open_source("agentic"),
    ideal=PROFILE,
    limits=LatencyLimits(),
    seeds=(1, 2, 3),
    given_span_s=None,
    run_requests=4000,
    first_load=1,
    reply_s=4,
    conversation_s=40,
    requests_per_s=4,
    agents=100,
)


class MadeUpRunner:
    """Stands in for `TrialRunner`. The share of late requests is a power of the load, and is 10% at the capacity."""

    traffic = TRAFFIC

    def __init__(self, capacity_of, power=4):
        self.trials = 0
        self._capacity_of = capacity_of
        self._power = power

    def run(self, deployment, load, may_stop=True, span_s=None):
        self.trials += 1
        capacity = self._capacity_of(deployment)
        late_share = min(0.5, 0.1 * (load / capacity) ** self._power) if capacity else 0.11
        score = Score(
            requests=100,
            failed=0,
            on_time_share=1 - late_share,
            slowdown=1.2,
            ttft_s=None,
            tpot_s=None,
            latency_s=None,
            hit_ratio=None,
            handoffs=0,
        )
        return Trial(score, stopped_early=False, late_causes=Counter(thrashed=50))

    def goodput(self, deployment, load):
        return 1.0


def comparison_of(runner, policies=("aggregate", "sticky", "lmetric"), tp_sizes=(1,), profile=PROFILE, **options):
    """Return a search on eight GPUs, with 50 GB of host memory for each unless `host_gb` says otherwise."""
    host_bytes = options.get("host_gb", 50) * 10**9
    candidates = Candidates(
        splits=[GpuSplit(profile, 8 // tp, tp).with_host_memory(host_bytes) for tp in tp_sizes],
        policies=policies,
        aggregators=options.get("aggregators", ()),
        tries_aggregators=False,
        rdma=options.get("rdma", False),
        settings=SchedulerSettings(),
        first_load=1,
    )
    return Comparison(candidates, candidates.layouts(), runner, options.get("full", False))
