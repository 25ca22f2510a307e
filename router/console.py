"""What both commands share: where output goes, exit statuses, and the event loop."""

import asyncio
import functools
import inspect
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated, Any, TypeVar

import msgspec
import typer
from rich.console import Console

from router.inputs import InputError, in_words

try:
    from uvloop import new_event_loop
except ImportError:
    from asyncio import new_event_loop  # type: ignore[assignment]

T = TypeVar("T")

# Markup is off so that users' text stays text.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]


def print_json(document: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(document)).decode())


def run_async(main: Coroutine[Any, Any, T]) -> T:
    with suppress(ImportError, ValueError, OSError):
        import resource

        # Each stream holds two sockets, and the usual soft limit is 1,024 open files.
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (10_240 if hard == resource.RLIM_INFINITY else hard, hard))
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(main)


def new_cli(summary: str) -> typer.Typer:
    app = typer.Typer(help=summary, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def options(_: bool = typer.Option(False, "--version", callback=_show_version, help="Show the version.")) -> None:
        pass

    return app


def takes(make: Callable[..., T]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """For options that commands share: a command gets those of `make`, and its result as the first argument."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        shared, own = (inspect.signature(each, eval_str=True).parameters for each in (make, command))
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*list(own.values())[1:], *shared.values())]

        @functools.wraps(command)
        def run(**values: Any) -> None:
            made = make(**{name: values.pop(name) for name in shared})
            command(**{next(iter(own)): made}, **values)

        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def _show_version(asked: bool) -> None:
    if asked:
        print("prefill-router", version("prefill-router"))
        raise typer.Exit


def run_cli(app: typer.Typer) -> None:
    """Exit status: 0 done, 1 it ran and found failures, 2 bad usage or input."""
    try:
        app()
    except (InputError, OSError) as error:
        print(f"error: {in_words(error)}", file=sys.stderr)
        sys.exit(2)
