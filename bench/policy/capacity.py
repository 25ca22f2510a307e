"""Capacity on each workload, and what is measured against it."""

from dataclasses import replace

import msgspec

from bench.policy.bench import PROFILE, Bench, Runner, print_table, ratio
from loadgen.report.tables import FIGURES
from loadgen.report.text import number
from loadgen.runs.peers import usual_aggregators
from loadgen.runs.results.folder import Contender
from loadgen.runs.results.score import ON_TIME_BAR, SLOWDOWN_BAR
from loadgen.runs.simulated.deployment import Deployment
from router.core.cost.profile import Profile
from router.core.settings import SchedulerSettings

# Where each search starts, for each of COLUMNS on which it is run. A poor start only makes it longer.
BASELINES = {
    "sticky": (0.413, 0.0235, 0.38, 0.003),
    "cache-aware": (0.382, 0.0235, 0.317, 0.00251),
    "lmetric": (0.413, 0.0244, 0.63, 0.00396),
    "warm-first": (0.372, 0.024, 0.52, 0.00388),
    "kv-cost": (0.336, 0.018, 0.572),
    "disaggregated": (0.254, 0.0122, 0.244),
    "threshold": (0.195, 0.0144, 0.14),
    "round-robin": (0.04, 0.003, 0.18),
}
# By aggregator count. A second one is tried only on the workload where the first costs nothing.
OURS = {0: (0.518, 0.0308, 0.82, 0.0051), 1: (0.538, 0.0285, 0.816), 2: (0.517,)}
WITHOUT_ADMISSION = (0.55, 0.032, 0.82, 0.00531)
COLUMNS = ("agentic", "claude-code", "mooncake", "claude-code-whole")
AT_CAPACITY = ("On time", "Slowdown", "TTFT p99", "TPOT p99")


def theirs(runner: Runner, workload: str) -> list[Contender]:
    column = COLUMNS.index(workload)
    found = [runner.capacity(_usual(name), starts[column]) for name, starts in BASELINES.items() if starts[column:]]
    return sorted(found, key=lambda contender: -(contender.capacity or 0))


def ours(runner: Runner, workload: str) -> list[Contender]:
    column = COLUMNS.index(workload)
    starts = {count: loads[column] for count, loads in OURS.items() if column < len(loads)}
    found = [runner.capacity(Deployment("aggregate", PROFILE, 8, count), load) for count, load in starts.items()]
    return sorted(found, key=lambda contender: -(contender.capacity or 0))


def gpu_only(runner: Runner, workload: str) -> Contender:
    return runner.capacity(Deployment("aggregate", PROFILE), OURS[0][COLUMNS.index(workload)])


def without_admission(bench: Bench, workload: str) -> Contender:
    deployment = Deployment("aggregate", PROFILE, settings=SchedulerSettings(admission=False))
    with bench.on(workload) as runner:
        found = runner.capacity(deployment, WITHOUT_ADMISSION[COLUMNS.index(workload)], "no-admission")
    return msgspec.structs.replace(found, policy="aggregate, no admission")


def baselines(bench: Bench) -> None:
    """Only the baselines' searches, which no change to `aggregate` makes stale."""
    for workload in bench.workloads:
        with bench.on(workload) as runner:
            theirs(runner, workload)


def capacity(bench: Bench) -> None:
    for workload in bench.workloads:
        with bench.on(workload) as runner:
            rivals = theirs(runner, workload)
            contenders = ours(runner, workload)
        contenders += [without_admission(bench, workload), *rivals]
        rows = [
            [
                f"`{each.policy}`",
                each.aggregators,
                number(each.capacity, "{:.3g}"),
                ratio(each.capacity, rivals[0].capacity),
                number(each.concurrent_sessions, "{:.0f}"),
                *(FIGURES[name](each.score) for name in AT_CAPACITY if each.score),
            ]
            for each in contenders
        ]
        header = ["Policy", "Aggregators", "Capacity", "× best baseline", "Sessions at once", *AT_CAPACITY]
        print_table(f"Capacity on {workload} ({bench.source(workload).load_unit})", header, rows)


