"""The `loadgen` command. Each name below is a module in `commands/` with a function of the same name."""

import importlib
import sys

import typer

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
    "calibrate",
    "ctxsweep",
)


def build_cli(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    app = new_cli("Shows what the router will do for your own traffic.")
    app.callback()(lambda: None)  # keeps a lone command a subcommand
    for name in names:
        app.command()(getattr(importlib.import_module(f"loadgen.commands.{name}"), name))
    return app


def main() -> None:
    # Importing only the command that was asked for keeps the others' libraries out of its start-up time.
    asked = tuple(name for name in sys.argv[1:2] if name in COMMANDS)
    run_cli(build_cli(asked or COMMANDS))


if __name__ == "__main__":
    main()
