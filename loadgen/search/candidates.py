"""Lists the deployments that a capacity search compares: each TP size, policy, layout and use of host memory."""

from collections.abc import Sequence
from dataclasses import replace

from loadgen.search.sweep import HostMemoryUse, LoadSweep
from loadgen.simulate.deployment import Deployment
from loadgen.simulate.hardware import GpuSplit
from loadgen.simulate.rival_policies import aggregator_counts
from router.scheduling import SchedulerSettings

DEFAULT_HOST_BYTES = 98 * 10**9  # for each GPU


def candidate_sweeps(
    splits: Sequence[GpuSplit],
    policies: Sequence[str],
    aggregators: Sequence[int],
    with_pool: bool,
    settings: SchedulerSettings,
    first_load: float,
) -> list[LoadSweep]:
    """Return an empty sweep for each deployment. Only the first policy is also tried with host memory.

    `splits` starts with the smallest TP size. `aggregators` has the counts that the user asked for, if any.
    """
    sweeps = []
    for split in splits:
        requested = list(aggregators)
        if split.tp != splits[0].tp:  # a larger TP size may have too few workers for some layouts
            requested = [count for count in requested if count < split.workers]

        gpu_only = _gpu_only_deployments(split, policies, requested, settings)
        deployments = {HostMemoryUse.UNUSED: gpu_only}
        if split.profile.host_kv_tokens:
            layouts = [deployment for deployment in gpu_only if deployment.policy == policies[0]]
            deployments |= _host_memory_deployments(split, layouts, with_pool, bool(requested))

        sweeps += [
            LoadSweep(deployment, first_load, host_memory=host_memory, tp=split.tp, layout_requested=bool(requested))
            for host_memory, group in deployments.items()
            for deployment in group
        ]
    return sweeps


def _gpu_only_deployments(
    split: GpuSplit, policies: Sequence[str], requested: list[int], settings: SchedulerSettings
) -> list[Deployment]:
    """Return each policy's layouts. By default `aggregate` is tried with none, an eighth and a quarter aggregators."""
    workers = split.workers
    deployments = []
    for policy in policies:
        counts = requested
        if policy == "aggregate" and not requested:
            counts = [count for count in (0, max(1, workers // 8), workers // 4) if count < workers]
        for count in aggregator_counts(policy, workers, counts):
            profile = split.with_host_memory(0).profile_for(count, has_pool=False)
            deployments.append(Deployment(policy, profile, workers, aggregators=count, settings=settings))
    return deployments


def _host_memory_deployments(
    split: GpuSplit, layouts: list[Deployment], with_pool: bool, layouts_requested: bool
) -> dict[HostMemoryUse, list[Deployment]]:
    """Return one policy's layouts with private host memory, and with the same memory as one pool."""
    private = [replace(layout, profile=split.profile_for(layout.aggregators, has_pool=False)) for layout in layouts]
    deployments = {HostMemoryUse.PRIVATE: private}
    if with_pool and split.workers > 1:
        # With a pool any worker can prefill for another, so fixed aggregators add no capacity.
        pooled = layouts if layouts_requested else layouts[:1]
        deployments[HostMemoryUse.POOLED] = [
            replace(layout, pool_tokens=split.profile.host_kv_tokens * split.workers) for layout in pooled
        ]
    return deployments


def with_default_host_memory(splits: Sequence[GpuSplit]) -> list[GpuSplit]:
    """Give each GPU the default host memory, but at least twice as much as its own KV."""
    bytes_per_gpu = max(DEFAULT_HOST_BYTES, *(2 * split.gpu_kv_bytes for split in splits))
    return [split.with_host_memory(bytes_per_gpu) for split in splits]
