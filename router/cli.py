"""The `router` command."""

import asyncio
import ctypes
import gc
import logging
import os
import platform
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from router import app
from router.config import Config, load_config
from router.console import JsonFlag, new_cli, print_json, run_async, run_cli
from router.core.policies import POLICIES
from router.engines.handoffs import HANDOFFS
from router.inputs import InputError, misspelt_variables

cli = new_cli("Routes long, many-turn agent traffic to a vLLM or SGLang fleet.")
log = logging.getLogger("router")

ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A YAML file; flags override it.")]
Workers = Annotated[list[str] | None, typer.Option("--worker", metavar="URL", help="A combined worker; repeat it.")]
Aggregators = Annotated[list[str] | None, typer.Option("--aggregator", metavar="URL", help="An aggregator; repeat it.")]
Handoff = Annotated[str | None, typer.Option(metavar="|".join(HANDOFFS), help="How KV moves. Default: nixl.")]
PolicyName = Annotated[
    str | None, typer.Option(metavar="NAME", help=f"One of {', '.join(POLICIES)}; default: the first.")
]
Heavy = Annotated[
    int | None, typer.Option(metavar="TOKENS", help="New tokens that make a prefill heavy. Default: 20000.")
]
Profile = Annotated[str | None, typer.Option(metavar="NAME|FILE", help="First guess at what work costs.")]
Host = Annotated[str | None, typer.Option(help="Address to listen on. Default: 127.0.0.1.")]
Port = Annotated[int | None, typer.Option(help="Port to listen on. Default: 8000.")]
Speed = Annotated[float | None, typer.Option(help="Run the clock this much faster, as for `loadgen fleet`.")]
Capture = Annotated[Path | None, typer.Option(metavar="FILE", help="Append live traffic to a trace, without text.")]
StateFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Keep sessions' homes across a restart.")]


@cli.command()
def serve(
    context: typer.Context,
    file: ConfigFile = None,
    workers: Workers = None,
    aggregators: Aggregators = None,
    handoff: Handoff = None,
    policy: PolicyName = None,
    heavy_threshold: Heavy = None,
    profile: Profile = None,
    host: Host = None,
    port: Port = None,
    speed: Speed = None,
    capture: Capture = None,
    state_file: StateFile = None,
) -> None:
    """Serve until SIGTERM or Ctrl-C. Open requests then finish; a second signal ends them."""
    config = _config(context)
    with suppress(asyncio.CancelledError):
        run_async(_serve_until_signalled(config))


@cli.command()
def check(
    context: typer.Context,
    file: ConfigFile = None,
    workers: Workers = None,
    aggregators: Aggregators = None,
    handoff: Handoff = None,
    policy: PolicyName = None,
    heavy_threshold: Heavy = None,
    profile: Profile = None,
    host: Host = None,
    port: Port = None,
    speed: Speed = None,
    capture: Capture = None,
    state_file: StateFile = None,
    json: JsonFlag = False,
) -> None:
    """Try the config and the fleet with a few short prompts and real handoffs, and say what to change."""
    from router.preflight import check_fleet, show  # not loaded for `serve`

    report = run_async(check_fleet(_config(context)))
    print_json(report) if json else show(report)
    raise typer.Exit(0 if report.passed else 1)


@cli.command()
def status(
    url: Annotated[str, typer.Option("--url", metavar="URL", help="The router.")] = "http://127.0.0.1:8000",
    watch: Annotated[bool, typer.Option("--watch", help="Keep the table live, until Ctrl-C.")] = False,
    json: JsonFlag = False,
) -> None:
    """Show a running router's fleet and traffic. Exits with 1 if a worker is down or a pair gets no handoffs."""
    from router.status import show_status, watch_status  # not loaded for `serve`

    if watch and json:
        raise InputError("--json prints one document, so it does not go with --watch")
    if watch:
        with suppress(KeyboardInterrupt):
            run_async(watch_status(url))
    elif not run_async(show_status(url, json)):
        raise typer.Exit(1)


def _config(context: typer.Context) -> Config:
    flags = {name: value for name, value in context.params.items() if name in Config.model_fields and value != ()}
    for given, meant in misspelt_variables(os.environ, "ROUTER_", Config).items():
        log.warning("%s is no setting, and is ignored; did you mean %s?", given, meant)
    file = context.params["file"]
    return load_config(file and Path(file), **flags)


async def _serve_until_signalled(config: Config) -> None:
    stop, task = asyncio.Event(), asyncio.current_task()
    assert task
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancel() if stop.is_set() else stop.set())
    async with app.serve(config) as running:
        _tune_memory()
        log.info("serving on %s with the %s policy", running.url, config.policy)
        await stop.wait()
        log.info("shutting down once open requests have finished")


def _tune_memory() -> None:
    """For a process that is all ours, so an embedded router leaves these alone."""
    gc.freeze()  # full collections need not walk what start-up made
    gc.set_threshold(10_000)
    if platform.libc_ver()[0] == "glibc":
        # By default, each long prompt's pages go back to the kernel and are faulted in again for the next.
        trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 16 * 2**20)
        mallopt(mmap_threshold, 2 * 2**20)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    run_cli(cli)


if __name__ == "__main__":
    main()
