"""The router's listening sockets, which it opens or is given by the process before it."""

import asyncio
import socket
from collections.abc import Sequence
from ssl import SSLContext

from aiohttp import web

from router.inputs import cannot_listen
from router.proxy.connections import Server

BACKLOG = 4096
RETIRED_IDLE_S = 5.0  # a client that is in the middle of its work comes back sooner, and is then told to reconnect
LOOK_S = 0.25


class Listener:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._runner = web.ServerRunner(server, shutdown_timeout=1)
        self._open: list[asyncio.Server] = []

    @property
    def descriptors(self) -> list[int]:
        return [each.fileno() for listening in self._open for each in listening.sockets]

    async def open(self, host: str, port: int, tls: SSLContext | None, inherited: Sequence[socket.socket]) -> int:
        """Returns the port."""
        listen = asyncio.get_running_loop().create_server
        await self._runner.setup()
        try:
            self._open = [await listen(self._server.accept, sock=each, ssl=tls, backlog=BACKLOG) for each in inherited]
            self._open = self._open or [await listen(self._server.accept, host, port, ssl=tls, backlog=BACKLOG)]
        except OSError as error:
            raise cannot_listen(host, port, error) from None
        return int(self._open[0].sockets[0].getsockname()[1])

    async def retire(self) -> None:
        """Accepts no more, and returns when the last connection has closed. None is closed under a request."""
        self._stop_accepting()
        self._server.retiring = True
        while True:
            await asyncio.sleep(LOOK_S)
            if not self._server.close_idle(RETIRED_IDLE_S):
                return

    async def close(self) -> None:
        self._stop_accepting()
        await self._runner.cleanup()

    def _stop_accepting(self) -> None:
        while self._open:
            self._open.pop().close()
