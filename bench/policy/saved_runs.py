"""The seeds and spans of one use of the benchmark, and its runs, which are saved as they end.

OUT/rules/RUN.msgpack   the plain rules' runs, each named by a hash of its spec
OUT/ours/RUN.msgpack    the default policy's
OUT/*/code              a hash of the code that made them
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from bench.policy.fleets import Scenario
from bench.policy.runs import OverloadCounts, RunSpec, SteadyRun, run_overloaded, run_to_the_end
from bench.policy.traffic import TRAFFIC
from loadgen.search.checkpoint import digest, load_from_checkpoint, save_to_checkpoint
from loadgen.simulate.deployment import Deployment
from router.scheduling import DEFAULT_POLICY

PUBLISHED_SEEDS = (1, 2, 3)
ROOT = Path(__file__).parents[2]
# The files that a run's result depends on.
# The plain rules use the scheduler too, but none of OUR_CODE except plain.py.
SHARED_CODE = (
    "bench/workloads.py",
    "bench/policy/runs.py",
    "bench/policy/traffic.py",
    "loadgen/fleet/**/*.py",
    "loadgen/runs/**/*.py",
    "loadgen/simulate/**/*.py",
    "loadgen/traces/**/*.py",
    "router/**/*.py",
)
OUR_CODE = ("router/scheduling/admission/*.py", "router/scheduling/policies/*.py", "router/scheduling/tuning.py")
PLAIN_POLICIES = "router/scheduling/policies/plain.py"

Result = TypeVar("Result", SteadyRun, OverloadCounts)


@dataclass(frozen=True)
class Bench:
    """Runs a deployment on a workload, or loads that run if it is saved."""

    traces: Path
    out: Path
    seeds: tuple[int, ...] = PUBLISHED_SEEDS
    span_share: float = 1  # of each workload's span

    def run(
        self, scenario: Scenario, deployment: Deployment, load: float, seed: int, may_stop: bool = False
    ) -> SteadyRun:
        """Return a run at a steady load."""
        spec = RunSpec(scenario.workload, deployment, load, seed, self._span_s(scenario), may_stop)
        return self._load_or_simulate(spec, SteadyRun, run_to_the_end)

    def overload(
        self, scenario: Scenario, deployment: Deployment, load: float, seed: int, keys: int = 1, crowd: int = 0
    ) -> OverloadCounts:
        """Return the counts of a run past capacity."""
        spec = RunSpec(scenario.workload, deployment, load, seed, self._span_s(scenario), keys=keys, crowd=crowd)
        return self._load_or_simulate(spec, OverloadCounts, run_overloaded)

    def discard_stale_runs(self, keep_baselines: bool = False) -> None:
        """Delete the saved runs that a change to the code may have made untrue."""
        all_files = _files(SHARED_CODE)
        _discard_if_changed(self.out / "ours", all_files)
        if not keep_baselines:
            only_ours = _files(OUR_CODE) - {ROOT / PLAIN_POLICIES}
            _discard_if_changed(self.out / "rules", all_files - only_ours)

    def _span_s(self, scenario: Scenario) -> float:
        return TRAFFIC[scenario.workload].span_s * self.span_share

    def _load_or_simulate(
        self, spec: RunSpec, kind: type[Result], simulate: Callable[[RunSpec, Path], Result]
    ) -> Result:
        folder = "ours" if spec.deployment.policy == DEFAULT_POLICY else "rules"
        path = self.out / folder / f"{digest(kind.__name__, spec)}.msgpack"
        result = load_from_checkpoint(path, kind)
        if result is None:
            result = simulate(spec, self.traces)
            save_to_checkpoint(path, result)
        return result


def _files(patterns: tuple[str, ...]) -> set[Path]:
    return {file for pattern in patterns for file in ROOT.glob(pattern)}


def _discard_if_changed(folder: Path, code: set[Path]) -> None:
    stamp = folder / "code"
    current = digest([file.read_bytes() for file in sorted(code)])
    if stamp.exists() and stamp.read_text() == current:
        return
    for run in folder.glob("*.msgpack"):
        run.unlink()
    folder.mkdir(parents=True, exist_ok=True)
    stamp.write_text(current)
