"""Finds what would keep a search from a full verdict, so that the user hears of it before the search starts."""

from loadgen.runs.score import MIN_ON_TIME_SHARE
from loadgen.search.candidates import Candidates, is_servable
from loadgen.search.traffic import SearchTraffic, ideal_times
from loadgen.traces.workload.caveats import no_verdict
from router.scheduling import DEFAULT_POLICY, Profile

NO_LOAD = "Give --agents to learn whether your own load fits."
NO_CONFIG = f"Add `--policy {DEFAULT_POLICY}` to get a config for this router."


def obstacles(traffic: SearchTraffic, candidates: Candidates, has_load: bool) -> list[str]:
    """Return a sentence or two on each."""
    found = []
    if shortness := traffic.source.too_short_reason:
        found.append(f"{no_verdict(shortness)} The search will give only a first guess.")
    elif not has_load:
        found.append(f"The trace does not say how many agents work at once. {NO_LOAD}")

    tpot_s = min(_idle_tpot_s(traffic, split.profile) for split in candidates.splits)
    if tpot_s > traffic.limits.tpot_s:
        found.append(
            f"No load will meet the SLO: even on an idle worker, {1 - MIN_ON_TIME_SHARE:.0%} of replies take "
            f"{tpot_s * 1e3:.0f} ms or more for each token, and --tpot-limit is {traffic.limits.tpot_s * 1e3:g}. "
            "Raise that, or give faster workers."
        )
    if not is_servable(candidates.main_policy):
        found.append(f"`router serve` offers none of these policies. {NO_CONFIG}")
    return found


def _idle_tpot_s(traffic: SearchTraffic, profile: Profile) -> float:
    """Return the lowest TPOT limit with which an idle worker would have enough of its replies on time."""
    tpots_s = sorted(
        (ideal.latency_s - ideal.prefill_s) / max(1, turn.output_tokens - 1)
        for turn, ideal in ideal_times(traffic.source.trace, profile)
    )
    return tpots_s[int(MIN_ON_TIME_SHARE * len(tpots_s))]
