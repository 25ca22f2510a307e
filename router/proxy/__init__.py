"""The HTTP side of the router: it takes a request from a client to a worker, and the reply back.

A request passes through these modules in order. Start reading at `Proxy.handle` in `handler`, which calls steps 3 to 8.

    1. server/      accepts the connection, and matches the path against the allowlist
    2. handler      owns the request from here to its one exit
    3. auth/        finds the API key and the priority
    4. limits       counts the request and its bytes against the limits
    5. parsing/     reads the body, and makes the `Request` that the scheduler sees
    6. upstream/    asks the scheduler what to do, and sends slices, a handoff and the request itself to workers
    7. relay        reads the worker's reply, and passes it on through `reply`; `chunks` is a stream's short way
    8. accounting   works out the tokens that it used, and where its time went; `misses/`, why it missed its cache

Every step shares one `RequestContext` (`context`). `headers` says which headers cross the router, `errors` has the
ways in which a request can fail, and `settings` has the proxy's part of the config.

The proxy decides nothing about placement, order or retries. `router.scheduling` does.
"""

from router.proxy import headers
from router.proxy.auth.callers import PRIORITY_HEADER, Caller, Callers, carries_any_key, fingerprint
from router.proxy.auth.isolation import abort_prefix
from router.proxy.context import RequestContext
from router.proxy.handler import Proxy
from router.proxy.limits import Limiter, OverQuota, Permit, TokenQuotas
from router.proxy.parsing.parser import Parser
from router.proxy.reply import ClientReply, json_reply
from router.proxy.server.catalog import Catalog
from router.proxy.server.connections import HttpListener
from router.proxy.server.routes import Handler, Routes
from router.proxy.server.watchdog import Watchdog
from router.proxy.settings import ApiKey, ConfiguredKey, Limits, Secret, browser_origin
from router.proxy.upstream.background import BackgroundResponses
from router.proxy.upstream.dispatcher import Dispatcher
from router.proxy.upstream.failures import Crashes, LegFailures
from router.proxy.upstream.handoff import Handoffs
from router.proxy.upstream.legs import Legs
from router.proxy.upstream.sender import Upstream
from router.proxy.upstream.slices import Slices

__all__ = [
    "PRIORITY_HEADER",
    "ApiKey",
    "BackgroundResponses",
    "Caller",
    "Callers",
    "Catalog",
    "ClientReply",
    "ConfiguredKey",
    "Crashes",
    "Dispatcher",
    "Handler",
    "Handoffs",
    "HttpListener",
    "LegFailures",
    "Legs",
    "Limiter",
    "Limits",
    "OverQuota",
    "Parser",
    "Permit",
    "Proxy",
    "RequestContext",
    "Routes",
    "Secret",
    "Slices",
    "TokenQuotas",
    "Upstream",
    "Watchdog",
    "abort_prefix",
    "browser_origin",
    "carries_any_key",
    "fingerprint",
    "headers",
    "json_reply",
]
