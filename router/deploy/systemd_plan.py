"""Plans the stack as the units of systemd/, with the venvs, scripts and variables that they read."""

import re
import shlex
import sys
from pathlib import Path

from router.deploy.deployment import ETC, NodeDeployment
from router.deploy.engines import engine_files, engine_processes
from router.deploy.firewall import UNITS_FOLDER, firewall_files, firewall_steps
from router.deploy.monitoring import RESET_GRAFANA_PASSWORD, grafana_env, monitoring_files, prometheus_env
from router.deploy.node import ENGINE_PREFIXES
from router.deploy.plan import Command, InstallPlan, Trial
from router.deploy.project import DEPLOY, SOURCE_FOLDER, source_version
from router.deploy.router_config import GENERATED_CONFIG, INSTALLED_CONFIG, RouterConfig, router_config
from router.deploy.startup import Systemd
from router.deploy.systemd_changes import (
    ENGINE_VERSION_FILE,
    ROUTER_UNIT,
    TARGET_FILE,
    engine_version,
    installed_files,
    router_version,
    stale_units,
    units_in,
)

OPT = "/opt/prefill-router"
CONFIG_GROUP = "prefill-config"
ROUTER_VERSION_FILE = "router.version"
RUNNING_VERSION_FILE = "router.running"
"""A copy of ROUTER_VERSION_FILE, which is made once a router of that version is serving."""
SOURCE_VERSION_FILE = "source.version"
SCRIPTS = ("after-router.sh", "download_model.py", "stop-router.sh", "upgrade-router.sh")
"""The files of systemd/ that the units and the steps run from ETC."""
RUN_AS_UNIT = ["systemd-run", "--quiet", "--pipe", "--wait", "--collect"]


def plan_for_systemd(deployment: NodeDeployment, router: RouterConfig | None, out: Path) -> InstallPlan:
    """Return the files and commands that start the stack with systemd. The files will be written to `out`."""
    files = _files(deployment, router)
    readable_files = installed_files(deployment)
    installed = readable_files or {}
    stale = stale_units(files, installed)

    prepare = firewall_steps(deployment, out) + _install_steps(deployment, files, installed, out)
    # The units' own files come first, so that what runs now is stopped in their way.
    prepare.append(["install", "-D", "-m", "644", "-t", ETC, *(str(out / name) for name in SCRIPTS)])
    prepare.append(["cp", "-RT", "--preserve=mode", str(out / "units"), UNITS_FOLDER])
    prepare.append(["systemctl", "daemon-reload"])

    # Units stop before their files in ETC change, so that the next run can finish a run that was cut short.
    start = _stop_steps(stale)
    top_names = sorted({Path(name).parts[0] for name in files | deployment.secrets.files()})
    start.append(["env", "--chdir", str(out), "cp", "-R", "--preserve=mode", "-t", ETC, *top_names])
    if router:
        start.append(["install", "-D", "-m", "640", "-g", CONFIG_GROUP, str(out / GENERATED_CONFIG), INSTALLED_CONFIG])
        start.append(["systemctl", "try-reload-or-restart", ROUTER_UNIT])
    start.append(["systemctl", "reset-failed", "prefill-*"])
    start.append(["systemctl", "enable", "prefill.target"])
    start.append(["systemctl", "start", "--no-block", "prefill.target"])

    keeps_router = ROUTER_UNIT not in stale
    runs_old_code = keeps_router and files.get(ROUTER_VERSION_FILE) != installed.get(RUNNING_VERSION_FILE)
    check = [*RUN_AS_UNIT, "-p", f"EnvironmentFile={ETC}/router.env"]
    check += [f"{OPT}/router/bin/router", "check", "--config", INSTALLED_CONFIG]
    return InstallPlan(
        files=files,
        programs=["systemctl", "prometheus", "grafana"] if router else ["systemctl"],
        running_files=None if readable_files is None else _addresses_in(installed),
        prepare=prepare,
        start=start,
        supervisor=Systemd(units_in(files[TARGET_FILE]), _ready_urls(deployment)),
        finish=_finish_steps(deployment, runs_old_code) if router else [],
        check=[check] if router else [],
        logs=["journalctl", "--no-pager", "-n", "200", "-u", "prefill-*"],
        stop=["systemctl", "disable", "--now", "prefill.target"],
    )


