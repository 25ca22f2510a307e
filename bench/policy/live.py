"""The same workload through a real router and the HTTP fleet, and through the simulator."""

import json
import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from urllib.request import urlopen

from bench.policy.bench import PROFILE, Bench, print_table
from bench.proxy import contenders
from loadgen.report.tables import FIGURES
from loadgen.report.text import number, percent
from loadgen.runs.live.client import Target
from loadgen.runs.live.replay import replay
from loadgen.runs.results.folder import Run, RunWriter, Setup
from loadgen.runs.results.records import Record
from loadgen.runs.results.score import Limits, sample, score
from loadgen.runs.simulated.deployment import Deployment
from loadgen.runs.simulated.simulation import simulate
from loadgen.traces.trace import Trace
from router.console import run_async

LOAD, SPAN_S = 0.35, 400
SPEED = 3  # the clock multiplies every real millisecond of HTTP and tokenizing, so keep it low and the machine quiet
LOADS = (0.41, 0.55, 1.65)  # the best baseline's capacity, ours, and three times ours
SURGE_SPAN_S, SURGE_SPEED = 900, 10
TUNING_SEED, TUNING_SPEED = 4, 20
START_TIMEOUT_S = 120

SMG_DEFAULT = "--policy cache_aware"
SMG_BY_SESSION = "--routing-key-headers x-session-id --assignment-mode min_load"
SMG_STICKY = f"--policy manual {SMG_BY_SESSION}"
SMG_TRIED = (
    SMG_DEFAULT,
    f"{SMG_DEFAULT} --sticky-sessions {SMG_BY_SESSION}",
    SMG_STICKY,
    *(f"{SMG_STICKY} --max-concurrent-requests {most} --queue-size 0" for most in (8, 16, 32)),
    f"{SMG_STICKY} --max-concurrent-requests 16",
    f"{SMG_STICKY} --worker-overload-shed --load-monitor-interval 1",
)
SMG_BEST = {  # the most goodput in `smg-tuning`, at each load
    load: f"{SMG_STICKY} --max-concurrent-requests {most} --queue-size 0"
    for load, most in zip(LOADS, (32, 32, 16), strict=True)
}
HEADER = ["Load", "Router", "Goodput", "On time", "Later turns on time", "Sessions let in", "Of those over 48k tokens"]

Router = Callable[[list[str], float], AbstractContextManager[str]]
"""Serves these workers on a clock of this speed, and gives its URL."""


def live(bench: Bench) -> None:
    workload = bench.source("agentic").workload(LOAD, 1, SPAN_S)
    simulated = score(sample(simulate(workload, Deployment("aggregate", PROFILE, 8, 1)), Limits()))
    run = _replay(workload, _ours, bench.out / "live", SPEED)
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
    for load, best in SMG_BEST.items():
        routers = {"Ours": _ours, "smg, default": partial(_smg, SMG_DEFAULT), "smg, best": partial(_smg, best)}
        workload = bench.source("agentic").workload(load, 1, SURGE_SPAN_S)
        rows.append([load, "Ours, simulated", *_figures(simulate(workload, Deployment("aggregate", PROFILE, 8, 1)))])
        for name, router in routers.items():
            run = _replay(workload, router, bench.out / f"live-{len(rows)}", SURGE_SPEED, SURGE_SPAN_S + 60)
            rows.append([load, name, *_figures(run.records)])
    print_table(f"{SURGE_SPAN_S} s of agentic, the clock at {SURGE_SPEED}×", HEADER, rows)


def smg_tuning(bench: Bench) -> None:
    rows = []
    for load in LOADS[1:]:
        workload = bench.source("agentic").workload(load, TUNING_SEED, SURGE_SPAN_S)
        for flags in SMG_TRIED:
            folder = bench.out / f"smg-{len(rows)}"
            run = _replay(workload, partial(_smg, flags), folder, TUNING_SPEED, SURGE_SPAN_S + 60)
            rows.append([load, f"`{flags}`", *_figures(run.records)])
    print_table(f"smg's settings on seed {TUNING_SEED}, the clock at {TUNING_SPEED}×", HEADER, rows)


def _figures(records: list[Record]) -> list[str]:
    """Of the requests sent in the last two thirds of the span."""
    sent = [each for each in records if SURGE_SPAN_S / 3 <= each.due_s < SURGE_SPAN_S and not each.unsent]
    first, later = [each for each in sent if not each.turn], [each for each in sent if each.turn]
    big = [each for each in first if each.input_tokens > 48_000]
    on_time = Limits().on_time
    shares = [
        *(fmean(map(on_time, kind)) if kind else None for kind in (sent, later)),
        *(fmean(not each.refused for each in kind) for kind in (first, big)),
    ]
    return [number(sum(map(on_time, sent)) / (SURGE_SPAN_S * 2 / 3), "{:.2f}"), *map(percent, shares)]


def _replay(workload: Trace, router: Router, folder: Path, speed: float, until_s: float = math.inf) -> Run:
    with (
        _started("loadgen", ["fleet", "--json", "--port", "0", "--speed", str(speed)], r"(?ms)^\{$.*^\}$") as fleet,
        router([worker["url"] for worker in json.loads(fleet)["workers"]], speed) as url,
    ):
        setup = Setup(name="live", source="simulated fleet", trace=workload.name, profile=PROFILE)
        return run_async(replay(workload, Target(url), RunWriter(folder, setup), speed, until_s=until_s))


def _ours(urls: list[str], speed: float) -> AbstractContextManager[str]:
    layout = [f"--aggregator={urls[0]}", *(f"--worker={url}" for url in urls[1:])]
    return _started("router", ["serve", *layout, "--port", "0", "--speed", str(speed)], r"(?<=serving on )\S+(?=\s)")


@contextmanager
def _smg(flags: str, urls: list[str], _speed: float) -> Iterator[str]:
    port = contenders.free_port()
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_TIMEOUT_S
    with contenders.running(contenders.command("smg", port, urls, flags), stdout=subprocess.DEVNULL) as process:
        while _healthy_workers(url) < len(urls):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"smg did not start with {flags}")
            time.sleep(0.3)
        yield url


def _healthy_workers(url: str) -> int:
    try:
        with urlopen(f"{url}/workers") as reply:
            return sum(worker["is_healthy"] for worker in json.load(reply)["workers"])
    except OSError:
        return 0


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
