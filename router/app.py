"""Puts a router together from its config, serves, and shuts it down. Only this file knows every part."""

import asyncio
import logging
import ssl
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from yarl import URL

from router.admin.api import Admin
from router.admin.gateway import Gateway
from router.cluster.state_file import TASK, StateFile
from router.config import Config
from router.core import POLICIES, Policy, Scheduler
from router.dialects import dumps
from router.engines import HANDOFFS, EngineClient, WriteTime
from router.inputs import cannot_listen, require_extra
from router.profiles import load_profile
from router.proxy.cache_keys import CacheKeys
from router.proxy.crashes import Crashes
from router.proxy.dispatcher import Dispatcher
from router.proxy.exchange import Proxy
from router.proxy.handoff import Handoffs
from router.proxy.leg_failures import LegFailures
from router.proxy.limiter import Limiter
from router.proxy.parser import Parser
from router.proxy.routes import Routes
from router.proxy.upstream import Upstream
from router.proxy.watchdog import Watchdog
from router.runtime import Clock, Tasks
from router.telemetry import AccessLog, AppendedFile, LineWriter, LogHandler, Metrics, Observer, Output, capture
from router.workers import (
    HealthChecker,
    KvPoolWatcher,
    Member,
    Models,
    Outliers,
    Pool,
    StoredResponses,
    TransferAudit,
    export_pools,
)


@dataclass
class Running:
    url: str
    _router: "Router"


@asynccontextmanager
async def serve(config: Config, policy: Policy | None = None) -> AsyncIterator[Running]:
    """Serves for as long as the block lasts; `policy` replaces the config's. Leaving lets open requests finish."""
    async with AsyncExitStack() as stack:
        yield await Router(config, policy, Clock(config.speed), stack).start()


def require_extras(config: Config) -> None:
    """These parts are imported where they start, so that a router without them pays nothing for them."""
    for key, extra in {"kv_events": "events", "valkey": "valkey", "kubernetes": "kubernetes"}.items():
        if getattr(config, key):
            require_extra(extra, key)


def worker_client(config: Config) -> EngineClient:
    key = config.worker_api_key.get_secret_value() if config.worker_api_key else None
    return EngineClient(key, config.tls.for_workers(), config.failures.probe_timeout_s)


