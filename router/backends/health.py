"""Probes one worker for as long as it is in the fleet, and sets its state by what the probes find."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import aiohttp

from router.backends.backend import Backend, BackendState
from router.backends.failure_history import FailureHistory
from router.backends.hangs import HangDetector
from router.backends.outliers import PROBES_PER_TRIAL, OutlierDetector
from router.backends.registry import BackendRegistry
from router.backends.settings import MIN_PROBE_INTERVAL_S, FailureSettings
from router.backends.transfer_audit import TransferAudit
from router.engines import (
    EngineClient,
    EngineMetrics,
    Identity,
    KeyRefused,
    TransportError,
    Unhealthy,
    generate_a_token,
    identify,
    is_out_of_sockets,
)
from router.runtime import Clock, logs
from router.scheduling import SLOW_LAG, Observation, Scheduler

MISSED_PROBES_TO_GO_DOWN = 3
SLOW_PROBES_TO_WARN = 5  # so that a short hiccup gives no warning
PROBES_PER_MODEL_LISTING = 15  # the list changes when a LoRA is loaded
TRIAL_TIMEOUT_FACTOR = 4  # a trial generation gets this many times the probe timeout
START_TIME_TOLERANCE_S = 0.001
UNREADABLE_ANSWERS = "its answers to probes cannot be read"

log = logs.get_redacting_logger(__name__)


@dataclass
class HealthChecker:
    """The probe loop of one backend. It also passes the engine's metrics to the scheduler and the transfer audit."""

    backend: Backend
    scheduler: Scheduler
    registry: BackendRegistry
    audit: TransferAudit
    outliers: OutlierDetector
    client: EngineClient
    failures: FailureSettings
    clock: Clock

    def __post_init__(self) -> None:
        self._hangs = HangDetector(self.backend, self.failures, self.clock)
        self._probes = 0
        self._missed_in_a_row = 0
        self._slow_in_a_row = 0
        self._lag_after_last_probe_s = 0.0

    async def run(self) -> None:
        """Probe until the backend has been removed and its last request has ended."""
        backend = self.backend
        probe_now = asyncio.Event()
        while backend.state is not BackendState.REMOVED or backend.worker.jobs:
            probe_now.clear()
            await self._probe_and_handle_errors(probe_now)
            if backend.state is BackendState.UP:
                await self._read_flags(self.failures.probe_interval_s)
            self._probes += 1
            self._lag_after_last_probe_s = self.clock.lag.lost_s
            self._eject_if_hung()
            self._warn_if_slow()
            self.outliers.judge(backend)
            interval_s = self.clock.to_wall_s(self.failures.probe_interval_s, at_least=MIN_PROBE_INTERVAL_S)
            await self.clock.sleep(interval_s, or_until=probe_now)
        self.registry.forget(backend)

    async def _probe_and_handle_errors(self, probe_now: asyncio.Event) -> None:
        backend = self.backend
        began = self.clock.now()
        try:
            await self._probe()
        except KeyRefused as error:
            self.registry.locked[backend] = probe_now
            self._on_failed_probe(error, began)
        except (*TransportError, Unhealthy) as error:
            self.registry.locked.pop(backend, None)
            self._on_failed_probe(error, began)
        except Exception:
            if backend.problem != UNREADABLE_ANSWERS:
                log.exception("%s: %s", backend.endpoint.id, UNREADABLE_ANSWERS)
            self._on_failed_probe(Unhealthy(UNREADABLE_ANSWERS), began)
        else:
            self.registry.locked.pop(backend, None)
            self._missed_in_a_row = 0

    async def _probe(self) -> None:
        """Ask the engine how it is, and set the backend's state. Raises if the engine does not answer well."""
        backend = self.backend
        async with asyncio.timeout(self.failures.probe_timeout_s):
            identity, metrics = await self._read_identity_and_metrics()
            if backend.endpoint.rank is None and len(metrics.ranks) > 1:
                self._split_into_ranks(metrics.ranks)
                return
            self._report(identity, metrics)
            await backend.adapter.check_health(self.client, backend.endpoint)
        if backend.adapter.flags_change_prompts:  # both workers of a handoff must get the same prompt
            await self._read_flags(self.failures.probe_timeout_s)
        if metrics.asleep:
            self._on_cache_lost()
            self.registry.set_state(backend, BackendState.ASLEEP, "the engine says so")
        elif backend.state is BackendState.EJECTED:
            await self._readmit_if_it_generates(identity)
        else:
            self.registry.set_state(backend, BackendState.UP)

    async def _read_identity_and_metrics(self) -> tuple[Identity, EngineMetrics]:
        """Read the engine's metrics, and also its identity whenever that may have changed."""
        backend = self.backend
        metrics = None
        if backend.state is BackendState.UP:
            metrics = await backend.adapter.read_metrics(self.client, backend.endpoint)
            is_listing_due = self._probes % PROBES_PER_MODEL_LISTING == 0
            if backend.identity and not is_listing_due and not _has_restarted(backend.metrics, metrics):
                return backend.identity, metrics
        backend.identity = await identify(self.client, backend.endpoint)
        self.registry.refresh_models()
        if metrics is None:  # only now is it known which engine's metrics to read
            metrics = await backend.adapter.read_metrics(self.client, backend.endpoint)
        return backend.identity, metrics

    async def _readmit_if_it_generates(self, identity: Identity) -> None:
        """Bring an ejected worker back, if a trial generation is due and it passes that. Raises if it fails."""
        backend = self.backend
        if self._probes % PROBES_PER_TRIAL != 0 or self.clock.now() < backend.history.ejected_until:
            return
        async with asyncio.timeout(self.failures.probe_timeout_s * TRIAL_TIMEOUT_FACTOR):
            await generate_a_token(self.client, backend.endpoint, next(iter(identity.models)))
        self.registry.set_state(backend, BackendState.UP)

    async def _read_flags(self, timeout_s: float) -> None:
        """Ask for the server's flags until it tells them. No answer fails no probe, since one can take a step."""
        backend = self.backend
        if backend.flags.known or not backend.identity:
            return
        model = next(iter(backend.identity.models))
        with suppress(*TransportError, Unhealthy):
            async with asyncio.timeout(timeout_s):
                backend.flags = await backend.adapter.read_flags(self.client, backend.endpoint, model)
            backend.reports_hits.update(backend.flags.dialects_reporting_hits)

    def _report(self, identity: Identity, metrics: EngineMetrics) -> None:
        """Pass a probe's findings to the scheduler and the transfer audit."""
        backend = self.backend
        before = backend.metrics
        backend.metrics = metrics
        observation = Observation(
            models=frozenset(identity.models),
            context=backend.adapter.usable_context(identity.context, metrics.kv_tokens),
            kv_tokens=metrics.kv_tokens,
            host_kv_tokens=metrics.host_kv_tokens,
            requests=metrics.requests,
            kv_usage=metrics.kv_usage,
            base_models=identity.lora_base_models,
            shortens_replies=backend.adapter.shortens_replies,
        )
        self.scheduler.observe_worker(backend.worker, observation)
        if _has_restarted(before, metrics):
            self._on_restart()
        # A long prefill moves no token counter until it ends, but it takes more memory with each chunk.
        if metrics.progress != before.progress or (metrics.kv_usage or 0) > (before.kv_usage or 0):
            backend.progress_at = self.clock.now()
        self.audit.on_metrics(backend, before)
        self.registry.notify()

    def _on_restart(self) -> None:
        """Forget all that was known of the engine's last process."""
        backend = self.backend
        log.warning("%s has restarted with an empty cache", backend.endpoint.id)
        self._on_cache_lost()
        self.audit.forget_failures(backend)
        backend.flags = backend.flags.after_restart()
        backend.vocabulary = None
        backend.reports_hits.clear()
        backend.history = FailureHistory()
        if backend.state is BackendState.UP:
            self.scheduler.worker_returned(backend.worker, self.clock.now())

    def _on_cache_lost(self) -> None:
        self.scheduler.cache_lost(self.backend.worker)
        self.backend.cache_lost_at = self.clock.now()

    def _split_into_ranks(self, ranks: tuple[int, ...]) -> None:
        """Replace the backend with one for each data-parallel rank, because each rank has a cache of its own."""
        backend = self.backend
        log.info("%s has %d data-parallel ranks; each is a worker", backend.endpoint.url, len(ranks))
        for rank in ranks:
            endpoint = backend.endpoint.model_copy(update={"rank": rank})
            if endpoint.id not in self.registry.backends:
                added = self.registry.add(endpoint, backend.worker.aggregator, backend.by_admin)
                self.scheduler.set_draining(added.worker, added.worker.draining or backend.worker.draining)
        self.registry.remove(backend)

    def _on_failed_probe(self, error: Exception, began: float) -> None:
        """Mark the backend down, unless the failure was the router's own or the worker is only slow to answer."""
        backend = self.backend
        if self._is_routers_fault(error):
            return
        takes_no_connection = isinstance(error, aiohttp.ClientConnectorError)
        if takes_no_connection and backend.metrics.started_at is None:
            self._on_cache_lost()  # with no start time, nothing else would show a restart
        if backend.progress_at >= began and not takes_no_connection:
            self._missed_in_a_row = 0  # it produced tokens during the probe
            return
        self._missed_in_a_row += 1
        is_certain = takes_no_connection or isinstance(error, Unhealthy)
        if is_certain or self._missed_in_a_row >= MISSED_PROBES_TO_GO_DOWN or not backend.worker.up:
            self.registry.set_state(backend, BackendState.DOWN, str(error) or "its probes time out")

    def _is_routers_fault(self, error: Exception) -> bool:
        if is_out_of_sockets(error):
            return True
        has_lagged = self.clock.lag.explains(self.failures.probe_timeout_s, self._lag_after_last_probe_s)
        return has_lagged and isinstance(error, TimeoutError)

    def _eject_if_hung(self) -> None:
        backend = self.backend
        hung_for_s = self._hangs.check(answers_probes=self._missed_in_a_row == 0)
        if hung_for_s is None:
            return
        self.registry.set_state(backend, BackendState.EJECTED, f"no progress for {hung_for_s:.0f} s")
        for leg in backend.legs:
            leg.interrupt()

    def _warn_if_slow(self) -> None:
        """Log when a worker has been far slower than its peers for a while, and again when it has fully recovered."""
        worker_id = self.backend.endpoint.id
        slowdown = self.backend.worker.speed.lag
        has_warned = self._slow_in_a_row >= SLOW_PROBES_TO_WARN
        if slowdown >= SLOW_LAG or (has_warned and slowdown > 1):
            self._slow_in_a_row += 1
        else:
            self._slow_in_a_row = 0
        if self._slow_in_a_row == SLOW_PROBES_TO_WARN:
            advice = "If its GPUs are of another kind, give it its own `profile`; if not, look for throttling"
            log.warning("%s is slow: its work takes %.1f times as long as its peers'. %s", worker_id, slowdown, advice)
        elif has_warned and self._slow_in_a_row == 0:
            log.info("%s is no longer slow", worker_id)


def _has_restarted(before: EngineMetrics, after: EngineMetrics) -> bool:
    """Return whether two readings come from different processes, by their start times or else by falling counters."""
    if before.started_at and after.started_at:
        return abs(before.started_at - after.started_at) > START_TIME_TOLERANCE_S
    if before.progress is None or after.progress is None:
        return False
    return after.progress < before.progress
