"""One request's handoff: the aggregator's leg, the fate of the KV that it pins, and how it ended."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from router.core.job import Job
from router.core.worker import Worker
from router.dialects.base import Dialect
from router.dialects.errors import engine_error
from router.dialects.json_text import as_dict, try_loads
from router.engines.client import TransportError
from router.engines.handoffs.base import Fields, HandoffError
from router.proxy.intake import Call
from router.proxy.leg import LegFailed
from router.proxy.member import Member
from router.proxy.services import Services
from router.proxy.upstream import Upstream
from router.telemetry.record import Outcome

LATE_FACTOR = 3
"""A prefill leg is given up at this many times its predicted time, plus `handoff_grace_s`."""

log = logging.getLogger(__name__)


class Offload:
    def __init__(self, services: Services, upstream: Upstream, job: Job, aggregator: Worker, home: Member) -> None:
        self.fields: Fields = {}
        """What the decode leg adds to the body."""
        self._services = services
        self._upstream = upstream
        self._job = job
        self._aggregator = services.pool.member_of(aggregator)
        self._home = home
        self._handoff = services.handoff(services.client, self._aggregator.endpoint)
        self._outcome = "abandoned"

    async def prefill(self, call: Call, dialect: Dialect) -> bool:
        """Whether the aggregator now has the KV."""
        services, job, clock = self._services, self._job, self._services.clock
        allowed_s = LATE_FACTOR * job.predicted_prefill_s + services.failures.handoff_grace_s
        try:
            async with asyncio.timeout(clock.real(allowed_s, at_least=2)):
                document = await self._send_prefill_leg(call, dialect)
            self.fields = self._handoff.decode_fields(document)
        except TimeoutError:
            self._outcome = "prefill_late"
        except LegFailed as failure:
            self._outcome = "prefill_failed"
            await self._upstream.blame(self._aggregator, failure, call)
        except HandoffError as error:
            log.warning("no handoff from %s: %s", self._aggregator.endpoint.id, error)
            self._outcome = "prefill_failed"
            services.transfers.failed(self._aggregator.endpoint.id, self._home)
        else:
            services.metrics.handoff_time("prefill").observe(clock.now() - job.leg_started_at)
            services.scheduler.prefilled(job, clock.now(), dialect.usage(document))
            services.dispatcher.poll()
            return True
        return False

    @contextmanager
    def decode_leg(self) -> Iterator[None]:
        """Swallows a refusal: the fields are spent, but the home may still take the plain request."""
        try:
            yield
        except LegFailed as failure:
            if self._outcome == "completed":
                raise
            self._outcome = "decode_failed"
            if failure.cause != "status":
                raise
            if failure.error.status == 500:  # what a failed load of KV gives
                self._services.transfers.failed(self._aggregator.endpoint.id, self._home)
        finally:
            leg = self._upstream.leg
            if self.fields and self._outcome != "completed" and not (leg and leg.answered):
                self._services.spawn(self._release())

    def completed(self, first_token_at: float | None) -> None:
        """The home has begun its reply. Whether it really got the KV, only its counters will tell."""
        services, job = self._services, self._job
        tokens = job.request.tokens - job.predicted_cached
        self._outcome = "completed"
        services.metrics.handoff_tokens().inc(tokens)
        services.transfers.expect(self._aggregator, self._home, tokens)
        if first_token_at is not None:
            services.metrics.handoff_time("decode").observe(first_token_at - job.leg_started_at)

    def count(self, request_outcome: Outcome) -> None:
        """A request that is refused in its plain form too is no fault of the handoff."""
        innocent = request_outcome is Outcome.BAD_REQUEST
        self._services.metrics.handoffs("abandoned" if innocent else self._outcome).inc()

    async def _send_prefill_leg(self, call: Call, dialect: Dialect) -> dict[str, object]:
        assert call.body
        edits = {**dialect.one_token(call.body), **await self._handoff.prefill_fields()}
        leg = self._upstream.new_leg(self._aggregator, call)
        async with self._upstream.send(leg, call, edits) as response:
            data = await response.read()
        if response.status != 200:
            raise LegFailed("status", engine_error(response.status, data))
        self._services.pool.succeeded(self._aggregator, computed=True)
        return as_dict(try_loads(data))

    async def _release(self) -> None:
        """The home may never have seen the decode leg, and so may never tell the aggregator to unpin its blocks."""
        homes = [m for m in self._services.pool.members.values() if m.worker.up and not m.worker.aggregator]
        for via in sorted(homes, key=lambda member: member is not self._home)[:3]:
            with suppress(*TransportError):
                async with asyncio.timeout(self._services.failures.probe_timeout_s):
                    return await self._handoff.release(via.endpoint, self.fields)
        return None
