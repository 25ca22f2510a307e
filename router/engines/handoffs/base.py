"""What a handoff adds to the two legs. The decode leg always follows the end of the prefill leg."""

from typing import Any, ClassVar

import msgspec

from router.engines.client import EngineClient
from router.engines.endpoint import Endpoint
from router.engines.probe import Engine

Fields = dict[str, Any]  # top-level fields to set in a body


class HandoffError(Exception):
    pass


class Handoff:
    """One for each request that is handed off."""

    engines: ClassVar[tuple[Engine, ...]] = (Engine.VLLM,)
    advice: ClassVar[str]  # what an operator should look at when its KV does not arrive

    def __init__(self, client: EngineClient, aggregator: Endpoint) -> None:
        self._client = client
        self._aggregator = aggregator

    async def prefill_fields(self) -> Fields:
        return {}

    def decode_fields(self, reply: dict[str, Any]) -> Fields:
        """From the prefill leg's reply. Raises HandoffError if there is no KV to take."""
        return {}

    async def release(self, via: Endpoint, fields: Fields) -> None:
        """Frees the aggregator's pinned blocks when no decode leg will take them.

        vLLM has no route for this. But a worker that refuses a decode leg, as for an unknown model, tells the sender.
        """
        if fields:
            body = msgspec.json.encode({"model": "router-release", "prompt": "-", "max_tokens": 1, **fields})
            await self._client.call(via.url + "/v1/completions", body, via.headers)
