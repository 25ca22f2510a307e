"""What the `router` and `loadgen` commands share: their output, their exit statuses and their event loop.

`--help` loads this module, so each function imports the slow libraries that it needs itself.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Coroutine, Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import typer
from rich.cells import cell_len
from rich.console import Console

from router.inputs import InputError, describe_error

T = TypeVar("T")
Command = Callable[..., None]

FILE_LIMIT_IF_UNLIMITED = 10_240  # macOS reports no hard limit, but may refuse a soft limit above this

# Markup is off so that users' text stays text.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]


def print_json(document: object) -> None:
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(document)).decode())


def printable(text: str) -> str:
    """Return a user's text with its control characters written as escapes, so that a terminal obeys none."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], right_aligned: Collection[str] = ()) -> None:
    """Print plain columns, one line for each row. No cell is cut, however narrow the terminal is."""
    lines = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for heading, width, cell in zip(headings, widths, line, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if heading in right_aligned else cell + padding)
        print("  ".join(cells).rstrip())


def run_async(main: Coroutine[Any, Any, T]) -> T:
    """Run a command's coroutine to its end, on uvloop where that is installed."""
    import asyncio

    try:
        from uvloop import new_event_loop
    except ImportError:
        from asyncio import new_event_loop  # type: ignore[assignment]

    _raise_file_limit()
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(main)


def _raise_file_limit() -> None:
    """Allow this process as many open files as the system does. The usual 1,024 are enough for only 500 streams."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted_limit = FILE_LIMIT_IF_UNLIMITED if hard_limit == resource.RLIM_INFINITY else hard_limit
        if wanted_limit > soft_limit:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted_limit, hard_limit))


def new_cli(summary: str) -> typer.Typer:
    """Return a program that has `--help` and `--version`, and no commands yet."""
    app = typer.Typer(help=summary, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def options(_: bool = typer.Option(False, "--version", callback=_show_version, help="Show the version.")) -> None:
        pass

    return app


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print("prefill-router", version("prefill-router"))
        raise typer.Exit


def with_options(shared_options: Callable[..., T]) -> Callable[[Command], Command]:
    """Return a decorator that gives a command a group of options which several commands share.

    The options are the parameters of `shared_options`. Its result becomes the command's first argument.
    """

    def decorate(command: Command) -> Command:
        shared = inspect.signature(shared_options, eval_str=True).parameters
        first, *own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *shared.values())]

        @functools.wraps(command)
        def run(**values: Any) -> None:
            shared_values = {name: values.pop(name) for name in shared}
            values[first.name] = shared_options(**shared_values)
            command(**values)

        # Typer reads a command's options from these two.
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def run_cli(app: typer.Typer) -> None:
    """Run a program. Its exit status is 0 when done, 1 if it found failures, and 2 for bad usage or input."""
    try:
        app()
    except (InputError, OSError) as error:
        print(f"error: {describe_error(error)}", file=sys.stderr)
        sys.exit(2)
