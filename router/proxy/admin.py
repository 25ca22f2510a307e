"""`/admin`: list, add, drain and remove workers, and explain a decision."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from router.dialects import DIALECTS
from router.dialects.errors import ApiError
from router.dialects.json_text import as_dict, try_loads
from router.engines.endpoint import Endpoint
from router.inputs import InputError, validated
from router.proxy.gate import Ticket, fingerprint, offered_keys
from router.proxy.member import Member
from router.proxy.reply import json_reply
from router.proxy.services import Services

Handler = Callable[[web.BaseRequest, bytes], Awaitable[web.Response]]

log = logging.getLogger(__name__)


class Admin:
    def __init__(self, services: Services, key: str | None) -> None:
        self._services = services
        self._key = fingerprint(key) if key else None
        self.routes: dict[str, dict[str, Handler]] = {
            "/admin/workers": {"GET": self._list, "POST": self._add, "DELETE": self._remove},
            "/admin/drain": {"POST": self._drain, "DELETE": self._drain},
            "/admin/explain": {"POST": self._explain},
        }

    async def handle(self, http: web.BaseRequest) -> web.Response:
        if not self._key:
            raise ApiError(404, "admin_off", "/admin is off. Set admin_key to turn it on.")
        if self._key not in map(fingerprint, offered_keys(http)):
            raise ApiError(401, "invalid_admin_key", "Send the admin key as a Bearer token.")
        handler = self.routes.get(http.rel_url.raw_path, {}).get(http.method)
        if not handler:
            offered = "; ".join(f"{', '.join(methods)} {path}" for path, methods in self.routes.items())
            raise ApiError(404, "unknown_route", f"The admin routes are: {offered}.")
        ticket = Ticket(self._services.gate)
        try:
            return await handler(http, await self._services.intake.receive(http, ticket))
        except InputError as error:
            raise ApiError(400, "invalid_worker", str(error)) from None
        finally:
            ticket.leave()

    async def _list(self, http: web.BaseRequest, data: bytes) -> web.Response:
        return self._show(list(self._services.pool.members.values()))

    async def _add(self, http: web.BaseRequest, data: bytes) -> web.Response:
        pool, fields = self._services.pool, as_dict(try_loads(data))
        role = fields.pop("role", "combined")
        if role not in ("combined", "aggregator"):
            raise InputError("role: expected combined or aggregator")
        with validated(Endpoint, "the JSON body"):
            endpoint = Endpoint.model_validate(fields)
        if pool.find(endpoint.id):
            raise ApiError(409, "worker_exists", f"{endpoint.id} is in the fleet already.")
        member = pool.add(endpoint, role == "aggregator")
        member.by_admin = True
        return self._edited([member], "added", status=201)

    async def _remove(self, http: web.BaseRequest, data: bytes) -> web.Response:
        members = self._named(http, data)
        for member in members:
            self._services.pool.remove(member)
        return self._edited(members, "removed")

    async def _drain(self, http: web.BaseRequest, data: bytes) -> web.Response:
        members = self._named(http, data)
        for member in members:
            member.worker.draining = http.method == "POST"
        self._services.dispatcher.poll()
        return self._edited(members, "is draining" if http.method == "POST" else "is no longer draining")

    async def _explain(self, http: web.BaseRequest, data: bytes) -> web.Response:
        """The body and headers are the request's own; `?path=` names its route."""
        services = self._services
        usual = "/v1/completions" if "prompt" in as_dict(try_loads(data)) else "/v1/chat/completions"
        dialect = DIALECTS.get(http.query.get("path", usual))
        if not dialect:
            raise ApiError(400, "unknown_route", f"path must be one of {', '.join(DIALECTS)}.")
        call = await services.intake.parse(data, dialect, http)
        return json_reply(services.scheduler.explain(call.request, services.clock.now()))

    def _named(self, http: web.BaseRequest, data: bytes) -> list[Member]:
        url = http.query.get("url") or as_dict(try_loads(data)).get("url")
        if not isinstance(url, str):
            raise InputError('name the worker, as ?url=… or {"url": …}')
        address, mark, rank = url.partition("#")
        with validated(Endpoint, "url"):
            members = self._services.pool.find(Endpoint(url=address).url + mark + rank)
        if not members:
            raise ApiError(404, "unknown_worker", "That worker is not in the fleet; GET /admin/workers lists them.")
        return members

    def _edited(self, members: list[Member], change: str, status: int = 200) -> web.Response:
        log.info("/admin: %s %s", ", ".join(member.endpoint.id for member in members), change)
        self._services.pool.edited.set()
        return self._show(members, status)

    def _show(self, members: list[Member], status: int = 200) -> web.Response:
        return json_reply({"workers": list(map(self._describe, members))}, status)

    def _describe(self, member: Member) -> dict[str, Any]:
        services, worker = self._services, member.worker
        return {
            "id": worker.id,
            "url": member.endpoint.url,
            "role": "aggregator" if worker.aggregator else "combined",
            "state": member.state,
            "problem": member.problem,
            "engine": member.identity and member.identity.engine,
            "version": member.identity and member.identity.version,
            "models": sorted(worker.models),
            "kv_tokens": worker.kv_tokens,
            "active": worker.active,
            "sessions": services.scheduler.fleet.sessions_left(worker, services.clock.now()),
            "barred_aggregators": sorted(worker.barred),
            "draining": worker.draining,
            "can_stop": services.pool.can_stop(member),
        }
