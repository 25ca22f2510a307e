"""The command: chooses the rows, runs them on every core, and prints the tables."""

import gc
import os
import time
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from multiprocessing import Pool
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from bench.policy.matrix import DEPLOYMENT_CHOICES, choice_lines, matrix_lines
from bench.policy.overload import CROWD_SIZES, crowd_lines, overload_lines, surge_lines
from bench.policy.report import TableLine, print_lines
from bench.policy.rows import ROWS
from bench.policy.saved_runs import PUBLISHED_SEEDS, Bench
from bench.policy.traffic import TRAFFIC
from router.console import run_cli, stderr
from router.inputs import InputError, suggest_name

QUICK_SEEDS = (4,)
QUICK_ROWS = (
    "agentic/h20/private",
    "agentic/h20/pool",
    "claude-code/h20/private",
    "claude-code/dense/gpu",
    "mooncake/h20/gpu",
    "reasoning/*",
    "rag/h20/*",
    "rag-unstreamed/*",
    "chat/dense/*",
    "prefixes/h20/*",
    "prefixes/dense/*",
    "rollouts/h20/*",
    "overload/claude-code",
    "crowd/claude-code/48",
    "surge",
)

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class TableTask(NamedTuple):
    """What one process does at a time: a row of the matrix, or of one of the smaller tables."""

    name: str
    workload: str
    lines: Callable[[Bench], list[TableLine]]


def all_tasks() -> list[TableTask]:
    """Return every task, in the order of the tables."""
    tasks = [TableTask(name, row.scenario.workload, partial(matrix_lines, row=row)) for name, row in ROWS.items()]
    for name, choice in DEPLOYMENT_CHOICES.items():
        tasks.append(TableTask(f"choice/{name}", ROWS[choice.row].scenario.workload, partial(choice_lines, name=name)))
    for workload, sizes in CROWD_SIZES.items():
        tasks.append(TableTask(f"overload/{workload}", workload, partial(overload_lines, workload=workload)))
        for agents in sizes:
            lines = partial(crowd_lines, workload=workload, agents=agents)
            tasks.append(TableTask(f"crowd/{workload}/{agents}", workload, lines))
    return [*tasks, TableTask("surge", "agentic", surge_lines)]


def chosen_tasks(patterns: list[str], traces: Path | None) -> list[TableTask]:
    """Return the tasks whose names match a pattern, less those that need a trace when there is no folder of them."""
    tasks = all_tasks()
    names = [task.name for task in tasks]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise InputError(f"no row matches {pattern!r}; {suggest_name(pattern, names)}")
    tasks = [task for task in tasks if any(fnmatchcase(task.name, pattern) for pattern in patterns)]
    files = {file for task in tasks if (file := TRAFFIC[task.workload].file)}
    if traces is not None:
        for file in sorted(files):
            if not (traces / file).is_file():
                raise InputError(f"{traces} has no {file}; docs/traces.md says where to get it")
        return tasks
    runnable = [task for task in tasks if not TRAFFIC[task.workload].file]
    if not runnable:
        raise InputError(f"these rows need --traces, a folder with {' and '.join(sorted(files))}")
    if files:
        stderr.print("No --traces folder was given, so the recorded workloads are left out.")
    return runnable


def do_task(bench: Bench, task: TableTask) -> list[TableLine]:
    gc.set_threshold(100_000)  # at the usual rate, collections would keep walking the traces
    began_s = time.process_time()
    lines = task.lines(bench)
    stderr.print(f"{task.name}: {time.process_time() - began_s:.0f} s")
    return lines


@app.command()
def main(
    traces: Annotated[Path | None, typer.Option(help="The folder of public traces.")] = None,
    row: Annotated[
        list[str] | None, typer.Option(help="Only these rows, such as claude-code/h20/private or 'rag/*'.")
    ] = None,
    quick: Annotated[bool, typer.Option(help="For tuning: a third of the rows, on seed 4.")] = False,
    seed: Annotated[list[int] | None, typer.Option(help="Other seeds than 1, 2 and 3; repeat for each.")] = None,
    keep_baselines: Annotated[
        bool, typer.Option(help="Reuse the rules' saved runs even if code that they share with ours has changed.")
    ] = False,
    out: Annotated[Path, typer.Option(help="Where runs are saved.")] = Path("runs/bench-policy"),
    processes: Annotated[int | None, typer.Option(min=1, help="Default: one for each core.")] = None,
) -> None:
    """Compare the default policy with plain rules in the simulator, and print the tables of docs/benchmarks.md."""
    began_s = time.monotonic()
    tasks = chosen_tasks(row or list(QUICK_ROWS if quick else ["*"]), traces)
    seeds = tuple(seed or (QUICK_SEEDS if quick else PUBLISHED_SEEDS))
    bench = Bench(traces or Path(), out, seeds)
    bench.discard_stale_runs(keep_baselines)
    with Pool(processes) as pool:
        # The overload rows come last and take long, so they start first, or one core would wait for them at the end.
        results = pool.map(partial(do_task, bench), reversed(tasks), chunksize=1)
    print_lines(line for lines in reversed(results) for line in lines)
    times = os.times()
    cpu_s = times.user + times.system + times.children_user + times.children_system
    stderr.print(f"\nTook {(time.monotonic() - began_s) / 60:.1f} minutes, and {cpu_s / 60:.1f} of CPU time.")


if __name__ == "__main__":
    run_cli(app)
