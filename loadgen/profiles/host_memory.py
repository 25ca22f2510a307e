"""What a node's RAM must hold beside KV. `router deploy` leaves this much free, and `--ram` sizes KV to match."""

# These two are our estimates: on a CPU an engine takes 4 GB.
SYSTEM_GB = 16
ENGINE_GB = 8  # for each GPU, as are the rest

ENGINE_SHM_GB = 1
"""For vLLM's queues and NCCL's buffers, which share /dev/shm with the host tier."""
VLLM_STAGING_GB = 5
"""The `local_buffer_size` of vLLM's Mooncake client is 4 GiB."""


def host_kv_gb(ram_gb: int, gpus: int) -> int:
    """Return how much of a node's RAM holds KV, for each GPU, with or without a pool.

    That is at most half, since vLLM keeps KV in /dev/shm, and Linux gives that half of the RAM by default.
    """
    in_shm_gb = ram_gb // 2 // gpus - ENGINE_SHM_GB
    beside_engines_gb = (ram_gb - SYSTEM_GB) // gpus - ENGINE_GB - VLLM_STAGING_GB
    return max(0, min(in_shm_gb, beside_engines_gb))
