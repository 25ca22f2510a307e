"""The same workload through `router serve` and the HTTP fleet, and through the simulator."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.policy.bench import PROFILE, Bench, print_table
from loadgen.report.tables import FIGURES
from loadgen.runs.live.client import Target
from loadgen.runs.live.replay import replay
from loadgen.runs.results.folder import RunWriter, Setup
from loadgen.runs.results.score import Limits, sample, score
from loadgen.runs.simulated.deployment import Deployment
from loadgen.runs.simulated.simulation import simulate
from router.console import run_async

LOAD, SPAN_S = 0.35, 400
SPEED = 3  # the clock multiplies every real millisecond of HTTP and tokenizing, so keep it low and the machine quiet
START_TIMEOUT_S = 120


def live(bench: Bench) -> None:
    workload = bench.source("agentic").workload(LOAD, 1, SPAN_S)
    simulated = score(sample(simulate(workload, Deployment("aggregate", PROFILE, 8, 1)), Limits()))
    common = ["--port", "0", "--speed", str(SPEED)]
    with _started("loadgen", ["fleet", "--json", *common], r"(?ms)^\{$.*^\}$") as fleet:
        aggregator, *workers = (worker["url"] for worker in json.loads(fleet)["workers"])
        layout = ["--aggregator", aggregator, *(word for url in workers for word in ("--worker", url))]
        with _started("router", ["serve", *layout, *common], r"(?<=serving on )\S+(?=\s)") as url:
            setup = Setup(name="live", source="simulated fleet", trace=workload.name, profile=PROFILE)
            run = run_async(replay(workload, Target(url), RunWriter(bench.out / "live", setup), SPEED))
    rows = [
        [name, FIGURES[name](simulated), FIGURES[name](run.score), ""] for name in ("Failed", "On time", "Handoffs")
    ]
    for name, field in (("TTFT mean", "ttft_s"), ("Latency mean", "latency_s")):
        gap = getattr(run.score, field).mean / getattr(simulated, field).mean - 1
        rows.append([name, FIGURES[name](simulated), FIGURES[name](run.score), f"{gap:+.1%}"])
    title = f"{workload.requests} requests of agentic at {LOAD} sessions/s, one aggregator, the clock at {SPEED}×"
    print_table(title, ["", "Simulator", "Live", "Difference"], rows)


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
