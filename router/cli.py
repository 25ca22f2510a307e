"""The `router` command.

Each subcommand imports what it needs when it runs, so that `--help` answers at once.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from router.console import JsonFlag, new_cli, print_json, run_async, run_cli, stderr, with_options
from router.inputs import InputError
from router.keys.commands import keys_cli
from router.usage.command import usage

if TYPE_CHECKING:
    from router.config import Config

cli = new_cli("Routes long, many-turn agent traffic to a vLLM or SGLang fleet.")
log = logging.getLogger("router")

Urls = list[str] | None
ReadConfig = Callable[[], "Config"]

# Reading these names from POLICIES and HANDOFFS would load the whole router. A test keeps them the same.
_POLICY_HELP = "One of aggregate, threshold, sticky, round-robin; default: the first."
_HANDOFF_NAMES = "nixl|mooncake|store"

_HANDOFF_HELP = "How KV leaves an aggregator. Default: nixl, or store with a pool."
_HEAVY_HELP = "New tokens that make a prefill heavy. Default: 20000."
_KV_POOL_HELP = "The workers share a KV pool: its size, or the URL of its metrics."
_KEY_HELP = "The router's metrics_key or admin_key, to see each API key's usage."
_CONFIG_ONLY_HELP = "Only load the config and the files that it names, and send nothing to the workers."
_STACK_HELP = "vllm-nixl, vllm-mooncake, sglang-store, or simulated, which needs no GPU."
_SETTINGS_HELP = "Lines that override the default node.env; repeat it, and later files win."
_OUT_HELP = "Where the stack's files and keys are kept. Default: ~/.local/state/prefill-router/stack."
_DRY_RUN_HELP = "Make the checks, print the commands and write the files to OUT/dry-run, but change nothing."
_EXPORT_HELP = "Only write out node.env, the dashboards, alert rules, configs, Helm chart and a unit for the router."
_ADMIN_KEY_HELP = "The router's admin_key. A loopback router with no keys needs none."
_QUERY_HELP = "A request id, the client's own session id, an API key's name, or a cache miss's cause. Default: all."
_KEY_VARIABLES = ["ROUTER_METRICS_KEY", "ROUTER_ADMIN_KEY"]


def _config_options(
    file: Annotated[Path | None, Option("--config", metavar="FILE", help="A YAML file; flags override it.")] = None,
    workers: Annotated[Urls, Option("--worker", metavar="URL", help="A combined worker; repeat it.")] = None,
    aggregators: Annotated[Urls, Option("--aggregator", metavar="URL", help="An aggregator; repeat it.")] = None,
    handoff: Annotated[str | None, Option(metavar=_HANDOFF_NAMES, help=_HANDOFF_HELP)] = None,
    kv_pool: Annotated[str | None, Option(metavar="TOKENS|URL", help=_KV_POOL_HELP)] = None,
    policy: Annotated[str | None, Option(metavar="NAME", help=_POLICY_HELP)] = None,
    heavy_threshold: Annotated[int | None, Option(metavar="TOKENS", help=_HEAVY_HELP)] = None,
    profile: Annotated[str | None, Option(metavar="NAME|FILE", help="First guess at what work costs.")] = None,
    host: Annotated[str | None, Option(help="Address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(help="Port to listen on. Default: 8000.")] = None,
    speed: Annotated[float | None, Option(help="Run the clock this much faster, as for `loadgen fleet`.")] = None,
    capture: Annotated[Path | None, Option(metavar="FILE", help="Append traffic to a trace, without text.")] = None,
    state_file: Annotated[Path | None, Option(metavar="FILE", help="Keep sessions' homes across a restart.")] = None,
    keys_file: Annotated[Path | None, Option(metavar="FILE", help="Require API keys, kept by `router keys`.")] = None,
) -> ReadConfig:
    """Return a function that reads the config with these flags. A reload calls it again."""
    flags = {name: value for name, value in locals().items() if name != "file" and value != []}

    from router.config import load_config, misspelt_variables

    for given, meant in misspelt_variables().items():
        log.warning("%s is not a setting, and is ignored; did you mean %s?", given, meant)
    return partial(load_config, file, **flags)


@cli.command()
@with_options(_config_options)
def serve(read_config: ReadConfig) -> None:
    """Serve until SIGTERM or Ctrl-C. Open requests then finish; a second signal ends them.

    SIGHUP rereads the config. SIGUSR2 hands over to a new process, with no gap.
    """
    from asyncio import CancelledError

    from router.process import serve_until_signalled
    from router.telemetry import LogHandler

    config = read_config()
    with LogHandler.in_place_of_stderr(), suppress(CancelledError):
        run_async(serve_until_signalled(config, read_config))


@cli.command()
@with_options(_config_options)
def check(
    read_config: ReadConfig,
    config_only: Annotated[bool, Option("--config-only", help=_CONFIG_ONLY_HELP)] = False,
    json: JsonFlag = False,
) -> None:
    """Try the config and the fleet with a few prompts, real handoffs and pool loads, and say what to change."""
    from router.check import check_config, check_fleet, show

    config = read_config()
    report = check_config(config) if config_only else run_async(check_fleet(config))
    if json:
        print_json(report)
    else:
        show(report)
    raise Exit(0 if report.passed else 1)


@cli.command()
def status(
    url: Annotated[str, Option("--url", metavar="URL", help="The router.")] = "http://127.0.0.1:8000",
    watch: Annotated[bool, Option("--watch", help="Keep the table live, until Ctrl-C.")] = False,
    key: Annotated[str | None, Option("--key", metavar="KEY", envvar=_KEY_VARIABLES, help=_KEY_HELP)] = None,
    json: JsonFlag = False,
) -> None:
    """Show a running router's fleet and traffic. Exits with 1 if a worker or pool is down, or a pair is barred."""
    from router.admin.status import show_status, watch_status

    if watch and json:
        raise InputError("--json prints one document, so it cannot be used with --watch")
    if watch:
        with suppress(KeyboardInterrupt):
            run_async(watch_status(url, key))
        return
    is_healthy = run_async(show_status(url, json, key))
    if not is_healthy:
        raise Exit(1)


