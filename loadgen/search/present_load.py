"""Works out how many workers the user's present load needs, and how far that load can grow."""

import math
from bisect import bisect_right
from dataclasses import replace
from typing import NamedTuple

from loadgen.formatting import counted, rounded
from loadgen.runs.capacity_results import FleetSize
from loadgen.search.sweep import LoadSweep
from loadgen.search.traffic import SearchTraffic
from loadgen.search.trials import TrialRunner
from loadgen.simulate.deployment import Deployment, WorkerVariant
from loadgen.traces.workload import TraceSource
from router.profiles import DEFAULT_PROFILE

UNMEASURED_SLOWDOWN = 1.2
"""How much slower than an unmeasured profile a fleet may be, and still carry the load that it is said to need."""

_HOUR_S = 3600.0
_IDLE_SHARE = 0.01  # of one worker's capacity. A lighter load is tried at this, to keep a run's times in bounds
_GROWTH_SHARE = 1 / 8  # by which a fleet that missed the SLO is enlarged for its next trial


class PresentLoad(NamedTuple):
    """The load to size a fleet for."""

    load: float
    name: str  # as the subject of a sentence


class Fit(NamedTuple):
    """What the user's load needs of the recommended deployment."""

    size: FleetSize
    slowdown: float  # of the workers on which it was tried
    is_shown: bool  # whether `size.workers` such workers were seen to meet the SLO


def present_load(traffic: SearchTraffic, load: float | None, agents: int | None) -> PresentLoad | None:
    """Return the load that the user gave, or else that of the trace's busiest hour. Without a clock, return None."""
    source = traffic.source
    if agents is not None:
        return PresentLoad(agents / traffic.agents, f"Your load of {counted(agents, 'agent(s)')}")
    if load is not None:
        name = f"Your load of {rounded(load)} {source.load_unit}"
    elif source.has_clock:
        # If the conversations all start early, as in a batch of rollouts, their rate of starts did not last. Kept up,
        # it would mean more agents at once than the trace has in all.
        all_at_once = len(source.trace.conversations()) / traffic.agents
        load = min(max(1, _busiest_hour_load(source)), all_at_once)
        name = "Your trace's busiest hour" if load > 1 else "Your trace's load"
    else:
        return None
    return PresentLoad(load, f"{name} ({rounded(load * traffic.agents, digits=2)} agents at once)")


def fit_load(choice: LoadSweep, load: float, runner: TrialRunner) -> Fit | None:
    """Return the smallest fleet like the chosen one that carries the load, or None if the choice has no capacity.

    A larger fleet is only scaled in proportion. A smaller one carries less for each worker, so it is simulated too.
    """
    capacity = choice.capacity
    if not capacity:
        return None
    searched = choice.deployment
    is_measured = not searched.profile.estimated and searched.profile.name != DEFAULT_PROFILE
    slowdown = 1 if is_measured else UNMEASURED_SLOWDOWN
    tried_load = max(load, _IDLE_SHARE * capacity / searched.workers)
    span_s = runner.traffic.span_at(capacity) * capacity / tried_load  # as many requests as at the capacity

    def carries(workers: int) -> bool:
        if is_measured and workers == searched.workers:
            return True
        return runner.run(_scaled(searched, workers, slowdown), tried_load, span_s=span_s).passed

    workers = math.ceil(searched.workers * slowdown * load / capacity)
    is_shown = False
    if load <= capacity:
        workers = min(workers, searched.workers)
        is_shown = carries(workers)
        while not is_shown and workers < searched.workers:
            workers = min(searched.workers, workers + math.ceil(workers * _GROWTH_SHARE))
            is_shown = carries(workers)
    gpus = choice.tp * workers if choice.tp else None
    return Fit(FleetSize(load=load, headroom=capacity / load - 1, workers=workers, gpus=gpus), slowdown, is_shown)


def _scaled(deployment: Deployment, workers: int, slowdown: float) -> Deployment:
    """Return the deployment with another number of workers, and with aggregators and a pool in proportion."""
    return replace(
        deployment,
        workers=workers,
        mixed=(WorkerVariant(slowdown=slowdown),) * workers,
        aggregators=deployment.aggregators * workers // deployment.workers,
        pool_tokens=deployment.pool_tokens * workers // deployment.workers,
    )


def _busiest_hour_load(source: TraceSource) -> float:
    """Return the busiest hour's requests as a multiple of a mean hour's, or 1 for a log of under two hours.

    The mean alone says little about a log that includes nights.
    """
    times_s = [time_s for time_s, _, _ in source.trace.requests_in_order()]
    if times_s[-1] - times_s[0] < 2 * _HOUR_S:
        return 1
    busiest_requests = max(bisect_right(times_s, time_s + _HOUR_S) - index for index, time_s in enumerate(times_s))
    sessions_per_hour = _HOUR_S * source.sessions_per_s(1)
    mean_requests = sessions_per_hour * len(times_s) / len(source.trace.conversations())
    return busiest_requests / mean_requests
