"""`GET /usage`. A key sees its own totals, and an operator sees those of every key."""

import asyncio
from collections.abc import Callable, Collection

import msgspec
from aiohttp import web
from pydantic import SecretStr

from router.inputs import InputError
from router.protocols import ApiError
from router.proxy import Callers, carries_any_key
from router.usage.keeper import UsageKeeper
from router.usage.ledger import NO_KEY
from router.usage.report import Query, make_report

USAGE_PATH = "/usage"


class UsageRoute:
    """The handler of `/usage`."""

    def __init__(
        self, keeper: UsageKeeper, callers: Callers, operator_keys: Callable[[], Collection[SecretStr]]
    ) -> None:
        self._keeper = keeper
        self._callers = callers
        self._operator_keys = operator_keys
        self._one_at_a_time = asyncio.Lock()  # so that many readers cannot fill the event loop

    async def handle(self, http: web.BaseRequest) -> web.Response:
        """Answer with a report. Raises ApiError."""
        only_visible = self._only_visible_key(http)
        try:
            query = Query.parse(http.query)
        except InputError as error:
            raise ApiError(400, "invalid_query", str(error)) from None
        if only_visible is not None:
            if query.name not in (None, only_visible):
                raise ApiError(403, "usage_not_allowed", "Only admin_key and metrics_key may see another key's usage.")
            query.name = only_visible

        async with self._one_at_a_time:
            warnings = await self._keeper.refresh()
            report = await make_report(self._keeper.ledger, query, warnings)
        headers = {"Cache-Control": "no-store"}
        return web.Response(body=msgspec.json.encode(report), content_type="application/json", headers=headers)

    def _only_visible_key(self, http: web.BaseRequest) -> str | None:
        """Return the name of the one key that this reader may see, or None for an operator, who sees them all.

        A router with no keys may have had some, and what those used stays private.
        """
        if carries_any_key(http, self._operator_keys()):
            return None
        key = self._callers.identify(http)
        return key.name if key else NO_KEY