@cli.command()
def deploy(
    stack: Annotated[str | None, Argument(metavar="STACK", help=_STACK_HELP, show_default=False)] = None,
    systemd: Annotated[bool, Option("--systemd", help="Use systemd units and venvs, not Docker Compose.")] = False,
    settings: Annotated[list[Path] | None, Option(metavar="FILE", help=_SETTINGS_HELP)] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help=_OUT_HELP)] = None,
    dry_run: Annotated[bool, Option("--dry-run", help=_DRY_RUN_HELP)] = False,
    export: Annotated[Path | None, Option(metavar="DIR", help=_EXPORT_HELP)] = None,
) -> None:
    """Start or change the engines, the router, Prometheus and Grafana on this node, and then check them.

    With another node's join.env as its settings, it starts workers and adds them to that node's router and pool.
    """
    from router.deploy.errors import DeployError
    from router.deploy.export import export_files
    from router.deploy.machine import read_machine
    from router.deploy.up import Options, up

    if export:
        if stack or systemd or settings or out or dry_run:
            raise InputError("--export takes no stack and no other option")
        export_files(export)
        return
    if not stack:
        raise InputError(f"name a stack: {_STACK_HELP}")
    try:
        up(Options(stack, systemd, settings or [], out, dry_run), read_machine(ask_docker=not systemd))
    except DeployError as error:
        stderr.print(f"error: {error}", soft_wrap=True)
        raise Exit(1) from None


@cli.command()
def requests(
    query: Annotated[str, Argument(help=_QUERY_HELP, show_default=False)] = "",
    problems: Annotated[bool, Option("--problems", help="Only late or failed ones, and cache misses.")] = False,
    limit: Annotated[int, Option(metavar="N", help="Show at most this many.")] = 10,
    url: Annotated[str, Option("--url", metavar="URL", help="The router.")] = "http://127.0.0.1:8000",
    key: Annotated[str | None, Option("--key", metavar="KEY", envvar="ROUTER_ADMIN_KEY", help=_ADMIN_KEY_HELP)] = None,
    json: JsonFlag = False,
) -> None:
    """Show a running router's recent requests, and where their time went. Exits with 1 if none matches."""
    from router.admin.requests import show_requests

    if not run_async(show_requests(url, key, query, problems, limit, json)):
        raise Exit(1)


cli.command()(usage)
cli.add_typer(keys_cli, name="keys")


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    run_cli(cli)


if __name__ == "__main__":
    main()
