"""Probes one worker for as long as it is in the fleet: takes it in, notices restarts and hangs, and takes it back."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import aiohttp

from router.core import SLOW, Observation, Scheduler
from router.engines import EngineClient, EngineMetrics, TransportError, is_out_of_sockets, priorities, probe
from router.runtime import Clock, logs
from router.workers.member import History, Member, State
from router.workers.outliers import FIRST_EJECTION_PROBES, Outliers
from router.workers.pool import WorkerPool
from router.workers.settings import Failures
from router.workers.transfer_audit import TransferAudit

MISSED_PROBES = 3
SLOW_PROBES = 5  # before a warning, so that a hiccup gives none
IDENTIFY_EVERY = 15  # probes between readings of the model list, which changes when a LoRA is loaded
TRIAL_TIMEOUTS = 4  # a trial generation gets this many probe timeouts
UNREADABLE = "its answers to probes cannot be read"

log = logs.guarded(__name__)


@dataclass
class HealthChecker:
    member: Member
    scheduler: Scheduler
    pool: WorkerPool
    audit: TransferAudit
    outliers: Outliers
    client: EngineClient
    failures: Failures
    clock: Clock
    _probes: int = 0
    _missed: int = 0
    _checked_at: float = 0.0
    _quiet_s: float = 0.0
    _lost_s: float = 0.0  # by our own loop, when the last probe had ended
    _slow_probes: int = 0  # in a row

    async def run(self) -> None:
        member = self.member
        probe_now = asyncio.Event()
        while member.state is not State.REMOVED or member.worker.jobs:
            began = self.clock.now()
            probe_now.clear()
            try:
                await self._probe()
                self._missed = 0
                self.pool.locked.pop(member, None)
            except probe.KeyRefused as error:
                self.pool.locked[member] = probe_now
                self._miss(error, began)
            except (*TransportError, probe.Unhealthy) as error:
                self.pool.locked.pop(member, None)
                self._miss(error, began)
            except Exception:
                if member.problem != UNREADABLE:
                    log.exception("%s: %s", member.endpoint.id, UNREADABLE)
                self._miss(probe.Unhealthy(UNREADABLE), began)
            await self._ask_for_flags()
            self._probes += 1
            self._check_for_hang()
            self._check_speed()
            self.outliers.judge(member)
            await self.clock.sleep(self.clock.real(self.failures.probe_interval_s, at_least=0.25), or_until=probe_now)
        self.pool.forget(member)

    async def _probe(self) -> None:
        member, client, endpoint = self.member, self.client, self.member.endpoint
        async with asyncio.timeout(self.failures.probe_timeout_s):
            metrics = await probe.scrape(client, endpoint, member.engine) if member.state is State.UP else None
            identity = member.identity
            if not (identity and metrics) or _restarted(member.metrics, metrics) or self._probes % IDENTIFY_EVERY == 0:
                member.identity = identity = await probe.identify(client, endpoint)
                self.pool.refresh_models()
            metrics = metrics or await probe.scrape(client, endpoint, member.engine)
            if endpoint.rank is None and len(metrics.ranks) > 1:
                return self._split(metrics.ranks)
            self._observe(member.identity or identity, metrics)  # its models may have been listed again meanwhile
            await probe.check_health(client, endpoint, member.engine)
        if metrics.asleep:
            self.scheduler.cache_lost(member.worker)
            return self.pool.set_state(member, State.ASLEEP, "the engine says so")
        if member.state is State.EJECTED:
            if self._probes % FIRST_EJECTION_PROBES or self.clock.now() < member.history.out_until:
                return None
            async with asyncio.timeout(self.failures.probe_timeout_s * TRIAL_TIMEOUTS):
                await probe.generate_a_token(client, endpoint, next(iter(identity.models)))
        return self.pool.set_state(member, State.UP)

    async def _ask_for_flags(self) -> None:
        """Apart from the probe, since SGLang answers this only between steps."""
        member = self.member
        if member.engine is probe.Engine.SGLANG and member.state is State.UP and member.interactive_priority is None:
            with suppress(*TransportError):
                async with asyncio.timeout(self.failures.probe_interval_s):
                    flags = await probe.sglang_flags(self.client, member.endpoint)
                member.interactive_priority = priorities.interactive_priority(flags)
                member.cannot_think = flags.cannot_think
                member.reports_hits.update(("chat", "completions", "messages") if flags.reports_hits else ())

    def _observe(self, identity: probe.Identity, metrics: EngineMetrics) -> None:
        member, before, now = self.member, self.member.metrics, self.clock.now()
        member.metrics = metrics
        seen = Observation(
            models=frozenset(identity.models),
            context=_usable_context(identity, metrics),
            kv_tokens=metrics.kv_tokens,
            host_kv_tokens=metrics.host_kv_tokens,
            requests=metrics.requests,
            kv_usage=metrics.kv_usage,
            base_models=identity.adapters,
            shortens_replies=identity.engine is not probe.Engine.SGLANG,
        )
        self.scheduler.observed(member.worker, seen)
        if _restarted(before, metrics):
            log.warning("%s has restarted with an empty cache", member.endpoint.id)
            self.scheduler.cache_lost(member.worker)
            self.audit.reset_breakers(member)
            member.interactive_priority = member.vocabulary = None
            member.reports_hits.clear()
            member.history = History()
            if member.state is State.UP:
                self.scheduler.returned(member.worker, now)
        # A long prefill moves no token counter until it ends, but it takes more memory with each chunk.
        if metrics.progress != before.progress or (metrics.kv_usage or 0) > (before.kv_usage or 0):
            member.progress_at = now
        self.audit.audit(member, before)
        self.pool.notify()

    def _split(self, ranks: tuple[int, ...]) -> None:
        """Each rank has a cache of its own."""
        member = self.member
        log.info("%s has %d data-parallel ranks; each is a worker", member.endpoint.url, len(ranks))
        for rank in ranks:
            endpoint = member.endpoint.model_copy(update={"rank": rank})
            if endpoint.id not in self.pool.members:
                added = self.pool.add(endpoint, member.worker.aggregator, member.by_admin).worker
                self.scheduler.set_draining(added, added.draining or member.worker.draining)
        self.pool.remove(member)

    def _miss(self, error: Exception, began: float) -> None:
        member = self.member
        we_lagged = self.clock.lag.explains(self.failures.probe_timeout_s, self._lost_s)
        if (we_lagged and isinstance(error, TimeoutError)) or is_out_of_sockets(error):
            return
        self._missed += 1
        gone = isinstance(error, aiohttp.ClientConnectorError)
        if gone and member.metrics.started_at is None:
            self.scheduler.cache_lost(member.worker)  # nothing else would tell of a restart
        if member.progress_at >= began and not gone:
            self._missed = 0  # slow, not dead
        elif gone or isinstance(error, probe.Unhealthy) or self._missed >= MISSED_PROBES or not member.worker.up:
            self.pool.set_state(member, State.DOWN, str(error) or "its probes time out")

    def _check_speed(self) -> None:
        name, lag = self.member.endpoint.id, self.member.worker.speed.lag
        was_warned = self._slow_probes >= SLOW_PROBES
        self._slow_probes = self._slow_probes + 1 if lag >= SLOW or (was_warned and lag > 1) else 0
        if self._slow_probes == SLOW_PROBES:
            advice = "If its GPUs are of another kind, give it its own `profile`; if not, look for throttling"
            log.warning("%s is slow: its work takes %.1f times as long as its peers'. %s", name, lag, advice)
        elif was_warned and not self._slow_probes:
            log.info("%s is no longer slow", name)

    def _check_for_hang(self) -> None:
        """Quiet time adds up across requests, or clients that give up early would hide a hang for ever."""
        member, clock = self.member, self.clock
        since, self._checked_at = self._checked_at, clock.now()
        lost_before_s, self._lost_s = self._lost_s, clock.lag.lost_s
        if member.progress_at >= since:
            self._quiet_s = 0
            return
        if member.metrics.progress is None and not self._missed:
            return  # it has no counters that would tell a hang from a long reply
        if not any(leg.computes and not leg.stalled and leg.heard_at <= since for leg in member.legs):
            return
        self._quiet_s += max(0.0, self._checked_at - since - (self._lost_s - lost_before_s) * clock.speed)
        prefill_s = member.worker.prefills.longest_s
        if self._quiet_s / clock.speed > clock.real(self.failures.hang_s + 3 * prefill_s, at_least=2):
            self.pool.set_state(member, State.EJECTED, f"no progress for {self._quiet_s:.0f} s")
            self._quiet_s = 0
            for leg in member.legs:
                leg.interrupt()


def _usable_context(identity: probe.Identity, metrics: EngineMetrics) -> int | None:
    """Return the longest request that a worker takes. SGLang lists its model's context even if its KV is smaller."""
    if identity.engine is probe.Engine.SGLANG and identity.context and metrics.kv_tokens:
        return min(identity.context, metrics.kv_tokens)
    return identity.context


def _restarted(before: EngineMetrics, after: EngineMetrics) -> bool:
    if before.started_at and after.started_at:
        return abs(before.started_at - after.started_at) > 1e-3
    return before.progress is not None and after.progress is not None and after.progress < before.progress
