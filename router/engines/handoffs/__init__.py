"""Ways to move KV from an aggregator to a home. A new one is a file here and an entry below."""

from router.engines.handoffs.base import Handoff
from router.engines.handoffs.mooncake import Mooncake
from router.engines.handoffs.nixl import Nixl
from router.engines.handoffs.store import Store

HANDOFFS: dict[str, type[Handoff]] = {"nixl": Nixl, "mooncake": Mooncake, "store": Store}
