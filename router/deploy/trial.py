"""Tries a new config before anything is stopped or installed: with the new code, as the router's user, in its sandbox.

router_config.py has checked the settings as the user who deploys. Only a trial shows whether the code builds, and
whether the service can run it and read its files.
"""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from router.deploy.compose_plan import trial_for_compose
from router.deploy.deployment import NodeDeployment
from router.deploy.errors import DeployError
from router.deploy.plan import Command, Trial, write_files
from router.deploy.project import SOURCE_FOLDER, copy_source
from router.deploy.systemd_plan import OPT, trial_for_systemd
from router.inputs import InputError

REFUSED_STATUS = 2
KEYS_FILE_ADVICE = (
    "The keys file holds only hashes, so give it mode 644 and a folder of its own that others can enter, such as "
    "/etc/router-keys. It cannot be under /tmp, or be a link to another folder"
)


def try_config(deployment: NodeDeployment) -> None:
    """Raise InputError if the router's service would refuse its config, and DeployError if the trial cannot run."""
    print("Trying the config as the router's user", file=sys.stderr, flush=True)
    # A unit has a /tmp of its own, so its trial lies beside the folder that it will run from.
    parent = deployment.machine.path(OPT).parent if deployment.systemd else None
    if parent:
        parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="prefill-router-trial-", dir=parent) as name:
        folder = Path(name)
        folder.chmod(0o755)
        make_trial = trial_for_systemd if deployment.systemd else trial_for_compose
        trial = make_trial(deployment, folder)
        write_files(trial.files, folder)
        copy_source(folder / SOURCE_FOLDER)
        try:
            _build_and_check(trial, has_keys_file=bool(deployment.node.keys_file))
        finally:
            for command in trial.clean_up:
                subprocess.run(command, capture_output=True)


def _build_and_check(trial: Trial, has_keys_file: bool) -> None:
    for command in trial.build:
        if _run_quietly(command) != 0:
            raise DeployError("the router could not be built, and the output above says why. Nothing was changed")
    status = _run_quietly(trial.check)
    if status == REFUSED_STATUS:
        advice = f". {KEYS_FILE_ADVICE}" if has_keys_file else ""
        raise InputError(f"the router's user cannot use this config, as it says above. Nothing was changed{advice}")
    if status != 0:
        raise DeployError(f"the router cannot be run as its own user (exit status {status}). Nothing was changed")


def _run_quietly(command: Command) -> int:
    """Run a command, and return its exit status. The command and its output are printed only if it fails."""
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode != 0:
        print(shlex.join(command), result.stdout.rstrip(), sep="\n", file=sys.stderr, flush=True)
    return result.returncode
