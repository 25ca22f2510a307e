"""Connections to workers."""

import ssl
from collections.abc import Mapping
from typing import Self

import aiohttp
from yarl import URL

IDLE_S = 3.0
"""Both engines close an idle connection after 5 s, so ours must go first."""

TransportError = (aiohttp.ClientError, TimeoutError, OSError)


class EngineClient:
    """No cap on connections and no timeout on replies: the scheduler limits load, and one watchdog finds hangs."""

    def __init__(self, api_key: str | None = None, tls: ssl.SSLContext | None = None, connect_s: float = 5) -> None:
        self.auth = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.session = _session(aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_S, ssl=tls or True), connect_s)
        self._fresh = _session(aiohttp.TCPConnector(limit=0, force_close=True, ssl=tls or True), connect_s)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()
        await self._fresh.close()

    async def send(
        self, method: str, url: str | URL, headers: Mapping[str, str], body: bytes | None = None
    ) -> aiohttp.ClientResponse:
        """Returns at the reply's headers. The caller closes it, which tells the engine to stop."""
        try:
            return await self.session.request(method, url, headers=headers, data=body, allow_redirects=False)
        except aiohttp.ClientConnectorError:
            raise
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError) as dropped:
            # Most likely a pooled connection that the worker had closed. Going elsewhere would cost the cache.
            try:
                return await self._fresh.request(method, url, headers=headers, data=body, allow_redirects=False)
            except aiohttp.ClientConnectorError:
                raise dropped from None  # this request may be what killed it, so it must not pass for one never sent

    async def call(
        self, url: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> tuple[int, bytes]:
        """A GET, or a POST of JSON, on the router's own behalf."""
        own = {"Content-Type": "application/json", "Accept-Encoding": "identity", **self.auth, **(headers or {})}
        async with await self.send("GET" if body is None else "POST", url, own, body) as reply:
            return reply.status, await reply.read()


def _session(connector: aiohttp.TCPConnector, connect_s: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=connect_s),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )
