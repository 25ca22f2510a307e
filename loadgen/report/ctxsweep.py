"""The table of `loadgen ctxsweep`."""

from loadgen.report.text import MISSING, Grid, number, say, seconds
from loadgen.studies.ctxsweep import Row, Sweep
from router.console import stdout


def print_sweep(sweep: Sweep) -> None:
    say(f"{sweep.model} at {sweep.url}, from {sweep.host}, {sweep.time}")
    say(*(f"GPU: {gpu}" for gpu in sweep.gpus or ["none named (nvidia-smi is asked, for a local server only)"]))
    if sweep.gpus:
        say(f"Other processes on the GPU: {'; '.join(sweep.other_gpu_processes) or 'none'}")
    header = ["num_ctx", "In force", "Total", "Load", "Tokens/s", "Size, GiB", "VRAM, GiB", "CPU/GPU"]
    stdout.print(Grid(header, [_sweep_row(row) for row in sweep.rows]))
    say(*(f"num_ctx {row.num_ctx or 'default'} failed: {row.error}" for row in sweep.rows if row.error))
    if sweep.recommended_context:
        reason = "ran; no GPU was used, so nothing could spill" if sweep.cpu_only else "stays wholly on the GPU"
        say(f"Recommended: num_ctx {sweep.recommended_context}, the largest that {reason}.")
    elif not sweep.cpu_only:
        say("No context stayed wholly on the GPU: try a smaller --num-ctx or a smaller model.")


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
