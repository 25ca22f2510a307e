"""What a capacity search means, in words, and the settings that follow from it."""

import math
from collections.abc import Sequence
from typing import Any

import yaml

from loadgen.fleet.pool import MOONCAKE_FILL
from loadgen.runs.peers import PEERS
from loadgen.runs.simulated.capacity import RESOLUTION, Ladder

FIRST_PORT = 8100  # where `loadgen fleet` starts
PRIVATE, POOLED = " + host KV", " + KV pool"  # labels
_MEMORY = {"": "GPU memory alone", PRIVATE: "private host memory", POOLED: "one pool"}  # simplest first


def recommended(ranked: Sequence[Ladder]) -> Ladder | None:
    """The best that the router can serve. Where the search cannot tell layouts apart, the simplest."""
    servable = [ladder for ladder in ranked if ladder.deployment.policy not in PEERS]
    if not servable or not (most := servable[0].capacity):
        return next(iter(servable), None)
    close = [ladder for ladder in servable if (ladder.capacity or 0) * (RESOLUTION + 0.005) >= most]
    return min(close, key=lambda ladder: ([*_MEMORY].index(ladder.label), ladder.deployment.aggregators))


def verdict(ranked: Sequence[Ladder], load_unit: str) -> str:
    best, choice = ranked[0], recommended(ranked)
    if not best.capacity:
        return _nothing_meets_the_bar(best, choice)
    lines = []
    if choice and choice.capacity:
        sessions = f"about {choice.result.concurrent_sessions:,.0f} sessions at once"
        lines.append(f"Run {_name(choice)}. It carries {choice.capacity:.3g} {load_unit}, {sessions}.")
        lines += _comparisons(choice, ranked)
    if best.deployment.policy in PEERS and (not choice or best.capacity > (choice.capacity or 0)):
        lines.append(
            f"{best.deployment.policy} carries the most, {best.capacity:.3g} {load_unit}. It is another router's rule, "
            "which `router serve` does not offer: try that router on this traffic with `loadgen replay`."
        )
    if not choice:
        lines.append("Add `--policy aggregate` to get a config for this router.")
    return " ".join(lines)


def config(choice: Ladder, profile: str) -> str:
    deployment, settings = choice.deployment, choice.deployment.settings
    urls = [f"http://127.0.0.1:{FIRST_PORT + number}" for number in range(deployment.workers)]
    document: dict[str, Any] = {
        "version": 1,
        "policy": deployment.policy,
        "heavy_threshold": settings.heavy_threshold,
        **settings.model_dump(exclude={"heavy_threshold"}, exclude_defaults=True),
        **({"kv_pool": deployment.pool_tokens} if deployment.pool_tokens else {}),
        "profile": profile,
        "workers": urls[deployment.aggregators :],
        "aggregators": urls[: deployment.aggregators],
    }
    return "# The addresses are those of `loadgen fleet`: put your own in.\n" + yaml.safe_dump(
        document, sort_keys=False
    )


def node_settings(choice: Ladder) -> str:
    """For deploy/up.py. The memory is for each GPU, and a worker is taken to have one."""
    deployment, profile, settings = choice.deployment, choice.deployment.profile, choice.deployment.settings
    tokens = profile.host_kv_tokens or deployment.pool_tokens / deployment.workers / MOONCAKE_FILL
    router = {"policy": deployment.policy} | settings.model_dump(exclude_defaults=True)
    lines = {
        "AGGREGATORS": deployment.aggregators,
        "HOST_CACHE_GB": math.ceil(tokens * profile.kv_token_bytes / 1e9),
        "KV_POOL": "mooncake" if deployment.pool_tokens else "",
        **{f"ROUTER_{key.upper()}": value for key, value in router.items()},
    }
    note = f"# For {deployment.workers} workers. With several GPUs in each, divide HOST_CACHE_GB by their number.\n"
    return note + "".join(f"{name}={value}\n" for name, value in lines.items())


def _comparisons(choice: Ladder, ranked: Sequence[Ladder]) -> list[str]:
    policy, aggregators, lines = choice.deployment.policy, choice.deployment.aggregators, []
    same = [ladder for ladder in ranked if ladder.deployment.policy == policy]
    if rival := next((ladder for ladder in ranked if ladder.deployment.policy != policy), None):
        # Only one policy is tried with host memory, so the two are compared on GPU memory alone.
        own = next((ladder for ladder in same if not ladder.label), choice)
        alone = "On GPU memory alone the" if choice.label else "The"
        lines.append(f"{alone} best other policy, {rival.deployment.policy}, {_carries(rival, own)}.")
    layouts = [ladder for ladder in same if ladder.label == choice.label]
    if other := next((other for other in layouts if bool(other.deployment.aggregators) != bool(aggregators)), None):
        opening = "Aggregators pay here" if aggregators else "No aggregator is best here"
        lines.append(f"{opening}: with {_layout(other)} it {_carries(other, choice)}.")
    for label, memory in _MEMORY.items():
        if label != choice.label and (best := next((ladder for ladder in same if ladder.label == label), None)):
            lines.append(f"With {memory} it {_carries(best, choice)}.")
    if choice.label == POOLED:
        speed = choice.deployment.profile.pool_bytes_per_s / 1e9
        lines.append(f"That takes a pool that loads at {speed:.3g} GB/s, which `router check` and `calibrate` measure.")
    return lines


def _nothing_meets_the_bar(best: Ladder, choice: Ladder | None) -> str:
    score, causes = best.result.score, best.result.causes
    lines = ["No policy meets the bar, even on a nearly idle fleet."]
    for cause, count in causes.most_common(1):
        lines.append(f"Under {best.deployment.policy}, {count / score.requests:.0%} of requests {cause}.")
    if score.slowdown and not causes:
        lines.append(f"Requests take {score.slowdown:.1f}× their ideal time, mostly to compute what was cached before.")
    lines.append("The table ranks the policies by the share on time at that load.")
    if choice:
        lines.append(f"The best that the router offers is {_name(choice)}.")
    return " ".join(lines)


def _carries(ladder: Ladder, choice: Ladder) -> str:
    if not ladder.capacity:
        return "misses the bar at every load"
    if not choice.capacity:
        return "carries more"
    change = ladder.capacity / choice.capacity - 1
    if abs(change) <= RESOLUTION - 0.995:
        return "carries about the same"
    return f"carries {abs(change):.0%} {'more' if change > 0 else 'less'}"


def _layout(ladder: Ladder) -> str:
    count = ladder.deployment.aggregators
    return f"{count or 'no'} aggregator{'s' * (count > 1)}"


def _name(ladder: Ladder) -> str:
    deployment = ladder.deployment
    host = ""
    if deployment.pool_tokens:
        host = f" and a KV pool of {deployment.pool_tokens:,} tokens"
    elif ladder.label:
        host = f" and {deployment.profile.host_kv_tokens:,} tokens of host KV on each"
    return f"{deployment.policy} with {_layout(ladder)} among {deployment.workers} workers{host}"
