"""`aggregate` against the best baseline on other models and GPUs, whose profiles are estimates."""

from pathlib import Path

from bench.policy.bench import Bench, Runner, print_columns, ratio
from bench.policy.capacity import AT_CAPACITY, BASELINES
from loadgen.report.tables import FIGURES
from loadgen.runs.peers import usual_aggregators
from loadgen.runs.results.folder import Contender
from loadgen.runs.simulated.deployment import Deployment
from router.profiles import load_profile

# For each file in profiles/: the rule to search first, where its search starts, and where ours does.
STARTS = {"llama-3.1-70b": ("lmetric", 0.502, 0.696), "deepseek-r1": ("lmetric", 0.961, 1.15)}


def other_profiles(bench: Bench) -> None:
    columns = []
    with bench.on("agentic") as runner:
        for name, (likeliest, their_start, our_start) in STARTS.items():
            profile = load_profile(str(Path(__file__).with_name("profiles") / f"{name}.yaml"))
            rules = [Deployment(rule, profile, 8, usual_aggregators(rule, 8)) for rule in (likeliest, *BASELINES)]
            theirs = _best(runner, rules, their_start)
            ours = _best(runner, [Deployment("aggregate", profile, 8, count) for count in (1, 0)], our_start)
            assert ours.score and theirs.score
            column = {
                "`aggregate`": f"{ours.capacity:.3g}, with {ours.aggregators or 'no'} aggregator",
                "Best baseline": f"{theirs.capacity:.3g}, `{theirs.policy}`",
                "Ratio": ratio(ours.capacity, theirs.capacity),
            }
            for figure in AT_CAPACITY:
                column[f"{figure}, ours / its"] = f"{FIGURES[figure](ours.score)} / {FIGURES[figure](theirs.score)}"
            columns.append(column)
    print_columns("Capacity on `agentic`, and each one's figures there", list(STARTS), columns)


def _best(runner: Runner, deployments: list[Deployment], start: float) -> Contender:
    """After the first, one is searched only if it meets the bar just above the best capacity so far."""
    first, *others = deployments
    variant = first.profile.name
    best = runner.capacity(first, start, variant, 1)
    for other in others:
        assert best.capacity
        if other != first and runner.carries(other, above := float(f"{1.02 * best.capacity:.3g}"), variant):
            best = runner.capacity(other, above, variant, 1)
    return best
