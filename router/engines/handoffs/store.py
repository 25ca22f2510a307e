"""A shared store: the aggregator writes blocks to it, and the home finds them by hash. Neither leg needs params."""

from router.engines.handoffs.base import Handoff
from router.engines.probe import Engine


class Store(Handoff):
    engines = tuple(Engine)
    advice = (
        "Give both the same store, page size and parallel layout. For SGLang: --enable-hierarchical-cache "
        "--hicache-write-policy write_through --hicache-storage-backend mooncake --hicache-storage-prefetch-policy "
        "wait_complete. For vLLM: the MooncakeStoreConnector. If the engines have another connector, change --handoff."
    )
