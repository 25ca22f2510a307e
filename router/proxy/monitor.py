"""Probes one worker for as long as it is in the fleet: takes it in, notices restarts and hangs, and takes it back."""

import asyncio

import aiohttp

from router.core.worker import Observation
from router.engines import probe
from router.engines.client import EngineClient, TransportError
from router.engines.metrics import EngineMetrics
from router.proxy import logs
from router.proxy.clock import Clock
from router.proxy.leg import is_out_of_sockets
from router.proxy.member import Member, State
from router.proxy.pool import Pool
from router.proxy.settings import Failures
from router.proxy.transfers import Transfers

MISSED_PROBES = 3
IDENTIFY_EVERY = 15
"""Probes between readings of the model list, which changes when a LoRA is loaded."""
TRIAL_EVERY = 5
"""Probes between an ejected worker's trial generations."""
TRIAL_TIMEOUTS = 4
"""A trial generation gets this many probe timeouts."""
UNREADABLE = "its answers to probes cannot be read"

log = logs.guarded(__name__)


class Monitor:
    def __init__(
        self, member: Member, pool: Pool, transfers: Transfers, client: EngineClient, failures: Failures, clock: Clock
    ) -> None:
        self._member = member
        self._pool = pool
        self._transfers = transfers
        self._client = client
        self._failures = failures
        self._clock = clock
        self._probes = 0
        self._missed = 0
        self._checked_at = clock.now()
        self._quiet_s = 0.0

    async def run(self) -> None:
        while True:
            began = self._clock.now()
            try:
                await self._probe()
                self._missed = 0
            except (*TransportError, probe.Unhealthy) as error:
                self._miss(error, began)
            except Exception:
                if self._member.problem != UNREADABLE:
                    log.exception("%s: %s", self._member.endpoint.id, UNREADABLE)
                self._miss(probe.Unhealthy(UNREADABLE), began)
            self._probes += 1
            self._check_for_hang()
            await asyncio.sleep(self._clock.real(self._failures.probe_interval_s, at_least=0.25))

    async def _probe(self) -> None:
        member, client, endpoint = self._member, self._client, self._member.endpoint
        async with asyncio.timeout(self._failures.probe_timeout_s):
            metrics = await probe.scrape(client, endpoint, member.engine) if member.state is State.UP else None
            if not metrics or _restarted(member.metrics, metrics) or self._probes % IDENTIFY_EVERY == 0:
                member.identity = await probe.identify(client, endpoint)
                self._pool.refresh_models()
            metrics = metrics or await probe.scrape(client, endpoint, member.engine)
            if endpoint.rank is None and len(metrics.ranks) > 1:
                return self._split(metrics.ranks)
            self._observe(metrics)
            await probe.check_health(client, endpoint, member.engine)
        if metrics.asleep:
            member.worker.clear_cache()
            return self._pool.set_state(member, State.ASLEEP, "the engine says so")
        if member.state is State.EJECTED:
            if self._probes % TRIAL_EVERY:
                return None
            async with asyncio.timeout(self._failures.probe_timeout_s * TRIAL_TIMEOUTS):
                await probe.generate_a_token(
                    client, endpoint, next(iter(member.identity.models if member.identity else ()))
                )
        return self._pool.set_state(member, State.UP)

    def _observe(self, metrics: EngineMetrics) -> None:
        member, before = self._member, self._member.metrics
        assert member.identity
        if _restarted(before, metrics):
            log.warning("%s has restarted with an empty cache", member.endpoint.id)
            member.worker.clear_cache()
            member.worker.returned_at = self._clock.now()
            self._transfers.forgive(member)
        # A long prefill moves no token counter until it ends, but it takes more memory with each chunk.
        if metrics.progress != before.progress or (metrics.kv_usage or 0) > (before.kv_usage or 0):
            member.moved_at = self._clock.now()
        member.metrics = metrics
        member.worker.observe(
            Observation(
                models=frozenset(member.identity.models),
                context=member.identity.context,
                kv_tokens=metrics.kv_tokens,
                host_kv_tokens=metrics.host_kv_tokens,
                requests=metrics.requests,
                kv_usage=metrics.kv_usage,
            )
        )
        self._transfers.audit(member)

    def _split(self, ranks: tuple[int, ...]) -> None:
        """Each rank has a cache of its own."""
        member = self._member
        log.info("%s has %d data-parallel ranks; each is a worker", member.endpoint.url, len(ranks))
        if member.engine is probe.Engine.VLLM:
            log.warning(
                "%s: vLLM cannot be told a rank on /v1/responses, so sessions on that route lose their cache; "
                "run each rank on a port of its own (--data-parallel-external-lb)",
                member.endpoint.url,
            )
        for rank in ranks:
            endpoint = member.endpoint.model_copy(update={"rank": rank})
            if endpoint.id not in self._pool.members:
                added = self._pool.add(endpoint, member.worker.aggregator)
                added.by_admin, added.worker.draining = member.by_admin, member.worker.draining
        self._pool.remove(member)

    def _miss(self, error: Exception, began: float) -> None:
        member = self._member
        if is_out_of_sockets(error):
            return
        self._missed += 1
        gone = isinstance(error, aiohttp.ClientConnectorError)
        if gone and member.metrics.started_at is None:
            member.worker.clear_cache()  # nothing else would tell of a restart
        if member.moved_at >= began and not gone:
            self._missed = 0  # slow, not dead
        elif gone or isinstance(error, probe.Unhealthy) or self._missed >= MISSED_PROBES or not member.worker.up:
            self._pool.set_state(member, State.DOWN, str(error) or "its probes time out")

    def _check_for_hang(self) -> None:
        """Quiet time adds up across requests, or clients that give up early would hide a hang for ever."""
        member, clock = self._member, self._clock
        since, self._checked_at = self._checked_at, clock.now()
        if member.moved_at >= since:
            self._quiet_s = 0
            return
        if member.metrics.progress is None and not self._missed:
            return  # it has no counters that would tell a hang from a long reply
        if not any(leg.computes and not leg.stalled and leg.heard_at <= since for leg in member.legs):
            return
        self._quiet_s += self._checked_at - since
        prefill_s = max((prefill.seconds for prefill in member.worker.prefills.values()), default=0)
        if self._quiet_s / clock.speed > clock.real(self._failures.hang_s + 3 * prefill_s, at_least=2):
            self._pool.set_state(member, State.EJECTED, f"no progress for {self._quiet_s:.0f} s")
            self._quiet_s = 0
            for leg in member.legs:
                leg.interrupt()


def _restarted(before: EngineMetrics, after: EngineMetrics) -> bool:
    if before.started_at and after.started_at:
        return abs(before.started_at - after.started_at) > 1e-3
    return before.progress is not None and after.progress is not None and after.progress < before.progress
