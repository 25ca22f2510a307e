"""The `loadgen` command. Each name below is a module in `commands/` with a function of the same name."""

import importlib
import math
import sys
from typing import Any

import typer
from typer.core import TyperCommand

from router.console import new_cli, run_cli

COMMANDS = (
    "demo",
    "fleet",
    "replay",
    "simulate",
    "capacity",
    "report",
    "analyze",
    "convert",
    "tune",
    "breakdown",
    "crossover",
    "profile",
    "calibrate",
    "ctxsweep",
)


class _Command(TyperCommand):
    """Refuses NaN in every option: it passes any `min` and `max`, since no comparison with it is true."""

    def invoke(self, ctx: Any) -> Any:
        for option in self.params:
            if isinstance(value := ctx.params.get(option.name), float) and math.isnan(value):
                raise typer.BadParameter("must be a number", ctx, param_hint=option.opts[0])
        return super().invoke(ctx)


def build_cli(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    app = new_cli("Shows what the router will do for your own traffic.")
    for name in names:
        app.command(cls=_Command)(getattr(importlib.import_module(f"loadgen.commands.{name}"), name))
    return app


def main() -> None:
    # Importing only the command that was asked for keeps the others' libraries out of its start-up time.
    asked = tuple(name for name in sys.argv[1:2] if name in COMMANDS)
    run_cli(build_cli(asked or COMMANDS))


if __name__ == "__main__":
    main()
