"""Host memory as private tiers and as one pool, and what aggregators and the engines' own flags add.

The router always starts from the default profile, so it has to learn how fast a load is.
"""

from collections.abc import Callable
from dataclasses import replace

from bench.policy.bench import PROFILE, Bench, Runner, print_columns, ratio
from bench.policy.capacity import AT_CAPACITY, COLUMNS, gpu_only
from loadgen.report.tables import FIGURES
from loadgen.runs.peers import usual_aggregators
from loadgen.runs.results.folder import Contender
from loadgen.runs.results.score import Score
from loadgen.runs.simulated.deployment import Deployment, Faults

HOST_KV_TOKENS = 1_000_000  # 98 GB for each worker
SPEEDS = (10, 3, 1)  # GB/s
# Where each search starts, for each of COLUMNS. A poor start only makes it longer.
POOLED = {10: (0.697, 0.0755, 0.96, 0.0172), 3: (0.671, 0.048, 0.95, 0.00971), 1: (0.586, 0.035, 0.928, 0.0066)}
PRIVATE = (0.575, 0.047, 0.91, 0.0113)
LMETRIC = (0.625, 0.069, 0.83, 0.0168)
TOLD = ("lmetric", "kv-cost", "warm-first", "disaggregated", "threshold")  # the others look at no index of the router's
RULES = (*TOLD, "sticky", "cache-aware")


def pooled(policy: str = "aggregate", gb_per_s: float = 10, aggregators: int = 0) -> Deployment:
    profile = PROFILE.model_copy(update={"pool_bytes_per_s": gb_per_s * 1e9})
    return Deployment(policy, profile, 8, aggregators, pool_tokens=8 * HOST_KV_TOKENS, router_profile=PROFILE)


def private(gb_per_s: float = 10) -> Deployment:
    profile = PROFILE.model_copy(update={"host_kv_tokens": HOST_KV_TOKENS, "host_bytes_per_s": gb_per_s * 1e9})
    return Deployment("aggregate", profile, router_profile=PROFILE)


def with_pool(runner: Runner, workload: str, gb_per_s: int = 10) -> Contender:
    return runner.capacity(pooled(gb_per_s=gb_per_s), POOLED[gb_per_s][COLUMNS.index(workload)], f"pool-{gb_per_s}", 1)


def with_tiers(runner: Runner, workload: str) -> Contender:
    return runner.capacity(private(), PRIVATE[COLUMNS.index(workload)], "private-10", 1)


def _rules(gb_per_s: int) -> dict[str, Deployment]:
    """Each rule in both views: told that the pool is shared, and seeing only what it sent to each worker."""
    told = {name: pooled(name, gb_per_s, usual_aggregators(name, 8)) for name in RULES}
    return {f"`{name}`, told": told[name] for name in TOLD} | {
        f"`{name}`": replace(each, pool_declared=False) for name, each in told.items()
    }


def _variant(rule: Deployment, gb_per_s: int) -> str:
    return f"pool-{gb_per_s}" + "-untold" * (not rule.pool_declared)


def _best_rule(runner: Runner, workload: str) -> tuple[str, Contender]:
    """A rule is searched only if it meets the bar just above the best capacity so far."""
    (name, first), *others = _rules(10).items()
    best = runner.capacity(first, LMETRIC[COLUMNS.index(workload)], _variant(first, 10), 1)
    for other, rule in others:
        assert best.capacity
        if runner.carries(rule, above := float(f"{1.02 * best.capacity:.3g}"), _variant(rule, 10)):
            name, best = other, runner.capacity(rule, above, _variant(rule, 10))
    return name, best


