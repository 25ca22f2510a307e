"""Puts a router together from its config, serves, and shuts it down."""

import asyncio
import ssl
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from yarl import URL

from router.config import Config
from router.core.job import Job
from router.core.policies import POLICIES
from router.core.scheduler import Scheduler
from router.core.view import Policy
from router.dialects.json_text import dumps
from router.engines.client import EngineClient
from router.engines.handoffs import HANDOFFS
from router.inputs import cannot_listen, require_extra
from router.profiles import load_profile
from router.proxy import watchdog
from router.proxy.admin import Admin
from router.proxy.clock import Clock
from router.proxy.dispatcher import Dispatcher
from router.proxy.gate import Gate
from router.proxy.intake import Intake
from router.proxy.models import Models
from router.proxy.monitor import Monitor
from router.proxy.pool import Pool
from router.proxy.responses import StoredResponses
from router.proxy.routes import Routes
from router.proxy.services import Services
from router.proxy.state_file import StateFile
from router.proxy.transfers import Transfers
from router.telemetry import capture
from router.telemetry.lines import LineWriter
from router.telemetry.metrics import Metrics
from router.telemetry.record import Outcome, Record


@dataclass
class Running:
    url: str
    _services: Services


@asynccontextmanager
async def serve(config: Config, policy: Policy | None = None) -> AsyncIterator[Running]:
    """Serves for as long as the block lasts; `policy` replaces the config's. Leaving lets open requests finish."""
    require_extras(config)
    async with AsyncExitStack() as stack:
        tls = config.tls.for_clients()
        client = await stack.enter_async_context(worker_client(config))
        # Probes have a pool of their own, or their turns would keep a burst's idle connections open for ever.
        probes = await stack.enter_async_context(worker_client(config))
        services = _assemble(config, policy or POLICIES[config.policy], client)
        stack.push_async_callback(services.cancel_tasks)
        _start_writers(config, services, stack)
        if config.kv_events:
            from router.proxy import cache_events

            cache_events.start(services, config.kv_events_nudge)
        await _join_fleet(config, services, probes)
        if config.state_file:
            await stack.enter_async_context(StateFile(config.state_file, services))
        _join_cluster(config, services)

        routes = Routes(services, Admin(services, config.admin_key.get_secret_value() if config.admin_key else None))
        services.spawn(watchdog.watch(services, routes.exchanges))
        url = await _listen(config, routes, tls, stack)
        try:
            yield Running(url, services)
        finally:
            await _wind_down(services, routes)


def require_extras(config: Config) -> None:
    """These parts are imported where they start, so that a router without them pays nothing for them."""
    for key, extra in {"kv_events": "events", "valkey": "valkey", "kubernetes": "kubernetes"}.items():
        if getattr(config, key):
            require_extra(extra, key)


def worker_client(config: Config) -> EngineClient:
    key = config.worker_api_key.get_secret_value() if config.worker_api_key else None
    return EngineClient(key, config.tls.for_workers(), config.failures.probe_timeout_s)


def _assemble(config: Config, policy: Policy, client: EngineClient) -> Services:
    clock, failures, handoff = Clock(config.speed), config.failures, HANDOFFS[config.handoff]
    scheduler = Scheduler(config, load_profile(config.profile), policy)
    metrics = Metrics(scheduler, clock.now)
    pool = Pool(scheduler.fleet, failures, clock, metrics)
    models = Models(pool, config.model_aliases, config.default_model)
    gate = Gate(config.api_keys, config.trusted_gateways, config.limits)
    metrics.watch("open_requests", "Requests open in the router", lambda: gate.open_requests)
    metrics.watch("held_bytes", "Bytes of request bodies in memory", lambda: gate.held_bytes)
    return Services(
        clock=clock,
        scheduler=scheduler,
        dispatcher=Dispatcher(scheduler, clock),
        pool=pool,
        models=models,
        gate=gate,
        intake=Intake(models, config.limits, config.block_size, config.session_headers),
        client=client,
        worker_auth=client.auth if config.worker_api_key or config.api_keys else None,
        handoff=handoff,
        transfers=Transfers(pool, handoff.engines, failures.bar_s, clock, metrics),
        responses=StoredResponses(pool, client, failures.probe_timeout_s),
        failures=failures,
        metrics=metrics,
    )


def _start_writers(config: Config, services: Services, stack: AsyncExitStack) -> None:
    writers: list[LineWriter[Any]] = []
    if config.access_log:
        out = stack.enter_context(open(sys.stdout.fileno(), "wb", buffering=0, closefd=False))  # noqa: SIM115
        access_log: LineWriter[Record] = stack.enter_context(LineWriter("access_log", out))
        services.on_ended.append(lambda record, _: access_log.write(record))
        writers.append(access_log)
    if config.capture:
        file = stack.enter_context(config.capture.open("ab", buffering=0))
        with suppress(OSError):  # the writer reports a full disk
            file.write(b"\n" * bool(file.tell()) + dumps(capture.header(config.block_size)) + b"\n")
        trace = stack.enter_context(LineWriter("capture", file, capture.TraceRows(config.block_size)))
        writers.append(trace)

        def captured(record: Record, job: Job | None) -> None:
            if job and record.outcome is Outcome.OK and record.prompt_tokens and record.output_tokens is not None:
                arrived_s, ended_s = map(services.clock.epoch, (job.arrived_at, services.clock.now()))
                tokens = record.prompt_tokens, record.output_tokens
                trace.write(capture.Captured(arrived_s, ended_s, job.session.id, job.request, *tokens))

        services.on_ended.append(captured)
    services.metrics.watch(
        "dropped_lines_total",
        "Lines that could not be written",
        lambda: {(w.name,): w.dropped for w in writers},
        "file",
    )


async def _join_fleet(config: Config, services: Services, probes: EngineClient) -> None:
    s, pool = services, services.pool
    pool.on_changed = s.dispatcher.poll
    pool.on_added.append(lambda member: s.spawn(Monitor(member, pool, s.transfers, probes, s.failures, s.clock).run()))
    for endpoint in config.aggregators:
        pool.add(endpoint, aggregator=True)
    for endpoint in config.workers:
        pool.add(endpoint, aggregator=False)
    await pool.first_probes()


def _join_cluster(config: Config, services: Services) -> None:
    if config.kubernetes:
        from router.proxy import discovery

        discovery.start(config.kubernetes, services)
    if config.valkey:
        from router.proxy import replicas

        replicas.start(config.valkey, services)


async def _listen(config: Config, routes: Routes, tls: ssl.SSLContext | None, stack: AsyncExitStack) -> str:
    runner = web.ServerRunner(routes.server(), shutdown_timeout=1)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, config.host, config.port, ssl_context=tls, backlog=4096).start()
    except OSError as error:
        raise cannot_listen(config.host, config.port, error) from None
    return str(URL.build(scheme="https" if tls else "http", host=config.host, port=runner.addresses[0][1]))


async def _wind_down(services: Services, routes: Routes) -> None:
    services.stopping = True
    try:
        await asyncio.sleep(services.failures.shutdown_delay_s)
        services.gate.closed = True
        await _until(lambda: not routes.exchanges, services.failures.shutdown_grace_s)
    finally:
        for exchange in routes.exchanges:
            exchange.cut_short()
        await _until(lambda: not routes.exchanges, 1)


async def _until(condition: Callable[[], bool], most_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(most_s):
            while not condition():
                await asyncio.sleep(0.02)
