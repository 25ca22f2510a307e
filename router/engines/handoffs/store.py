"""A shared store: the aggregator writes blocks to it, and the home finds them by hash. Neither leg needs params."""

from typing import Any

from router.engines.handoffs.base import Fields, Handoff
from router.engines.probe import Engine


class Store(Handoff):
    engines = tuple(Engine)

    async def prefill_fields(self) -> Fields:
        return {}

    def decode_fields(self, reply: dict[str, Any]) -> Fields:
        return {}
