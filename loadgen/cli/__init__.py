"""The `loadgen` command line.

Each command is a function in the module of the same name. The `*options.py` modules hold the options that commands
share. Only the module of the command that is being run gets imported, which keeps `loadgen --help` fast.
"""

import importlib
import math
import sys
from collections.abc import Collection
from concurrent.futures import BrokenExecutor
from typing import Any

import typer
from typer.core import TyperCommand

from loadgen.memory import OUT_OF_MEMORY_ADVICE, within_free_memory
from loadgen.processes import sigterm_as_ctrl_c
from router.console import new_cli, run_cli
from router.inputs import InputError

COMMANDS = {
    "demo": "Compare this router with two plain routing rules, on simulated workers. About a minute; no GPU.",
    "fleet": "Run simulated vLLM or SGLang workers on real HTTP ports, with faults that you can inject.",
    "replay": "Send a trace to a live URL on the trace's own schedule, and score the replies.",
    "simulate": "Run a trace through the router's scheduler and an engine model, in virtual time.",
    "capacity": "Find how many agents your node can serve at once, and what host memory and the router each add.",
    "report": "Compare saved runs, in a table and on one HTML page.",
    "analyze": "Show a trace's lengths, cache hits and heavy prefills, and what the `threshold` policy would do.",
    "convert": "Write a trace, or a part or sample of its sessions, as chat-trace JSON lines.",
    "tune": "Print the vLLM and SGLang batch flags that suit a trace.",
    "breakdown": "Split a disaggregated request's latency into prefill, KV transfer and decode.",
    "crossover": "Compare colocated serving with disaggregation over RDMA and over TCP.",
    "profile": "Estimate a profile from a model's config.json and a GPU's data sheet. It needs no GPU.",
    "calibrate": "Measure a worker's prefill, decode, KV capacity, transfers and loads, and write them as a profile.",
    "ctxsweep": "Find the largest context that an Ollama model runs without spilling from the GPU.",
}
"""Each command's name and help text."""


class _CheckedCommand(TyperCommand):
    """A command that refuses NaN in every option, and reports running out of memory as a clear error."""

    def invoke(self, ctx: Any) -> Any:
        for option in self.params:
            value = ctx.params.get(option.name)
            # NaN passes any `min` and `max`, since no comparison with it is true.
            if isinstance(value, float) and math.isnan(value):
                raise typer.BadParameter("must be a number", ctx, param_hint=option.opts[0])
        try:
            with within_free_memory():
                return super().invoke(ctx)
        except MemoryError:
            problem = "out of memory"
        except BrokenExecutor:
            problem = "a worker process was killed, most likely because memory ran out"
        # Outside the `except` blocks, the first error's traceback no longer keeps the command's data in memory.
        raise InputError(f"{problem}. {OUT_OF_MEMORY_ADVICE}")


def build_cli(runnable: Collection[str] = COMMANDS) -> typer.Typer:
    """Return the command line. Every command is listed in its help, but only the `runnable` ones are imported."""
    app = new_cli("Shows what the router will do for your own traffic.")
    for name, help_text in COMMANDS.items():
        if name in runnable:
            module = importlib.import_module(f"loadgen.cli.{name}")
            epilog = getattr(module, "EPILOG", None)
            app.command(name, help=help_text, epilog=epilog, cls=_CheckedCommand)(getattr(module, name))
        else:
            app.command(name, help=help_text)(_not_imported)
    return app


def _not_imported() -> None:
    raise AssertionError("this command was registered only to be listed")


def main() -> None:
    # No option before the command takes a value, so the first plain word is the command.
    words = [word for word in sys.argv[1:] if not word.startswith("-")]
    with sigterm_as_ctrl_c():
        run_cli(build_cli(runnable=words[:1]))
