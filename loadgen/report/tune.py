"""The table and flags of `loadgen tune`."""

from loadgen.report.text import Grid, say, whole
from loadgen.studies.tune import Tuning
from router.console import stdout


def print_tuning(tuning: Tuning) -> None:
    advice = tuning.advice
    least, most = tuning.moving_batch_sizes
    figures = {
        "Requests": tuning.requests,
        "Mean input tokens": tuning.mean_input_tokens,
        "Mean output tokens": tuning.mean_output_tokens,
        "KV tokens of a worker": tuning.kv_tokens,
        "Requests that fit": advice.capacity,
        "Batch size": advice.batch_size,
        "Token budget": advice.token_budget,
    }
    stdout.print(Grid(["", "Value"], [[name, whole(value)] for name, value in figures.items()]))
    say(*(f"{engine + ':':8}{flags}" for engine, flags in tuning.flags.items()))
    if not advice.capacity:
        say("Warning: a request of the mean length does not fit in a worker's KV.")
    if least < most:
        say(
            f"Over a moving window of {tuning.moving_window:,} requests the batch size runs "
            f"from {least:,} to {most:,}; the router's `max_active: auto` follows it."
        )
