"""Builds a router from its config, starts it, reloads it and shuts it down. Only this file knows every part."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from pydantic import SecretStr
from yarl import URL

from router.admin.api import Admin
from router.admin.gateway import Gateway
from router.admin.page import StatusPage
from router.admin.snapshot import StatusReader
from router.backends import (
    Backend,
    BackendRegistry,
    BorrowedKeys,
    ConfiguredWorkers,
    HealthChecker,
    KvPoolWatcher,
    ModelResolver,
    OutlierDetector,
    StoredResponses,
    TransferAudit,
    export_pools,
)
from router.config import Config
from router.engines import HANDOFFS, EngineClient, WriteTimeEstimator
from router.inputs import InputError, describe_error, require_extra, suggest_name
from router.keys.watcher import KeysWatcher, read_file_keys
from router.profiles import load_profile
from router.protocols import dumps
from router.proxy import (
    BackgroundResponses,
    Callers,
    Catalog,
    Crashes,
    Dispatcher,
    Handoffs,
    HttpListener,
    LegFailures,
    Legs,
    Limiter,
    Parser,
    Proxy,
    Routes,
    Slices,
    TokenQuotas,
    Upstream,
    Watchdog,
)
from router.reload import Changes, change_in_place
from router.replication.replica import Replica
from router.replication.shared_limits import SharedLimits
from router.replication.state import PersistentState
from router.replication.state_file import STATE_FILE_TASK, StateFile
from router.runtime import Clock, Tasks
from router.scheduling import POLICIES, Policy, Scheduler
from router.telemetry import AccessLog, Capture, LineWriter, LogHandler, Metrics, Observer, RequestHistory, Timeline
from router.usage.keeper import UsageKeeper
from router.usage.route import USAGE_PATH, UsageRoute

_EXTRA_OF_KEY = {"kv_events": "events", "valkey": "valkey", "kubernetes": "kubernetes", "otlp_endpoint": "otel"}
"""The config keys that need an extra. Their parts are imported only when they start, so others pay nothing for them."""

log = logging.getLogger("router")


@dataclass
class Running:
    """A router that is serving."""

    url: str
    _router: "Router"


@asynccontextmanager
async def serve(config: Config, policy: Policy | None = None) -> AsyncIterator[Running]:
    """Serve for as long as the block lasts. Leaving it lets open requests finish. `policy` replaces the config's."""
    async with AsyncExitStack() as stack:
        yield await Router(config, policy, Clock(config.speed), stack).start()


def require_extras(config: Config) -> None:
    """Raise InputError if the config uses a feature whose optional dependency is not installed."""
    for key, extra in _EXTRA_OF_KEY.items():
        if getattr(config, key):
            require_extra(extra, key)


def worker_client(config: Config) -> EngineClient:
    """Return a new pool of connections to workers, which sends `worker_api_key`."""
    return EngineClient(config.worker_key, config.tls.for_workers(), config.failures.probe_timeout_s)


