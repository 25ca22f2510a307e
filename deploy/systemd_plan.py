"""The stack as the units of systemd/, with the venvs, scripts and variables that they read."""

from __future__ import annotations

import re
import shlex
import sys
from pathlib import Path

from engines import engine_files, processes
from node import DEPLOY, ENGINE_PREFIXES
from plan import Plan, monitoring_files, router_files
from stacks import ETC, Deployment

OPT, UNITS = "/opt/prefill-router", "/etc/systemd/system"
WAIT_FOR = "curl -fs --noproxy * -o /dev/null --retry 60 --retry-delay 1 --retry-all-errors".split()


def with_systemd(deployment: Deployment, out: Path) -> Plan:
    node, engine = deployment.node, deployment.stack.engine
    packages = {"router": [f"{DEPLOY.parent}[events,valkey]"], engine: deployment.packages}
    steps = [["systemd-sysusers", "--inline", "u prefill - - /var/cache/prefill-worker"]]
    for name in filter(packages.get, packages):
        steps += [
            [sys.executable, "-m", "venv", f"{OPT}/{name}"],
            [f"{OPT}/{name}/bin/pip", "install", *packages[name]],
        ]
    steps += [
        ["cp", "-RT", "--preserve=mode", str(out), ETC],
        ["cp", "-RT", "--preserve=mode", str(out / "units"), UNITS],
        ["systemctl", "daemon-reload"],
        ["systemctl", "stop", "prefill-router.service"],  # first, so that open replies finish
        ["systemctl", "stop", "prefill.target", "prefill-*"],  # a restart would bring back workers no longer wanted
        ["systemctl", "enable", "--now", "prefill.target"],
    ]
    needs = ["systemctl", "curl"]
    if not node.join:
        grafana = f"{node.listen}:{node.grafana_port}/api/health"
        probes = f"{deployment.router_address}/ready", f"127.0.0.1:{node.prometheus_port}/-/ready", grafana
        steps += [[*WAIT_FOR, f"http://{probe}"] for probe in probes]
        needs += ["prometheus", "grafana"]
    check = ["systemd-run", "--quiet", "--pipe", "--wait", "--collect", "-p", f"EnvironmentFile={ETC}/router.env"]
    hints = {"Logs": "journalctl -n 200 -u 'prefill-*'", "Stop": "systemctl disable --now prefill.target"}
    return Plan(_files(deployment), needs, steps, [*check, f"{OPT}/router/bin/router", "check"], hints)


def _files(deployment: Deployment) -> dict[str, str]:
    node, engine, key = deployment.node, deployment.stack.engine, deployment.worker_key
    path = {"PATH": f"{OPT}/{engine}/bin:{OPT}/router/bin:/usr/local/cuda/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
    files, services = engine_files(deployment), {}
    if not node.join:
        files |= router_files(deployment) | monitoring_files(deployment)
        services["router"], services["grafana"] = deployment.router_env(), deployment.grafana_env()
        services["prometheus"] = {"PROMETHEUS_PORT": str(node.prometheus_port)}
    if not (deployment.simulated or node.local_model):
        services["model"] = path | {"MODEL": node.model} | node.variables(*ENGINE_PREFIXES)
    for name, (command, env) in processes(deployment).items():
        files[f"{name}.sh"] = f"exec {' '.join(_in_script(word, key) for word in command)}\n"
        services[name] = path | env | ({"WORKER_KEY": key} if key and name.startswith("worker") else {})
    for name, env in services.items():
        escaped = {variable: re.sub(r'[\\"$`]', r"\\\g<0>", value) for variable, value in env.items()}
        files[f"{name}.env"] = "".join(f'{variable}="{value}"\n' for variable, value in escaped.items())

    allowed = "IPAddressAllow=localhost"
    peers = f"{allowed} {node.first.network}" if node.first else allowed
    files |= {
        f"units/{unit.name}": unit.read_text().replace(allowed, peers) for unit in DEPLOY.glob("systemd/prefill*")
    }
    wanted = " ".join(f"prefill-{name.replace('-', '@')}.service" for name in services)
    files["units/prefill.target"] += f"Wants={wanted}\n"
    return files


def _in_script(word: str, key: str | None) -> str:
    """Anyone can read a script, so the key stays among the variables."""
    if key and word.endswith(f"={key}"):
        return shlex.quote(word.removesuffix(key)) + '"$WORKER_KEY"'
    return shlex.quote(word)