def pool(bench: Bench) -> None:
    columns = []
    for workload in bench.workloads:
        with bench.on(workload) as runner:
            plain, own = gpu_only(runner, workload), with_pool(runner, workload)
            name, rule = _best_rule(runner, workload)
            assert rule.capacity and rule.score and own.score
            beside = runner.score(pooled(), rule.capacity, "pool-10")
            tiers = with_tiers(runner, workload)
        assert beside.tpot_s and rule.score.tpot_s
        tpots = f"{FIGURES['TPOT p99'](beside)} / {FIGURES['TPOT p99'](rule.score)}"
        column = {
            "GPU memory only": f"{plain.capacity:.3g}",
            "Private tiers": f"{tiers.capacity:.3g} ({ratio(tiers.capacity, plain.capacity)})",
            "One pool": f"{own.capacity:.3g} ({ratio(own.capacity, plain.capacity)})",
            **{f"There: {figure}": FIGURES[figure](own.score) for figure in AT_CAPACITY},
            "Best baseline with the pool": f"{rule.capacity:.3g}, {name}",
            "`aggregate` over it": ratio(own.capacity, rule.capacity),
            "TPOT p99 at its capacity, ours / its": f"{tpots} = {ratio(beside.tpot_s.p99, rule.score.tpot_s.p99)}",
            "TTFT p99 there": f"{FIGURES['TTFT p99'](beside)} / {FIGURES['TTFT p99'](rule.score)}",
        }
        columns.append(column)
    print_columns("Capacity with loads at 10 GB/s", bench.workloads, columns)


def slow_pool(bench: Bench) -> None:
    columns = []
    for workload in bench.workloads:
        column = {}
        with bench.on(workload) as runner:
            for speed in SPEEDS[1:]:
                load = with_pool(runner, workload, speed).capacity or 0
                rivals = {name: (rule, _variant(rule, speed)) for name, rule in _rules(speed).items()}
                rivals["private tiers"] = private(speed), f"private-{speed}"
                level = [
                    f"{name}, up to {runner.capacity(rival, load, tag, 1).capacity:.3g}"
                    for name, (rival, tag) in rivals.items()
                    if runner.carries(rival, load, tag)
                ]
                column[f"Pool at {speed} GB/s"] = f"{load:.3g}"
                column[f"What else carries that at {speed} GB/s"] = ", ".join(level) or "nothing"
        columns.append(column)
    print_columns("Capacity with slower loads", bench.workloads, columns)


def aggregators(bench: Bench) -> None:
    """At the capacity that the pool has with no fixed aggregator."""
    never = replace(pooled(), hands_off=False)
    layouts = {"No handoffs": (never, "no-handoffs"), "Any worker prefills for another": (pooled(), "pool-10")}
    layouts |= {f"And {count} fixed": (pooled(aggregators=count), "pool-10") for count in (1, 3)}
    _compare(bench, with_pool, layouts)


def dead_pool(bench: Bench) -> None:
    """Nothing tells the router. The load is 90% of what GPU memory alone carries."""
    columns = []
    for workload in bench.usual_workloads:
        with bench.on(workload) as runner:
            plain = gpu_only(runner, workload)
            load, span_s = float(f"{0.9 * (plain.capacity or 0):.3g}"), runner.yardstick.span_s
            dying = replace(pooled(), faults=Faults(pool_dead_s=(span_s / 3, 10 * span_s)))
            none, dies = runner.score(Deployment("aggregate", PROFILE), load), runner.score(dying, load, "dies")
        columns.append({"No pool": _shown(none), "The pool dies after a third of the run": _shown(dies)})
    print_columns("On time, slowdown and TPOT p99", bench.usual_workloads, columns)


def engine_flags(bench: Bench) -> None:
    """With private tiers, which is how the stacks start, at their capacity."""
    base = private()
    flags = {
        "First come, first served": (base, "private-10"),
        "Chunks of at most 2,048 tokens": (replace(base, longest_chunk=2048), "chunk-2048"),
        "Shortest prefill first": (replace(base, shortest_first=True), "shortest-first"),
    }
    _compare(bench, with_tiers, flags)


def _compare(bench: Bench, at: Callable[[Runner, str], Contender], rows: dict[str, tuple[Deployment, str]]) -> None:
    columns = []
    for workload in bench.usual_workloads:
        with bench.on(workload) as runner:
            load = at(runner, workload).capacity or 0
            columns.append({name: _shown(runner.score(each, load, tag)) for name, (each, tag) in rows.items()})
    print_columns("On time, slowdown and TPOT p99", bench.usual_workloads, columns)


def _shown(score: Score) -> str:
    return ", ".join(FIGURES[figure](score) for figure in ("On time", "Slowdown", "TPOT p99"))
