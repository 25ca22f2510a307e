"""Simulated runs on every core, pooled over seeds."""

import gc
import multiprocessing
import signal
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

from loadgen.runs.results.records import Record
from loadgen.runs.results.score import ON_TIME_BAR, Limits, Sample, Score, per_second, sample, score
from loadgen.runs.simulated.deployment import Deployment
from loadgen.runs.simulated.simulation import Simulation
from loadgen.traces.trace import Trace

T = TypeVar("T")


@dataclass(frozen=True)
class Traffic:
    """A workload at any load, and how it is judged."""

    workload: Callable[[float, int, float], Trace]  # of a load, a seed and a span; it must pickle
    span_s: float
    limits: Limits
    seeds: Sequence[int] = (1, 2, 3)


class Trial(NamedTuple):
    """One deployment at one load."""

    score: Score
    stopped_early: bool
    concurrent_sessions: float
    causes: Counter[str]  # why requests were late


class _Run(NamedTuple):
    sample: Sample
    stopped_early: bool
    concurrent_sessions: float
    causes: Counter[str]


class Trials:
    """Any thread may call `run`. The results do not depend on the number of processes."""

    def __init__(self, traffic: Traffic, processes: int | None = None) -> None:
        self.traffic = traffic
        self._pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start, (traffic,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is KeyboardInterrupt:  # a run that has begun can take minutes
            for process in multiprocessing.active_children():
                process.terminate()
        self._pool.shutdown(cancel_futures=True)

    def run(self, deployment: Deployment, load: float, may_stop: bool = True) -> Trial:
        futures = [self._submit(_run, deployment, load, seed, may_stop) for seed in self.traffic.seeds]
        runs: list[_Run] = []
        for future in futures:
            if runs and runs[-1].stopped_early:
                future.cancel()
            else:
                runs.append(future.result())
        return Trial(
            score(*(run.sample for run in runs)),
            runs[-1].stopped_early,
            sum(run.concurrent_sessions for run in runs) / len(runs),
            sum((run.causes for run in runs), Counter()),
        )

    def goodput(self, deployment: Deployment, load: float) -> Future[float]:
        """Requests on time in a second, on the first seed."""
        return self._submit(_goodput, deployment, load)

    def _submit(self, work: Callable[..., T], *arguments: object) -> Future[T]:
        # A process starts here and inherits the mask, so Ctrl-C cannot reach it while it is still importing.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            return self._pool.submit(work, *arguments)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


_traffic: Traffic  # in each process of the pool, so that a large trace is sent once


def _start(traffic: Traffic) -> None:
    global _traffic
    _traffic = traffic
    gc.freeze()  # or every full collection would walk the trace
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C


def _run(deployment: Deployment, load: float, seed: int, may_stop: bool) -> _Run:
    workload, limits = _traffic.workload(load, seed, _traffic.span_s), _traffic.limits
    # A run that has used up every seed's allowance of late requests cannot be saved by the others.
    allowance = (1 - ON_TIME_BAR) * len(_traffic.seeds) * workload.requests
    records: list[Record] = []
    causes: Counter[str] = Counter()
    for record in Simulation(workload, deployment).records():
        records.append(record)
        if not limits.on_time(record):
            causes[_cause(record, limits, deployment)] += 1
            if may_stop and causes.total() > allowance:
                break
    at_once = _concurrent_sessions(records, workload, _traffic.span_s)
    return _Run(sample(records, limits), len(records) < workload.requests, at_once, causes)


def _goodput(deployment: Deployment, load: float) -> float:
    span_s = _traffic.span_s
    records = Simulation(_traffic.workload(load, _traffic.seeds[0], span_s), deployment).records(span_s)
    return per_second(filter(_traffic.limits.on_time, records), span_s)


def _cause(record: Record, limits: Limits, deployment: Deployment) -> str:
    if record.refused:
        return "were refused, or would have followed one that was"
    if record.error is not None:
        return f"failed ({record.error})"
    allowed_s, cached = limits.allowed_ttft_s(record.ideal_prefill_s), record.cached_tokens or 0
    if (record.ttft_s or 0) <= allowed_s:
        return "were decoded more slowly than the TPOT limit allows"
    if deployment.profile.prefill_s(record.input_tokens - cached, cached) > allowed_s:
        return (
            "reuse a prompt that was no longer in their worker's KV memory: the trace reuses more than the fleet holds"
        )
    return "waited for longer than the TTFT limit allows"


def _concurrent_sessions(records: Sequence[Record], workload: Trace, span_s: float) -> float:
    """The mean number between their first request and their last reply, once the fleet has had time to fill."""
    lives: dict[str, tuple[float, float]] = {}
    for record in records:
        # An inferred session's requests are sent apart, each under the session's id and its own number.
        session = record.session.rpartition(".")[0] if workload.inferred else record.session
        start_s, end_s = lives.get(session, (record.due_s, record.end_s))
        lives[session] = min(start_s, record.due_s), max(end_s, record.end_s)
    half_s = span_s / 2
    return sum(max(0.0, min(end_s, span_s) - max(start_s, half_s)) for start_s, end_s in lives.values()) / half_s
