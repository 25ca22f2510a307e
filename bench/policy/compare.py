"""Finds the best plain rules at a load, and the highest load that a policy or the best rule carries."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bench.policy.fleets import Scenario
from bench.policy.runs import SteadyRun
from bench.policy.saved_runs import Bench
from bench.policy.traffic import TRAFFIC
from loadgen.runs.score import MAX_SLOWDOWN, MIN_ON_TIME_SHARE, Score, percentiles, score
from loadgen.search.sweep import RESOLUTION, LoadSweep
from loadgen.search.trials import Trial
from loadgen.simulate.deployment import Deployment

# A rule gets no further seed once it trails the best by both of these factors, on the same requests.
BEATEN_LATENCY = 1.03
BEATEN_LATENESS = 1.2  # in the share of requests that are late


@dataclass(frozen=True)
class PooledRuns:
    """One policy's runs at one load, pooled request by request."""

    scenario: Scenario
    runs: list[SteadyRun]

    @cached_property
    def score(self) -> Score:
        return score(*(run.sample for run in self.runs))

    @property
    def stopped(self) -> bool:
        return any(run.stopped for run in self.runs)

    @property
    def on_time(self) -> float:
        return self.score.on_time_share or 0.0

    @property
    def latency_s(self) -> float:
        """The mean latency of the requests that were served or, for a batch, the time to its last reply."""
        if TRAFFIC[self.scenario.workload].is_batch:
            return sum(run.last_reply_s for run in self.runs) / len(self.runs)
        return self.score.latency_s.mean if self.score.latency_s else math.inf

    @property
    def refused(self) -> float:
        """The share of requests that were refused at least once."""
        return sum(run.ever_refused for run in self.runs) / self.score.requests

    @property
    def stall_p99_s(self) -> float | None:
        stalls_s = np.concatenate([run.stalls_s for run in self.runs])
        return percentiles(stalls_s)[-1] if len(stalls_s) else None

    @property
    def slo_ratio(self) -> float:
        """How much of the allowed lateness or of the allowed slowdown these runs use, whichever is more."""
        lateness_share = (1 - self.on_time) / (1 - MIN_ON_TIME_SHARE)
        slowdown_share = (self.score.slowdown or math.inf) / MAX_SLOWDOWN
        return max(lateness_share, slowdown_share)

    @property
    def carried(self) -> bool:
        """Whether the fleet carried this load, by the standard of its workload."""
        traffic = TRAFFIC[self.scenario.workload]
        if self.stopped:
            return False
        if traffic.is_batch:
            return not self.score.failed
        return self.score.meets_slo if traffic.limits_slowdown else self.on_time >= MIN_ON_TIME_SHARE


def measure(
    bench: Bench, scenario: Scenario, deployment: Deployment, load: float, may_stop: bool = False
) -> PooledRuns:
    """Run every seed, or with `may_stop` only until one is hopeless."""
    runs = []
    for seed in bench.seeds:
        runs.append(bench.run(scenario, deployment, load, seed, may_stop))
        if runs[-1].stopped:
            break
    return PooledRuns(scenario, runs)


def race(bench: Bench, scenario: Scenario, load: float) -> dict[str, PooledRuns]:
    """Run the rules a seed at a time, and return those that were never beaten."""
    is_batch = TRAFFIC[scenario.workload].is_batch
    rules = scenario.rules()
    survivors = {name: PooledRuns(scenario, []) for name in rules}
    for seed in bench.seeds:
        finishers = {}
        for name, so_far in survivors.items():
            run = bench.run(scenario, rules[name], load, seed, may_stop=not is_batch)
            if not run.stopped:
                finishers[name] = PooledRuns(scenario, [*so_far.runs, run])
        survivors = {
            name: outcome
            for name, outcome in finishers.items()
            if not _is_beaten(outcome, list(finishers.values()), is_batch)
        }
    return survivors


def _is_beaten(outcome: PooledRuns, survivors: list[PooledRuns], is_batch: bool) -> bool:
    """Return whether a rule is clearly slower than the quickest, and clearly later than the most punctual."""
    slower = outcome.latency_s > BEATEN_LATENCY * min(other.latency_s for other in survivors)
    later = 1 - outcome.on_time >= BEATEN_LATENESS * min(1 - other.on_time for other in survivors)
    return slower and (later or is_batch)


def capacity(bench: Bench, scenario: Scenario, deployment: Deployment, first_load: float) -> float | None:
    """Return a load that meets the SLO while the next, 2% higher, does not. Return None if no load meets it.

    Every search uses the same grid of loads, so searches that start apart still share their saved runs.
    """

    def trial(deployment: Deployment, load: float, _: bool) -> Trial:
        outcome = measure(bench, scenario, deployment, load, may_stop=True)
        return Trial(outcome.score, stopped_early=outcome.stopped, late_causes=Counter())

    sweep = LoadSweep(deployment, RESOLUTION ** _sweep_step(first_load), first_stride=1)
    sweep.bisect(trial)
    return sweep.capacity


def best_capacity(
    bench: Bench, scenario: Scenario, survivors: dict[str, PooledRuns], first_load: float
) -> tuple[str, float]:
    """Return the rule with the highest capacity, and that capacity, given the result of a race near it.

    The rule that was furthest inside the SLO is searched first. Every other rule is then tried 2% above the best
    capacity so far, and searched if it meets the SLO there. That includes the rules that were beaten in the race,
    since some of them lose less as the load grows.
    """
    rules = scenario.rules()
    leader = min(survivors, key=lambda name: survivors[name].slo_ratio)
    challengers = [name for name in rules if name != leader]
    best_load = capacity(bench, scenario, rules[leader], first_load) or 0.0
    for name in challengers:
        next_load = float(f"{RESOLUTION ** (_sweep_step(best_load or first_load) + 1):.3g}")
        if measure(bench, scenario, rules[name], next_load, may_stop=True).carried:
            leader = name
            best_load = capacity(bench, scenario, rules[name], next_load) or next_load
    return leader, best_load


def _sweep_step(load: float) -> int:
    """Return the number of the load on the grid that is nearest to this one."""
    return round(math.log(load, RESOLUTION))
