"""Plans the stack as Docker Compose services, which extend those of compose/services.yaml."""

import json
from pathlib import Path
from typing import Any

from router.deploy.deployment import ETC, NodeDeployment
from router.deploy.engines import engine_files, engine_processes
from router.deploy.firewall import ENGINE_SLICE, firewall_files, firewall_steps
from router.deploy.machine import COMPOSE_PROJECT
from router.deploy.monitoring import (
    PROMETHEUS_CREDENTIAL,
    PROMETHEUS_KEY_FILE,
    RESET_GRAFANA_PASSWORD,
    grafana_env,
    monitoring_files,
    prometheus_env,
)
from router.deploy.plan import PRIVATE_FOLDER, InstallPlan, Trial, digest
from router.deploy.project import DEPLOY, SOURCE_FOLDER, source_version
from router.deploy.router_config import (
    GENERATED_CONFIG,
    INSTALLED_CONFIG,
    MOUNTED_KEYS_FOLDER,
    RouterConfig,
    router_config,
)
from router.deploy.startup import Compose

BASE_SERVICES = f"{SOURCE_FOLDER}/deploy/compose/services.yaml"
MOUNTED_FOLDER = f"{PRIVATE_FOLDER}/mounted"
MOUNTED_CONFIG = f"{MOUNTED_FOLDER}/{Path(INSTALLED_CONFIG).name}"
"""The router reads this copy of its config, which is made only once every image has been built or pulled."""
TRIAL_NAME = f"{COMPOSE_PROJECT}-trial"
"""The name of a trial's project and of its image, so that it touches neither of the stack's."""
STOP_SCRIPT = f"{PRIVATE_FOLDER}/stop-in-order.sh"
MOUNTED_STOP_SCRIPT = "/usr/local/bin/stop-in-order.sh"
VOLUMES = ("models", "router", "prometheus", "grafana")
STARTS_AFTER = {"worker": ("store", "pool"), "pool": ("store",)}

Service = dict[str, Any]
Mounts = dict[str, str]
"""The host's file or folder for each path inside a container."""


def plan_for_compose(deployment: NodeDeployment, router: RouterConfig | None, out: Path) -> InstallPlan:
    """Return the files and commands that start the stack with Compose. The files will be written to `out`."""
    files = _shipped_files() | engine_files(deployment) | firewall_files(deployment)
    services = _engine_services(deployment, out)
    if router:
        files |= router.input_files | monitoring_files(deployment)
        files[GENERATED_CONFIG] = router.file_text
        services["router"] = _router_service(deployment, router, list(services), out)
        services["grafana"] = _grafana_service(deployment, out)
        services["prometheus"] = _prometheus_service(deployment, out)
    if deployment.on_host_network:
        services = {name: service | {"network_mode": "host"} for name, service in services.items()}
    files["compose.yaml"] = _compose_file(COMPOSE_PROJECT, services)

    compose = ["docker", "compose", "-f", str(out / "compose.yaml")]
    in_router = [*compose, "exec", "-T", "router"]
    running_file = _running_file(deployment)
    sudo = ["sudo"] if deployment.needs_firewall and not deployment.machine.is_root_user else []
    prepare = [[*sudo, *step] for step in firewall_steps(deployment, out)]
    start = [[*compose, "up", "--detach", "--remove-orphans"]]
    finish = []
    if router:
        prepare.append([*compose, "build"])
        prepare.append(["install", "-d", str(out / MOUNTED_FOLDER)])
        start.insert(0, ["install", "-D", "-m", "644", str(out / GENERATED_CONFIG), str(out / MOUNTED_CONFIG)])
        if deployment.machine.compose_file and not _keeps_a_worker(running_file, files["compose.yaml"]):
            prepare.append([*compose, "create", "--no-recreate"])  # pulls the images while the router still serves
            start.insert(0, [*compose, "stop", "router"])
        finish.append([*in_router, "sh", "-c", "kill -HUP 1"])  # `docker kill` can turn the restart policy off
        if deployment.must_reset_grafana_password:
            finish.append([*compose, "exec", "-T", "grafana", *RESET_GRAFANA_PASSWORD])
    return InstallPlan(
        files=files,
        programs=["docker", *sudo],
        running_files=running_file,
        prepare=prepare,
        start=start,
        supervisor=Compose(compose, list(services)),
        finish=finish,
        check=[[*in_router, "router", "check", "--config", INSTALLED_CONFIG]] if router else [],
        logs=[*compose, "logs", "--tail", "50"],
        stop=[*compose, "down"],
    )


def trial_for_compose(deployment: NodeDeployment, folder: Path) -> Trial:
    """Return a trial in a container like the router's, but with no network."""
    router = router_config(deployment)
    service = _router_service(deployment, router, [], folder)
    service |= {"image": TRIAL_NAME, "pull_policy": "never", "network_mode": "none", "ports": []}
    files = _shipped_files() | router.input_files
    files[MOUNTED_CONFIG] = router.file_text
    files["compose.yaml"] = _compose_file(TRIAL_NAME, {"router": service})

    compose = ["docker", "compose", "-f", str(folder / "compose.yaml")]
    check = ["router", "check", "--config-only", "--config", INSTALLED_CONFIG]
    return Trial(
        files=files,
        build=[[*compose, "build"]],
        check=[*compose, "run", "--rm", "-T", "router", *check],
        clean_up=[[*compose, "down", "--volumes", "--rmi", "all"]],
    )


def _shipped_files() -> dict[str, str]:
    return {
        BASE_SERVICES: (DEPLOY / "compose/services.yaml").read_text(),
        STOP_SCRIPT: (DEPLOY / "compose/stop-in-order.sh").read_text(),
    }


