"""Keeps the settings with which the stack last came up, so that one command undoes a change that fails.

Only a start shows whether an engine accepts its flags, and by then the old engines have stopped.
"""

from pathlib import Path

from router.deploy.deployment import NodeDeployment
from router.deploy.hints import pasteable, program_path
from router.env_file import format_setting

LAST_GOOD_FILE = "last-good.env"
_HEADING = "# The settings of the last start that worked, for the stack "


def last_good_file(deployment: NodeDeployment) -> str:
    """Return the text of a settings file that gives this deployment again."""
    lines = [_HEADING + deployment.stack.name]
    lines += [format_setting(name, text) for name, text in deployment.node.as_text.items()]
    return "\n".join(lines) + "\n"


def command_to_go_back(deployment: NodeDeployment, out: Path) -> str | None:
    """Return the command that deploys the last good settings, or None if there are none but this deployment's."""
    file = out / LAST_GOOD_FILE
    text = file.read_text("utf-8") if file.exists() else ""
    if not text.startswith(_HEADING) or text == last_good_file(deployment):
        return None
    stack = text.splitlines()[0].removeprefix(_HEADING)
    command = [program_path("router"), "deploy", stack, "--settings", str(file), "--out", str(out)]
    if deployment.systemd:
        command.append("--systemd")
    return pasteable(command)
