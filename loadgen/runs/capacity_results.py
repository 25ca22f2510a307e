"""The parts of a capacity search's result. Their field names are those of capacity.json."""

import msgspec

from loadgen.formatting import counted
from loadgen.runs.score import Score


class LoadPoint(msgspec.Struct):
    """How a deployment did at one load."""

    load: float
    on_time_share: float
    slowdown: float | None = None
    stopped_early: bool = False  # the run could no longer meet the SLO, so the share covers only its first requests


class GoodputPoint(msgspec.Struct):
    """The requests on time in a second, at one load."""

    load: float
    on_time_per_s: float


class DeploymentResult(msgspec.Struct, kw_only=True):
    """What the search found for one policy on one layout of workers."""

    policy: str  # with its use of host memory, as in "aggregate + KV pool"
    aggregators: int
    capacity: float | None  # None if it missed the SLO at every load tried
    concurrent_sessions: float | None  # at that load: the agents that work at once or, in version 1, the open sessions
    score: Score | None  # at its capacity, or else at the lowest load tried
    curve: list[LoadPoint]
    goodput: list[GoodputPoint] = []  # up to well past the capacity, for the deployments that the verdict compares
    approximate: bool = False  # only in version 1: the capacity is an estimate, and the figures are of a nearby load
    tp: int | None = None  # GPUs for each worker, if several sizes were compared

    @property
    def name(self) -> str:
        parts = [self.policy]
        if self.aggregators:
            parts.append(counted(self.aggregators, "aggregator(s)"))
        if self.tp:
            parts.append(f"TP {self.tp}")
        return ", ".join(parts)


class FleetSize(msgspec.Struct, kw_only=True):
    """How much of the recommended deployment the user's present load needs."""

    load: float
    headroom: float  # the share by which the load can grow on the fleet that was searched; negative if it does not fit
    workers: int  # the fewest that carry the load
    gpus: int | None  # None if the profile does not say how many GPUs a worker has
