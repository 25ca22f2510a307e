"""Which worker holds a stored response. Engines keep them in their own memory, so only that worker can use one."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress

from router.dialects.errors import ApiError
from router.engines.client import EngineClient, TransportError
from router.proxy.member import Member
from router.proxy.pool import Pool

RESPONSE_ID = re.compile(r"[\w-]{1,200}", re.ASCII)
MAX_OWNERS = 20_000


class StoredResponses:
    def __init__(self, pool: Pool, client: EngineClient, timeout_s: float) -> None:
        self.owners: OrderedDict[str, str] = OrderedDict()
        self.on_stored: list[Callable[[str, str], None]] = []
        self._pool = pool
        self._client = client
        self._timeout_s = timeout_s

    def stored(self, response_id: str, worker_id: str) -> None:
        self.remember(response_id, worker_id)
        for listener in self.on_stored:
            listener(response_id, worker_id)

    def remember(self, response_id: str, worker_id: str) -> None:
        self.owners[response_id] = worker_id
        if len(self.owners) > MAX_OWNERS:
            self.owners.popitem(last=False)

    async def owner(self, response_id: str, headers: Mapping[str, str]) -> Member:
        """One that this router has forgotten, or never saw, is looked for on every worker."""
        if member := self._pool.members.get(self.owners.get(response_id, "")):
            return member
        auth = {"Authorization": headers["authorization"]} if "authorization" in headers else {}

        async def holds(member: Member) -> bool:
            with suppress(*TransportError):
                async with asyncio.timeout(self._timeout_s):
                    url = f"{member.endpoint.url}/v1/responses/{response_id}"
                    return (await self._client.call(url, headers=auth))[0] == 200
            return False

        members = [m for m in self._pool.members.values() if m.worker.up and RESPONSE_ID.fullmatch(response_id)]
        for member, found in zip(members, await asyncio.gather(*map(holds, members)), strict=True):
            if found:
                self.remember(response_id, member.endpoint.id)
                return member
        message = f"No worker holds the response {response_id[:100]!r}. Engines store responses only when told to."
        raise ApiError(404, "previous_response_not_found", message)
