"""What the parts share: the workloads, and results that are kept so that a part can be run again alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from bench.policy.yardsticks import YARDSTICKS, Yardstick
from loadgen.report.text import number
from loadgen.runs.results.folder import Contender
from loadgen.runs.results.score import Limits, Score
from loadgen.runs.simulated.capacity import Ladder
from loadgen.runs.simulated.deployment import Deployment
from loadgen.runs.simulated.trials import Traffic, Trials
from loadgen.traces.workload import Source
from router.console import stderr
from router.profiles import load_profile

PROFILE = load_profile()
SEEDS = (1, 2, 3)


@dataclass
class Bench:
    traces: Path
    workloads: Sequence[str]
    out: Path
    processes: int | None
    resume: bool
    _fresh: set[Path] = field(default_factory=set)

    def source(self, workload: str) -> Source:
        return YARDSTICKS[workload].open(self.traces)

    @property
    def usual_workloads(self) -> list[str]:
        """Whole conversations are slow to simulate, so only the main parts have them."""
        return [name for name in self.workloads if name != "claude-code-whole"]

    @contextmanager
    def on(self, workload: str, span_s: float | None = None, seeds: Sequence[int] = SEEDS) -> Iterator["Runner"]:
        span_s = span_s or YARDSTICKS[workload].span_s
        traffic = Traffic(self.source(workload).workload, span_s, Limits(), seeds)
        with Trials(traffic, self.processes) as trials:
            yield Runner(self, YARDSTICKS[workload], trials, self.out / f"{workload}-{span_s:g}s")

    def has(self, path: Path) -> bool:
        return path in self._fresh or (self.resume and path.exists())

    def keep(self, path: Path, result: object) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(result))
        self._fresh.add(path)


@dataclass
class Runner:
    """Searches and runs on one workload."""

    bench: Bench
    yardstick: Yardstick
    trials: Trials
    folder: Path

    def capacity(
        self, deployment: Deployment, first_load: float, variant: str = "", first_stride: int = 2
    ) -> Contender:
        path = self._path(deployment, variant, "capacity")
        if not self.bench.has(path):
            ladder = Ladder(self.yardstick.fit(deployment), first_load, first_stride=first_stride)
            ladder.climb(self.trials.run)
            self.bench.keep(path, ladder.contender())
            if ladder.capacity:
                self.bench.keep(self._path(deployment, variant, f"at-{ladder.capacity:.3g}"), ladder.result.score)
            stderr.print(f"{self.folder.name} {path.stem}: {ladder.capacity} after {len(ladder.trials)} loads")
        return msgspec.json.decode(path.read_bytes(), type=Contender)

    def score(self, deployment: Deployment, load: float, variant: str = "") -> Score:
        path = self._path(deployment, variant, f"at-{load:.3g}")
        if not self.bench.has(path):
            self.bench.keep(path, self.trials.run(self.yardstick.fit(deployment), load, may_stop=False).score)
        return msgspec.json.decode(path.read_bytes(), type=Score)

    def carries(self, deployment: Deployment, load: float, variant: str = "") -> bool:
        """Quicker than `score`, since a run that cannot meet the bar is stopped."""
        path = self._path(deployment, variant, f"carries-{load:.3g}")
        if not self.bench.has(path):
            trial = self.trials.run(self.yardstick.fit(deployment), load)
            self.bench.keep(path, trial.score.meets_bar and not trial.stopped_early)
        return msgspec.json.decode(path.read_bytes(), type=bool)

    def _path(self, deployment: Deployment, variant: str, what: str) -> Path:
        parts = (deployment.policy, f"{deployment.aggregators}of{deployment.workers}", variant, what)
        return self.folder / f"{'-'.join(filter(None, parts))}.json"


def ratio(value: float | None, base: float | None) -> str:
    return number(value / base if value and base else None, "{:.2f}×")


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, to be pasted into the docs."""
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


def print_columns(title: str, names: Sequence[str], columns: Sequence[dict[str, str]]) -> None:
    print_table(title, ["", *names], [[row, *(column[row] for column in columns)] for row in columns[0]])
