"""Finds what has changed since the last run under systemd, so that only that restarts. Compose does this itself."""

import re

from router.deploy.deployment import ETC, NodeDeployment
from router.deploy.engines import MOONCAKE_FILE
from router.deploy.monitoring import PROMETHEUS_KEY_FILE
from router.deploy.plan import digest
from router.deploy.project import source_version
from router.deploy.router_config import RouterConfig

ROUTER_UNIT = "prefill-router.service"
EVERY_UNIT = "prefill-"
"""Units are stopped by the start of their names, and all of ours start like this."""
TARGET_FILE = "units/prefill.target"
ENGINE_VERSION_FILE = "engine.version"

# The files that restart a kind of unit, beside its own. A worker is tied to the pool, and the pool to its master.
_STORE_FILES = (ENGINE_VERSION_FILE, "store.", "units/prefill-store")
_POOL_FILES = ("pool.", "units/prefill-pool")
_SHARED_FILES = {
    "store": _STORE_FILES,
    "pool": _STORE_FILES,
    "worker": (*_STORE_FILES, *_POOL_FILES, MOONCAKE_FILE),
    "prometheus": (PROMETHEUS_KEY_FILE,),
}


def installed_files(deployment: NodeDeployment) -> dict[str, str] | None:
    """Return the files that the last run installed, or None for a user other than root, who cannot read them."""
    etc = deployment.machine.path(ETC)
    try:
        paths = [path for path in etc.rglob("*") if path.is_file()]
        return {str(path.relative_to(etc)): path.read_text("utf-8", "replace") for path in paths}
    except PermissionError:
        return None


def stale_units(files: dict[str, str], installed: dict[str, str]) -> list[str]:
    """Return the units that must stop, because they are no longer wanted or their files have changed."""
    if TARGET_FILE not in installed:
        return [ROUTER_UNIT, EVERY_UNIT]
    changed_files = [name for name in files if files[name] != installed.get(name)]
    running = units_in(installed[TARGET_FILE])
    wanted = units_in(files[TARGET_FILE])
    stale = [unit for unit in running if unit not in wanted or _depends_on_any(unit, changed_files)]

    keeps_a_worker = any("@" in unit and unit not in stale for unit in running)
    if not keeps_a_worker and ROUTER_UNIT not in stale:  # the router would have nothing to serve with
        stale.insert(0, ROUTER_UNIT)
    return stale


def units_in(target: str) -> list[str]:
    """Return the services that a prefill.target wants."""
    return re.findall(r"prefill-\S+\.service", target)


def _depends_on_any(unit: str, files: list[str]) -> bool:
    process = unit.removeprefix("prefill-").removesuffix(".service").replace("@", "-")  # such as worker-3
    kind = process.partition("-")[0]
    own_prefixes = f"{process}.env", f"{process}.sh", f"{process}/", f"units/prefill-{kind}"
    prefixes = own_prefixes + _SHARED_FILES.get(kind, ())
    return any(name.startswith(prefixes) for name in files)


def router_version(router: RouterConfig) -> str:
    """Return a hash of all that a new router process would read and a reload would not."""
    return digest([source_version("router/", "pyproject.toml"), router.input_files])


def engine_version(deployment: NodeDeployment) -> str:
    """Return a hash of the engines' releases or, for the simulated fleet, of its code."""
    if deployment.is_simulated:
        return source_version("loadgen/")
    return digest(deployment.engine_packages)
