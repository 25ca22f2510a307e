from loadgen.commands.options import OutOption, SeedOption, SpeedOption
from loadgen.commands.trace_options import SpanOption
from loadgen.report.show import finish
from loadgen.runs.live.demo import LOAD, MAX_TURNS, POLICIES, SPAN_S, SPEED, WORKERS, Demo
from loadgen.runs.results.folder import new_folder
from loadgen.traces.cuts import Cuts
from loadgen.traces.workload import open_source
from router.console import JsonFlag, stderr


def demo(
    span: SpanOption = SPAN_S,
    speed: SpeedOption = SPEED,
    seed: SeedOption = 1,
    out: OutOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare three policies through the real router, on simulated workers. Takes about a minute, and no GPU."""
    workload = open_source("agentic", Cuts(max_turns=MAX_TURNS)).workload(LOAD, seed, span)
    cut = f"{span:g} s of session starts, at most {MAX_TURNS} turns each"
    folder = new_folder(out, "demo")
    stderr.print(
        f"Replaying agent traffic at {LOAD} sessions/s under {', '.join(POLICIES)}. Each has the real router and "
        f"{WORKERS} simulated workers, on a clock that runs {speed:g}× faster.",
        soft_wrap=True,
    )
    runs = Demo(workload, folder, speed, {"load": f"{LOAD} sessions/s", "cut": cut, "seed": str(seed)}).run()
    finish(folder, runs, as_json=as_json)
