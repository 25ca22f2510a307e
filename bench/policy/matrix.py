"""The figures of one row of the matrix, and the capacity that each deployment choice gives."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from bench.policy.compare import PooledRuns, best_capacity, capacity, measure, race
from bench.policy.fleets import Scenario
from bench.policy.report import TableLine, bold_if, ratio
from bench.policy.rows import ROWS, MatrixRow
from bench.policy.saved_runs import Bench
from bench.policy.traffic import TRAFFIC
from loadgen.report.tables import FIGURES
from loadgen.report.text import MISSING, percent, seconds
from loadgen.simulate.deployment import Deployment

MATRIX = "The matrix: ours against the best plain rule, at half the load and at all of it"
CAPACITY = "Capacity, and the figures there: ours / the best rule's"
CHOICES = "Our capacity after one change to the deployment"

# Beyond these, a cell counts as a loss and is set in bold.
MAX_LATENCY = 1.05
MAX_POINTS_LOST = 1.0
MAX_BATCH_TIME = 1 / 0.97


class Matchup(NamedTuple):
    """Our outcome at one load, and those of the rules that were not beaten there."""

    ours: PooledRuns
    rules: dict[str, PooledRuns]

    @property
    def quickest(self) -> str:
        return min(self.rules, key=lambda name: self.rules[name].latency_s)

    @property
    def latency_ratio(self) -> float:
        return self.ours.latency_s / self.rules[self.quickest].latency_s

    @property
    def points_gained(self) -> float:
        """Our share on time less that of the most punctual rule, which need not be the quickest."""
        return 100 * (self.ours.on_time - max(rule.on_time for rule in self.rules.values()))


def matrix_lines(bench: Bench, row: MatrixRow) -> list[TableLine]:
    """Compare our policy with the rules at half the row's load and at all of it, and search if the row asks."""
    bench = row.fitted(bench)
    scenario = row.scenario
    cells = {
        "Workload": scenario.workload,
        "Worker": scenario.worker,
        "Memory": scenario.memory,
        "Load": f"{row.load:g}",
    }
    survivors = race(bench, scenario, row.load)
    if not survivors:
        return [TableLine(MATRIX, cells | {"Quickest rule": "**none is near this load**"})]
    is_batch = TRAFFIC[scenario.workload].is_batch
    loads = [row.load] if is_batch else [row.load / 2, row.load]
    matchups = [Matchup(measure(bench, scenario, scenario.ours(), load), race(bench, scenario, load)) for load in loads]
    lines = [TableLine(MATRIX, cells | _matchup_cells(matchups, is_batch))]
    if row.starts:
        lines.append(_capacity_line(bench, row, survivors))
    return lines


def our_capacity(bench: Bench, row: MatrixRow) -> float | None:
    """Return the default policy's capacity on a row that has searches."""
    assert row.starts
    return capacity(bench, row.scenario, row.scenario.ours(), row.starts.ours)


def _matchup_cells(matchups: list[Matchup], is_batch: bool) -> dict[str, str]:
    """Return the cells for a row's loads, of which the last is the busiest."""
    busy = matchups[-1]
    quickest = busy.rules[busy.quickest]
    max_latency = MAX_BATCH_TIME if is_batch else MAX_LATENCY
    latencies = []
    gains = []
    for matchup in matchups:
        latencies.append(bold_if(matchup.latency_ratio > max_latency, f"{matchup.latency_ratio:.2f}"))
        gains.append(bold_if(matchup.points_gained < -MAX_POINTS_LOST, f"{matchup.points_gained:+z.1f}"))
    is_carried = any(rule.carried for rule in busy.rules.values())
    return {
        "Quickest rule": f"`{busy.quickest}`" + ("" if is_carried else " (no rule carries this load)"),
        "Latency ratio": ", ".join(latencies),
        "On time": MISSING if is_batch else percent(busy.ours.on_time),
        "Points gained": MISSING if is_batch else ", ".join(gains),
        "Refused": ", ".join(_refusals(matchup.ours.refused) for matchup in matchups),
        "Stall p99, ours / its": f"{seconds(busy.ours.stall_p99_s)} / {seconds(quickest.stall_p99_s)}",
    }


def _capacity_line(bench: Bench, row: MatrixRow, survivors: dict[str, PooledRuns]) -> TableLine:
    """Search for our capacity and, if the row asks, for the best rule's."""
    assert row.starts
    scenario = row.scenario
    load = our_capacity(bench, row)
    columns = [_figures_at(bench, scenario, scenario.ours(), load)]
    cells = {"Workload": scenario.workload, "Memory": scenario.memory, "Best rule": "not searched", "Ratio": MISSING}
    if row.starts.rules:
        rule, rule_load = best_capacity(bench, scenario, survivors, row.starts.rules)
        cells |= {"Best rule": f"`{rule}`", "Ratio": ratio(load, rule_load)}
        columns.append(_figures_at(bench, scenario, scenario.rules()[rule], rule_load))
    for name in columns[0]:
        cells[name] = " / ".join(column.get(name, MISSING) for column in columns)
    return TableLine(CAPACITY, cells)


