"""The workers' side of a request: one leg at a time, and what a failed one says about its worker."""

import asyncio
from contextlib import AbstractAsyncContextManager

from aiohttp import ClientConnectorError, ClientResponse, web
from xxhash import xxh3_64_intdigest

from router.dialects.base import Dialect
from router.dialects.body import Edits
from router.engines import events
from router.engines.client import TransportError
from router.engines.probe import Engine
from router.proxy import headers
from router.proxy.intake import Call
from router.proxy.leg import Leg, LegFailed, is_out_of_sockets, unreachable
from router.proxy.member import Member, State
from router.proxy.services import Services

LIFE_CHECK_S = 0.5


class Upstream:
    def __init__(self, services: Services, http: web.BaseRequest, dialect: Dialect, request_id: str) -> None:
        self.headers = headers.to_worker(http.headers, request_id, services.worker_auth)
        self.leg: Leg | None = None
        """The latest."""
        self._services = services
        self._http = http
        self._dialect = dialect

    def new_leg(self, member: Member, call: Call) -> Leg:
        computes = call.request.generates or self._dialect.name == "embeddings"
        self.leg = Leg(member, self._services.clock.now(), computes)
        return self.leg

    def send(self, leg: Leg, call: Call, edits: Edits) -> AbstractAsyncContextManager[ClientResponse]:
        if not leg.member.worker.up:  # it was lost after the plan was made, as during a prefill leg
            raise unreachable()
        member, body, http, sent = leg.member, call.body, self._http, self.headers
        if body and member.engine is Engine.SGLANG:
            edits = {**self._dialect.for_sglang(body), **edits}
            if member.endpoint.rank is not None and http.path == "/generate":  # which ignores the rank's header
                edits = {**edits, "routed_dp_rank": member.endpoint.rank}
        if body and member.tags_sessions and call.request.generates:
            header, fields = events.tagging(member.engine, call.session_id, body.fields)
            sent, edits = sent.copy(), {**edits, **fields}
            sent.update(header)
        data = body.edited({**call.edits, **edits}) if body else None
        return leg.open(self._services.client, http.method, http.rel_url.raw_path_qs, sent, data)

    async def blame(self, member: Member, failure: LegFailed, call: Call) -> None:
        pool, status = self._services.pool, failure.error.status
        if not member.worker.up:
            return
        if failure.cause == "connect" or (failure.cause == "broken" and await self._has_died(member)):
            pool.set_state(member, State.DOWN, "it takes no connection")
        elif status == 503 and (member.legs or member.metrics.requests):
            return  # both engines say this of a full queue
        elif status >= 500 and self.leg and self.leg.computes:
            pool.failed(member, _fingerprint(call))

    async def _has_died(self, member: Member) -> bool:
        """Asked now, not at the next probe, since the retry decides whether the session moves."""
        try:
            async with asyncio.timeout(LIFE_CHECK_S):
                await self._services.client.call(member.endpoint.url + "/v1/models")
        except TransportError as error:
            return isinstance(error, ClientConnectorError) and not is_out_of_sockets(error)
        return False


def _fingerprint(call: Call) -> int:
    """Equal for a request that its client sends again."""
    if call.body:
        return xxh3_64_intdigest(call.body.data)
    return hash((*call.request.blocks[-1:], call.request.length))
