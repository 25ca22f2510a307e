"""Eight workers, half of them 2.5 times slower. The router is not told which."""

from dataclasses import replace

from bench.policy.bench import PROFILE, Bench, print_table, ratio
from bench.policy.host_memory import RULES
from loadgen.runs.peers import usual_aggregators
from loadgen.runs.simulated.deployment import Deployment, Hardware

SLOWDOWN = 2.5
TIMES = ("prefill_token_s", "prefill_pair_s", "step_base_s", "step_experts_s", "step_token_s")
SLOW_PROFILE = PROFILE.model_copy(update={name: SLOWDOWN * getattr(PROFILE, name) for name in TIMES})
MIXED = Deployment("aggregate", PROFILE, mixed=(Hardware(slowdown=SLOWDOWN),) * 4)


def mixed(bench: Bench) -> None:
    """The slow half on its own is scored against its own profile, which allows it later first tokens."""
    with bench.on("agentic") as runner:
        quick = runner.capacity(Deployment("aggregate", PROFILE, 4), 0.287, first_stride=1).capacity or 0
        slow = runner.capacity(Deployment("aggregate", SLOW_PROFILE, 4), 0.0663, "slow", 1).capacity or 0
        ours = runner.capacity(MIXED, 0.335, "mixed", 1).capacity or 0
        rules = [
            replace(MIXED, policy=name, aggregators=usual_aggregators(name, 8)) for name in (*RULES, "round-robin")
        ]
        best = runner.capacity(rules[0], 0.24, "mixed", 1)
        for rule in rules[1:]:
            if runner.carries(rule, above := float(f"{1.02 * (best.capacity or 0):.3g}"), "mixed"):
                best = runner.capacity(rule, above, "mixed")
    rows = [
        ["The four quick workers alone", f"{quick:.3g}"],
        ["The four slow ones alone", f"{slow:.3g}"],
        ["All eight", f"{ours:.3g} ({ratio(ours, quick + slow)} the sum)"],
        [f"The best baseline on all eight, `{best.policy}`", f"{best.capacity:.3g}"],
    ]
    print_table("Capacity of a mixed fleet", ["", "agentic"], rows)
