"""Deploys one stack on this node. Nothing changes until the settings, the router's config and the node are checked."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from router.deploy.checks import check_node
from router.deploy.compose_plan import plan_for_compose
from router.deploy.deployment import ETC, NodeDeployment
from router.deploy.errors import DeployError
from router.deploy.hints import first_node_hints, pasteable, shell_files
from router.deploy.join import JOIN_FILE, FirstRouter, join_file, own_address
from router.deploy.last_good import LAST_GOOD_FILE, command_to_go_back, last_good_file
from router.deploy.machine import Machine
from router.deploy.model import derive_settings
from router.deploy.plan import Command, InstallPlan, write_files
from router.deploy.project import SOURCE_FOLDER, copy_source
from router.deploy.read_settings import read_settings
from router.deploy.router_config import RouterConfig, router_config
from router.deploy.stack_secrets import holds_secrets, read_or_make_secrets
from router.deploy.stacks import find_stack
from router.deploy.startup import print_logs_of_failures, wait_until_up
from router.deploy.summary import summary, warnings
from router.deploy.systemd_plan import plan_for_systemd
from router.deploy.trial import try_config
from router.inputs import InputError

DRY_RUN_FOLDER = "dry-run"
"""A running stack reads the output folder, so a dry run writes only to this folder inside it."""
LABEL_WIDTH = 14


class Options(NamedTuple):
    stack: str
    systemd: bool
    settings: list[Path]
    out: Path | None
    dry_run: bool


def up(options: Options, machine: Machine) -> None:
    """Start or change the stack. Raises InputError if nothing was changed, and DeployError if a step failed."""
    out = (options.out or _default_folder()).resolve()
    deployment = _make_deployment(options, machine, out)
    router = None if deployment.node.join else router_config(deployment)
    make_plan = plan_for_systemd if options.systemd else plan_for_compose
    plan = make_plan(deployment, router, out)
    files = plan.files | _files_for_user(deployment, router)
    first_router = FirstRouter(deployment) if deployment.node.join else None
    os.umask(0o022)  # the services run as other users
    os.environ.setdefault("BUILDX_NO_DEFAULT_ATTESTATIONS", "1")  # they are dated, so each build would be a new image

    _print_summary(deployment)
    if options.dry_run:  # before the checks, so that any machine can show what a GPU node would run
        _show_plan(plan, files, out / DRY_RUN_FOLDER)
    check_node(deployment, plan)
    if first_router:
        first_router.check()
    else:
        try_config(deployment)
    if options.dry_run:
        return

    write_files(files, out)
    copy_source(out / SOURCE_FOLDER)
    try:
        _start(plan)
    except DeployError:
        if command := command_to_go_back(deployment, out):
            print(*_labelled({"Go back": command}), file=sys.stderr, flush=True)
        raise
    if first_router:
        first_router.add_workers()
        hints = {"Joined": first_router.url}
    else:
        _run(plan.check, f"the stack runs, but failed its check. Logs: {pasteable(plan.logs)}")
        hints = first_node_hints(deployment, out)
    write_files({LAST_GOOD_FILE: last_good_file(deployment)}, out)
    hints |= {"Logs": pasteable(plan.logs), "Stop": pasteable(plan.stop)}
    print("", *_labelled(hints), sep="\n")


def _default_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "prefill-router/stack")


def _make_deployment(options: Options, machine: Machine, out: Path) -> NodeDeployment:
    stack = find_stack(options.stack)
    node = read_settings(options.settings)
    secrets_folder = _secrets_folder(options, machine, out)
    return NodeDeployment(
        node=node,
        stack=stack,
        systemd=options.systemd,
        machine=machine,
        address=own_address(node),
        derived=derive_settings(node, stack, node.gpu_name or machine.gpu),
        secrets=read_or_make_secrets(secrets_folder),
        has_new_secrets=secrets_folder is None,
    )


def _secrets_folder(options: Options, machine: Machine, out: Path) -> Path | None:
    """Return the folder with the last run's secrets. A new output folder takes over those of the running stack."""
    if holds_secrets(out):
        return out
    if out.exists() and any(path.name != DRY_RUN_FOLDER for path in out.iterdir()):
        raise InputError(f"{out} holds other files, or another user's stack; give --out a new or empty folder")
    if options.systemd:
        running = machine.path(ETC)
    elif machine.compose_file:
        running = machine.compose_file.parent
    else:
        return None
    return running if holds_secrets(running) else None


def _print_summary(deployment: NodeDeployment) -> None:
    """Print the decisions and the warnings. They go to stderr, so that a dry run's stdout holds only commands."""
    lines = _labelled(summary(deployment))
    lines += [f"warning: {text}" for text in warnings(deployment)]
    print(*lines, sep="\n", file=sys.stderr, flush=True)


def _show_plan(plan: InstallPlan, files: dict[str, str], folder: Path) -> None:
    """Write the files of a real run to another folder, and print its commands."""
    if folder.exists():
        shutil.rmtree(folder)
    write_files(files, folder)
    print(*_labelled({"Files": str(folder)}), file=sys.stderr, flush=True)
    for command in *plan.prepare, *plan.start, *plan.finish, *plan.check:
        print(shlex.join(command), flush=True)


def _files_for_user(deployment: NodeDeployment, router: RouterConfig | None) -> dict[str, str]:
    """Return the files that no service reads."""
    files = deployment.secrets.files()
    if router:
        files |= shell_files(deployment, router.client_key)
        if deployment.address:
            files[JOIN_FILE] = join_file(deployment)
    return files


def _start(plan: InstallPlan) -> None:
    """Run the plan's commands, and wait for the services."""
    failure = "the last step failed, and its output above says why"
    _run(plan.prepare, f"{failure}. No service was stopped")
    try:
        _run(plan.start, failure)
    except DeployError:
        print_logs_of_failures(plan.supervisor)
        raise
    try:
        wait_until_up(plan.supervisor)
    except DeployError as error:
        raise DeployError(f"{error}. Run this again once that is fixed, or stop with: {pasteable(plan.stop)}") from None
    _run(plan.finish, failure)


def _run(commands: list[Command], failure: str) -> None:
    """Print and run each command. Raise DeployError with this message as soon as one fails."""
    for command in commands:
        print(shlex.join(command), flush=True)
        if subprocess.run(command, stdout=sys.stdout, stderr=sys.stderr).returncode != 0:
            raise DeployError(failure)


def _labelled(texts: dict[str, str]) -> list[str]:
    return [f"{label}:".ljust(LABEL_WIDTH) + text for label, text in texts.items()]
