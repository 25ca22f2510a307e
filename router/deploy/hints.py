"""What a user needs once the stack is up: where it is, and commands that can be pasted as they are.

No command shows a key. Each reads the keys from a file of shell variables, which only the stack's owner can read.
"""

import json
import os
import shlex
import shutil
import sysconfig
from pathlib import Path

from router.deploy.deployment import NodeDeployment
from router.deploy.join import JOIN_FILE
from router.deploy.machine import EVERY_ADDRESS
from router.deploy.plan import Command
from router.deploy.stack_secrets import GRAFANA_PASSWORD_FILE

CLIENT_FILE = "client.env"
ADMIN_FILE = "admin.env"
"""It is apart from CLIENT_FILE, since an agent can read its own variables."""
USERS_OWN_KEY = '"${API_KEY:?set it to a key from router keys add}"'
LEAST_COMPACT_WINDOW = 100_000  # that Claude Code accepts
CLAUDE_CODE_REPLY_TOKENS = 16_384


def shell_files(deployment: NodeDeployment, key: str | None) -> dict[str, str]:
    """Return the files of variables with which a shell's programs use the router, and administer it."""
    url = _url(deployment.node.listen, deployment.node.port)
    quoted_key = shlex.quote(key) if key else USERS_OWN_KEY
    client = {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": quoted_key,
        "LOADGEN_API_KEY": quoted_key,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": quoted_key,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(CLAUDE_CODE_REPLY_TOKENS),
    }
    if context := deployment.derived.context:
        client["CLAUDE_CODE_AUTO_COMPACT_WINDOW"] = str(max(context, LEAST_COMPACT_WINDOW))
    admin = {"ROUTER_ADMIN_KEY": shlex.quote(deployment.admin_key)}
    return {CLIENT_FILE: _exports(client), ADMIN_FILE: _exports(admin)}


def _exports(shell_words: dict[str, str]) -> str:
    return "".join(f"export {name}={word}\n" for name, word in shell_words.items())


def first_node_hints(deployment: NodeDeployment, out: Path) -> dict[str, str]:
    """Return where the services are and the commands to use them, by their labels."""
    node = deployment.node
    grafana = f"{_place(node.grafana_listen, node.grafana_port)} (admin's password is in {out / GRAFANA_PASSWORD_FILE})"
    if not node.listens_on_loopback and node.grafana_listen != node.listen:
        grafana += f"; GRAFANA_LISTEN={node.listen} opens it as widely as the router"
    hints = {
        "Router": _place(node.listen, node.port),
        "Grafana": grafana,
        "Alerts": f"http://127.0.0.1:{node.prometheus_port}/alerts",
        **_commands(deployment, out),
    }
    if deployment.address:
        systemd_flag = " --systemd" if deployment.systemd else ""
        command = f"router deploy {deployment.stack.name}{systemd_flag} --settings {JOIN_FILE}"
        hints["Add a node"] = f"copy {out / JOIN_FILE} to it, and there run: {command}"
    return hints


def _commands(deployment: NodeDeployment, out: Path) -> dict[str, str]:
    node = deployment.node
    url = _url(node.listen, node.port)
    chat = {"model": node.served_name, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}
    last_worker = {"url": deployment.endpoints()[-1]["url"]}

    as_client = {"Try it": _post(f"{url}/v1/chat/completions", "OPENAI_API_KEY", chat)}
    if deployment.takes_tools:
        as_client["Claude Code"] = "claude"
    if deployment.is_simulated:
        as_client["Send traffic"] = shlex.join([program_path("loadgen"), "replay", "agentic", "--url", url])
    as_admin = {
        "Status": shlex.join([program_path("router"), "status", "--url", url]),
        "Drain": _post(f"{url}/admin/drain", "ROUTER_ADMIN_KEY", last_worker),
    }
    commands = {label: _with_variables(out / CLIENT_FILE, command) for label, command in as_client.items()}
    return commands | {label: _with_variables(out / ADMIN_FILE, command) for label, command in as_admin.items()}


def _post(url: str, key_variable: str, body: object) -> str:
    headers = f"-H \"Authorization: Bearer ${key_variable}\" -H 'Content-Type: application/json'"
    return f"curl -sS --noproxy '*' {url} {headers} -d {shlex.quote(json.dumps(body))}"


def _with_variables(file: Path, command: str) -> str:
    """Return a line that runs the command with a file's variables, and leaves none of them in the user's shell."""
    return f'(eval "$({pasteable(["cat", str(file)])})"; {command})'


def pasteable(command: Command) -> str:
    """Return a command as the user must type it: with sudo, if that is how they ran this one."""
    return shlex.join(["sudo", *command] if os.environ.get("SUDO_USER") else command)


def program_path(name: str) -> str:
    """Return the path of one of this installation's programs, since the user's PATH may not lead to it."""
    return shutil.which(name, path=sysconfig.get_path("scripts")) or name


def _url(listen: str, port: int) -> str:
    """Return the URL at which this node reaches a service."""
    return f"http://{'127.0.0.1' if listen == EVERY_ADDRESS else listen}:{port}"


def _place(listen: str, port: int) -> str:
    elsewhere = ", and on this node's other addresses" if listen == EVERY_ADDRESS else ""
    return _url(listen, port) + elsewhere
