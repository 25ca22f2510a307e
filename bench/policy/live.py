"""The same workload through `router serve` and the HTTP fleet, and through the simulator."""

import json
import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

from bench.policy.bench import PROFILE, Bench, print_table
from loadgen.report.tables import FIGURES
from loadgen.report.text import percent
from loadgen.runs.live.client import Target
from loadgen.runs.live.replay import replay
from loadgen.runs.results.folder import Run, RunWriter, Setup
from loadgen.runs.results.score import Limits, sample, score
from loadgen.runs.simulated.deployment import Deployment
from loadgen.runs.simulated.simulation import simulate
from loadgen.traces.trace import Trace
from router.console import run_async

LOAD, SPAN_S = 0.35, 400
SPEED = 3  # the clock multiplies every real millisecond of HTTP and tokenizing, so keep it low and the machine quiet
SURGE_CAPACITY, SURGE_SPAN_S, SURGE_SPEED = 0.55, 900, 6
START_TIMEOUT_S = 120


def live(bench: Bench) -> None:
    workload = bench.source("agentic").workload(LOAD, 1, SPAN_S)
    simulated = score(sample(simulate(workload, Deployment("aggregate", PROFILE, 8, 1)), Limits()))
    run = _replay(workload, bench.out / "live", SPEED)
    rows = [
        [name, FIGURES[name](simulated), FIGURES[name](run.score), ""] for name in ("Failed", "On time", "Handoffs")
    ]
    for name, field in (("TTFT mean", "ttft_s"), ("Latency mean", "latency_s")):
        gap = getattr(run.score, field).mean / getattr(simulated, field).mean - 1
        rows.append([name, FIGURES[name](simulated), FIGURES[name](run.score), f"{gap:+.1%}"])
    title = f"{workload.requests} requests of agentic at {LOAD} sessions/s, one aggregator, the clock at {SPEED}×"
    print_table(title, ["", "Simulator", "Live", "Difference"], rows)


def live_surge(bench: Bench) -> None:
    rows = []
    for times in 1, 3:
        workload = bench.source("agentic").workload(times * SURGE_CAPACITY, 1, SURGE_SPAN_S)
        live_run = _replay(workload, bench.out / f"live-{times}x", SURGE_SPEED, SURGE_SPAN_S + 60).records
        for name, records in (
            ("Simulator", simulate(workload, Deployment("aggregate", PROFILE, 8, 1))),
            ("Live", live_run),
        ):
            sent = [each for each in records if SURGE_SPAN_S / 3 <= each.due_s < SURGE_SPAN_S and not each.unsent]
            first, later = [each for each in sent if not each.turn], [each for each in sent if each.turn]
            big = [each for each in first if each.input_tokens > 48_000]
            shares = [
                fmean(map(Limits().on_time, later)),
                *(fmean(not each.refused for each in kind) for kind in (first, big)),
            ]
            goodput = sum(map(Limits().on_time, sent)) / (SURGE_SPAN_S * 2 / 3)
            rows.append([f"{times}×", name, f"{goodput:.2f}", *map(percent, shares)])
    header = ["Load", "", "Goodput", "Later turns on time", "Sessions admitted", "Of those over 48,000 tokens"]
    print_table(f"{SURGE_SPAN_S} s of agentic, one aggregator, the clock at {SURGE_SPEED}×", header, rows)


def _replay(workload: Trace, folder: Path, speed: float, until_s: float = math.inf) -> Run:
    common = ["--port", "0", "--speed", str(speed)]
    with _started("loadgen", ["fleet", "--json", *common], r"(?ms)^\{$.*^\}$") as fleet:
        aggregator, *workers = (worker["url"] for worker in json.loads(fleet)["workers"])
        layout = ["--aggregator", aggregator, *(word for url in workers for word in ("--worker", url))]
        with _started("router", ["serve", *layout, *common], r"(?<=serving on )\S+(?=\s)") as url:
            setup = Setup(name="live", source="simulated fleet", trace=workload.name, profile=PROFILE)
            return run_async(replay(workload, Target(url), RunWriter(folder, setup), speed, until_s=until_s))


@contextmanager
def _started(package: str, arguments: list[str], ready: str) -> Iterator[str]:
    """Runs a command, and gives the first of its output that matches `ready`."""
    command = [str(Path(sys.executable).with_name(package)), *arguments]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while not (found := re.search(ready, output := Path(log.name).read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{package} did not start:\n{output}")
                time.sleep(0.1)
            yield found[0]
        finally:
            process.terminate()
