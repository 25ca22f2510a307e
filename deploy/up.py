#!/usr/bin/env python3
"""Starts the workers, the router, Prometheus and Grafana on this node, waits for them, and runs `router check`."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from node import DEFAULTS, DEPLOY, InputError, read_node
from stacks import STACKS, Deployment

ETC, OPT, UNITS = "/etc/prefill-router", "/opt/prefill-router", "/etc/systemd/system"
START_S = 3600
WAIT_FOR = "curl -fs --noproxy * -o /dev/null --retry 60 --retry-delay 1 --retry-all-errors".split()


class Plan(NamedTuple):
    files: dict[str, str]
    needs: list[str]
    """Programs that the node must have."""
    steps: list[list[str]]
    check: list[str]
    hints: dict[str, str]


def monitoring_files(deployment: Deployment) -> dict[str, str]:
    patterns = "prometheus/*.yaml", "grafana/provisioning/*/*.yaml", "grafana/dashboards/*.json"
    files = {str(path.relative_to(DEPLOY)): path.read_text() for each in patterns for path in sorted(DEPLOY.glob(each))}
    workers = [deployment.worker_address(number) for number in range(deployment.node.workers)]
    files["prometheus/routers.json"] = json.dumps([{"targets": [deployment.router_address]}])
    files["prometheus/workers.json"] = json.dumps([{"targets": workers}])
    return files


def with_compose(deployment: Deployment, out: Path, password: str) -> Plan:
    node, files = deployment.node, monitoring_files(deployment)

    def service(kind: str, env: dict[str, str], *mounts: tuple[object, str], **more: Any) -> dict[str, Any]:
        volumes = [
            {"type": "bind", "source": str(host), "target": inside, "read_only": True} for host, inside in mounts
        ]
        extends = {"file": str(DEPLOY / "compose/services.yaml"), "service": kind}
        return {"extends": extends, "environment": env, "volumes": volumes, **more}

    services = {}
    for name, (command, env) in deployment.engines().items():
        kind = "simulated" if deployment.simulated else name.partition("-")[0]
        model = [(node.model, node.model)] if node.local_model and kind == "worker" else []
        services[name] = engine = service(kind, env, *model, entrypoint=command, command=[])
        if not deployment.simulated:
            engine["image"] = node.image or deployment.stack.image
        if kind == "worker" and deployment.handoff == "store":
            engine["depends_on"] = {"store": {"condition": "service_healthy"}}
        if kind == "worker" and deployment.rdma:
            engine["devices"] = ["/dev/infiniband:/dev/infiniband"]
    profile = node.router_env.get("ROUTER_PROFILE", "")
    services["router"] = service("router", deployment.router_env(), *[(profile, profile)] * profile.startswith("/"))
    services["grafana"] = service("grafana", deployment.grafana_env(password), (out / "grafana", f"{ETC}/grafana"))
    services["prometheus"] = service(
        "prometheus",
        {"PROMETHEUS_PORT": str(node.prometheus_port)},
        (out / "prometheus", "/etc/prometheus"),
        command=[
            "--config.file=/etc/prometheus/prometheus.yaml",
            "--storage.tsdb.path=/prometheus",
            f"--web.listen-address={deployment.bind()}:{node.prometheus_port}",
        ],
        # A new value makes Compose restart it, which is how changed rules take effect.
        labels={"files": hashlib.sha256(json.dumps(files).encode()).hexdigest()},
    )
    if deployment.on_host:
        services = {name: each | {"network_mode": "host"} for name, each in services.items()}
    else:
        services["router"]["ports"] = [f"{node.listen}:{node.port}:{node.port}"]
        services["grafana"]["ports"] = [f"{node.listen}:{node.grafana_port}:{node.grafana_port}"]
        services["prometheus"]["ports"] = [f"127.0.0.1:{node.prometheus_port}:{node.prometheus_port}"]
    volumes: dict[str, Any] = {name: {} for name in ("models", "router", "prometheus", "grafana")}
    stack = json.dumps({"name": "prefill-router", "services": services, "volumes": volumes}, indent=2)
    files["compose.yaml"] = stack.replace("$", "$$") + "\n"  # JSON is YAML, and Compose would expand a lone $

    compose = ["docker", "compose", "-f", str(out / "compose.yaml")]
    hints = {"Logs": shlex.join([*compose, "logs", "--tail", "50"]), "Stop": shlex.join([*compose, "down"])}
    if deployment.simulated:
        replay = ["loadgen", "replay", "agentic", "--url", f"http://{deployment.router_address}"]
        hints["Send traffic"] = shlex.join([*compose, "exec", "worker-all", *replay])
    up = [*compose, "up", "--remove-orphans", "--wait", "--wait-timeout", str(START_S)]
    return Plan(files, ["docker"], [up], [*compose, "exec", "-T", "router", "router", "check"], hints)


def with_systemd(deployment: Deployment, out: Path, password: str) -> Plan:
    node, files = deployment.node, monitoring_files(deployment)
    engine = deployment.stack.engine
    path = {"PATH": f"{OPT}/{engine}/bin:{OPT}/router/bin:/usr/local/cuda/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
    variables = {
        "router": deployment.router_env(),
        "grafana": deployment.grafana_env(password),
        "prometheus": {"PROMETHEUS_PORT": str(node.prometheus_port)},
        "model": path | {"MODEL": node.model} | node.engine_env,
    }
    wanted = [] if deployment.simulated or node.local_model else ["prefill-model.service"]
    for name, (command, env) in deployment.engines().items():
        files[f"{name}.sh"], variables[name] = f"exec {shlex.join(command)}\n", path | env
        wanted.append(f"prefill-{name.replace('-', '@')}.service")
    for name, env in variables.items():
        escaped = {key: re.sub(r'[\\"$`]', r"\\\g<0>", value) for key, value in env.items()}
        files[f"{name}.env"] = "".join(f'{key}="{value}"\n' for key, value in escaped.items())
    files |= {f"units/{unit.name}": unit.read_text() for unit in DEPLOY.glob("systemd/prefill*")}
    files["units/prefill.target"] += f"Wants={' '.join(wanted)}\n"

    packages = {"router": (f"{DEPLOY.parent}[events,valkey]",), engine: deployment.stack.packages}
    steps = [["systemd-sysusers", "--inline", "u prefill - - /var/cache/prefill-worker"]]
    for name in filter(packages.get, packages):
        steps += [
            [sys.executable, "-m", "venv", f"{OPT}/{name}"],
            [f"{OPT}/{name}/bin/pip", "install", *packages[name]],
        ]
    grafana = f"{node.listen}:{node.grafana_port}/api/health"
    probes = f"{deployment.router_address}/ready", f"127.0.0.1:{node.prometheus_port}/-/ready", grafana
    steps += [
        ["cp", "-RT", "--preserve=mode", str(out), ETC],
        ["cp", "-RT", "--preserve=mode", str(out / "units"), UNITS],
        ["systemctl", "daemon-reload"],
        ["systemctl", "stop", "prefill-router.service"],  # first, so that open replies finish
        ["systemctl", "stop", "prefill.target", "prefill-*"],  # a restart would bring back workers no longer wanted
        ["systemctl", "enable", "--now", "prefill.target"],
        *([*WAIT_FOR, f"http://{probe}"] for probe in probes),
    ]
    check = ["systemd-run", "--quiet", "--pipe", "--wait", "--collect", "-p", f"EnvironmentFile={ETC}/router.env"]
    hints = {"Logs": "journalctl -n 200 -u 'prefill-*'", "Stop": "systemctl disable --now prefill.target"}
    needs = ["systemctl", "curl", "prometheus", "grafana-server"]
    return Plan(files, needs, steps, [*check, f"{OPT}/router/bin/router", "check"], hints)


def grafana_password(out: Path) -> str:
    """Kept from run to run, since Grafana reads it only at its first start."""
    file = out / "grafana-password"
    if out.exists() and not file.exists() and any(out.iterdir()):
        raise InputError(f"{out} holds other files; give --out a new or empty folder")
    return file.read_text().strip() if file.exists() else secrets.token_urlsafe(18)


def write(out: Path, files: dict[str, str]) -> None:
    os.umask(0o022)  # the services run as other users
    out.mkdir(parents=True, exist_ok=True)
    out.chmod(0o755)
    for name, text in files.items():
        path = out / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600 if name.endswith((".env", "compose.yaml", "password")) else 0o644)
        path.write_text(text)


def check_node(deployment: Deployment, needs: list[str]) -> None:
    node = deployment.node
    if missing := [name for name in needs + ["nvidia-smi"] * (not deployment.simulated) if not shutil.which(name)]:
        raise InputError(f"this node has no {', '.join(missing)}; docs/deployment.md lists what it needs")
    usable_python = sys.version_info >= (3, 11) and not sys.base_prefix.startswith(("/root/", "/home/"))
    if deployment.systemd and (os.geteuid() or not usable_python):  # the services' venvs link to this Python
        raise InputError("--systemd needs root, and Python 3.11 or later outside a home folder, such as /usr/bin's")
    if not deployment.simulated:
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
        if (found := len(re.findall(r"(?m)^GPU ", listing))) < node.gpus:
            raise InputError(f"GPUS is {node.gpus}, but nvidia-smi lists {found}")
    if deployment.rdma and not Path("/dev/infiniband").is_dir():
        raise InputError("this node has no /dev/infiniband; load its RDMA drivers, or set TRANSPORT=tcp")


def up(options: argparse.Namespace) -> int:
    node, out = read_node(options.settings), options.out.resolve()
    deployment, password = Deployment(node, STACKS[options.stack], options.systemd), grafana_password(out)
    plan = (with_systemd if options.systemd else with_compose)(deployment, out, password)
    if not options.dry_run:
        check_node(deployment, plan.needs)
    write(out, {"grafana-password": password + "\n"} | plan.files)
    if deployment.rdma and not options.systemd:
        print("With rdma, Mooncake opens ports without a key on every interface. Firewall them.", file=sys.stderr)
    for step in [*plan.steps, plan.check]:
        print(shlex.join(step), flush=True)
        if not options.dry_run and subprocess.run(step).returncode:
            state = "The fleet runs, but failed its check" if step is plan.check else "That step failed"
            print(f"{state}. Logs: {plan.hints['Logs']}", file=sys.stderr)
            return 1
    if not options.dry_run:
        hints = {
            "Router": f"http://{node.listen}:{node.port}",
            "Grafana": f"http://{node.listen}:{node.grafana_port} (admin's password is in {out / 'grafana-password'})",
            "Alerts": f"http://127.0.0.1:{node.prometheus_port}/alerts",
        }
        print("", *(f"{name + ':':14}{hint}" for name, hint in (hints | plan.hints).items()), sep="\n")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("stack", type=str.lower, choices=STACKS)
    option("--systemd", action="store_true", help="use systemd units and venvs, not Docker Compose")
    option("--settings", type=Path, default=DEFAULTS, metavar="FILE", help="lines that override deploy/node.env")
    option("--out", type=Path, default=DEPLOY / "generated", metavar="DIR", help="default: deploy/generated")
    option("--dry-run", action="store_true", help="write the files and print the commands, but run nothing")
    try:
        return up(parser.parse_args())
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
