"""Decides how much of the node's memory holds KV. Sizes are whole GB for each GPU, unless their name says `total`."""

import math
from dataclasses import dataclass

from loadgen.profiles.host_memory import ENGINE_GB, ENGINE_SHM_GB, SYSTEM_GB, VLLM_STAGING_GB
from router.deploy.machine import GB, Machine
from router.deploy.model import DEFAULT_CONTEXT, DerivedSettings
from router.deploy.node import NodeSettings

KV_SHARE = 0.6
"""The default share of the node's memory. The rest lets the page cache keep the weights, for a quick restart."""

MIN_ENGINE_GB = 2
"""Settings that leave less than this for each GPU's engine are refused."""
SGLANG_STAGED_CONTEXTS = 1.5
"""SGLang recomputes a hit that is longer than its staging buffer, which also holds the writes in flight."""


@dataclass(frozen=True)
class MemoryBudget:
    """How the node's memory is divided between KV, the engines and the system."""

    node: NodeSettings
    engine: str
    machine: Machine
    derived: DerivedSettings
    aggregator_count: int

    @property
    def cache_gb(self) -> int:
        """The size of a private tier, or of one GPU's share of the pool."""
        size_gb = self.node.host_cache_gb
        if size_gb is None:
            size_gb = self._default_cache_gb
        if self._cache_is_in_shm:
            size_gb = min(size_gb, self._shm_room_gb)
        return max(size_gb, 1 if self.node.kv_pool else 0)

    @property
    def total_cache_gb(self) -> int:
        return self.cache_gb * self.node.gpus_in_use

    @property
    def staging_gb(self) -> int:
        """The size of the buffer between a GPU and a store, where there is no private tier to pass through."""
        if self.engine == "vllm":
            return VLLM_STAGING_GB
        context = self.derived.context or DEFAULT_CONTEXT
        staged_bytes = SGLANG_STAGED_CONTEXTS * context * self.derived.kv_token_bytes
        return math.ceil(staged_bytes / self.node.gpus_per_worker / GB)

    @property
    def lends_to_store(self) -> bool:
        """Whether the workers lend memory to a small store. That is how SGLang hands off without a pool."""
        return self.engine == "sglang" and self.aggregator_count > 0 and not self.node.kv_pool

    def problem(self) -> str | None:
        """Return why the stack cannot fit in this node's memory, or None if it can."""
        memory_gb = self.machine.memory_gb
        max_gb = self._max_cache_gb
        if self.cache_gb and self.cache_gb > max_gb:
            advice = f"set HOST_CACHE_GB to {max_gb} or less" if max_gb > 0 else "lower GPUS or turn the host tier off"
            return (
                f"{self.cache_gb} GB of KV for each of {self.node.gpus_in_use} GPUs does not fit beside the engines "
                f"and their buffers in this node's {memory_gb} GB; {advice}"
            )
        if self.lends_to_store and not self.cache_gb and max_gb < self.staging_gb:
            return (
                f"the handoff's store and buffers do not fit beside the engines in this node's {memory_gb} GB; "
                "set AGGREGATORS=0, or lower STORE_GB or CONTEXT"
            )
        return None

    def warning(self) -> str | None:
        """Return why a size that fits may still disappoint, or None."""
        requested_gb = self.node.host_cache_gb or 0
        if self._cache_is_in_shm and requested_gb > self.cache_gb:
            return self._shm_warning(requested_gb)
        if self.lends_to_store and 0 < self.cache_gb < self.staging_gb:
            return f"long handoffs overflow the tier, and are computed again unless HOST_CACHE_GB is {self.staging_gb}"
        if self.node.host_cache_gb is None and not self.cache_gb:
            return (
                f"this node's {self.machine.memory_gb} GB of RAM, with {self.machine.shm_gb} GB in /dev/shm, leave no "
                "room for KV, so a session that leaves the GPU is prefilled again"
            )
        if self.cache_gb and self._safe_cache_gb < self.cache_gb <= self._max_cache_gb:
            return f"KV leaves the engines under {ENGINE_GB} GB for each GPU; if one is killed, lower HOST_CACHE_GB"
        return None

    def summary(self) -> str:
        total = f"{self.total_cache_gb} of this node's {self.machine.memory_gb} GB"
        if self.node.kv_pool:
            return f"{total}, in the pool"
        if self.cache_gb:
            return f"{total}, {self.cache_gb} GB for each GPU"
        return "none"

    def _shm_warning(self, requested_gb: int) -> str:
        """Return that /dev/shm has cut the requested size, and how to enlarge it if the node has the memory."""
        cut = f"host memory for KV is cut from {requested_gb} to {self.cache_gb} GB for each GPU"
        if requested_gb > self._max_cache_gb:
            return f"{cut}, since this node has only {self.machine.memory_gb} GB of RAM"
        total_shm_gb = self.node.gpus_in_use * (requested_gb + ENGINE_SHM_GB)
        return (
            f"{cut}, since /dev/shm has {self.machine.shm_gb} GB. To get it all, run "
            f"`mount -o remount,size={total_shm_gb}G /dev/shm` and put that size in /etc/fstab"
        )

    @property
    def _default_cache_gb(self) -> int:
        share_gb = int(KV_SHARE * self.machine.memory_gb) // self.node.gpus_in_use
        size_gb = min(share_gb, self._safe_cache_gb)
        if self.lends_to_store and size_gb < self.staging_gb:
            return 0  # long handoffs would overflow so small a tier
        return size_gb

    @property
    def _safe_cache_gb(self) -> int:
        """The largest cache that leaves the engines and the system as much as we recommend."""
        return self._room_gb(ENGINE_GB, SYSTEM_GB)

    @property
    def _max_cache_gb(self) -> int:
        """The largest cache with which the engines can start at all."""
        return self._room_gb(MIN_ENGINE_GB, system_gb=0)

    def _room_gb(self, engine_gb: int, system_gb: int) -> int:
        node = self.node
        total_lent_gb = node.worker_count * node.store_gb if self.lends_to_store else 0
        staging_gb = self.staging_gb if node.kv_pool else 0
        per_gpu_gb = (self.machine.memory_gb - system_gb - total_lent_gb) // node.gpus_in_use
        return per_gpu_gb - engine_gb - staging_gb

    @property
    def _cache_is_in_shm(self) -> bool:
        return self.engine == "vllm" and not self.node.kv_pool

    @property
    def _shm_room_gb(self) -> int:
        return max(self.machine.shm_gb // self.node.gpus_in_use - ENGINE_SHM_GB, 0)
