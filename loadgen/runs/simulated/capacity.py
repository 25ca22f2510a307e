"""Finds the highest load at which a deployment meets the bar."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from loadgen.runs.results.folder import Contender, GoodputPoint, LoadPoint
from loadgen.runs.results.score import IdealWorker
from loadgen.runs.simulated.deployment import Deployment
from loadgen.runs.simulated.trials import Trial, Trials
from loadgen.traces.trace import Trace
from loadgen.traces.workload import Source
from router.core.cost.profile import Profile

RESOLUTION = 1.02
"""Loads are tried on a ladder whose rungs are this far apart."""
IDLE_RUNG = -150
"""A twentieth of the first load tried. A fleet that misses the bar there would miss it when idle."""
GOODPUT_AT = (0.5, 1, 1.5, 3)  # times the best capacity
LONGEST_STRIDE = 32
REQUESTS_PER_WORKER = 1_000
LIVES_IN_A_SPAN = 20
"""A span is shortened until each worker gets about that many requests, but lasts for this many mean sessions."""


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
    goodput: list[GoodputPoint] = field(default_factory=list)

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
            concurrent_sessions=self.result.concurrent_sessions if self.capacity else None,
            score=self.result.score,
            curve=[
                LoadPoint(load, trial.score.on_time_share or 0, trial.score.slowdown, trial.stopped_early)
                for load, trial in sorted(self.trials.items())
            ],
            goodput=self.goodput,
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


def measure_goodput(ranked: Sequence[Ladder], trials: Trials) -> None:
    """Of each policy's best layout, at the same loads."""
    best = {ladder.deployment.policy + ladder.label: ladder for ladder in reversed(ranked)}.values()
    loads = [times * capacity for times in GOODPUT_AT if (capacity := ranked[0].capacity)]
    runs = [(ladder, load, trials.goodput(ladder.deployment, load)) for ladder in best for load in loads]
    for ladder, load, rate in runs:
        ladder.goodput.append(GoodputPoint(load, rate.result()))


def _rank(ladder: Ladder) -> tuple[float, float, float]:
    score = ladder.result.score
    return -(ladder.capacity or 0), -(score.on_time_share or 0), score.slowdown or math.inf


def size_up(source: Source, profile: Profile, workers: int) -> tuple[float, float]:
    """A load to try first, and a span that gives a steady answer there without needless work."""
    span_s = source.default_span_s
    load = min(source.default_load, REQUESTS_PER_WORKER / span_s / source.sessions_per_s(1))
    workload, ideal = source.resample(load, 0, span_s), IdealWorker(profile, profile.block_size)
    prefill_s = latency_s = 0.0
    for session in workload.sessions:
        for turn in session.turns:
            blocks = workload.block_hashes(session, turn, profile.block_size)
            served = ideal.serve(blocks, turn.input_tokens, turn.output_tokens)
            prefill_s, latency_s = prefill_s + served.prefill_s, latency_s + served.latency_s
    # A fleet carries about what keeps it busy one request at a time, and more where batching its decoding pays.
    scale = workers * span_s / latency_s * (3 if prefill_s < latency_s / 10 else 1)
    life_s = mean_pauses_s(workload) + latency_s / len(workload.sessions)
    enough_s = span_s * REQUESTS_PER_WORKER * workers / (workload.requests * scale)
    return load * scale, math.ceil(min(span_s, max(enough_s, LIVES_IN_A_SPAN * life_s)))


def mean_pauses_s(workload: Trace) -> float:
    """How long a session would last if its replies took no time."""
    pauses_s = (sum(turn.think_s or 0 for turn in each.turns) or each.turns[-1].offset_s for each in workload.sessions)
    return sum(pauses_s) / len(workload.sessions)
