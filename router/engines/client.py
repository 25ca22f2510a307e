"""The HTTP client with which the router reaches workers."""

import errno
import ssl
from collections.abc import Mapping
from typing import Self

import aiohttp
from yarl import URL

from router.engines.connections import ConnectionDropped, Connections, StaleConnection, WorkerResponse
from router.engines.endpoint import Endpoint

TransportError = (aiohttp.ClientError, TimeoutError, OSError)
"""The exceptions that mean that a call got no answer, or only part of one."""

BUSY_STATUSES = (429, 502, 503, 504)
"""The statuses with which an engine, or a proxy in front of it, says to ask again later."""


class Unhealthy(Exception):
    """The worker answered, and the answer was bad."""


class KeyRefused(Unhealthy):
    """The worker wants an API key that the router lacks."""


class EngineClient:
    """Sends requests to workers, over pooled connections.

    It has no cap on connections and no timeout on replies: the scheduler limits the load, and a watchdog finds hangs.
    """

    def __init__(self, api_key: str | None = None, tls: ssl.SSLContext | None = None, connect_s: float = 5) -> None:
        self.connect_s = connect_s
        self.auth: dict[str, str] = {}  # the header with the router's own key for workers, if it has one
        self.borrowed_auth: dict[str, dict[str, str]] = {}  # otherwise a client's key header, by the engine's URL
        self.set_key(api_key)
        self._pooled = Connections(tls, connect_s, keep_alive=True)
        self._fresh = Connections(tls, connect_s, keep_alive=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pooled.close()
        await self._fresh.close()

    def set_key(self, api_key: str | None) -> None:
        """Set the API key that the router's own calls carry."""
        self.auth = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    async def send(
        self, method: str, url: str | URL, headers: Mapping[str, str], body: bytes | None, fresh: bool = False
    ) -> WorkerResponse:
        """Send a request, on a new connection if `fresh`, and return as soon as the reply's headers have come.

        The caller must close the reply, which also tells the engine to stop. Raises a TransportError. If that is a
        StaleConnection, the request can be sent again.
        """
        connections = self._fresh if fresh else self._pooled
        try:
            return await connections.send(method, url, headers, body)
        except (StaleConnection, *ConnectionDropped) as error:
            could_not_connect = isinstance(error, aiohttp.ClientConnectorError)
            if method != "GET" or could_not_connect:
                raise
        return await connections.send(method, url, headers, body)  # a GET changes nothing, so it gets a second try

    async def call(
        self, url: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> tuple[int, bytes]:
        """Send a GET, or a POST of JSON, on the router's own behalf. Return the reply's status and body."""
        method = "GET" if body is None else "POST"
        all_headers = {
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",
            **self._auth_for(url),
            **(headers or {}),
        }
        try:
            reply = await self.send(method, url, all_headers, body)
        except StaleConnection:
            reply = await self.send(method, url, all_headers, body, fresh=True)
        async with reply:
            return reply.status, await reply.read()

    async def get_page(self, endpoint: Endpoint, path: str) -> bytes:
        """Return the body of one of a worker's pages. Raises Unhealthy unless its status is 200."""
        status, body = await self.call(endpoint.url + path)
        if status in (401, 403):
            raise KeyRefused(f"{path} answered {status}; set worker_api_key to the engine's --api-key")
        if status != 200:
            raise Unhealthy(f"{path} answered {status}")
        return body

    def _auth_for(self, url: str) -> Mapping[str, str]:
        """Return the header with the router's own key, or else with a key that was borrowed for this engine."""
        if self.auth:
            return self.auth
        for engine_url, auth in self.borrowed_auth.items():
            if url.startswith(f"{engine_url}/"):
                return auth
        return {}


def is_out_of_sockets(error: Exception) -> bool:
    """Return whether a call failed because the router has run out of files or ports. That says nothing of a worker."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)
