"""A worker's aiohttp app, and what happens to every request before and after its route."""

import asyncio
from collections.abc import Mapping
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from loadgen.fleet.api.errors import EngineError, OutOfVocabulary
from loadgen.fleet.server.handlers import RouteTable, json_response
from loadgen.fleet.server.listener import reset_connection
from loadgen.fleet.server.worker import RecordedRequest, SimulatedWorker

_MAX_BODY_BYTES = 100 * 2**20
_CRASH_DELAY_S = 0.3  # long enough that a client cannot take the crash for an idle connection being closed


def build_app(routes_by_engine: Mapping[str, RouteTable], worker: SimulatedWorker) -> web.Application:
    """Return an app with the routes of the worker's engine."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        return await _handle(worker, request, handler)

    app = web.Application(middlewares=[middleware], client_max_size=_MAX_BODY_BYTES)
    for method_and_path, route in routes_by_engine[worker.settings.engine].items():
        method, path = method_and_path.split()
        app.router.add_route(method, path, partial(route, worker))
    return app


async def _handle(worker: SimulatedWorker, request: web.Request, handler: Handler) -> web.StreamResponse:
    """Record a request, check its API key, run its route, and turn any error into the engine's error response."""
    if not worker.up:  # the connection was accepted just before a kill
        reset_connection(request.transport)
        return web.Response(status=503)
    if worker.record and _is_recordable(request):
        worker.requests.append(RecordedRequest(request.method, request.raw_path, request.headers, await request.read()))
    if not _is_authorised(worker, request):
        return json_response({"error": "Unauthorized"}, 401)
    try:
        return await handler(request)
    except EngineError as error:
        if isinstance(error, OutOfVocabulary) and worker.quirks.dies_of_unknown_token_id:
            await asyncio.sleep(_CRASH_DELAY_S)
            worker.kill()
        return json_response(worker.quirks.error_body(error, request.path), error.status)
    except web.HTTPClientError as error:
        return json_response({"detail": error.reason}, error.status)


def _is_recordable(request: web.Request) -> bool:
    """Return False for probes and scrapes, and for uploads, whose bodies can be read only once."""
    if request.content_type == "multipart/form-data":
        return False
    if request.path == "/v1/messages/count_tokens":  # the router asks this itself too, with no request id
        return "x-request-id" in request.headers
    return request.method != "GET" or request.path.startswith("/v1/responses")


def _is_authorised(worker: SimulatedWorker, request: web.Request) -> bool:
    api_key = worker.settings.api_key
    if not api_key or not worker.quirks.needs_api_key(request.path):
        return True
    return request.headers.get("authorization") == f"Bearer {api_key}"