class Router:
    """All the parts of one router. The constructor builds them, `start` runs them, and closing `stack` stops them."""

    def __init__(
        self,
        config: Config,
        policy: Policy | None,
        clock: Clock,
        stack: AsyncExitStack,
        read_config: Callable[[], Config] | None = None,
    ) -> None:
        """`read_config` reads the config afresh for a reload. Without it, a reload finds only new certificates."""
        require_extras(config)
        self.config = config
        self.clock = clock
        self.tasks = Tasks(clock)
        self._policy = policy
        self._stack = stack
        self._read_config = read_config
        self._reload_lock = asyncio.Lock()
        self._config_is_applied = True
        self._tls = config.tls.for_clients()

        # Each step uses the parts that those before it have built.
        self._build_scheduler()
        self._build_backends()
        self._build_keys_and_limits()
        self._build_state()
        self._build_proxy()
        self._build_server()
        self._build_status_page()
        self._export_metrics()

    # Building.

    def _build_scheduler(self) -> None:
        config = self.config
        self._profile = load_profile(config.profile)
        model_profiles = {
            model: load_profile(settings.profile) for model, settings in config.models.items() if settings.profile
        }
        self.scheduler = Scheduler(config, self._profile, self._current_policy(), model_profiles)
        self.metrics = Metrics(self.scheduler, self.clock.now, self.tasks.failed)

    def _build_backends(self) -> None:
        """Build the parts that know the workers: their list, their health, their models and their KV pools."""
        config = self.config
        failures = config.failures
        self.client = self._stack.push_async_exit(worker_client(config))
        # Probes have their own connections, or they would keep the idle ones that a burst leaves open for ever.
        self._probe_client = self._stack.push_async_exit(worker_client(config))
        self.registry = BackendRegistry(self.scheduler, self.clock, self.metrics)
        self._configured_workers = ConfiguredWorkers(self.registry)
        self.outliers = OutlierDetector(
            registry=self.registry,
            scheduler=self.scheduler,
            failures=failures,
            clock=self.clock,
            client=self._probe_client,
            tasks=self.tasks,
        )
        self.audit = TransferAudit(
            self.scheduler,
            self.registry,
            HANDOFFS[config.handoff].engines,
            bar_s=failures.bar_s,
            clock=self.clock,
            metrics=self.metrics,
        )
        self._models = ModelResolver(
            registry=self.registry,
            scheduler=self.scheduler,
            client=self._probe_client,
            aliases=config.model_aliases,
            default=config.default_model,
        )
        self._borrowed_keys = BorrowedKeys(self.registry, probes=self._probe_client, others=[self.client])
        self.responses = StoredResponses(self.registry, self.client, timeout_s=failures.probe_timeout_s)
        self.kv_pools = self._new_pool_watchers()
        self.observers: list[Observer] = [self.metrics, self.responses]

    def _new_pool_watchers(self) -> list[KvPoolWatcher]:
        config = self.config
        keyless_client = EngineClient(None, config.tls.for_workers(), config.failures.probe_timeout_s)
        self._stack.push_async_exit(keyless_client)
        return [
            KvPoolWatcher(
                pool=pool,
                settings=settings,
                scheduler=self.scheduler,
                client=keyless_client,  # a pool is not an engine, and must not get the engines' key
                token_bytes=self._profile.kv_token_bytes,
                failures=config.failures,
                clock=self.clock,
            )
            for pool, settings in zip(self.scheduler.fleet.kv_pools, config.kv_pool, strict=True)
        ]

    def _build_keys_and_limits(self) -> None:
        self.callers = Callers(self.config)
        self._keys_watcher = KeysWatcher(self.config, self.callers, self.clock)
        self.limiter = Limiter(self.config.limits)
        self._quotas = TokenQuotas(self.clock)
        self._shared_limits = SharedLimits(self.callers, self.limiter, self._quotas)
        self.usage = UsageKeeper(self.config.usage_folder, self.clock, self.tasks)
        self.observers.append(self.usage.ledger)

    def _build_state(self) -> None:
        """Build the parts that carry what the router knows across a restart or an upgrade."""
        self.state = PersistentState(
            scheduler=self.scheduler,
            registry=self.registry,
            responses=self.responses,
            callers=self.callers,
            quotas=self._quotas,
            clock=self.clock,
        )
        self._state_file = None
        if path := self.config.state_file:
            self._state_file = StateFile(path, self.state, self.registry.edited, self.clock, self.tasks)

    def _build_proxy(self) -> None:
        """Build the parts that a request passes through on its way to a worker."""
        config = self.config
        parser = Parser(
            models=self._models,
            fleet=self.scheduler.fleet,
            limits=config.limits,
            block_size=config.block_size,
            session_headers=config.session_headers,
        )
        dispatcher = Dispatcher(self.scheduler, self.clock, self.tasks)
        crashes = Crashes(self.clock)
        upstream = Upstream(
            client=self.client,
            registry=self.registry,
            outliers=self.outliers,
            clock=self.clock,
            worker_auth=self._worker_auth(),
        )
        self.proxy = Proxy(
            callers=self.callers,
            borrowed_keys=self._borrowed_keys,
            limiter=self.limiter,
            quotas=self._quotas,
            parser=parser,
            models=self._models,
            crashes=crashes,
            scheduler=self.scheduler,
            dispatcher=dispatcher,
            legs=self._new_legs(dispatcher, upstream, crashes),
            upstream=upstream,
            responses=self.responses,
            background=BackgroundResponses(self.client, config.failures, self.clock),
            failures=config.failures,
            clock=self.clock,
            tasks=self.tasks,
        )

    def _new_legs(self, dispatcher: Dispatcher, upstream: Upstream, crashes: Crashes) -> Legs:
        usual_write_s = self.clock.to_wall_s(self._profile.write_s)
        pools = [*self.scheduler.fleet.kv_pools, None]  # None stands for a store that is not declared as a pool
        handoffs = Handoffs(
            protocol=HANDOFFS[self.config.handoff],
            write_times={pool: WriteTimeEstimator(usual_write_s) for pool in pools},
            upstream=upstream,
            registry=self.registry,
            audit=self.audit,
            failures=self.config.failures,
            metrics=self.metrics,
            clock=self.clock,
            tasks=self.tasks,
        )
        leg_failures = LegFailures(
            client=self.client,
            registry=self.registry,
            outliers=self.outliers,
            models=self._models,
            crashes=crashes,
            borrowed_keys=self._borrowed_keys,
        )
        return Legs(
            dispatcher=dispatcher,
            upstream=upstream,
            slices=Slices(upstream),
            handoffs=handoffs,
            leg_failures=leg_failures,
            observers=self.observers,
            failures=self.config.failures,
            metrics=self.metrics,
            clock=self.clock,
            tasks=self.tasks,
        )

    def _build_server(self) -> None:
        """Build the handlers of the router's own routes, and the HTTP server in front of them and the proxy."""
        config = self.config
        self.admin = Admin(
            key=config.admin_key,
            scheduler=self.scheduler,
            registry=self.registry,
            kv_pools=self.kv_pools,
            callers=self.callers,
            limiter=self.limiter,
            parser=self.proxy.parser,
            clock=self.clock,
            reload=self.reload,
        )
        self.gateway = Gateway(
            config=config,
            registry=self.registry,
            callers=self.callers,
            limiter=self.limiter,
            parser=self.proxy.parser,
            client=self.client,
            abort_unsent=self.proxy.abort_unsent,
        )
        catalog = Catalog(
            callers=self.callers,
            borrowed_keys=self._borrowed_keys,
            models=self._models,
            upstream=self.proxy.upstream,
            failures=config.failures,
        )
        self._watchdog = Watchdog(
            requests=self.proxy.open_requests,
            limiter=self.limiter,
            failures=config.failures,
            metrics=self.metrics,
            clock=self.clock,
            tasks=self.tasks,
        )
        self.routes = Routes(
            proxy=self.proxy,
            catalog=catalog,
            admin=self.admin.handle,
            gateway=self.gateway.handler,
            registry=self.registry,
            watchdog=self._watchdog,
            collectors=self.metrics.registry,
            cors_origins=lambda: config.cors_origins,
            operator_keys=lambda: config.operator_keys,
        )
        self.routes.pages[USAGE_PATH] = UsageRoute(self.usage, self.callers, lambda: config.operator_keys).handle
        self.listener = HttpListener(self.routes.handle, self.limiter, self.metrics)

    def _build_status_page(self) -> None:
        """Build the status page and its routes, with the observers that keep what it shows."""
        history = RequestHistory(self.clock.now)
        timeline = Timeline(self.clock.now)
        self.observers += [history, timeline]
        self.status_page = StatusPage(
            settings=self.config,
            callers=self.callers,
            key_view=self.routes.key_view,
            reader=StatusReader(self.metrics, self.clock),
            history=history,
            timeline=timeline,
            open_requests=self.proxy.open_requests,
            registry=self.registry,
            clock=self.clock,
        )
        self.routes.pages |= self.status_page.routes()

    def _export_metrics(self) -> None:
        """Add the metrics that are read from other parts at each scrape."""
        watch = self.metrics.watch
        limiter = self.limiter
        export_pools(self.kv_pools, self.metrics)
        self.metrics.watch_admission(self.scheduler, lambda: self.callers.keys_by_name, self.clock.now)
        watch("open_requests", "Requests open in the router", lambda: limiter.open_requests)
        watch("held_bytes", "Bytes of request bodies in memory", lambda: limiter.buffered_bytes)
        watch("unread_bytes", "Bytes of replies that wait for their clients", lambda: limiter.unread_bytes)
        watch("lag_seconds_total", "Time that the event loop was kept from running", lambda: self.clock.lag.lost_s)
        watch("config_applied", "Whether all of the config as last read is in force", self._is_config_in_force)
        watch("parser_seconds_total", "CPU time spent on bodies", lambda: self.proxy.parser.lanes.time.total_s)

    def _is_config_in_force(self) -> bool:
        return self._config_is_applied and not self._keys_watcher.problem

    def _current_policy(self) -> Policy:
        return self._policy or POLICIES[self.config.policy]

    def _worker_auth(self) -> dict[str, str] | None:
        """Return the headers that replace a client's key. A router with no keys of either kind passes that key on."""
        has_keys = self.config.worker_api_key or self.callers.has_keys
        return self.client.auth if has_keys else None

    # Starting. What is pushed on the stack here runs at the shutdown, in reverse order.

    async def start(self) -> Running:
        await self.join()
        return await self.listen()

    async def join(self, inherited_state: bytes | None = None) -> None:
        """Start the background work, and probe the workers once. No client is accepted yet.

        `inherited_state` comes from the process before this one at an upgrade, and replaces the state file's.
        """
        self._stack.push_async_callback(self.tasks.cancel)
        self.tasks.supervise("lag timer", self.clock.lag.run)
        self.tasks.supervise("keys file's watcher", self._keys_watcher.run)
        self._start_telemetry()
        self._start_usage()
        await self._join_fleet(inherited_state)
        self._join_cluster()
        self.tasks.supervise("watchdog", self._watchdog.run)
        self.tasks.supervise("status reader", self.status_page.reader.keep_reading)
        self._warn_of_unserved_models()

    async def listen(self, inherited_sockets: Sequence[socket.socket] = ()) -> Running:
        """Start to accept clients, and to save the state file."""
        config = self.config
        if self._state_file:
            self._stack.push_async_callback(self._state_file.save)
            saving = self.tasks.supervise(STATE_FILE_TASK, self._state_file.keep_saving)
            self._stack.callback(saving.cancel)
        self._stack.push_async_callback(self.listener.close)
        port = await self.listener.open(config.host, config.port, self._tls, inherited_sockets)
        self._stack.push_async_callback(self.proxy.shut_down)
        self.state.owns_state_file = True
        self.registry.edited.set()
        url = URL.build(scheme="https" if self._tls else "http", host=config.host, port=port)
        return Running(str(url), self)

    def _start_telemetry(self) -> None:
        """Start the access log, the capture and the tracing, where the config asks for them."""
        config = self.config
        writers: list[LineWriter[Any]] = [
            handler.lines for handler in logging.root.handlers if isinstance(handler, LogHandler)
        ]
        if config.access_log:
            access_log = self._stack.enter_context(AccessLog(dumps))
            writers.append(access_log)
            self.observers.append(access_log)
        if config.capture:
            capture = self._stack.enter_context(Capture(config.capture, config.block_size, self.clock, dumps))
            writers.append(capture)
            self.observers.append(capture)
        if config.otlp_endpoint:
            from router.telemetry.tracing import Tracing

            tracing = self._stack.enter_context(Tracing(str(config.otlp_endpoint), self.tasks.failures))
            self.proxy.begin_trace = tracing.begin
        self._export_background_metrics(writers)

    def _start_usage(self) -> None:
        """Start to keep usage in its folder, and to share it through Valkey. It stops after the last request ends."""
        self.usage.start()
        if self.config.valkey:
            from router.replication.valkey_usage import ValkeyUsage

            store = ValkeyUsage(self.config.valkey)
            self._stack.push_async_callback(store.close)
            self.usage.add_store("usage in Valkey", store)
        self._stack.push_async_callback(self.usage.stop)

    def _export_background_metrics(self, writers: Sequence[LineWriter[Any]]) -> None:
        def dropped_lines() -> dict[tuple[str, ...], float]:
            return {(writer.name,): writer.dropped for writer in writers}

        def waiting_lines() -> dict[tuple[str, ...], float]:
            return {(writer.name,): len(writer.waiting) for writer in writers}

        def task_failures() -> dict[tuple[str, ...], float]:
            return {(name,): count for name, count in self.tasks.failures.items()}

        self.metrics.watch("dropped_lines_total", "Lines not written", dropped_lines, "file")
        self.metrics.watch("waiting_lines", "Lines yet to be written", waiting_lines, "file")
        self.metrics.watch("task_failures_total", "Crashes of background tasks", task_failures, "task")

    async def _join_fleet(self, inherited_state: bytes | None) -> None:
        """Add the pools and the workers, restore what was saved about them, and wait for their first probes."""
        config = self.config
        # A pool's size must be known before any worker is, since that is when saved sessions are indexed.
        await asyncio.gather(*(watcher.probe() for watcher in self.kv_pools))
        for watcher in self.kv_pools:
            self.tasks.supervise("KV pool's watcher", watcher.run)
        self.registry.on_added.append(self._start_health_checks)
        if config.kv_events:
            from router.backends.kv_events import KvEvents

            kv_events = KvEvents(
                scheduler=self.scheduler,
                registry=self.registry,
                client=self.client,
                clock=self.clock,
                tasks=self.tasks,
                metrics=self.metrics,
                nudges=config.kv_events_nudge,
            )
            self.observers.append(kv_events)
        self._configured_workers.update(config.workers, config.aggregators)
        if inherited_state:
            self.state.restore(inherited_state, "the process before")
        elif self._state_file:
            self._state_file.restore()
        await self.registry.wait_for_first_probes()

    def _start_health_checks(self, backend: Backend) -> None:
        checker = HealthChecker(
            backend=backend,
            scheduler=self.scheduler,
            registry=self.registry,
            audit=self.audit,
            outliers=self.outliers,
            client=self._probe_client,
            failures=self.config.failures,
            clock=self.clock,
        )
        backend.tasks.append(self.tasks.supervise("health checker", checker.run))

    def _join_cluster(self) -> None:
        """Start to find workers through Kubernetes, and to hear other replicas through Valkey, where configured."""
        if self.config.kubernetes:
            from router.backends.discovery import Discovery

            discovery = Discovery(self.config.kubernetes, self.scheduler, self.registry, self.metrics)
            self.tasks.supervise("pods' watcher", discovery.watch.run)
        if self.config.valkey:
            from router.replication.valkey_link import link_to_valkey

            link = link_to_valkey(self.config.valkey, self.add_replica(), self.scheduler, self.clock, self.metrics)
            self.tasks.supervise("link to Valkey", link.run)

    def add_replica(self) -> Replica:
        """Start to share this router's sessions, load and limits with the routers at the other end of a link."""
        replica = Replica(self.scheduler, self.responses, self._shared_limits, self.clock)
        self.observers.append(replica)
        return replica

    def _warn_of_unserved_models(self) -> None:
        base_models = [model for model, entry in self.registry.models.items() if not entry.get("parent")]
        if not base_models:
            return  # no worker has answered yet
        for name in self.config.models.keys() - base_models:
            hint = suggest_name(name, base_models)
            log.warning("`models` names %r, which no worker serves as a base model; %s", name, hint)

    # Reloading.

    async def reload(self) -> Changes:
        """Read the config again, and apply each key that needs no restart. `router.reload` explains how.

        Raises InputError, and changes nothing, if the config or a file that it names is wrong.
        """
        async with self._reload_lock:
            try:
                wanted = self._read_and_check_config()
                file_keys = read_file_keys(wanted)
                changes = change_in_place(self.config, wanted)
            except (InputError, OSError) as error:
                self._config_is_applied = False
                log.error("the reload changed nothing: %s", describe_error(error))
                raise InputError(describe_error(error)) from None
            self.callers.set_keys(file_keys)
            self._config_is_applied = not changes.need_restart
            if self._tls and wanted.tls.cert:
                self.config.tls.for_clients(self._tls)  # the files may have been renewed under the same names
            self._update_derived_values(changes)

            # New workers are probed before old ones go, so that there is always one to serve.
            self._configured_workers.update(self.config.workers, self.config.aggregators)
            await self.registry.wait_for_first_probes()
            self._configured_workers.remove_unlisted()
            log.log(logging.WARNING if changes.need_restart else logging.INFO, "the reload %s", changes)
            self._warn_of_unserved_models()
            return changes

    def _read_and_check_config(self) -> Config:
        """Return the config as it is now, after making sure that the files which it names can be loaded."""
        config = self._read_config() if self._read_config else self.config.model_copy(deep=True)
        config.tls.for_clients()
        for endpoint in *config.workers, *config.aggregators:
            if endpoint.profile:
                load_profile(endpoint.profile)
        return config

    def _update_derived_values(self, changes: Changes) -> None:
        """Update the parts that keep a copy of a config value, or something worked out from one."""
        config = self.config
        self.set_worker_key(config.worker_key)
        self.admin.key = config.admin_key
        self.audit.bar_s = config.failures.bar_s
        self._models.set_names(config.model_aliases, config.default_model)
        self.proxy.parser.configure(config.session_headers)
        self.scheduler.reconfigure(self._current_policy(), "tuner" in changes.applied)

    def set_worker_key(self, key: str | None) -> None:
        """Send this key to the workers from now on."""
        self.config.worker_api_key = SecretStr(key) if key else None
        self.client.set_key(key)
        self._probe_client.set_key(key)
        self.proxy.upstream.worker_auth = self._worker_auth()
