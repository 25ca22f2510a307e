"""The allowlist. A path is matched as it was sent, with no decoding or normalising that a trick could use."""

import re

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from router.dialects import DIALECTS
from router.dialects.base import Dialect
from router.dialects.errors import ApiError
from router.proxy import headers, logs
from router.proxy.admin import Admin
from router.proxy.exchange import Exchange
from router.proxy.reply import error_reply, json_reply
from router.proxy.responses import RESPONSE_ID
from router.proxy.services import Services

_STORED = re.compile(rf"/v1/responses/({RESPONSE_ID.pattern})(/cancel)?", re.ASCII)
_RESPONSES, _MESSAGES = DIALECTS["/v1/responses"], DIALECTS["/v1/messages"]


class Routes:
    def __init__(self, services: Services, admin: Admin) -> None:
        self.exchanges: set[Exchange] = set()
        self.own = {
            "/health": self._health,
            "/ready": self._ready,
            "/metrics": self._metrics,
            "/v1/models": self._models,
        }
        self._services = services
        self._admin = admin

    def server(self) -> web.Server:
        return web.Server(
            self.handle,
            handler_cancellation=True,  # how a request learns that its client has left
            auto_decompress=False,  # aiohttp would inflate the rest of a body that we have refused
            read_bufsize=2**20,  # else a long prompt pauses and resumes its socket several times
            access_log=None,
            logger=logs.guarded("router.http"),
            keepalive_timeout=self._services.gate.limits.header_read_s,
        )

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        path, method = http.rel_url.raw_path, http.method
        dialect = DIALECTS.get(path)
        shown: dict[str, str] = {}
        try:
            # nginx drops the Upgrade header, but not the key.
            if "sec-websocket-key" in http.headers or http.headers.get("upgrade", "").lower() == "websocket":
                raise ApiError(426, "no_websocket", "The router has no WebSocket routes. Use HTTP.")
            if dialect and method == "POST":
                return await self._proxy(http, dialect.for_client(http.headers))
            if (stored := _STORED.fullmatch(path)) and method == ("POST" if stored[2] else "GET"):
                return await self._proxy(http, _RESPONSES, stored[1])
            if path in self.own and method in ("GET", "HEAD"):
                return self.own[path](http)
            if path == "/admin" or path.startswith("/admin/"):
                return await self._admin.handle(http)
            if dialect or path in self.own:
                shown["Allow"] = "POST" if dialect else "GET"
                raise ApiError(405, "wrong_method", f"Use {shown['Allow']} for this route.")
            raise ApiError(404, "unknown_route", f"No such route. The router serves {', '.join(DIALECTS)}.")
        except ApiError as error:
            dialect = dialect or (_MESSAGES if "anthropic-version" in http.headers else _RESPONSES)
            return error_reply(error, dialect, shown | {"x-request-id": headers.request_id(http.headers)})

    async def _proxy(self, http: web.BaseRequest, dialect: Dialect, stored_id: str | None = None) -> web.StreamResponse:
        exchange = Exchange(self._services, http, dialect, stored_id)
        self.exchanges.add(exchange)
        try:
            return await exchange.run()
        finally:
            self.exchanges.remove(exchange)

    def _health(self, http: web.BaseRequest) -> web.Response:
        return json_reply({"status": "alive"})

    def _ready(self, http: web.BaseRequest) -> web.Response:
        if self._services.stopping:
            raise ApiError(503, "shutting_down", "The router is shutting down.")
        if not self._services.pool.ready:
            raise ApiError(503, "no_worker", "No combined worker is up.")
        return json_reply({"status": "ready"})

    def _metrics(self, http: web.BaseRequest) -> web.Response:
        text = generate_latest(self._services.metrics.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _models(self, http: web.BaseRequest) -> web.Response:
        self._services.gate.identify(http)
        models = self._services.models.listing()
        if "anthropic-version" in http.headers:
            models = [entry | {"type": "model", "display_name": entry["id"]} for entry in models]
        document = {"object": "list", "data": models, "has_more": False}
        return json_reply(document, headers={"x-request-id": headers.request_id(http.headers)})
