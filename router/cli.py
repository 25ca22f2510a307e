"""The `router` command."""

import asyncio
import gc
import logging
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from router import app
from router.config import Config, load_config
from router.console import JsonFlag, new_cli, print_json, run_async, run_cli, takes
from router.core import POLICIES
from router.engines import HANDOFFS
from router.inputs import InputError, misspelt_variables
from router.telemetry import LogHandler

cli = new_cli("Routes long, many-turn agent traffic to a vLLM or SGLang fleet.")
log = logging.getLogger("router")
Urls = list[str] | None
_POLICIES, _HEAVY = ", ".join(POLICIES), "New tokens that make a prefill heavy. Default: 20000."
_HANDOFF = "How KV leaves an aggregator. Default: nixl, or store with a pool."
_KV_POOL = "The workers share a KV pool: its size, or the URL of its metrics."


def _config(
    file: Annotated[Path | None, Option("--config", metavar="FILE", help="A YAML file; flags override it.")] = None,
    workers: Annotated[Urls, Option("--worker", metavar="URL", help="A combined worker; repeat it.")] = None,
    aggregators: Annotated[Urls, Option("--aggregator", metavar="URL", help="An aggregator; repeat it.")] = None,
    handoff: Annotated[str | None, Option(metavar="|".join(HANDOFFS), help=_HANDOFF)] = None,
    kv_pool: Annotated[str | None, Option(metavar="TOKENS|URL", help=_KV_POOL)] = None,
    policy: Annotated[str | None, Option(metavar="NAME", help=f"One of {_POLICIES}; default: the first.")] = None,
    heavy_threshold: Annotated[int | None, Option(metavar="TOKENS", help=_HEAVY)] = None,
    profile: Annotated[str | None, Option(metavar="NAME|FILE", help="First guess at what work costs.")] = None,
    host: Annotated[str | None, Option(help="Address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(help="Port to listen on. Default: 8000.")] = None,
    speed: Annotated[float | None, Option(help="Run the clock this much faster, as for `loadgen fleet`.")] = None,
    capture: Annotated[Path | None, Option(metavar="FILE", help="Append traffic to a trace, without text.")] = None,
    state_file: Annotated[Path | None, Option(metavar="FILE", help="Keep sessions' homes across a restart.")] = None,
) -> Config:
    flags = {name: value for name, value in locals().items() if name != "file" and value != []}
    for given, meant in misspelt_variables(os.environ, "ROUTER_", Config).items():
        log.warning("%s is no setting, and is ignored; did you mean %s?", given, meant)
    return load_config(file, **flags)


@cli.command()
@takes(_config)
def serve(config: Config) -> None:
    """Serve until SIGTERM or Ctrl-C. Open requests then finish; a second signal ends them."""
    with LogHandler.in_place_of_stderr(), suppress(asyncio.CancelledError):
        run_async(_serve_until_signalled(config))


@cli.command()
@takes(_config)
def check(config: Config, json: JsonFlag = False) -> None:
    """Try the config and the fleet with a few prompts, real handoffs and pool loads, and say what to change."""
    from router.preflight import check_fleet, show  # not loaded for `serve`

    report = run_async(check_fleet(config))
    print_json(report) if json else show(report)
    raise Exit(0 if report.passed else 1)


@cli.command()
def status(
    url: Annotated[str, Option("--url", metavar="URL", help="The router.")] = "http://127.0.0.1:8000",
    watch: Annotated[bool, Option("--watch", help="Keep the table live, until Ctrl-C.")] = False,
    json: JsonFlag = False,
) -> None:
    """Show a running router's fleet and traffic. Exits with 1 if a worker is down or a pair gets no handoffs."""
    from router.admin.status import show_status, watch_status  # not loaded for `serve`

    if watch and json:
        raise InputError("--json prints one document, so it does not go with --watch")
    if watch:
        with suppress(KeyboardInterrupt):
            run_async(watch_status(url))
    elif not run_async(show_status(url, json)):
        raise Exit(1)


async def _serve_until_signalled(config: Config) -> None:
    stop, task = asyncio.Event(), asyncio.current_task()
    assert task
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancel() if stop.is_set() else stop.set())
    async with app.serve(config) as running:
        gc.freeze()  # full collections need not walk what start-up made
        gc.set_threshold(5_000, 1, 60)  # open streams are all young: in a large generation, they make a long pause
        log.info("serving on %s with the %s policy", running.url, config.policy)
        await stop.wait()
        log.info("shutting down once open requests have finished")


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    run_cli(cli)


if __name__ == "__main__":
    main()
