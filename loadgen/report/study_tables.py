"""What the studies print in a terminal."""

from loadgen.report.tables import MISSING, Grid, number, percent, seconds
from loadgen.studies.breakdown import Breakdown
from loadgen.studies.calibrate import Calibration
from loadgen.studies.crossover import Crossover
from loadgen.studies.ctxsweep import Row, Sweep
from loadgen.studies.tune import Tuning
from router.console import stdout


def ratio_text(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"


def print_breakdown(study: Breakdown) -> None:
    rows, measured_rows = [], []
    for cell in study.cells:
        place = [f"{cell.input_tokens:,}", f"{cell.hit_ratio:.0%}"]
        linear = (cell.prefill_ms, cell.transfer_ms, cell.decode_ms, cell.total_ms)
        rows.append(place + _whole(*linear, cell.curve_prefill_ms, cell.curve_total_ms))
        if seen := cell.measured:
            counts = (seen.requests, seen.handoffs, seen.input_tokens)
            measured_rows.append(place + _whole(*counts, seen.ttft_ms, seen.decode_ms, seen.total_ms))
    header = ["Prefill,\nlinear", "KV\ntransfer", "Decode", "Total,\nlinear", "Prefill,\ncurve", "Total,\ncurve"]
    stdout.print(Grid(["Input", "Hits", *header], rows))
    _say(
        f"Milliseconds, from a model of {study.profile}, with {study.output_tokens:,} output tokens "
        f"at {study.tpot_ms:.3g} ms.",
        f"Linear prefill takes {study.prefill_token_ms:.3g} ms a token. The curve adds attention, "
        "which dominates long prompts.",
    )
    if study.run:
        header = ["Requests", "Handoffs", "Median\ninput", "TTFT", "Decode", "Total"]
        stdout.print(Grid(["Input", "Hits", *header], measured_rows))
        shown = sum(cell.measured.requests for cell in study.cells if cell.measured)
        _say(
            f"Median milliseconds in {study.run}, decode for {study.output_tokens:,} tokens.",
            f"{shown:,} of its {study.run_requests:,} requests finished and lie near a cell.",
        )


def print_crossover(study: Crossover) -> None:
    rows = [
        [
            *_whole(case.prompt_tokens, case.output_tokens),
            *(f"{ms:,.1f}" for ms in case.latency_ms.values()),
            case.winner,
        ]
        for case in study.cases
    ]
    links = [f"{link}, ms" for link in study.break_even]
    stdout.print(Grid(["Prompt", "Output", "Colocated, ms", *links, "Winner"], rows))
    for link, ratio in study.break_even.items():
        if ratio is None:
            _say(f"Over {link}, disaggregation never wins: the pool decodes no faster.")
        else:
            _say(f"Over {link}, disaggregation wins below a prompt/output ratio of {ratio_text(ratio)}.")
    _say("A model of one request from the given rates, with no queues and no cache.")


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
    stdout.print(Grid(["", "Value"], [[name, *_whole(value)] for name, value in figures.items()]))
    _say(*(f"{engine + ':':8}{flags}" for engine, flags in tuning.flags.items()))
    if not advice.capacity:
        _say("Warning: a request of the mean length does not fit in a worker's KV.")
    if least < most:
        _say(
            f"Over a moving window of {tuning.moving_window:,} requests the batch size runs "
            f"from {least:,} to {most:,}; the router's `max_active: auto` follows it."
        )


def print_calibration(calibration: Calibration) -> None:
    rows = [
        [name, *_whole(p.batch, p.tokens), seconds(p.measured_s), seconds(p.fitted_s), f"{p.error:+.1%}"]
        for name, fit in calibration.fits.items()
        for p in fit.points
    ]
    stdout.print(Grid(["Probe", "Batch", "Tokens", "Measured", "Fitted", "Error"], rows))
    for name, fit in calibration.fits.items():
        _say(f"The {name} fit's error: mean {percent(fit.mean_error)}, worst {percent(fit.worst_error)}.")
    values = calibration.profile.model_dump()
    rows = [
        [name, number(values[name], "{:,}" if isinstance(values[name], int) else "{:.4g}"), origin]
        for name, origin in calibration.origins.items()
    ]
    stdout.print(Grid(["Constant", "Value", "Origin"], rows))
    _say("Reported values are the engine's own. Kept ones were not measured, and come from --profile.")
    _say(*(f"Warning: {warning}" for warning in calibration.warnings))
    if calibration.transfer_error:
        _say(f"Transfer was not measured: {calibration.transfer_error}")


def print_sweep(sweep: Sweep) -> None:
    _say(f"{sweep.model} at {sweep.url}, from {sweep.host}, {sweep.time}")
    _say(*(f"GPU: {gpu}" for gpu in sweep.gpus or ["none named (nvidia-smi is asked, for a local server only)"]))
    if sweep.gpus:
        _say(f"Other processes on the GPU: {'; '.join(sweep.other_gpu_processes) or 'none'}")
    header = ["num_ctx", "In force", "Total", "Load", "Tokens/s", "Size, GiB", "VRAM, GiB", "CPU/GPU"]
    stdout.print(Grid(header, [_sweep_row(row) for row in sweep.rows]))
    _say(*(f"num_ctx {row.num_ctx or 'default'} failed: {row.error}" for row in sweep.rows if row.error))
    if sweep.recommended_context:
        reason = "ran; no GPU was used, so nothing could spill" if sweep.cpu_only else "stays wholly on the GPU"
        _say(f"Recommended: num_ctx {sweep.recommended_context}, the largest that {reason}.")
    elif not sweep.cpu_only:
        _say("No context stayed wholly on the GPU: try a smaller --num-ctx or a smaller model.")


def _sweep_row(row: Row) -> list[str]:
    return [
        str(row.num_ctx or "default"),
        "failed" if row.error else number(row.context, "{}"),
        seconds(row.total_s),
        seconds(row.load_s),
        number(row.tokens_per_s, "{:,.1f}"),
        *(MISSING if size is None else f"{size / 2**30:.2f}" for size in (row.size_bytes, row.vram_bytes)),
        MISSING if row.gpu_share is None else f"{1 - row.gpu_share:.0%}/{row.gpu_share:.0%}",
    ]


def _whole(*values: float) -> list[str]:
    return [f"{value:,.0f}" for value in values]


def _say(*lines: str) -> None:
    for line in lines:
        stdout.print(line, soft_wrap=True)
