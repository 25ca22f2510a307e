"""One HTTP request to one worker. However it ends, leaving it closes the connection, which stops the engine."""

import asyncio
import errno
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from router.dialects.errors import ApiError
from router.engines.client import EngineClient, TransportError
from router.proxy.member import Member

Cause = Literal["connect", "broken", "status", "hung"]


class LegFailed(Exception):
    def __init__(self, cause: Cause, error: ApiError) -> None:
        self.cause = cause
        self.error = error


class Leg:
    def __init__(self, member: Member, now: float, computes: bool) -> None:
        self.member = member
        self.computes = computes
        """Whether it needs the model. A hung engine's front end still counts tokens."""
        self.heard_at = now
        self.heard = False
        """Set for each chunk, and turned into `heard_at` by the watchdog, which spares each chunk a clock reading."""
        self.stalled = False
        """Whether it is we who have stopped reading, because the client has."""
        self.answered = False
        """Whether the worker has dealt with the request, by refusing it."""
        self.retry_after = ""
        self._alarm: asyncio.Timeout | None = None

    @asynccontextmanager
    async def open(
        self, client: EngineClient, method: str, target: str, headers: CIMultiDict[str], body: bytes | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        endpoint, response = self.member.endpoint, None
        if endpoint.rank is not None:
            headers = CIMultiDict(headers, **endpoint.headers)
        self.member.legs.add(self)
        self._alarm = alarm = asyncio.timeout(None)
        try:
            async with alarm:
                response = await client.send(method, URL(endpoint.url + target, encoded=True), headers, body)
                del body  # a long stream must not keep its prompt in memory
                if response.status != 200:
                    self.answered, self.retry_after = True, response.headers.get("Retry-After", "")
                yield response
        except TransportError as error:
            if alarm.expired():
                hung = ApiError(504, "worker_hung", "The worker has stopped making progress.")
                raise LegFailed("hung", hung) from None
            if is_out_of_sockets(error):
                raise ApiError(503, "out_of_sockets", "The router is out of sockets; raise its file limit.") from None
            never_reached = isinstance(error, (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError))
            raise unreachable() if never_reached else broken() from None
        finally:
            self._alarm = None
            self.member.legs.remove(self)
            if response:
                response.close()

    def interrupt(self) -> None:
        if self._alarm and not self._alarm.expired():
            self._alarm.reschedule(0)


def is_out_of_sockets(error: Exception) -> bool:
    """The router's own trouble, which says nothing of a worker."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)


def unreachable() -> LegFailed:
    return LegFailed("connect", ApiError(502, "worker_unreachable", "The worker cannot be reached."))


def broken() -> LegFailed:
    return LegFailed("broken", ApiError(502, "worker_failed", "The worker's reply broke off."))
