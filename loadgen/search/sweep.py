"""A load sweep: the trials of one deployment at several loads, and the capacity that they show."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

from loadgen.runs.capacity_results import DeploymentResult, GoodputPoint, LoadPoint
from loadgen.search.traffic import SearchTraffic
from loadgen.search.trials import Trial
from loadgen.simulate.deployment import Deployment

RESOLUTION = 1.02
"""The ratio between the loads of two neighbouring steps. Step 0 is a sweep's first load."""
IDLE_STEP = -150
"""The lowest step, a twentieth of the first load. A fleet that misses the SLO there would miss it when idle."""
MAX_STRIDE = 32
"""The most steps between one trial and the next."""

TrialsByStep = dict[int, Trial]
RunTrial = Callable[[Deployment, float, bool], Trial]
"""Runs a deployment at a load. The flag says whether it may stop early, once it can no longer meet the SLO."""


class HostMemoryUse(Enum):
    """How a deployment uses host memory, simplest first. Each value is the suffix to the policy's name in results."""

    UNUSED = ""
    PRIVATE = " + host KV"
    POOLED = " + KV pool"
    FAST_POOL = " + fast KV pool"  # at a speed that nobody has measured, so it is never recommended


@dataclass(eq=False)
class LoadSweep:
    """The search for one deployment's capacity, which is the highest load at which it meets the SLO."""

    deployment: Deployment
    first_load: float
    first_stride: int = 8  # of a bisection
    host_memory: HostMemoryUse = HostMemoryUse.UNUSED
    tp: int | None = None  # GPUs for each worker, if that is known

    trials: TrialsByStep = field(default_factory=dict)
    capacity_step: int | None = None  # the highest that met the SLO, or None if none has
    confirmed: bool = False  # whether the search for its capacity has ended
    goodput: dict[float, float] = field(default_factory=dict)  # by load

    @property
    def policy(self) -> str:
        return self.deployment.policy

    @property
    def aggregators(self) -> int:
        return self.deployment.aggregators

    @property
    def capacity(self) -> float | None:
        return None if self.capacity_step is None else self.load_at(self.capacity_step)

    def load_at(self, step: int) -> float:
        """Return a step's load, to three significant digits."""
        return float(f"{self.first_load * RESOLUTION**step:.3g}")

    def run_step(self, run: RunTrial, step: int) -> Trial:
        """Run a trial at a step, keep it, and return it."""
        # The trial at the lowest step always runs to its end, since it says why a deployment misses the SLO.
        may_stop = step > IDLE_STEP
        trial = run(self.deployment, self.load_at(step), may_stop)
        self.trials[step] = trial
        if trial.passed and (self.capacity_step is None or step > self.capacity_step):
            self.capacity_step = step
        return trial

    def bisect(self, run: RunTrial) -> None:
        """Find the capacity: take doubling strides until one load passes and another fails, and then bisect."""
        passed: int | None = None  # the highest step that met the SLO
        failed: int | None = None  # the lowest step that missed it
        step = 0
        stride = self.first_stride
        while failed != IDLE_STEP:
            if self.run_step(run, step).passed:
                passed = step
            else:
                failed = step

            if failed is None:
                step += stride
            elif passed is None:
                step = max(IDLE_STEP, step - stride)
            elif failed - passed > 1:
                step = (passed + failed) // 2
            else:
                break
            stride = min(2 * stride, MAX_STRIDE)
        self.confirmed = True

    def trial_at_capacity(self) -> Trial:
        """Return the trial at the capacity or, if there is none, at the lowest load that was tried."""
        return self.trials[min(self.trials) if self.capacity_step is None else self.capacity_step]

    def to_result(self, traffic: SearchTraffic, with_tp: bool) -> DeploymentResult:
        """Return what is stored and reported of this sweep."""
        curve = [
            LoadPoint(
                load=self.load_at(step),
                on_time_share=trial.score.on_time_share or 0,
                slowdown=trial.score.slowdown,
                stopped_early=trial.stopped_early,
            )
            for step, trial in sorted(self.trials.items())
        ]
        return DeploymentResult(
            policy=self.policy + self.host_memory.value,
            aggregators=self.aggregators,
            capacity=self.capacity,
            concurrent_sessions=traffic.agents_at(self.capacity) if self.capacity else None,
            score=self.trial_at_capacity().score,
            curve=curve,
            goodput=[GoodputPoint(load, rate) for load, rate in sorted(self.goodput.items())],
            tp=self.tp if with_tp else None,
        )
