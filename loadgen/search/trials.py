"""Runs trials in a pool of processes, one for each core. A trial is one deployment at one load, pooled over seeds."""

import gc
import multiprocessing
import os
import pickle
import signal
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from loadgen.processes import end_with_parent
from loadgen.runs.score import Score, score
from loadgen.search.checkpoint import Checkpoint, load_from_checkpoint, save_to_checkpoint
from loadgen.search.seed_run import RunSummary, SeedRunSpec, run_for_goodput, run_seed
from loadgen.search.traffic import SearchTraffic
from loadgen.simulate.deployment import Deployment

T = TypeVar("T")
_Run = Callable[[SeedRunSpec, SearchTraffic], T]


class Trial(NamedTuple):
    """The result of one deployment at one load."""

    score: Score
    stopped_early: bool
    late_causes: Counter[str]  # the number of late requests for each cause

    @property
    def passed(self) -> bool:
        return self.score.meets_slo and not self.stopped_early


class TrialRunner:
    """Runs trials for any number of threads. The results do not depend on the number of processes."""

    def __init__(self, traffic: SearchTraffic, checkpoint: Checkpoint) -> None:
        self.traffic = traffic
        self._checkpoint = checkpoint
        # The traffic goes to each process through a file. As an argument it would fill a pipe, and a process that was
        # killed before reading it would hang this one.
        traffic_file = checkpoint.traffic_file
        traffic_file.write_bytes(pickle.dumps(traffic))
        self._pool = ProcessPoolExecutor(
            _usable_cores(),
            mp_context=multiprocessing.get_context("spawn"),
            initializer=_start_process,
            initargs=(traffic_file,),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is KeyboardInterrupt:  # do not wait, since a run that has begun can take minutes
            for process in multiprocessing.active_children():
                process.terminate()
        self._pool.shutdown(cancel_futures=True)

    def run(self, deployment: Deployment, load: float, may_stop: bool = True, span_s: float | None = None) -> Trial:
        """Run a trial on all seeds. With `may_stop`, it ends as soon as it can no longer meet the SLO."""
        span_s = span_s or self.traffic.span_at(load)
        specs = [SeedRunSpec(deployment, load, seed, span_s, may_stop) for seed in self.traffic.seeds]
        futures = [self._submit(run_seed, RunSummary, spec) for spec in specs]
        runs: list[RunSummary] = []
        for future in futures:
            if runs and runs[-1].stopped_early:
                future.cancel()
            else:
                runs.append(future.result())
        return _pooled(runs)

    def goodput(self, deployment: Deployment, load: float) -> float:
        """Return the requests on time in a second, on the first seed."""
        spec = SeedRunSpec(deployment, load, self.traffic.seeds[0], self.traffic.span_at(load))
        return self._submit(run_for_goodput, float, spec).result()

    def _submit(self, run: _Run[T], result_type: type[T], spec: SeedRunSpec) -> Future[T]:
        """Start a run, unless the checkpoint already has it."""
        path = self._checkpoint.path(run.__name__, spec)
        saved = load_from_checkpoint(path, result_type)
        if saved is not None:
            future: Future[T] = Future()
            future.set_result(saved)
            return future
        # A process may start here. It inherits the mask, so Ctrl-C cannot reach it while it is still importing.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            return self._pool.submit(_run_and_save, run, spec, path)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _pooled(runs: Sequence[RunSummary]) -> Trial:
    late_causes: Counter[str] = Counter()
    for run in runs:
        late_causes.update(run.late_causes)
    return Trial(
        score=score(*(run.sample for run in runs)),
        stopped_early=runs[-1].stopped_early,
        late_causes=late_causes,
    )


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


# The rest runs in the pool's processes.

_traffic: SearchTraffic  # loaded once in each process, since it may hold a large trace


def _start_process(traffic_file: Path) -> None:
    global _traffic
    end_with_parent()
    _traffic = pickle.loads(traffic_file.read_bytes())
    gc.freeze()  # or every full collection would walk the trace


def _run_and_save(run: _Run[T], spec: SeedRunSpec, path: Path) -> T:
    result = run(spec, _traffic)
    save_to_checkpoint(path, result)
    return result
