"""How far the draw of a workload alone moves a capacity on `agentic`."""

from statistics import fmean

from bench.policy.bench import PROFILE, SEEDS, Bench, print_table, ratio
from bench.policy.capacity import BASELINES, OURS
from loadgen.runs.results.score import IdealWorker
from loadgen.runs.simulated.deployment import Deployment
from loadgen.traces.agentic import agentic

DRAWS = (SEEDS, *(range(first, first + 3) for first in range(10, 31, 3)))  # none that the weights were tuned on
RULES = ("sticky", "cache-aware", "lmetric")
LOAD = 0.43


def seeds(bench: Bench) -> None:
    starts = {name: BASELINES[name][0] for name in RULES} | {"aggregate": OURS[0][0]}
    table = {}
    for draw in DRAWS:
        variant = "" if draw is SEEDS else f"seed-{draw[0]}"
        with bench.on("agentic", seeds=draw) as runner:
            found = [runner.capacity(Deployment(name, PROFILE), load, variant) for name, load in starts.items()]
        table[f"{draw[0]} to {draw[-1]}"] = [fmean(map(_work_s, draw)), *(each.capacity or 0 for each in found)]
    table["Mean of the others"] = [fmean(column) for column in zip(*list(table.values())[1:], strict=True)]
    rows = [
        [name, f"{work_s:,.0f} s", *(f"{each:.3f}" for each in found), ratio(found[-1], max(found[:-1]))]
        for name, (work_s, *found) in table.items()
    ]
    header = ["Seeds", f"Ideal work at {LOAD} sessions/s", *(f"`{name}`" for name in starts), "Ours over the best"]
    print_table("Capacity on agentic, by the draw", header, rows)


def _work_s(seed: int) -> float:
    workload, ideal = agentic(LOAD, seed), IdealWorker(PROFILE, PROFILE.block_size)
    return sum(
        ideal.serve(
            workload.block_hashes(session, turn, PROFILE.block_size), turn.input_tokens, turn.output_tokens
        ).latency_s
        for session in workload.sessions
        for turn in session.turns
    )
