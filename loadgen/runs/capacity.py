"""Finds the highest load at which a deployment meets the bar."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from loadgen.runs.folder import Contender, LoadPoint
from loadgen.runs.score import IdealWorker
from loadgen.runs.simulate import Deployment
from loadgen.runs.trials import Trial, Trials
from loadgen.traces.workload import Source
from router.core.profile import Profile

RESOLUTION = 1.02
"""Loads are tried on a ladder whose rungs are this far apart."""
IDLE_RUNG = -150
"""A twentieth of the first load tried. A fleet that misses the bar there would miss it when idle."""
LONGEST_STRIDE = 32
ENOUGH_REQUESTS = 8_000
SHORTEST_SPAN_S = 300.0


@dataclass
class Ladder:
    """The search for one deployment's capacity."""

    deployment: Deployment
    first_load: float
    first_stride: int = 8
    label: str = ""  # what sets it apart from a plain deployment of its policy
    trials: dict[float, Trial] = field(default_factory=dict)
    capacity: float | None = None
    done: bool = False

    def climb(self, run: Callable[[Deployment, float, bool], Trial]) -> None:
        """Takes ever longer strides until the answer changes, and then bisects."""

        def meets_bar(rung: int) -> bool:
            # The idle fleet's run is finished whatever happens, since it ranks those that miss the bar.
            trial = self.trials[self._load(rung)] = run(self.deployment, self._load(rung), rung > IDLE_RUNG)
            return trial.score.meets_bar and not trial.stopped_early

        low: int | None = None
        high: int | None = None
        rung, stride = 0, self.first_stride
        while high != IDLE_RUNG and (low is None or high is None or high - low > 1):
            low, high = (rung, high) if meets_bar(rung) else (low, rung)
            if low is not None and high is not None:
                rung = (low + high) // 2
            else:
                rung = max(IDLE_RUNG, rung + (stride if high is None else -stride))
                stride = min(2 * stride, LONGEST_STRIDE)
        self.capacity, self.done = None if low is None else self._load(low), True

    @property
    def result(self) -> Trial:
        """At the capacity, or else at the lowest load."""
        return self.trials[self.capacity or min(self.trials)]

    @property
    def contender(self) -> Contender:
        return Contender(
            policy=self.deployment.policy + self.label,
            aggregators=self.deployment.aggregators,
            capacity=self.capacity,
            concurrent_sessions=self.result.sessions_at_once if self.capacity else None,
            score=self.result.score,
            curve=[
                LoadPoint(load, trial.score.on_time_share or 0, trial.score.slowdown, trial.stopped_early)
                for load, trial in sorted(self.trials.items())
            ],
        )

    def _load(self, rung: int) -> float:
        return float(f"{self.first_load * RESOLUTION**rung:.3g}")


def climb_all(ladders: Sequence[Ladder], trials: Trials) -> list[Ladder]:
    """Returns them best first."""
    threads = ThreadPoolExecutor(len(ladders))
    try:
        for search in [threads.submit(ladder.climb, trials.run) for ladder in ladders]:
            search.result()
    finally:
        threads.shutdown(wait=False)  # after an error or Ctrl-C, closing `trials` ends the others
    return sorted(ladders, key=_rank)


def _rank(ladder: Ladder) -> tuple[float, float, float]:
    score = ladder.result.score
    return -(ladder.capacity or 0), -(score.on_time_share or 0), score.slowdown or math.inf


def size_up(source: Source, profile: Profile, workers: int) -> tuple[float, float]:
    """A load to try first, and a span that gives a steady answer there without needless work.

    The load is the one that would keep every worker busy if it served one request at a time.
    """
    span_s = source.default_span_s
    trial_load = min(source.default_load, ENOUGH_REQUESTS / span_s / source.sessions_per_s(1))
    workload, ideal = source.resample(trial_load, 0, span_s), IdealWorker(profile, profile.block_size)
    work_s = sum(
        ideal.serve(workload.block_hashes(session, turn, profile.block_size), turn.input_tokens, turn.output_tokens)[2]
        for session in workload.sessions
        for turn in session.turns
    )
    scale = workers * span_s / work_s
    requests_per_worker = workload.requests * scale / workers
    return trial_load * scale, round(max(SHORTEST_SPAN_S, span_s * min(1, ENOUGH_REQUESTS / 8 / requests_per_worker)))