def trial_for_systemd(deployment: NodeDeployment, folder: Path) -> Trial:
    """Return a trial in a temporary unit like the router's. It uses the installed venv, unless the code has changed."""
    router = router_config(deployment, etc=str(folder))
    installed = installed_files(deployment) or {}
    venv = f"{OPT}/router"
    build = []
    if installed.get(SOURCE_VERSION_FILE) != source_version() or not deployment.machine.path(venv).is_dir():
        venv = str(folder / "venv")
        build = _venv_steps(venv, _router_packages(folder))

    properties = ["DynamicUser=yes", f"EnvironmentFile={folder}/router.env"]
    properties.append(f"LoadCredential=config:{folder / GENERATED_CONFIG}")
    if TARGET_FILE in installed:  # the first run makes the group
        properties.append(f"SupplementaryGroups={CONFIG_GROUP}")
    check = [*RUN_AS_UNIT, *(f"--property={text}" for text in properties), "/usr/bin/env", f"{venv}/bin/router"]
    check += ["check", "--config-only", "--config", "${CREDENTIALS_DIRECTORY}/config"]
    files = router.input_files | {GENERATED_CONFIG: router.file_text, "router.env": _environment_file(router.env)}
    return Trial(files=files, build=build, check=check, clean_up=[])


def _addresses_in(installed: dict[str, str]) -> str:
    """Return the text of the installed files that say where the services listen."""
    return "\n".join(text for name, text in installed.items() if name.endswith((".env", "workers.json")))


def _install_steps(
    deployment: NodeDeployment, files: dict[str, str], installed: dict[str, str], out: Path
) -> list[Command]:
    """Return the commands that make the services' user and group, and fill each venv whose packages have changed."""
    venvs = [("router", SOURCE_VERSION_FILE, _router_packages(out))]
    if deployment.engine_packages:
        venvs.append((deployment.stack.engine, ENGINE_VERSION_FILE, deployment.engine_packages))

    steps = [["systemd-sysusers", "--inline", "u prefill - - /var/cache/prefill-worker", f"g {CONFIG_GROUP} -"]]
    for name, version_file, packages in venvs:
        venv = f"{OPT}/{name}"
        is_current = files[version_file] == installed.get(version_file)
        if is_current and deployment.machine.path(venv).is_dir():
            continue
        steps.append(["rm", "-f", f"{ETC}/{version_file}"])  # so that an install that is cut short is made again
        steps += _venv_steps(venv, packages)
    return steps


def _router_packages(folder: Path) -> list[str]:
    """Return what pip installs for the router, from the copy of the source in this folder."""
    return [f"{folder / SOURCE_FOLDER}[events,valkey,otel]"]


def _venv_steps(venv: str, packages: list[str]) -> list[Command]:
    return [[sys.executable, "-m", "venv", venv], [f"{venv}/bin/pip", "install", *packages]]


def _finish_steps(deployment: NodeDeployment, runs_old_code: bool) -> list[Command]:
    steps = [["sh", f"{ETC}/upgrade-router.sh"]] if runs_old_code else []
    steps.append(["cp", f"{ETC}/{ROUTER_VERSION_FILE}", f"{ETC}/{RUNNING_VERSION_FILE}"])
    if deployment.must_reset_grafana_password:
        as_grafana = ["-p", "DynamicUser=yes", "-p", "User=prefill-grafana", "-p", "StateDirectory=prefill-grafana"]
        as_grafana += ["-p", f"EnvironmentFile={ETC}/grafana.env", "-E", "GF_PATHS_DATA=/var/lib/prefill-grafana"]
        steps.append([*RUN_AS_UNIT, *as_grafana, *RESET_GRAFANA_PASSWORD])
    return steps


def _stop_steps(units: list[str]) -> list[Command]:
    """Return the commands that stop these units. The router stops first, so that its open replies finish."""
    # Each unit is given as a pattern, since systemctl fails on a plain name that it does not know.
    steps = []
    if ROUTER_UNIT in units:
        steps.append(["systemctl", "stop", f"{ROUTER_UNIT}*"])
    others = [f"{unit}*" for unit in units if unit != ROUTER_UNIT]
    if others:
        steps.append(["systemctl", "stop", *others])
    return steps


