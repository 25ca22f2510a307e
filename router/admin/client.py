"""Reads a running router's JSON routes, for the commands that show them."""

import asyncio
from typing import Self, TypeVar

import msgspec
from yarl import URL

from router.admin.lookup import FoundRequests
from router.admin.snapshot import Status
from router.engines import TransportError
from router.inputs import InputError
from router.protocols import as_dict, try_loads
from router.remote import client_with_key, router_url

T = TypeVar("T")

TIMEOUT_S = 10

# What to change, for each error that a router answers with. For any other, its own message says so.
_ADVICE = {
    "invalid_api_key": "does not know that key; give its metrics_key or admin_key, or no key",
    "invalid_admin_key": "needs its admin_key; give that in --key or ROUTER_ADMIN_KEY",
    "unknown_route": "runs an older release than this command; upgrade or restart it",
}
_SELF_EXPLAINING_CODES = ("admin_off", "invalid_query")


class RouterClient:
    """A connection to one router. Each method raises InputError, with what to change, if it gets no answer."""

    def __init__(self, url: str, key: str | None) -> None:
        self._url = router_url(url, "/metrics")
        self._client = client_with_key(key)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._client.__aexit__(*exception)

    async def status(self, recent: bool = False) -> Status:
        """Return the status, with the traffic of the last minute if `recent`, or else all since the start."""
        return await self.get("/status", Status, recent=int(recent))

    async def requests(self, query: str, problems_only: bool, limit: int) -> FoundRequests:
        return await self.get("/status/requests", FoundRequests, q=query, problems=int(problems_only), limit=limit)

    async def get(self, path: str, document_type: type[T], **query: str | int) -> T:
        """Return the document at one of the router's routes."""
        try:
            async with asyncio.timeout(TIMEOUT_S):
                status, body = await self._client.call(str(URL(self._url + path).with_query(query)))
        except TransportError as error:
            cause = str(error) or "timed out"
            raise InputError(f"no router answers at {self._url}; start one, or give --url ({cause})") from None
        if status != 200:
            raise self._error_for(body)
        try:
            return msgspec.json.decode(body, type=document_type)
        except msgspec.DecodeError:
            raise self._error_for(body) from None

    def _error_for(self, body: bytes) -> InputError:
        error = as_dict(as_dict(try_loads(body)).get("error"))
        code = str(error.get("code"))
        if code in _ADVICE:
            return InputError(f"{self._url} {_ADVICE[code]}")
        if code in _SELF_EXPLAINING_CODES:
            return InputError(str(error.get("message")))
        return InputError(f"{self._url} does not answer as a router; --url must be its address, not a worker's")
