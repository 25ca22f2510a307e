"""Past capacity: sustained overload, crowds of agents, and a short surge."""

from dataclasses import replace

import msgspec

from bench.policy.matrix import our_capacity
from bench.policy.report import TableLine, bold_if, ratio
from bench.policy.rows import ROWS
from bench.policy.runs import LIMITS, OverloadCounts
from bench.policy.saved_runs import Bench
from loadgen.report.text import MISSING, percent
from loadgen.runs.clients import SDK_RETRIES, Clients
from loadgen.runs.records import Record
from loadgen.simulate.deployment import Deployment
from loadgen.simulate.rival_policies import default_aggregators
from loadgen.simulate.simulation import Simulation
from loadgen.traces.workload import Surge, open_source
from loadgen.traces.workload.cuts import Cuts
from router.profiles import load_profile

OVERLOAD = "Sustained overload, with private tiers. Each cell has 1 key, then 500"
CROWDS = "Turns a second in a crowd, with private tiers"
SURGE = "A short surge, with the SDKs' retries"

MULTIPLES = (1.5, 3, 10)
MANY_KEYS = 500
MANY_KEYS_SEEDS = 1  # to save time
# Agents in a crowd: about what the fleet holds, and several times that.
CROWD_SIZES = {"agentic": (32, 256), "claude-code": (48, 192), "claude-code-whole": (48, 192)}
CROWD_SPAN_SHARE = 0.5  # a crowd fills the fleet at once

SURGE_POLICIES = ("aggregate", "threshold", "cache-aware")
SURGE_WORKERS = 8
SURGE_CUTS = Cuts(max_turns=12)
LOAD_BEFORE_SURGE = 0.35  # sessions a second, which the best of the rivals' rules carry well
EIGHTFOLD_SURGE = Surge(8, 82.5, 82.5)  # the second quarter of the span
SURGE_SPAN_S = 330.0
SURGE_END_S = 450.0  # an overloaded fleet would need many minutes to finish

# Below these, a cell counts as a loss and is set in bold.
MIN_GOODPUT = 0.95
MIN_LATER_TURNS_ON_TIME = 0.85
MIN_BIG_ADMITTED = 0.5
MIN_THROUGHPUT = 0.97


def overload_lines(bench: Bench, workload: str) -> list[TableLine]:
    """Start sessions at multiples of our capacity, and compare the goodput with that at capacity."""
    row = ROWS[f"{workload}/h20/private"]
    load = our_capacity(bench, row)
    if load is None:
        return [TableLine(OVERLOAD, {"Workload": workload, "Load": "**no load is carried**"})]

    def window(multiple: float, keys: int) -> OverloadCounts:
        deployment = row.scenario.ours()
        seeds = bench.seeds if keys == 1 else bench.seeds[:MANY_KEYS_SEEDS]
        return _summed([bench.overload(row.scenario, deployment, multiple * load, seed, keys) for seed in seeds])

    at_capacity = window(1, keys=1)
    lines = []
    for multiple in MULTIPLES:
        columns = [_overload_cells(window(multiple, keys), at_capacity) for keys in (1, MANY_KEYS)]
        cells = {name: ", ".join(column[name] for column in columns) for name in columns[0]}
        lines.append(TableLine(OVERLOAD, {"Workload": workload, "Load": f"{multiple:g}×"} | cells))
    return lines


def _overload_cells(window: OverloadCounts, at_capacity: OverloadCounts) -> dict[str, str]:
    """Return the cells for one multiple of the load and one number of keys."""
    goodput = (window.on_time / window.length_s) / (at_capacity.on_time / at_capacity.length_s)
    later_on_time = window.later_turns_on_time / max(1, window.later_turns)
    admitted = window.sessions_admitted / max(1, window.sessions)
    big_admitted = MISSING
    if window.big_sessions and admitted:
        big_over_all = window.big_sessions_admitted / window.big_sessions / admitted
        big_admitted = bold_if(big_over_all < MIN_BIG_ADMITTED, f"{big_over_all:.2f}")
    return {
        "Goodput over that at capacity": bold_if(goodput < MIN_GOODPUT, f"{goodput:.2f}"),
        "Later turns on time": bold_if(later_on_time < MIN_LATER_TURNS_ON_TIME, percent(later_on_time)),
        "Sessions admitted": percent(admitted),
        "Big first prompts admitted, over all": big_admitted,
    }


def crowd_lines(bench: Bench, workload: str, agents: int) -> list[TableLine]:
    """Compare our throughput in a crowd with that of the rule that has the most on the first seed."""
    scenario = ROWS[f"{workload}/h20/private"].scenario
    rules = scenario.rules()
    bench = replace(bench, span_share=CROWD_SPAN_SHARE)

    def turns_per_s(deployment: Deployment, seeds: tuple[int, ...]) -> float:
        window = _summed([bench.overload(scenario, deployment, 0, seed, crowd=agents) for seed in seeds])
        return window.served / window.length_s

    best = max(rules, key=lambda name: turns_per_s(rules[name], bench.seeds[:1]))
    theirs = turns_per_s(rules[best], bench.seeds)
    ours = turns_per_s(scenario.ours(), bench.seeds)
    cells = {
        "Workload": workload,
        "Agents": str(agents),
        "Best rule": f"`{best}`",
        "Ours / its": f"{ours:.2f} / {theirs:.2f}",
        "Ratio": bold_if(ours < MIN_THROUGHPUT * theirs, ratio(ours, theirs)),
    }
    return [TableLine(CROWDS, cells)]


def surge_lines(bench: Bench) -> list[TableLine]:
    """Simulate a surge on a fleet with GPU memory only. A request that has not ended with the run counts as late."""
    source = open_source("agentic", SURGE_CUTS)
    workloads = [
        source.workload_with_surge(LOAD_BEFORE_SURGE, seed, SURGE_SPAN_S, EIGHTFOLD_SURGE) for seed in bench.seeds
    ]
    requests = sum(workload.requests for workload in workloads)
    lines = []
    for policy in SURGE_POLICIES:
        deployment = Deployment(policy, load_profile(), SURGE_WORKERS, default_aggregators(policy, SURGE_WORKERS))
        records: list[Record] = []
        for workload in workloads:
            records += Simulation(workload, deployment, Clients(SDK_RETRIES)).records(SURGE_END_S)
        cells = {
            "Policy": f"`{policy}`",
            "On time": percent(sum(map(LIMITS.on_time, records)) / requests),
            "Refused": percent(sum(record.refused for record in records) / requests),
            "Not ended": percent(1 - len(records) / requests),
        }
        lines.append(TableLine(SURGE, cells))
    return lines


def _summed(windows: list[OverloadCounts]) -> OverloadCounts:
    """Return the sum of each count over these runs."""
    by_count = zip(*map(msgspec.structs.astuple, windows), strict=True)
    return OverloadCounts(*map(sum, by_count))
