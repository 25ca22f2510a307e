"""The user's GPUs divided into workers, and the host memory that those workers get for KV."""

from typing import NamedTuple, Self

from router.scheduling import Profile

GB = 10**9


class GpuSplit(NamedTuple):
    """One way to divide the GPUs into workers."""

    profile: Profile  # of one worker, with its host memory
    workers: int
    tp: int | None  # GPUs for each worker, if that is known
    nixl_kv_tokens: int | None = None  # a worker's KV when vLLM loads NIXL, which takes some of the GPU's memory

    def profile_for(self, aggregators: int, has_pool: bool) -> Profile:
        """Return a worker's profile in a fleet with this layout. Only aggregators without a pool need NIXL."""
        if self.nixl_kv_tokens and aggregators and not has_pool:
            return self.profile.model_copy(update={"kv_tokens": self.nixl_kv_tokens})
        return self.profile

    @property
    def token_bytes_per_gpu(self) -> float:
        return self.profile.kv_token_bytes / (self.tp or 1)

    @property
    def gpu_kv_bytes(self) -> float:
        """The size of the KV on one GPU. Host memory holds a copy of that too, so it helps only if it is larger."""
        return self.profile.kv_tokens * self.token_bytes_per_gpu

    def with_host_memory(self, bytes_per_gpu: float) -> Self:
        """Return the same split, with this much host memory for KV."""
        tokens = int(bytes_per_gpu / self.token_bytes_per_gpu)
        return self._replace(profile=self.profile.model_copy(update={"host_kv_tokens": tokens}))
