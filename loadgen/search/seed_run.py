"""One simulated run of a trial, on one seed, and the summary that a search keeps of it."""

import math
from collections import Counter
from typing import NamedTuple

from loadgen.runs.records import Record
from loadgen.runs.score import MIN_ON_TIME_SHARE, LatencyLimits, Sample, per_second, sample
from loadgen.search.steady_state import steady_workload
from loadgen.search.traffic import SearchTraffic
from loadgen.simulate.deployment import Deployment
from loadgen.simulate.simulation import Simulation
from router.scheduling import Profile


class SeedRunSpec(NamedTuple):
    """What sets one run apart from the others of its search."""

    deployment: Deployment
    load: float
    seed: int
    span_s: float
    may_stop: bool = False  # early, once its trial can no longer meet the SLO


class RunSummary(NamedTuple):
    """What a search keeps of one run."""

    sample: Sample
    stopped_early: bool
    late_causes: dict[str, int]  # the number of late requests for each cause


def run_seed(spec: SeedRunSpec, traffic: SearchTraffic) -> RunSummary:
    """Simulate one run at a steady load, and return its summary."""
    limits = traffic.limits
    workload = steady_workload(traffic, spec.deployment, spec.load, spec.seed, spec.span_s)
    # Once this run has as many late requests as all the seeds together may have, the others cannot save the trial.
    max_late = (1 - MIN_ON_TIME_SHARE) * len(traffic.seeds) * workload.scored_requests if spec.may_stop else math.inf

    records: list[Record] = []
    late_causes: Counter[str] = Counter()
    for record in Simulation(workload.trace, spec.deployment, ideal=traffic.ideal).records():
        if record.due_s < workload.warm_up_s:
            continue
        records.append(record)
        if not limits.on_time(record):
            late_causes[_why_late(record, limits, spec.deployment.profile)] += 1
            if late_causes.total() > max_late:
                break
    return RunSummary(sample(records, limits), len(records) < workload.scored_requests, dict(late_causes))


def run_for_goodput(spec: SeedRunSpec, traffic: SearchTraffic) -> float:
    """Return the requests on time in a second. The fleet starts empty, so that admission sees every session begin."""
    workload = traffic.source.resample(spec.load, spec.seed, spec.span_s)
    records = Simulation(workload, spec.deployment, ideal=traffic.ideal).records(until_s=spec.span_s)
    return per_second(filter(traffic.limits.on_time, records), spec.span_s)


def _why_late(record: Record, limits: LatencyLimits, profile: Profile) -> str:
    """Return why a request was late, in words that complete "40% of requests ..."."""
    if record.refused:
        return "were refused, or came after a refusal in their session"
    if record.error is not None:
        return f"failed ({record.error})"
    allowed_ttft_s = limits.allowed_ttft_s(record.ideal_prefill_s)
    if (record.ttft_s or 0) <= allowed_ttft_s:
        return "were decoded more slowly than the TPOT limit allows"
    cached_tokens = record.cached_tokens or 0
    if profile.prefill_s(record.input_tokens - cached_tokens, cached_tokens) > allowed_ttft_s:
        return (
            "reuse a prompt that was no longer in their worker's KV memory: the trace reuses more than the fleet holds"
        )
    return "waited for longer than the TTFT limit allows"