def latency(bench: Bench) -> None:
    """One aggregator against the best baseline, at that baseline's capacity and at half of it."""
    rows = []
    for workload in bench.usual_workloads:
        with bench.on(workload) as runner:
            rivals = theirs(runner, workload)
            rows += [[workload, *_beside(runner, each)] for each in rivals if each.capacity == rivals[0].capacity]
    header = ["Workload", "Baseline", "TPOT p99", "TTFT p99", "Mean latency at half the load"]
    print_table("`aggregate` with one aggregator / the best baseline, at the baseline's capacity", header, rows)


def _beside(runner: Runner, rival: Contender) -> list[str]:
    assert rival.capacity and rival.score
    full, half = (runner.score(_usual("aggregate"), rival.capacity * share) for share in (1, 0.5))
    cells = [f"`{rival.policy}`"]
    for name, field, mine, its in (
        ("TPOT p99", "tpot_s", full, rival.score),
        ("TTFT p99", "ttft_s", full, rival.score),
        ("Latency mean", "latency_s", half, runner.score(_usual(rival.policy), rival.capacity / 2)),
    ):
        values = (getattr(getattr(score, field), name.split()[1]) for score in (mine, its))
        cells.append(f"{FIGURES[name](mine)} / {FIGURES[name](its)} = {ratio(*values)}")
    return cells


def wrong_profile(bench: Bench) -> None:
    """The engines stay as they are and the router is misinformed, so the right profile's capacity is the known one."""
    told = {
        "3× slower than told": scaled(1 / 3),
        "3× faster than told": scaled(3),
        "half the KV": PROFILE.model_copy(update={"kv_tokens": 2 * PROFILE.kv_tokens}),
    }
    rows = []
    for workload in bench.usual_workloads:
        with bench.on(workload) as runner:
            best = ours(runner, workload)[0]
            assert best.capacity
            deployment, cells = Deployment("aggregate", PROFILE, 8, best.aggregators), []
            for name, profile in told.items():
                score = runner.score(replace(deployment, router_profile=profile), 0.9 * best.capacity, name)
                figures = ", ".join(FIGURES[figure](score) for figure in AT_CAPACITY[:2])
                cells.append(f"{'meets' if score.meets_bar else 'MISSES'}: {figures}")
        rows.append([workload, *cells])
    print_table("On time and slowdown at 90% of the right profile's capacity", ["Engines are", *told], rows)


def chart(bench: Bench) -> None:
    """docs/images/capacity.png is a copy of it, from a run with every workload."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(4 * len(bench.usual_workloads), 4.4), layout="constrained")
    panels = figure.subplots(1, len(bench.usual_workloads), sharey=True, squeeze=False)[0]
    colours = {name: f"C{index}" for index, name in enumerate(BASELINES)} | {"aggregate": "black"}
    for axes, workload in zip(panels, bench.usual_workloads, strict=True):
        with bench.on(workload) as runner:
            for each in [ours(runner, workload)[0], *theirs(runner, workload)]:
                points = {p.load: p.on_time_share for p in each.curve if not p.stopped_early}
                if each.capacity:  # a search only tries loads near the capacity
                    deployment = Deployment(each.policy, PROFILE, 8, each.aggregators)
                    points[each.capacity / 2] = runner.score(deployment, each.capacity / 2).on_time_share or 0
                    axes.plot(each.capacity, points[each.capacity], "D", color=colours[each.policy], zorder=3)
                width = 2.4 if each.policy == "aggregate" else 1.3
                loads = sorted(points)
                axes.plot(loads, [points[x] for x in loads], color=colours[each.policy], lw=width, label=each.policy)
        axes.axhline(ON_TIME_BAR, color="grey", lw=0.8, ls=":")
        axes.set(title=workload, xlabel=f"Load ({bench.source(workload).load_unit})", xlim=(0, None), ylim=(0.85, 1))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Requests on time")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=9, frameon=False)
    bar = f"{ON_TIME_BAR:.0%} on time, slowdown at most {SLOWDOWN_BAR:g}×"
    figure.suptitle(f"Eight simulated workers, not GPUs. ◆ marks capacity: {bar}", fontsize=10)
    figure.savefig(path := bench.out / "capacity.png", dpi=110)
    print(f"\nWrote {path}")


def _usual(policy: str) -> Deployment:
    return Deployment(policy, PROFILE, 8, usual_aggregators(policy, 8))


def scaled(factor: float) -> Profile:
    times = ("prefill_token_s", "prefill_pair_s", "step_base_s", "step_experts_s", "step_token_s")
    return PROFILE.model_copy(update={name: getattr(PROFILE, name) * factor for name in times})
