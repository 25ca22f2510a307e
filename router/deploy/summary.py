"""Tells the user what `router deploy` has decided, and warns of settings that are likely mistakes."""

from collections.abc import Iterator

from router.deploy.deployment import MIN_WORKERS_FOR_AGGREGATOR, NodeDeployment
from router.deploy.machine import FIRST_DOCKER_WITH_CLOSED_BRIDGES
from router.profiles import DEFAULT_PROFILE


def summary(deployment: NodeDeployment) -> dict[str, str]:
    """Return the main decisions, by their labels."""
    node = deployment.node
    derived = deployment.derived
    if deployment.is_simulated:
        return {"Workers": _describe_workers(deployment), "Network": _describe_network(deployment)}

    host_kv = deployment.memory.summary()
    if node.kv_pool:
        host_kv += f", over {deployment.transport.upper()}"
    if derived.estimate:
        profile = f"{derived.estimate['name']}; `loadgen calibrate` measures one"
    else:
        profile = node.router_profile or DEFAULT_PROFILE
    return {
        "Workers": _describe_workers(deployment),
        "Model": _describe_model(deployment),
        "Host KV": host_kv,
        "Parsers": f"{derived.tool_parser or 'none'} for tools, {derived.reasoning_parser or 'none'} for reasoning",
        "Profile": profile,
        "Network": _describe_network(deployment),
    }


def _describe_model(deployment: NodeDeployment) -> str:
    node = deployment.node
    context = deployment.derived.context
    parts = [node.model, f"TP {node.gpus_per_worker}"]
    parts.append(f"a context of {context:,}" if context else "the context that the engine chooses")
    if node.weights:
        parts.append(f"{node.weights} weights")
    if node.kv_dtype:
        parts.append(f"{node.kv_dtype} KV")
    return ", ".join(parts)


def _describe_workers(deployment: NodeDeployment) -> str:
    node = deployment.node
    count = deployment.aggregator_count
    noun = "aggregators" if count > 1 else "aggregator"
    text = f"{node.worker_count - count} combined, and {count or 'no'} {noun}"
    if node.kv_pool:
        text += "; any worker can prefill for another, through the pool"
    elif node.aggregators is None and count == 0:
        if deployment.has_fast_handoff:
            text += f", as there are fewer than {MIN_WORKERS_FOR_AGGREGATOR} workers; AGGREGATORS=1 adds one"
        else:
            text += ", as Mooncake has no RDMA here, and a handoff over TCP is slower than none"
    return text


def _describe_network(deployment: NodeDeployment) -> str:
    if not deployment.on_host_network:
        return "Compose's own, where no engine has a published port"
    text = "the host's"
    if deployment.bridge_is_open:
        text += f" (Docker before {FIRST_DOCKER_WITH_CLOSED_BRIDGES} lets other hosts into its own)"
    if not deployment.needs_firewall:
        return f"{text}, with the workers on loopback"
    networks = ", ".join(map(str, deployment.node.fleet_networks))
    return f"{text}, with a firewall that lets only {networks} reach the engines"


def warnings(deployment: NodeDeployment) -> Iterator[str]:
    """Yield a warning for each setting that is likely a mistake."""
    node = deployment.node
    if 2 * deployment.aggregator_count >= node.worker_count:
        yield (
            f"{deployment.aggregator_count} of {node.worker_count} workers only prefill, which leaves sessions "
            "half of the GPUs or less; `loadgen capacity --full` compares layouts with fewer"
        )
    if deployment.is_simulated:
        return
    if warning := deployment.memory.warning():
        yield warning
    yield from _kv_transfer_warnings(deployment)
    if not node.join:  # the first node has shown them already
        yield from deployment.derived.warnings


def _kv_transfer_warnings(deployment: NodeDeployment) -> Iterator[str]:
    node = deployment.node
    if deployment.machine.rdma and not node.kv_pool and node.host_cache_gb != 0:
        yield "this node has RDMA, so set KV_POOL=mooncake: one pool holds more sessions than private tiers do"
    if node.router_env.get("ROUTER_KV_POOL") and not node.kv_pool and not node.engine_args:
        yield "ROUTER_KV_POOL tells the router of a pool that no engine uses; set KV_POOL=mooncake in its place"
    if deployment.uses_mooncake and not deployment.uses_rdma:
        yield "KV moves over TCP, as TRANSPORT says. That can be slower than moving none; `router check` times it"
    for flag in "--kv-offloading-size", "--kv-transfer-config":
        if node.engine_flag(flag):
            yield f"{flag} in ENGINE_ARGS replaces the handoff's connector and the host tier; use HOST_CACHE_GB"