class Router:
    """Closing `stack` shuts it down."""

    def __init__(self, config: Config, policy: Policy | None, clock: Clock, stack: AsyncExitStack) -> None:
        require_extras(config)
        self.config, self.clock, self._stack, self.tasks = config, clock, stack, Tasks(clock)
        failures, handoff = config.failures, HANDOFFS[config.handoff]
        # Probes have a pool of their own, or their turns would keep a burst's idle connections open for ever.
        self.client = client = stack.push_async_exit(worker_client(config))
        self._probes = stack.push_async_exit(worker_client(config))
        profile = load_profile(config.profile)
        self.scheduler = scheduler = Scheduler(config, profile, policy or POLICIES[config.policy])
        self.metrics = metrics = Metrics(scheduler, clock.now, self.tasks.failed)
        self.pool = pool = Pool(scheduler, clock, metrics)
        self.outliers = outliers = Outliers(pool, scheduler, failures, clock)
        self.audit = audit = TransferAudit(scheduler, pool, handoff.engines, failures.bar_s, clock, metrics)
        keyless = stack.push_async_exit(EngineClient(None, config.tls.for_workers(), failures.probe_timeout_s))
        self.kv_pools = [
            KvPoolWatcher(each, settings, scheduler, keyless, profile.kv_token_bytes, failures, clock)
            for each, settings in zip(scheduler.fleet.kv_pools, config.kv_pool, strict=True)
        ]
        export_pools(self.kv_pools, metrics)
        self.responses = StoredResponses(pool, client, failures.probe_timeout_s)
        self.observers: list[Observer] = [metrics, self.responses]
        self.limiter = limiter = Limiter(config.api_keys, config.trusted_gateways, config.limits)
        metrics.watch("open_requests", "Requests open in the router", lambda: limiter.open_requests)
        metrics.watch("held_bytes", "Bytes of request bodies in memory", lambda: limiter.buffered_bytes)
        metrics.watch("unread_bytes", "Bytes of replies that wait for their clients", lambda: limiter.unread_bytes)
        metrics.watch_admission(scheduler, {key.name for key in config.api_keys}, clock.now)
        metrics.watch("lag_seconds_total", "Time that the event loop was kept from running", lambda: clock.lag.lost_s)
        models = Models(pool, scheduler, self._probes, config.model_aliases, config.default_model)
        upstream = Upstream(client, pool, outliers, clock)
        parser = Parser(models, scheduler.fleet, config.limits, config.block_size, config.session_headers)
        write_times = {each: WriteTime(clock.real(profile.write_s)) for each in [*scheduler.fleet.kv_pools, None]}
        self.proxy = proxy = Proxy(
            limiter=limiter,
            parser=parser,
            scheduler=scheduler,
            dispatcher=Dispatcher(scheduler, clock, self.tasks),
            upstream=upstream,
            leg_failures=LegFailures(client, pool, outliers, models, Crashes(clock)),
            models=models,
            cache_keys=CacheKeys(scheduler.fleet),
            handoffs=Handoffs(handoff, write_times, upstream, audit, failures, self.tasks, metrics),
            responses=self.responses,
            observers=self.observers,
            metrics=metrics,
            clock=clock,
            tasks=self.tasks,
            max_attempts=failures.max_attempts,
            worker_auth=client.auth if config.worker_api_key or config.api_keys else None,
        )
        self.admin = Admin(config.admin_key, scheduler, pool, self.kv_pools, limiter, parser, clock)
        watchdog = Watchdog(proxy.open, failures, limiter, metrics, clock, self.tasks, config.admission is not False)
        self.gateway = gateway = Gateway(config, pool, limiter, parser, client)
        self.routes = Routes(
            proxy,
            self.admin.handle,
            gateway.handler,
            pool,
            models,
            watchdog,
            metrics.registry,
            lambda: config.cors_origins,
        )

    async def start(self) -> Running:
        tls, failures = self.config.tls.for_clients(), self.config.failures
        self._stack.push_async_callback(self.tasks.cancel)
        self.tasks.supervise("lag timer", self.clock.lag.run)
        self._start_writers()
        await self._join_fleet()
        self._join_cluster()
        self.tasks.supervise("watchdog", self.routes.watchdog.run)
        url = await self._listen(tls)
        self._stack.push_async_callback(self.proxy.shut_down, failures.shutdown_delay_s, failures.shutdown_grace_s)
        return Running(url, self)

    def _start_writers(self) -> None:
        config, enter = self.config, self._stack.enter_context
        writers: list[LineWriter[Any]] = [each.lines for each in logging.root.handlers if isinstance(each, LogHandler)]
        if config.access_log:
            writers.append(access_log := enter(AccessLog("access_log", Output(sys.stdout.fileno()), dumps)))
            self.observers.append(access_log)
        if config.capture:
            file = AppendedFile(config.capture, dumps(capture.header(config.block_size)) + b"\n")
            rows = capture.TraceRows(config.block_size)
            writers.append(enter(LineWriter("capture", file, lambda turn: dumps(rows(turn)))))
            self.observers.append(capture.Capture(writers[-1].write, self.clock))
        watch, failures = self.metrics.watch, self.tasks.failures
        watch("dropped_lines_total", "Lines not written", lambda: {(w.name,): w.dropped for w in writers}, "file")
        watch("waiting_lines", "Lines yet to be written", lambda: {(w.name,): len(w.waiting) for w in writers}, "file")
        watch("task_failures_total", "Of work on the side", lambda: {(n,): c for n, c in failures.items()}, "task")

    async def _join_fleet(self) -> None:
        config, scheduler, pool, clock = self.config, self.scheduler, self.pool, self.clock

        def check_health(member: Member) -> None:
            checker = HealthChecker(
                member, scheduler, pool, self.audit, self.outliers, self._probes, config.failures, clock
            )
            member.tasks.append(self.tasks.supervise("health checker", checker.run))

        # A pool's size must be known before any worker is, since that is when saved sessions are indexed.
        await asyncio.gather(*(watcher.probe() for watcher in self.kv_pools))
        for watcher in self.kv_pools:
            self.tasks.supervise("KV pool's watcher", watcher.run)
        pool.on_added.append(check_health)
        if config.kv_events:
            from router.workers.kv_events import KvEvents

            shared = scheduler, pool, self.client, clock, self.tasks, self.metrics
            self.observers.append(KvEvents(*shared, config.kv_events_nudge))
        for endpoint in config.aggregators + config.workers:
            pool.add(endpoint, aggregator=endpoint in config.aggregators)
        if config.state_file:
            state = StateFile(config.state_file, scheduler, pool, self.responses, clock, self.tasks)
            state.restore()
            self._stack.push_async_callback(state.save)
            self._stack.callback(self.tasks.supervise(TASK, state.keep_saving).cancel)
        await pool.first_probes()

    def _join_cluster(self) -> None:
        if self.config.kubernetes:
            from router.cluster.discovery import Discovery

            discovery = Discovery(self.config.kubernetes, self.scheduler, self.pool, self.metrics)
            self.tasks.supervise("pods' watcher", discovery.watch.run)
        if self.config.valkey:
            from router.cluster.replica import Replica

            replica = Replica(self.config.valkey, self.scheduler, self.responses, self.clock, self.metrics)
            self.observers.append(replica)
            self.tasks.supervise("link to Valkey", replica.link.run)

    async def _listen(self, tls: ssl.SSLContext | None) -> str:
        host, port = self.config.host, self.config.port
        runner = web.ServerRunner(self.routes.server(), shutdown_timeout=1)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls, backlog=4096).start()
        except OSError as error:
            raise cannot_listen(host, port, error) from None
        return str(URL.build(scheme="https" if tls else "http", host=host, port=runner.addresses[0][1]))
