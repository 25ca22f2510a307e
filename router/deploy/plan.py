"""What `router deploy` writes and runs. compose_plan.py and systemd_plan.py each make such a plan."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from router.deploy.stack_secrets import SECRET_FILES
from router.deploy.startup import Supervisor

PRIVATE_FOLDER = "private"
"""The folder of generated files that only their owner may enter."""

Command = list[str]


class InstallPlan(NamedTuple):
    files: dict[str, str]
    """The text of each file, by its path in the output folder."""
    programs: list[str]
    """The programs that the node must have."""
    running_files: str | None
    """The text of the files that the running stack was started from: "" with no stack, None if they cannot be read."""
    prepare: list[Command]
    """The commands that download, build and install. They stop no service."""
    start: list[Command]
    """The commands that stop the services that have changed, and start all."""
    supervisor: Supervisor
    finish: list[Command]
    """The commands to run once every service is up."""
    check: list[Command]
    """The command that runs `router check` beside the router, if this node has one."""
    logs: Command
    stop: Command


class Trial(NamedTuple):
    """How to try the router's config in a temporary folder, beside any stack that runs."""

    files: dict[str, str]
    build: list[Command]
    check: Command
    """The command that runs `router check --config-only` as the service would run."""
    clean_up: list[Command]


def write_files(files: dict[str, str], folder: Path) -> None:
    """Write generated files into a folder. Only their owner can read those that hold keys."""
    (folder / PRIVATE_FOLDER).mkdir(parents=True, exist_ok=True)
    (folder / PRIVATE_FOLDER).chmod(0o700)
    for name, text in files.items():
        holds_keys = name in SECRET_FILES or name.endswith((".env", "compose.yaml"))
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600 if holds_keys else 0o644)
        path.write_text(text, "utf-8")


def digest(value: object) -> str:
    """Return a hash of a JSON value, by which a later run can tell that the value has changed."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
