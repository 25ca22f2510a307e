"""The control port: `GET /workers` lists them, and `POST /workers/N/FAULT?option=value` injects a fault."""

import inspect
from dataclasses import asdict
from typing import Any

from aiohttp import web
from pydantic import ValidationError, validate_call

from loadgen.fleet.worker import Worker
from router.inputs import InputError, nearest

FAULTS = (
    *("kill", "restart", "freeze", "thaw", "slow", "fail", "cut", "abort", "hold"),
    *("lose_transfers", "drop_events", "sleep", "wake", "reset_cache"),
)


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


def control_app(workers: list[Worker]) -> web.Application:
    async def listing(_: web.Request) -> web.Response:
        return web.json_response([describe(worker) for worker in workers])

    async def inject(request: web.Request) -> web.Response:
        index, name = int(request.match_info["index"]), request.match_info["fault"].lower().replace("-", "_")
        if index >= len(workers):
            return _error(404, f"no worker {index}; they are numbered 0 to {len(workers) - 1}")
        if name not in FAULTS:
            return _error(404, f"no fault {name!r}; {nearest(name, FAULTS)}")
        if request.can_read_body:
            return _error(400, "give options in the query, as in /workers/0/slow?factor=5")
        fault = getattr(workers[index], name)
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
        return web.json_response(describe(workers[index]))

    app = web.Application()
    app.add_routes([web.get("/workers", listing), web.post(r"/workers/{index:\d{1,9}}/{fault}", inject)])
    return app


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
