"""Beyond the usual workloads: a batch flood, and a large fleet."""

import itertools
import random
from dataclasses import replace

from bench.policy.bench import PROFILE, SEEDS, Bench, print_table
from bench.policy.capacity import ours
from bench.policy.yardsticks import YARDSTICKS
from loadgen.report.tables import FIGURES
from loadgen.report.text import percent
from loadgen.runs.results.records import Record
from loadgen.runs.results.score import Limits, sample, score
from loadgen.runs.simulated.deployment import Deployment
from loadgen.runs.simulated.simulation import Simulation, simulate
from loadgen.traces.trace import Session, Trace

FLOOD_CLIENTS = 32
SCALE_SPAN_S = 400
CROSS_NODE_BYTES_PER_S = 10e9 / 8
SHOWN = ("On time", "Slowdown", "TTFT p99", "TPOT p99", "Cache hits")


def add_flood(simulation: Simulation, prompts: Trace, clients: int, until_s: float) -> list[Record]:
    """Batch clients that each send a new cold prompt as soon as their last has ended. The list fills as they do."""
    records: list[Record] = []
    turns = itertools.cycle(session.turns[0] for session in prompts.sessions)
    salts = random.Random(0)

    def send(ended: Record | None = None) -> None:
        if ended:
            records.append(ended)
        if (now_s := simulation.timeline.now_s) < until_s:
            salt = salts.getrandbits(64)
            session = Session(f"batch-{salt}", False, now_s, (next(turns),), salt=salt)
            simulation.start(prompts, session, send, batch=True)

    for _ in range(clients):
        send()
    return records


def flood(bench: Bench) -> None:
    rows = []
    for workload in bench.usual_workloads:
        with bench.on(workload) as runner:
            best = ours(runner, workload)[0]
            assert best.capacity
            deployment = Deployment("aggregate", PROFILE, 8, best.aggregators)
            calm = runner.score(deployment, best.capacity / 2)
        span_s, samples, done = YARDSTICKS[workload].span_s, [], []
        for seed in SEEDS:
            trace = bench.source(workload).workload(best.capacity / 2, seed, span_s)
            simulation = Simulation(trace, deployment)
            batch = add_flood(simulation, trace, FLOOD_CLIENTS, span_s)
            samples.append(sample(list(simulation.records()), Limits()))
            done += [record for record in batch if not record.error and record.end_s <= span_s]
        shares = [calm.on_time_share or 0, score(*samples).on_time_share or 0]
        workers = sum(record.ideal_latency_s for record in done) / span_s / len(SEEDS)
        work = f"{len(done) // len(SEEDS):,} requests, the work of {workers:.1f} workers"
        rows.append([workload, *map(percent, shares), f"{100 * (shares[0] - shares[1]):.1f}", work])
    header = ["Workload", "On time alone", "Beside the flood", "Points lost", "Batch work done in a run"]
    print_table(f"Interactive traffic at half capacity, and {FLOOD_CLIENTS} batch clients", header, rows)


def _small_fleets(bench: Bench) -> list[float]:
    """Capacity of 8 workers with 0, 1 and 2 aggregators. Eight seeds see as many sessions as one does on 64."""
    with bench.on("agentic", SCALE_SPAN_S, range(1, 9)) as runner:
        return [runner.capacity(Deployment("aggregate", PROFILE, 8, count), 0.68).capacity or 0 for count in range(3)]


def scale(bench: Bench) -> None:
    small, rows = _small_fleets(bench), []
    print_table(f"8 workers on {SCALE_SPAN_S} s of agentic", ["Aggregators", "Capacity"], list(enumerate(small)))
    load = 8 * max(small)
    with bench.on("agentic", SCALE_SPAN_S, [1]) as runner:
        for count in (8, 0, 16):
            result = runner.score(Deployment("aggregate", PROFILE, 64, count), load)
            rows.append([count, *(FIGURES[name](result) for name in SHOWN)])
    print_table(
        f"64 workers at 8 times the best of those, {load:.3g} sessions/s", ["Aggregators", *SHOWN], sorted(rows)
    )


def nodes(bench: Bench) -> None:
    profile = PROFILE.model_copy(update={"cross_node_bytes_per_s": CROSS_NODE_BYTES_PER_S})
    fleet, load, rows = Deployment("aggregate", profile, 64, 8, node_size=8), 0.9 * 8 * max(_small_fleets(bench)), []
    trace = bench.source("agentic").workload(load, 1, SCALE_SPAN_S)
    for labels in (True, False):
        records = simulate(trace, replace(fleet, node_labels=labels))
        result = score(sample(records, Limits()))
        crossed = sum(_node(each.prefill_worker) != _node(each.worker) for each in records if each.prefill_worker)
        rows.append(["yes" if labels else "no", result.handoffs, crossed, *(FIGURES[name](result) for name in SHOWN)])
    title = f"Eight nodes of eight with one aggregator each and 10 Gbit/s between them, at {load:.3g} sessions/s"
    print_table(title, ["Node labels", "Handoffs", "Between nodes", *SHOWN], rows)


def _node(worker: str | None) -> int:
    return int(str(worker).rpartition("-")[2]) % 8
