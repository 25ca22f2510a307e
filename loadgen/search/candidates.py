"""Lists the deployments that a capacity search compares. Each is one that `router deploy` could start on the node."""

from collections.abc import Sequence
from dataclasses import dataclass

from loadgen.fleet import MOONCAKE_FILL
from loadgen.search.sweep import HostMemoryUse, LoadSweep
from loadgen.simulate.deployment import Deployment
from loadgen.simulate.hardware import GB, GpuSplit
from loadgen.simulate.rival_policies import RIVAL_POLICIES, aggregator_counts
from router.scheduling import DEFAULT_POLICY, Profile, SchedulerSettings

DEFAULT_HOST_GB = 98  # for each GPU

PESSIMISTIC_SHARES = {"host_bytes_per_s": 0.4, "pool_bytes_per_s": 0.3}
"""The share of an unmeasured speed that the engines get: for each GPU, 10 GB/s from host memory and 3 from a pool."""


@dataclass(frozen=True, kw_only=True)
class Candidates:
    """Makes an empty sweep for each deployment that is worth comparing."""

    splits: Sequence[GpuSplit]  # the smallest TP size first
    policies: Sequence[str]
    aggregators: Sequence[int]  # the counts that the user asked for, if any
    tries_aggregators: bool  # even if the user asked for none
    rdma: bool
    settings: SchedulerSettings
    first_load: float

    @property
    def main_policy(self) -> str:
        """The policy that the others are compared with: the router's default, or else the first that it can serve."""
        return min(self.policies, key=lambda policy: (policy != DEFAULT_POLICY, not is_servable(policy)))

    def layouts(self) -> list[LoadSweep]:
        """Return the main policy with each TP size, number of aggregators and use of host memory, simplest first."""
        sweeps = []
        for split in self.splits:
            for host_memory in self._host_memory_uses(split):
                counts = self._aggregator_counts(self.main_policy, split)
                sweeps += [self._sweep(self.main_policy, split, count, host_memory) for count in counts]
        return sorted(sweeps, key=lambda sweep: (sweep.host_memory is HostMemoryUse.POOLED, sweep.aggregators))

    def other_policies(self, like: LoadSweep) -> list[LoadSweep]:
        """Return each other policy on the same workers, with each way to use the same memory."""
        split = self._split_of(like)
        uses = [HostMemoryUse.UNUSED] if like.host_memory is HostMemoryUse.UNUSED else self._host_memory_uses(split)
        return [
            self._sweep(policy, split, count, host_memory)
            for host_memory in uses
            for policy in self.policies
            if policy != like.policy
            for count in self._aggregator_counts(policy, split)
        ]

    def without_host_memory(self, like: LoadSweep) -> LoadSweep:
        return self._sweep(like.policy, self._split_of(like), like.aggregators, HostMemoryUse.UNUSED)

    def with_fast_pool(self, like: LoadSweep) -> LoadSweep | None:
        """Return a pool at the profile's own speed, if a pool can be tried and that speed is unmeasured."""
        split = self._split_of(like)
        if HostMemoryUse.POOLED not in self._host_memory_uses(split) or is_measured(split.profile, "pool_bytes_per_s"):
            return None
        return self._sweep(like.policy, split, like.aggregators, HostMemoryUse.FAST_POOL)

    def _split_of(self, sweep: LoadSweep) -> GpuSplit:
        return next(split for split in self.splits if split.tp == sweep.tp)

    def _host_memory_uses(self, split: GpuSplit) -> list[HostMemoryUse]:
        if not split.profile.host_kv_tokens:
            return [HostMemoryUse.UNUSED]
        if self.rdma and split.workers > 1:
            return [HostMemoryUse.PRIVATE, HostMemoryUse.POOLED]
        return [HostMemoryUse.PRIVATE]

    def _aggregator_counts(self, policy: str, split: GpuSplit) -> list[int]:
        workers = split.workers
        counts = list(self.aggregators)
        if policy == DEFAULT_POLICY and not counts:
            counts = [0, max(1, workers // 8), workers // 4] if self.tries_aggregators else [0]
        if not self.aggregators or split is not self.splits[0]:  # a larger TP size may have too few workers for some
            counts = [count for count in counts if count < workers]
        return aggregator_counts(policy, workers, counts)

    def _sweep(self, policy: str, split: GpuSplit, aggregators: int, host_memory: HostMemoryUse) -> LoadSweep:
        has_pool = host_memory in (HostMemoryUse.POOLED, HostMemoryUse.FAST_POOL)
        pool_tokens = int(split.profile.host_kv_tokens * split.workers * MOONCAKE_FILL) if has_pool else 0
        if host_memory is not HostMemoryUse.PRIVATE:
            split = split.with_host_memory(0)
        profile = split.profile_for(aggregators, has_pool)
        deployment = Deployment(
            policy,
            profile if host_memory is HostMemoryUse.FAST_POOL else _pessimistic(profile),
            split.workers,
            aggregators,
            settings=self.settings,
            pool_tokens=pool_tokens,
            router_profile=profile,
        )
        return LoadSweep(deployment, self.first_load, host_memory=host_memory, tp=split.tp)


def is_servable(policy: str) -> bool:
    """Return whether `router serve` offers the policy."""
    return policy not in RIVAL_POLICIES


def is_measured(profile: Profile, speed: str) -> bool:
    """Return whether a speed was measured. One that was not is the default, or that for each GPU of a worker."""
    return bool(getattr(profile, speed) % Profile.model_fields[speed].default)


def with_default_host_memory(splits: Sequence[GpuSplit]) -> list[GpuSplit]:
    """Give each GPU the default host memory, but at least twice as much as its own KV."""
    bytes_per_gpu = max(DEFAULT_HOST_GB * GB, *(2 * split.gpu_kv_bytes for split in splits))
    return [split.with_host_memory(bytes_per_gpu) for split in splits]


def _pessimistic(profile: Profile) -> Profile:
    """Return the profile with its unmeasured speeds lowered."""
    lowered = {
        speed: getattr(profile, speed) * share
        for speed, share in PESSIMISTIC_SHARES.items()
        if not is_measured(profile, speed)
    }
    return profile.model_copy(update=lowered)
