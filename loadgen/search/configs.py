"""Writes a search's recommendation as router.yaml, for `router serve`, and as node.env, for `router deploy`."""

import math
from pathlib import Path
from typing import Any

import yaml

from loadgen.fleet import MOONCAKE_FILL
from loadgen.formatting import counted
from loadgen.runs.folder import save_profile
from loadgen.search.sweep import LoadSweep
from loadgen.simulate.deployment import Deployment
from loadgen.simulate.hardware import GB
from router.env_file import format_setting
from router.profiles import load_profile

_FIRST_PORT = 8100  # where `loadgen fleet` starts
_FIRST_GUESS_COMMENT = "# A first guess: the trace was too short for a verdict.\n"


def save_configs(
    folder: Path, choice: LoadSweep, given_profile: str | None, hardware_lines: list[str], is_first_guess: bool
) -> str:
    """Write both files, and return the text of router.yaml.

    `given_profile` is the name or file that the user gave, if any. `hardware_lines` are added to node.env.
    """
    profile = _profile_reference(folder, choice.deployment, given_profile)
    node_lines = list(hardware_lines)
    if Path(profile).is_file():
        profile = str(Path(profile).resolve())
        node_lines.append(format_setting("ROUTER_PROFILE", profile))

    comment = _FIRST_GUESS_COMMENT if is_first_guess else ""
    router_config = comment + _router_config(choice.deployment, profile)
    (folder / "router.yaml").write_text(router_config, encoding="utf-8")
    (folder / "node.env").write_text(comment + _node_settings(choice, node_lines), encoding="utf-8")
    return router_config


def _profile_reference(folder: Path, deployment: Deployment, given_profile: str | None) -> str:
    """Return the name or file of the deployment's profile. Save the profile if it is not the one that the user gave."""
    profile = deployment.router_profile or deployment.profile
    if given_profile is not None and load_profile(given_profile) == profile:
        return given_profile
    path = folder / "profile.yaml"
    save_profile(profile, path)
    return str(path)


def _router_config(deployment: Deployment, profile: str) -> str:
    settings = deployment.settings
    document: dict[str, Any] = {
        "version": 1,
        "policy": deployment.policy,
        "heavy_threshold": settings.heavy_threshold,
        **settings.model_dump(exclude={"heavy_threshold", "handoff"}, exclude_defaults=True),
    }
    if deployment.pool_tokens:
        document["kv_pool"] = deployment.pool_tokens
    urls = [f"http://127.0.0.1:{_FIRST_PORT + number}" for number in range(deployment.workers)]
    document["profile"] = profile
    document["workers"] = urls[deployment.aggregators :]
    document["aggregators"] = urls[: deployment.aggregators]
    comment = "# These are the addresses of `loadgen fleet`. Replace them with your workers'.\n"
    return comment + yaml.safe_dump(document, sort_keys=False)


def _node_settings(choice: LoadSweep, extra_lines: list[str]) -> str:
    deployment = choice.deployment
    workers = counted(deployment.workers, "worker(s)")
    if choice.tp:
        comment = f"# For {workers} at TP {choice.tp}."
    else:
        comment = f"# For {workers}. If each has several GPUs, set GPUS_PER_WORKER and divide HOST_CACHE_GB by it."
    # The handoff follows from the stack and the pool.
    router_settings = deployment.settings.model_dump(exclude={"handoff"}, exclude_defaults=True)
    router_settings = {"policy": deployment.policy} | router_settings
    lines = [
        comment,
        f"WORKERS={deployment.workers}",
        f"CONTEXT={deployment.profile.context}",
        f"AGGREGATORS={deployment.aggregators}",
        f"HOST_CACHE_GB={host_gb_per_gpu(deployment, choice.tp or 1)}",
        f"KV_POOL={'mooncake' if deployment.pool_tokens else ''}",
        *extra_lines,
        *(f"ROUTER_{key.upper()}={value}" for key, value in router_settings.items()),
    ]
    return "\n".join(lines) + "\n"


def host_gb_per_gpu(deployment: Deployment, tp: int) -> int:
    """Return the host memory to set aside. A pool needs more than its tokens take, since Mooncake never fills it."""
    profile = deployment.profile
    tokens_per_worker = profile.host_kv_tokens or deployment.pool_tokens / deployment.workers / MOONCAKE_FILL
    return math.ceil(tokens_per_worker * profile.kv_token_bytes / tp / GB)
