"""Chooses which deployments get a search for their capacity, and which one to recommend.

Most only need to be shown to be no better. One trial does that, at the lowest load that the best so far has missed.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from loadgen.search.candidates import Candidates, is_servable
from loadgen.search.estimation import GRID_STEPS, find_capacity
from loadgen.search.present_load import Fit, fit_load
from loadgen.search.sweep import IDLE_STEP, HostMemoryUse, LoadSweep
from loadgen.search.trials import TrialRunner

_USUAL_LAG_STEPS = 12  # how far below the best layout's capacity the other searches start
_GOODPUT_AT = (0.5, 1, 3)  # multiples of the recommended capacity
_CONVERSATIONS_PER_GOODPUT_RUN = 4  # a fleet that starts empty is full only after several, one after another
_TYPICAL_TRIALS = 4  # to find one capacity
_TYPICAL_FULL_TRIALS = 7


@dataclass(kw_only=True)
class Findings:
    """What a finished search found. Each of these sweeps has a capacity that was measured in the same way."""

    choice: LoadSweep  # the deployment to recommend
    main: LoadSweep  # the main policy with the choice's memory. It is the choice, unless a plain rule did better
    with_host_memory: LoadSweep | None  # the main policy's best layout, if the node has host memory
    gpu_only: LoadSweep  # the same without host memory
    best_rule: LoadSweep | None  # the best other policy, with the same memory as `main`
    fast_pool: LoadSweep | None  # only if that would carry more than `main`
    fit: Fit | None = None


@dataclass
class Comparison:
    """One capacity search. With `full`, every deployment's capacity is found, to half the usual distance."""

    candidates: Candidates
    layouts: list[LoadSweep]  # the candidates' own
    runner: TrialRunner
    full: bool = False
    sweeps: list[LoadSweep] = field(default_factory=list, init=False)  # all that it has taken up so far

    def run(self, present_load: float | None = None) -> Findings:
        """Find the best layout, then what it carries without host memory, then what other policies carry on it."""
        layout = self._best_of(self._add(*self.layouts), first_step=0)
        has_host_memory = layout.host_memory is not HostMemoryUse.UNUSED
        gpu_only = layout
        if has_host_memory:
            gpu_only = self._best_of(self._add(self.candidates.without_host_memory(layout)), _below(layout))
        main = gpu_only if beats(gpu_only, layout) else layout

        rules = self._add(*self.candidates.other_policies(main))
        best_rule = self._best_of(rules, _below(main)) if rules else None
        has_better_rule = best_rule and beats(best_rule, main)
        findings = Findings(
            choice=self._best_servable(main, rules) if has_better_rule else main,
            main=main,
            with_host_memory=layout if has_host_memory else None,
            gpu_only=gpu_only,
            best_rule=best_rule,
            fast_pool=self._fast_pool_if_better(main),
        )

        if present_load and is_servable(findings.choice.policy):
            findings.fit = fit_load(findings.choice, present_load, self.runner)
        self._measure_goodput([main, best_rule] if best_rule else [main], findings.choice.capacity)
        return findings

    def ranked(self) -> list[LoadSweep]:
        """Return the sweeps that have a capacity or are known to have none, best first."""
        known = [sweep for sweep in self.sweeps if sweep.confirmed]
        return sorted(known, key=lambda sweep: (-_step(sweep), -(sweep.trial_at_capacity().score.on_time_share or 0)))

    @property
    def trials_done(self) -> int:
        return sum(len(sweep.trials) for sweep in self.sweeps)

    @property
    def trials_expected(self) -> int:
        """About how many trials the whole search takes, for an estimate of the time left."""
        deployments = len(self.layouts) + len(self.candidates.other_policies(self.layouts[0])) + 1
        if self.full:
            return deployments * _TYPICAL_FULL_TRIALS
        # A layout, GPU memory only and a rule are searched. The fleet's size and goodput cost about one more search.
        return deployments + 4 * _TYPICAL_TRIALS

    def _add(self, *sweeps: LoadSweep) -> list[LoadSweep]:
        self.sweeps += sweeps
        return list(sweeps)

    def _best_of(self, sweeps: Sequence[LoadSweep], first_step: int) -> LoadSweep:
        """Return the sweep with the highest capacity, or the earliest of those that tie."""
        leader, *challengers = sweeps
        if self.full:
            _in_parallel([partial(sweep.bisect, self.runner.run) for sweep in sweeps])
            best = max(sweeps, key=_step)
            return next(sweep for sweep in sweeps if not beats(best, sweep))

        find_capacity(leader, self.runner.run, first_step)
        while challengers := self._those_that_beat(leader, challengers):
            leader = max(challengers, key=lambda sweep: sweep.trial_at_capacity().score.on_time_share or 0)
            challengers.remove(leader)
            find_capacity(leader, self.runner.run, first_step)
        return leader

    def _best_servable(self, main: LoadSweep, rules: list[LoadSweep]) -> LoadSweep:
        """Return the best that `router serve` offers. It may have had no search yet, if another router's rule led."""
        servable = [rule for rule in rules if is_servable(rule.policy)]
        unsearched = [rule for rule in servable if not rule.confirmed]
        for rule in self._those_that_beat(main, unsearched):
            find_capacity(rule, self.runner.run, first_step=0)
        return max((rule for rule in servable if rule.confirmed and beats(rule, main)), key=_step, default=main)

    def _those_that_beat(self, leader: LoadSweep, challengers: list[LoadSweep]) -> list[LoadSweep]:
        """Try the challengers just above the leader's capacity, and return those that meet the SLO there."""
        step = IDLE_STEP if leader.capacity_step is None else leader.capacity_step + GRID_STEPS
        _in_parallel([partial(sweep.run_step, self.runner.run, step) for sweep in challengers])
        return [sweep for sweep in challengers if sweep.trials[step].passed]

    def _fast_pool_if_better(self, main: LoadSweep) -> LoadSweep | None:
        pool = self.candidates.with_fast_pool(main)
        if not pool or not self._those_that_beat(main, self._add(pool)):
            return None
        return self._best_of([pool], first_step=0)

    def _measure_goodput(self, sweeps: list[LoadSweep], capacity: float | None) -> None:
        """Measure goodput up to well past the capacity, unless conversations are too long for a run to fill a fleet."""
        traffic = self.runner.traffic
        if not capacity:
            return
        loads = [multiple * capacity for multiple in _GOODPUT_AT]
        if traffic.span_at(loads[-1]) < _CONVERSATIONS_PER_GOODPUT_RUN * traffic.conversation_s:
            return

        def measure(sweep: LoadSweep, load: float) -> None:
            sweep.goodput[load] = self.runner.goodput(sweep.deployment, load)

        _in_parallel([partial(measure, sweep, load) for sweep in sweeps for load in loads])


def beats(sweep: LoadSweep, other: LoadSweep) -> bool:
    """Return whether a sweep's capacity is higher than another's by at least the distance between two trials."""
    return _step(sweep) >= _step(other) + GRID_STEPS


def _step(sweep: LoadSweep) -> int:
    """Return the step of a sweep's capacity for comparisons, in which no capacity is the lowest."""
    return IDLE_STEP - GRID_STEPS if sweep.capacity_step is None else sweep.capacity_step


def _below(sweep: LoadSweep) -> int:
    return _step(sweep) - _USUAL_LAG_STEPS


def _in_parallel(tasks: Sequence[Callable[[], object]]) -> None:
    """Do each task in a thread of its own. The threads only wait for the runner's processes."""
    threads = ThreadPoolExecutor(len(tasks) or 1)
    try:
        futures = [threads.submit(task) for task in tasks]
        for future in futures:
            future.result()
    finally:
        threads.shutdown(wait=False)  # after an error or Ctrl-C, closing the runner ends the other threads
