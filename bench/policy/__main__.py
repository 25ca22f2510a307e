import importlib
from pathlib import Path
from typing import Annotated

import typer

from bench.policy.bench import Bench
from bench.policy.yardsticks import YARDSTICKS
from router.console import run_cli, stderr
from router.inputs import InputError, nearest

PARTS = {
    "baselines": "capacity",
    "capacity": "capacity",
    "latency": "capacity",
    "wrong-profile": "capacity",
    "chart": "capacity",
    "reference": "reference",
    "seeds": "reference",
    "other-profiles": "other_profiles",
    "pool": "host_memory",
    "slow-pool": "host_memory",
    "dead-pool": "host_memory",
    "aggregators": "host_memory",
    "engine-flags": "host_memory",
    "mixed": "mixed",
    "ablation": "ablation",
    "pool-ablation": "ablation",
    "surges": "overload",
    "crowds": "overload",
    "recovery": "overload",
    "fairness": "overload",
    "conditions": "overload",
    "pool-overload": "overload",
    "concur-tuning": "overload",
    "flood": "situations",
    "scale": "situations",
    "nodes": "situations",
    "decision": "decision",
    "live": "live",
    "live-surge": "live",
    "smg-tuning": "live",
}
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    traces: Annotated[Path | None, typer.Option(help="The public traces; without them, only agentic is run.")] = None,
    part: Annotated[list[str] | None, typer.Option(help=f"{', '.join(PARTS)}; default: all.")] = None,
    workload: Annotated[list[str] | None, typer.Option(help=f"{', '.join(YARDSTICKS)}; default: all.")] = None,
    out: Path = Path("runs/bench-policy"),
    resume: Annotated[bool, typer.Option(help="Reuse the results in --out.")] = False,
    processes: Annotated[int | None, typer.Option(min=1, help="Default: one for each core.")] = None,
) -> None:
    """Reproduces docs/benchmarks.md."""
    for names, known in ((part, PARTS), (workload, YARDSTICKS)):
        for name in set(names or []) - set(known):
            raise InputError(f"unknown name {name!r}; {nearest(name, known)}")
    if not traces:
        stderr.print("No --traces folder was given, so only the built-in workload is run.")
    workloads = [name for name in workload or YARDSTICKS if traces or not YARDSTICKS[name].file]
    bench = Bench(traces or Path(), workloads, out, processes, resume)
    for name in part or PARTS:
        getattr(importlib.import_module(f"bench.policy.{PARTS[name]}"), name.replace("-", "_"))(bench)


if __name__ == "__main__":
    run_cli(app)