def _running_file(deployment: NodeDeployment) -> str | None:
    """Return the text of the running stack's compose.yaml: "" with no stack, and None if it cannot be read."""
    file = deployment.machine.compose_file
    try:
        return file.read_text("utf-8") if file else ""
    except OSError:
        return None


def _keeps_a_worker(running_file: str | None, new_file: str) -> bool:
    """Return whether any worker runs on. If none does, the router must finish its replies before they stop."""
    try:
        running = json.loads(running_file or "")["services"]
    except (ValueError, KeyError):
        return False
    wanted = json.loads(new_file)["services"]
    return any(name.startswith("worker") and service == running.get(name) for name, service in wanted.items())


def _compose_file(project: str, services: dict[str, Service]) -> str:
    document = {"name": project, "services": services, "volumes": {name: {} for name in VOLUMES}}
    text = json.dumps(document, indent=2)  # JSON is YAML
    return text.replace("$", "$$") + "\n"  # Compose would expand a lone $


def _engine_services(deployment: NodeDeployment, out: Path) -> dict[str, Service]:
    """Return the services of the workers, and of Mooncake's store and pool."""
    node = deployment.node
    worker_files = engine_files(deployment)
    worker_mounts = {path: path for path in node.engine_inputs}
    worker_mounts |= _mounts_in_etc(worker_files, out)

    processes = engine_processes(deployment)
    services = {}
    for name, launch in processes.items():
        kind = "simulated" if deployment.is_simulated else name.partition("-")[0]
        service = _service(kind, launch.env, worker_mounts if kind == "worker" else {}, out)
        _run_in_order(service, "after-router", launch.command, out)
        if deployment.needs_firewall:
            service["cgroup_parent"] = ENGINE_SLICE
        if deployment.is_simulated:  # new code gives it a new image
            service["labels"] = _restart_on_change({"source": source_version()})
        else:
            service["image"] = node.image or deployment.stack.image
        if kind == "worker" and worker_files:
            service["labels"] = _restart_on_change(worker_files)
        if kind in ("worker", "pool") and deployment.uses_rdma:
            service["devices"] = ["/dev/infiniband:/dev/infiniband"]
        dependencies = [other for other in STARTS_AFTER.get(kind, ()) if other in processes]
        if dependencies:
            service["depends_on"] = {other: {"condition": "service_healthy"} for other in dependencies}
        services[name] = service
    return services


def _router_service(deployment: NodeDeployment, router: RouterConfig, engines: list[str], out: Path) -> Service:
    node = deployment.node
    files = router.input_files
    mounts = _mounts_in_etc(files, out)
    mounts[str(Path(INSTALLED_CONFIG).parent)] = str(out / MOUNTED_FOLDER)
    if node.keys_file:
        mounts[MOUNTED_KEYS_FOLDER] = str(node.keys_file.parent)

    service = _service("router", router.env, mounts, out)
    _run_in_order(service, "router", ["router", "serve", "--config", INSTALLED_CONFIG], out)
    service["depends_on"] = {name: {"condition": "service_started"} for name in engines}  # so Compose stops it first
    # The password stands for the folder: both are new if `out` was made again, and the old mount would then be empty.
    service["labels"] = _restart_on_change(files | {"folder": deployment.secrets.grafana_password})
    return service | _published_port(deployment, node.listen, node.port)


def _grafana_service(deployment: NodeDeployment, out: Path) -> Service:
    node = deployment.node
    service = _service("grafana", grafana_env(deployment), {f"{ETC}/grafana": str(out / "grafana")}, out)
    return service | _published_port(deployment, node.grafana_listen, node.grafana_port)


def _prometheus_service(deployment: NodeDeployment, out: Path) -> Service:
    port = deployment.node.prometheus_port
    mounts = {"/etc/prometheus": str(out / "prometheus"), PROMETHEUS_CREDENTIAL: str(out / PROMETHEUS_KEY_FILE)}
    service = _service("prometheus", prometheus_env(deployment), mounts, out)
    service["command"] = [
        "--config.file=/etc/prometheus/prometheus.yaml",
        "--storage.tsdb.path=/prometheus",
        f"--web.listen-address={deployment.bind_address()}:{port}",
    ]
    service["labels"] = _restart_on_change(monitoring_files(deployment))
    return service | _published_port(deployment, "127.0.0.1", port)


def _service(kind: str, env: dict[str, str], mounts: Mounts, out: Path) -> Service:
    """Return a service that extends the one of this kind in compose/services.yaml."""
    return {
        "extends": {"file": str(out / BASE_SERVICES), "service": kind},
        "environment": env,
        "volumes": [_bind_mount(source, target) for target, source in mounts.items()],
    }


def _run_in_order(service: Service, role: str, command: list[str], out: Path) -> None:
    """Make a service run its command under compose/stop-in-order.sh."""
    service["entrypoint"] = ["bash", MOUNTED_STOP_SCRIPT, role]
    service["command"] = command
    service["volumes"].append(_bind_mount(str(out / STOP_SCRIPT), MOUNTED_STOP_SCRIPT))


def _bind_mount(source: str, target: str) -> dict[str, object]:
    return {"type": "bind", "source": source, "target": target, "read_only": True}


def _mounts_in_etc(files: dict[str, str], out: Path) -> Mounts:
    return {f"{ETC}/{name}": str(out / name) for name in files}


def _published_port(deployment: NodeDeployment, address: str, port: int) -> Service:
    """Return the key that publishes a port on the host. A service on the host's network needs none."""
    return {} if deployment.on_host_network else {"ports": [f"{address}:{port}:{port}"]}


def _restart_on_change(files: dict[str, str]) -> dict[str, str]:
    """Return a label that changes with these files. Compose notices a new label, but not a changed mounted file."""
    return {"files": digest(files)}
