"""Prints the result of `loadgen analyze`."""

from loadgen.formatting import duration, rounded
from loadgen.report.text import Grid, percent, seconds, whole
from loadgen.studies.analyze import Analysis, Demands, Tally, WhatIf
from router.console import stdout


def print_analysis(analysis: Analysis) -> None:
    shape = analysis.shape
    title = f"{analysis.trace}: {shape.requests:,} requests in {shape.sessions:,} sessions"
    if shape.duration_s is not None:
        title += f" over {duration(shape.duration_s)}"
    stdout.print(f"{title}\n", style="bold")
    if analysis.demands:
        _print_demands(analysis.demands, analysis.rule.heavy_threshold)
    _print_shape(analysis)

    rule = analysis.rule
    title = f"The `threshold` policy at {rule.heavy_threshold:,} new tokens, with {analysis.combined} combined workers"
    stdout.print(title, style="bold")
    stdout.print(_offloading_table(rule))
    new_tokens = {"New, offloaded": rule.offloaded_new_tokens, "New, colocated": rule.colocated_new_tokens}
    stdout.print(_distributions_table(new_tokens))

    stdout.print(f"Other thresholds, at {analysis.load:g} {analysis.load_unit}", style="bold")
    stdout.print(_thresholds_table(analysis.sweep))
    stdout.print(f"Times are computed from the profile {analysis.profile}, not measured.")
    for warning in analysis.warnings:
        stdout.print(f"Warning: {warning}", style="yellow")


def _print_demands(demands: Demands, heavy_threshold: int) -> None:
    """Print what the default policy has to work with: cache hits to keep, prefills to slice, and memory to share."""
    stdout.print("What matters for the default policy, `aggregate`", style="bold")
    for note in demands.notes:
        stdout.print(note)
    stdout.print(_prefills_table(demands))

    saving = 1 - demands.prefill_s / demands.uncached_prefill_s
    stdout.print(f"Cache: hits save up to {percent(saving)} of the prefill time, if sessions stay with their caches.")
    if demands.heavy_first_turns.requests or demands.heavy_later_turns.requests:
        stdout.print(
            f"Stalls: a heavy prefill has {heavy_threshold:,} new tokens or more. In one piece it would stall its "
            "worker's replies, so the router sends it in slices."
        )
    else:
        stdout.print(f"Stalls: no prefill is heavy, since none has {heavy_threshold:,} new tokens or more.")
    memory = f"Memory: a worker's KV cache holds {rounded(demands.sessions_per_worker, 2)} prompts of the mean length."
    if demands.pause_p50_s is not None:
        memory += (
            f" A session needs its KV again after a pause of {seconds(demands.pause_p50_s)} (p50) "
            f"to {seconds(demands.pause_p90_s)} (p90)."
        )
    stdout.print(memory)
    stdout.print("`loadgen capacity` says how many agents a fleet can serve.\n")


def _prefills_table(demands: Demands) -> Grid:
    groups = {
        "Light": demands.light,
        "Heavy first turns": demands.heavy_first_turns,
        "Heavy later turns": demands.heavy_later_turns,
    }
    rows = [
        [name, whole(group.requests), percent(group.total_s / demands.prefill_s), seconds(group.median_s)]
        for name, group in groups.items()
    ]
    return Grid(["", "Requests", "Share of prefill time", "Median prefill"], rows)


def _print_shape(analysis: Analysis) -> None:
    """Print the trace's lengths and cache hits."""
    shape = analysis.shape
    stdout.print("The trace as recorded", style="bold")
    lengths = {"Input tokens": shape.input_tokens, "Output tokens": shape.output_tokens, "Turns": shape.turns}
    stdout.print(_distributions_table(lengths))

    hit_ratio = percent(shape.ideal_hit_ratio)
    if shape.logged_hit_ratio is not None:
        hit_ratio += f" (the log itself reports {percent(shape.logged_hit_ratio)})"
    stdout.print(
        f"With one unbounded cache the hit ratio is {hit_ratio}. Even then {percent(shape.heavy_request_share)} "
        f"of requests are heavy, with {percent(shape.heavy_token_share)} of the new tokens.\n"
    )


def _distributions_table(tallies: dict[str, Tally]) -> Grid:
    columns = ["mean", "p50", "p90", "p99", "max", "total"]
    rows = [[name, *(whole(getattr(tally, column)) for column in columns)] for name, tally in tallies.items()]
    return Grid(["", *columns], rows)


def _offloading_table(rule: WhatIf) -> Grid:
    requests = rule.offloaded_requests + rule.colocated_requests
    rows = [
        ["Offloaded requests", whole(rule.offloaded_requests), percent(rule.offloaded_requests / requests)],
        ["Colocated requests", whole(rule.colocated_requests), percent(rule.colocated_requests / requests)],
        ["Offloaded sessions, one turn (transfer wasted)", whole(rule.offloaded_single_turn_sessions), ""],
        ["Offloaded sessions, more turns", whole(rule.offloaded_multi_turn_sessions), ""],
        ["  their later turns, with no transfer", whole(rule.later_turns), ""],
        ["  those turns' input tokens", whole(rule.later_turn_input_tokens), ""],
        ["Tokens transferred, and share of all input", whole(rule.transfer_tokens), percent(rule.transfer_share)],
        ["  as KV", f"{rule.transfer_bytes / 1e9:,.1f} GB", ""],
        ["  reduction against transferring every turn", "", percent(rule.transfer_reduction)],
        ["Aggregator's prefill time, and how busy", seconds(rule.aggregator_prefill_s), percent(rule.aggregator_busy)],
    ]
    return Grid(["", "Amount", "Share"], rows)


def _thresholds_table(rules: list[WhatIf]) -> Grid:
    rows = [
        [
            whole(rule.heavy_threshold),
            whole(rule.offloaded_requests),
            whole(rule.offloaded_single_turn_sessions),
            percent(rule.transfer_share),
            percent(rule.aggregator_busy),
            percent(rule.link_busy),
        ]
        for rule in rules
    ]
    return Grid(["Threshold", "Offloaded", "Wasted", "Input moved", "Aggregator busy", "Link busy"], rows)
