"""The control port: `GET /workers` and `GET /pool` describe them, and a POST to `…/FAULT?option=value` injects a fault.

It also serves the pool's own pages, `/pool/metrics` and `/pool/status`.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from aiohttp import web
from pydantic import ValidationError, validate_call

from loadgen.fleet.pool import Pool
from loadgen.fleet.worker import Worker
from router.inputs import InputError, nearest

FAULTS = (
    *("kill", "restart", "freeze", "thaw", "slow", "fail", "cut", "abort", "hold"),
    *("lose_transfers", "drop_events", "misrender", "sleep", "wake", "reset_cache"),
)
POOL_FAULTS = ("kill", "restart", "fail_loads")


def faults_in_words() -> Iterator[str]:
    for path, kind, names in ("/workers/N", Worker, FAULTS), ("/pool", Pool, POOL_FAULTS):
        for name in names:
            fault = getattr(kind, name)
            options = [each for each in inspect.signature(fault).parameters.values() if each.default is not each.empty]
            query = "&".join(f"{each.name}={each.default}".lower() for each in options)
            yield f"{path}/{name}{'?' * bool(query)}{query}: {inspect.getdoc(fault)}"


def describe(worker: Worker) -> dict[str, Any]:
    state = "down" if not worker.up else "asleep" if worker.asleep else "frozen" if worker.frozen else "up"
    return {
        "worker": worker.index,
        "url": worker.url,
        "bootstrap_url": worker.bootstrap_url,
        "state": state,
        "active": worker.active,
        "pinned": worker.pinned,
        "counters": asdict(worker.counters),
    }


def control_app(workers: list[Worker], pool: Pool) -> web.Application:
    async def listing(_: web.Request) -> web.Response:
        return web.json_response([describe(worker) for worker in workers])

    async def at_worker(request: web.Request) -> web.Response:
        if (index := int(request.match_info["index"])) >= len(workers):
            return _error(404, f"no worker {index}; they are numbered 0 to {len(workers) - 1}")
        return await _inject(request, workers[index], FAULTS, describe)

    async def at_pool(request: web.Request) -> web.Response:
        return await _inject(request, pool, POOL_FAULTS, _describe_pool)

    async def pool_page(request: web.Request) -> web.Response:
        if request.path == "/pool":
            return web.json_response(_describe_pool(pool))
        if not pool.tier.alive:
            return _error(503, "the pool is down")
        if request.path == "/pool/status":
            return web.json_response(pool.lmcache_status())
        return web.Response(text=pool.mooncake_metrics())

    app = web.Application()
    app.add_routes([web.get("/workers", listing), web.post(r"/workers/{index:\d{1,9}}/{fault}", at_worker)])
    app.add_routes([web.post("/pool/{fault}", at_pool)])
    app.add_routes(web.get(path, pool_page) for path in ("/pool", "/pool/metrics", "/pool/status"))
    return app


def _describe_pool(pool: Pool) -> dict[str, Any]:
    return {"state": "up" if pool.tier.alive else "down", "tokens": pool.tokens, "used_tokens": pool.used_tokens}


async def _inject(
    request: web.Request, target: object, faults: tuple[str, ...], described: Callable[[Any], object]
) -> web.Response:
    name = request.match_info["fault"].lower().replace("-", "_")
    if name not in faults:
        return _error(404, f"no fault {name!r}; {nearest(name, faults)}")
    if request.can_read_body:
        return _error(400, "give options in the query, as in /workers/0/slow?factor=5")
    fault = getattr(target, name)
    try:
        result = validate_call(fault)(**{key.replace("-", "_"): value for key, value in request.query.items()})
        if inspect.isawaitable(result):
            await result
    except ValidationError as error:
        problems = "; ".join(f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors())
        options = ", ".join(inspect.signature(fault).parameters) or "no options"
        return _error(400, f"{problems}. {name} takes {options}")
    except InputError as error:
        return _error(400, str(error))
    if result is False:
        return _error(409, "the cache is in use; try again when the worker is idle")
    return web.json_response(described(target))


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
