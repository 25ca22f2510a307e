"""Why another implementation of the same method finds higher capacities for the baselines on `agentic`."""

from dataclasses import replace
from functools import partial
from statistics import fmean

from bench.policy.bench import PROFILE, SEEDS, Bench, print_table, ratio
from bench.policy.capacity import BASELINES, OURS
from loadgen.fleet.engine import Job as Leg
from loadgen.report.text import percent
from loadgen.runs.results.score import IdealWorker, Limits, Sample, sample, score
from loadgen.runs.simulated.deployment import Deployment
from loadgen.runs.simulated.simulation import Simulation
from loadgen.traces.agentic import agentic
from router.core.settings import SchedulerSettings

DRAWS = (SEEDS, *(range(first, first + 3) for first in range(10, 31, 3)))  # none that the weights were tuned on
RULES = ("sticky", "cache-aware", "lmetric")
LOAD = 0.43
THEIR_CAPACITIES = {"sticky": 0.437, "lmetric": 0.447, "cache-aware": 0.447, "aggregate": 0.55}
READINGS = {"As shipped": (False, False), "Replies cached": (True, False), "And ties to the least active": (True, True)}


def reference(_: Bench) -> None:
    rows = [
        [f"`{name}` at {load}", *(_on_time(name, load, *reading) for reading in READINGS.values())]
        for name, load in THEIR_CAPACITIES.items()
    ]
    print_table("On time at the other implementation's capacities, with no admission", ["", *READINGS], rows)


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


def _on_time(policy: str, load: float, caches_replies: bool, least_active: bool) -> str:
    return percent(score(*(_run(policy, load, seed, caches_replies, least_active) for seed in SEEDS)).on_time_share)


def _run(policy: str, load: float, seed: int, caches_replies: bool, least_active: bool) -> Sample:
    workload = agentic(load, seed)
    simulation = Simulation(workload, Deployment(policy, PROFILE, settings=SchedulerSettings(admission=False)))
    hashes = partial(workload.block_hashes, block_size=PROFILE.block_size)
    next_prompts = {
        (hashes(session, turn)[-1], turn.input_tokens, turn.output_tokens): hashes(session, later)
        for session in workload.sessions
        for turn, later in zip(session.turns, session.turns[1:], strict=False)
    }

    def with_its_reply(submit, leg: Leg) -> None:
        leg.blocks = next_prompts.get((leg.blocks[-1], leg.prompt_tokens, leg.output_tokens), leg.blocks)
        submit(leg)

    def quietest_first(rule, job, view):
        return rule(job, replace(view, homes=sorted(view.rotated(), key=lambda worker: worker.active), turn=0))

    for engine in simulation.proxy.engines.values() if caches_replies else ():
        engine.submit = partial(with_its_reply, engine.submit)
    if least_active:
        simulation.proxy.scheduler.consult = quietest_first
    return sample(list(simulation.records()), Limits())


def _work_s(seed: int) -> float:
    workload, ideal = agentic(LOAD, seed), IdealWorker(PROFILE, PROFILE.block_size)
    return sum(
        ideal.serve(
            workload.block_hashes(session, turn, PROFILE.block_size), turn.input_tokens, turn.output_tokens
        ).latency_s
        for session in workload.sessions
        for turn in session.turns
    )