def _figures_at(bench: Bench, scenario: Scenario, deployment: Deployment, load: float | None) -> dict[str, str]:
    """Return a capacity that has been found, with the tails and refusals there."""
    if not load:
        return {"Capacity": "none"}
    outcome = measure(bench, scenario, deployment, load, may_stop=True)
    return {
        "Capacity": f"{load:g}",
        "TTFT p99": FIGURES["TTFT p99"](outcome.score),
        "TPOT p99": FIGURES["TPOT p99"](outcome.score),
        "Stall p99": seconds(outcome.stall_p99_s),
        "Refused": percent(outcome.refused) if outcome.refused else "0",
    }


def _refusals(share: float) -> str:
    if share == 0:
        return "0"
    return f"**{percent(share) if share >= 0.001 else '<0.1%'}**"


class DeploymentChoice(NamedTuple):
    """A change to one row's deployment. The router is not told of a change of speed."""

    row: str
    description: str
    change: Callable[[Deployment], Deployment]
    first_load: float


def _with_profile(deployment: Deployment, **changes: float) -> Deployment:
    return replace(deployment, profile=deployment.profile.model_copy(update=changes))


def _aggregator(deployment: Deployment) -> Deployment:
    return replace(deployment, aggregators=1)


def _aggregator_on_nvlink(deployment: Deployment) -> Deployment:
    """Add an aggregator whose link has half of NVLink 4's two-way 900 GB/s, and tell the router of that speed."""
    fast = _with_profile(_aggregator(deployment), link_bytes_per_s=450e9)
    assert fast.router_profile
    return replace(fast, router_profile=fast.router_profile.model_copy(update={"link_bytes_per_s": 450e9}))


def _tiers_at(gb_per_s: float) -> Callable[[Deployment], Deployment]:
    return lambda deployment: _with_profile(deployment, host_bytes_per_s=gb_per_s * 1e9)


def _pool_at(gb_per_s: float) -> Callable[[Deployment], Deployment]:
    return lambda deployment: _with_profile(deployment, pool_bytes_per_s=gb_per_s * 1e9)


def _no_slices(deployment: Deployment) -> Deployment:
    return replace(deployment, settings=deployment.settings.model_copy(update={"slice_s": 0}))


def _short_chunks(deployment: Deployment) -> Deployment:
    return replace(deployment, longest_chunk=2_048)


def _shortest_first(deployment: Deployment) -> Deployment:
    return replace(deployment, shortest_first=True)


AGENTIC_TIERS = "agentic/h20/private"
CLAUDE_CODE_TIERS = "claude-code/h20/private"
CLAUDE_CODE_POOL = "claude-code/h20/pool"
DEPLOYMENT_CHOICES = {
    "agentic/aggregator": DeploymentChoice(AGENTIC_TIERS, "One worker is an aggregator", _aggregator, 0.647),
    "agentic/nvlink": DeploymentChoice(AGENTIC_TIERS, "An aggregator, on NVLink", _aggregator_on_nvlink, 0.66),
    "claude-code/aggregator": DeploymentChoice(CLAUDE_CODE_TIERS, "One worker is an aggregator", _aggregator, 0.0625),
    "claude-code/nvlink": DeploymentChoice(
        CLAUDE_CODE_TIERS, "An aggregator, on NVLink", _aggregator_on_nvlink, 0.0625
    ),
    "claude-code/no-slices": DeploymentChoice(CLAUDE_CODE_TIERS, "No slices", _no_slices, 0.0483),
    "claude-code/short-chunks": DeploymentChoice(CLAUDE_CODE_TIERS, "Prefill chunks of 2,048", _short_chunks, 0.065),
    "claude-code/shortest-first": DeploymentChoice(
        CLAUDE_CODE_TIERS, "Shortest prefill first", _shortest_first, 0.0638
    ),
    "claude-code/tiers-25": DeploymentChoice(CLAUDE_CODE_TIERS, "Tiers load at 25 GB/s", _tiers_at(25), 0.0677),
    "claude-code/pool-6": DeploymentChoice(CLAUDE_CODE_POOL, "The pool loads at 6 GB/s", _pool_at(6), 0.069),
    "claude-code/pool-3": DeploymentChoice(CLAUDE_CODE_POOL, "The pool loads at 3 GB/s", _pool_at(3), 0.0503),
    "claude-code/pool-1": DeploymentChoice(CLAUDE_CODE_POOL, "The pool loads at 1 GB/s", _pool_at(1), 0.0374),
}


def choice_lines(bench: Bench, name: str) -> list[TableLine]:
    """Search for our capacity with one choice made, and compare it with that of the unchanged row."""
    choice = DEPLOYMENT_CHOICES[name]
    row = ROWS[choice.row]
    deployment = choice.change(row.scenario.ours())
    load = capacity(bench, row.scenario, deployment, choice.first_load)
    cells = {
        "Workload": row.scenario.workload,
        "Memory": row.scenario.memory,
        "Change": choice.description,
        "Over the unchanged row": ratio(load, our_capacity(bench, row)),
    }
    return [TableLine(CHOICES, cells | _figures_at(bench, row.scenario, deployment, load))]
