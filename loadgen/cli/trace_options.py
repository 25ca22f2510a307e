"""The TRACE argument and its options, for every command that reads a trace."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from loadgen.cli.options import require_positive
from loadgen.traces.columns import parse_columns
from loadgen.traces.columns.values import UNIT_S
from loadgen.traces.workload import TraceSource, open_source
from loadgen.traces.workload.cuts import Cuts
from router.console import stderr, with_options
from router.inputs import InputError, suggest_name

_LOAD_HELP = "Multiple of the recorded rate; sessions/s for a trace with no clock."
_SPAN_HELP = "For how long new sessions keep starting."

LoadOption = Annotated[float | None, typer.Option("--load", metavar="X", callback=require_positive, help=_LOAD_HELP)]
SpanOption = Annotated[
    float | None, typer.Option("--span", metavar="SECONDS", callback=require_positive, help=_SPAN_HELP)
]

_TRACE_HELP = "A trace or log: a file, a folder, an archive, or `agentic`."
_COLUMN_HELP = "Which column holds what, such as timestamp=when; repeat for more."
_BLOCK_SIZE_HELP = "The tokens that a block id stands for; default: detected."
_TIME_UNIT_HELP = f"The unit of the trace's times: {', '.join(UNIT_S)}; default: detected."


def _option(flag: str, metavar: str | None, text: str, *, min: int | None = None) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, min=min, show_default=False, rich_help_panel="The trace")


def _open_trace(
    trace: Annotated[str, typer.Argument(metavar="TRACE", help=_TRACE_HELP)],
    column: Annotated[list[str] | None, _option("--column", "NAME=COLUMN", _COLUMN_HELP)] = None,
    block_size: Annotated[int | None, _option("--block-size", "TOKENS", _BLOCK_SIZE_HELP, min=1)] = None,
    time_unit: Annotated[str | None, _option("--time-unit", "UNIT", _TIME_UNIT_HELP)] = None,
    limit: Annotated[int | None, _option("--limit", "N", "Use only the first N requests.", min=1)] = None,
    sessions: Annotated[int | None, _option("--sessions", "N", "Use only the first N sessions.", min=1)] = None,
    max_turns: Annotated[int | None, _option("--max-turns", "N", "End each session after N turns.", min=1)] = None,
    max_think: Annotated[
        float | None, _option("--max-think", "SECONDS", "Shorten longer pauses between turns.", min=0)
    ] = None,
    min_output: Annotated[int, _option("--min-output", "TOKENS", "Lengthen shorter replies.", min=0)] = 0,
    max_output: Annotated[int | None, _option("--max-output", "TOKENS", "Shorten longer replies.", min=1)] = None,
    context: Annotated[
        int | None, _option("--context", "TOKENS", "End a session at its first longer request.", min=1)
    ] = None,
    main_only: Annotated[bool, _option("--main-only", None, "Leave sub-agents out.")] = False,
) -> TraceSource:
    """Read and cut the trace, and print what was guessed or left out."""
    time_unit = time_unit.lower() if time_unit else None
    if time_unit and time_unit not in UNIT_S:
        raise InputError(f"--time-unit: unknown unit; {suggest_name(time_unit, UNIT_S)}")
    cuts = Cuts(
        limit=limit,
        sessions=sessions,
        max_turns=max_turns,
        max_think_s=max_think,
        min_output=min_output,
        max_output=max_output,
        context=context,
        main_only=main_only,
    )
    columns = parse_columns(column or ())
    with stderr.status("Reading the trace"):
        source = open_source(trace, cuts, block_size=block_size, time_unit=time_unit, columns=columns)
    _print_notes(source.notes)
    return source


takes_trace = with_options(_open_trace)
"""Gives a command these options, and the trace as its first argument."""


def print_new_notes(notes: Sequence[str], source: TraceSource) -> list[str]:
    """Print and return a workload's own notes. Those of its source come first, and were printed when it was read."""
    new_notes = list(notes[len(source.notes) :])
    _print_notes(new_notes)
    return new_notes


def compact_to_context(source: TraceSource, context: int) -> tuple[TraceSource, list[str]]:
    """Compact the conversations that outgrow the engines' context. Also print and return notes on what that changes."""
    compacted = source.within_context(context)
    notes = [note for note in compacted.trace.notes if note not in source.trace.notes]
    _print_notes(notes)
    return compacted, notes


def _print_notes(notes: Sequence[str]) -> None:
    for note in notes:
        stderr.print(note, soft_wrap=True)
