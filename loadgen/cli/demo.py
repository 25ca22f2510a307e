"""`loadgen demo`: this router and two plain rules, on the same agent traffic."""

from typing import Annotated

import typer

from loadgen.cli.options import OutOption, SeedOption, SpeedOption
from loadgen.cli.overload_options import Demand
from loadgen.cli.trace_options import SpanOption
from loadgen.replay.demo import CUTS, DRAIN_S, LOAD, SPAN_S, SPEED, WORKERS, Demo
from loadgen.report.demo import show_demo
from loadgen.report.show import exit_with_status, show
from loadgen.runs.clients import SDK_RETRIES
from loadgen.runs.folder import new_folder
from loadgen.traces.workload import open_source
from router.console import JsonFlag, stderr
from router.scheduling import DEFAULT_POLICY

SessionRateOption = Annotated[float, typer.Option("--load", metavar="X", help="New agent sessions a second.")]


def demo(
    load: SessionRateOption = LOAD,
    span: SpanOption = SPAN_S,
    speed: SpeedOption = SPEED,
    seed: SeedOption = 1,
    out: OutOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run the demo, and compare the policies."""
    span_s = SPAN_S if span is None else span
    demand = Demand(source=open_source("agentic", CUTS), load=load, span_s=span_s, seed=seed, retries=SDK_RETRIES)
    settings = demand.describe()
    settings["cut"] = (
        f"at most {CUTS.max_turns} turns a session, pauses of {CUTS.max_think_s} s and replies of {CUTS.max_output:,} "
        f"tokens; the run ends at most {DRAIN_S} s after the span"
    )
    workload = demand.workload()
    folder = new_folder(out, "demo")
    traffic = (
        f"{len(workload.sessions):,} synthetic coding-agent sessions ({workload.requests:,} requests), "
        f"starting at {load * 60:g} a minute, on {WORKERS} simulated H20 GPUs"
    )
    stderr.print(
        f"Sending {traffic}. This router ({DEFAULT_POLICY}) and two plain routing rules get the same requests, "
        f"and each has a fleet of its own. The clock runs {speed:g} times faster than real time.",
        soft_wrap=True,
    )
    runs = Demo(workload=workload, folder=folder, speed=speed, until_s=span_s + DRAIN_S, settings=settings).run()
    if runs and as_json:
        show(folder, runs, as_json=True)
    elif runs:
        show_demo(folder, runs, traffic)
    exit_with_status(runs, expects_overload=True)