def _ready_urls(deployment: NodeDeployment) -> dict[str, str]:
    node = deployment.node
    urls = {
        ROUTER_UNIT: f"http://{deployment.router_address}/ready",
        "prefill-prometheus.service": f"http://127.0.0.1:{node.prometheus_port}/-/ready",
        "prefill-grafana.service": f"http://{node.grafana_listen}:{node.grafana_port}/api/health",
    }
    for number in range(1 if deployment.is_simulated else node.worker_count):
        instance = "all" if deployment.is_simulated else number
        urls[f"prefill-worker@{instance}.service"] = f"http://{deployment.worker_address(number)}/health"
    return urls


def _files(deployment: NodeDeployment, router: RouterConfig | None) -> dict[str, str]:
    """Return the units, and every file that they read. A node that joins another has no router."""
    files = engine_files(deployment) | firewall_files(deployment)
    files |= {name: (DEPLOY / "systemd" / name).read_text() for name in SCRIPTS}
    files[SOURCE_VERSION_FILE] = source_version()
    files[ENGINE_VERSION_FILE] = engine_version(deployment)
    if router:
        files |= router.input_files | monitoring_files(deployment)
        files[GENERATED_CONFIG] = router.file_text
        files[ROUTER_VERSION_FILE] = router_version(router)
    for name, launch in engine_processes(deployment).items():
        words = [_script_word(word, deployment.worker_key) for word in launch.command]
        files[f"{name}.sh"] = f"exec {' '.join(words)}\n"

    env_by_service = _env_by_service(deployment, router)
    for name, env in env_by_service.items():
        files[f"{name}.env"] = _environment_file(env)
    files |= _unit_files(deployment)
    wanted_units = [f"prefill-{name.replace('-', '@')}.service" for name in env_by_service]
    files[TARGET_FILE] += f"Wants={' '.join(wanted_units)}\n"
    return files


def _env_by_service(deployment: NodeDeployment, router: RouterConfig | None) -> dict[str, dict[str, str]]:
    """Return the variables of every service that this node runs."""
    node = deployment.node
    path = f"{OPT}/{deployment.stack.engine}/bin:{OPT}/router/bin:/usr/local/cuda/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    services = {}
    if router:
        services["router"] = router.env
        services["grafana"] = grafana_env(deployment)
        services["prometheus"] = prometheus_env(deployment)
    if not deployment.is_simulated:  # this service downloads what the workers cannot
        services["model"] = {"PATH": path, "MODEL": node.model} | node.variables(*ENGINE_PREFIXES)
    for name, launch in engine_processes(deployment).items():
        services[name] = {"PATH": path} | launch.env
        if deployment.worker_key and name.startswith("worker"):
            services[name]["WORKER_KEY"] = deployment.worker_key
    return services


def _environment_file(env: dict[str, str]) -> str:
    """Return the variables as systemd's EnvironmentFile reads them."""
    lines = []
    for name, value in env.items():
        escaped = re.sub(r'[\\"$`]', r"\\\g<0>", value)
        lines.append(f'{name}="{escaped}"\n')
    return "".join(lines)


def _unit_files(deployment: NodeDeployment) -> dict[str, str]:
    """Return the units of systemd/. In a fleet of several nodes, the engines may also call the nodes' network."""
    first_node = deployment.node.first_node
    loopback_only = "IPAddressAllow=localhost"
    allowed = f"{loopback_only} {first_node.network}" if first_node else loopback_only
    units = DEPLOY.glob("systemd/prefill*")
    return {f"units/{unit.name}": unit.read_text().replace(loopback_only, allowed) for unit in units}


def _script_word(word: str, worker_key: str | None) -> str:
    """Quote a word of a command for its script. Anyone can read a script, so the key is taken from a variable."""
    if worker_key and word.endswith(f"={worker_key}"):
        return shlex.quote(word.removesuffix(worker_key)) + '"$WORKER_KEY"'
    return shlex.quote(word)
