"""The router's settings: checked as the router checks them, and split between a config file and variables.

A reload rereads only the file. So the keys that the router can reload go in the file, and the others stay variables,
where a change makes Compose or systemd restart the router.

The router runs as a user that owns nothing. So it is given a copy of each file that its settings tell it to read, and
may write only in its own folder. It reads the keys file and Valkey's certificates in place, and trial.py sees that it
can.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from router.check.files import check_files, profiles_in
from router.config import VARIABLE_PREFIX, Config, load_config, misspelt_variables
from router.deploy.deployment import ETC, NodeDeployment
from router.deploy.plan import PRIVATE_FOLDER, digest
from router.inputs import InputError
from router.reload import NEEDS_RESTART

GENERATED_CONFIG = f"{PRIVATE_FOLDER}/router.yaml"
"""The config holds keys. The router's container runs as another user, so it is the folder that keeps others out."""
INSTALLED_CONFIG = f"{ETC}/config/router.yaml"
ESTIMATED_PROFILE = "estimated-profile.yaml"
MOUNTED_KEYS_FOLDER = f"{ETC}/keys"
"""Where a container finds the folder of the keys file. The file itself cannot be mounted, since edits replace it."""
STATE_FOLDER = Path("/var/lib/prefill-router")
WRITTEN_PATHS = ("capture", "state_file", "usage_dir")
"""The keys that name something which the router writes."""
CLAUDE_MODELS = "claude-*"
NO_KEY = "none"
"""What clients send to a router with no keys, since they refuse to start without one."""

ALWAYS_VARIABLES = {*NEEDS_RESTART, "models.profile", "allow_anonymous"}
"""The keys and subkeys that do not go in the file. The image's own variable would override the last."""


class RouterConfig(NamedTuple):
    file_text: str
    env: dict[str, str]
    input_files: dict[str, str]
    """The text of the profiles and certificates that the router reads, by their paths in ETC."""
    client_key: str | None
    """A key that the router accepts, or None if all its keys are in the keys file, which has only their hashes."""


def router_config(deployment: NodeDeployment, etc: str = ETC) -> RouterConfig:
    """Return the router's config file, its variables and its other files, which it will find in the folder `etc`.

    Raises InputError if the router would refuse them.
    """
    variables = _all_variables(deployment)
    config = _checked_config(variables)

    input_files = {}
    for path in _files_to_read(config):
        copy = f"inputs/{digest(path)[:8]}{Path(path).suffix}"
        input_files[copy] = Path(path).read_text("utf-8")
        variables = {name: _with_path_replaced(text, path, f"{etc}/{copy}") for name, text in variables.items()}
    if estimate := deployment.derived.estimate:
        input_files[ESTIMATED_PROFILE] = json.dumps(estimate, indent=2) + "\n"
        variables["ROUTER_PROFILE"] = f"{etc}/{ESTIMATED_PROFILE}"
    if config.keys_file and not deployment.systemd:
        variables["ROUTER_KEYS_FILE"] = f"{MOUNTED_KEYS_FOLDER}/{config.keys_file.name}"

    document, env = _split(variables)
    has_claude_alias = any(fnmatchcase(CLAUDE_MODELS, pattern) for pattern in config.model_aliases)
    if deployment.takes_tools and not has_claude_alias:
        document["model_aliases"] = {CLAUDE_MODELS: deployment.node.served_name} | config.model_aliases
    return RouterConfig(
        file_text=json.dumps(document, indent=2, ensure_ascii=False) + "\n",  # JSON is YAML
        env=env,
        input_files=input_files,
        client_key=_client_key(config),
    )


def _client_key(config: Config) -> str | None:
    if config.api_keys:
        return config.api_keys[0].key.get_secret_value()
    return None if config.keys_file else NO_KEY


def _all_variables(deployment: NodeDeployment) -> dict[str, str]:
    """Return every setting of the router, as a ROUTER_ variable."""
    node = deployment.node
    endpoints = deployment.endpoints()
    variables = {
        "ROUTER_HOST": deployment.bind_address(node.listen),
        "ROUTER_PORT": str(node.port),
        # In a bridge network it listens on 0.0.0.0, and cannot see that its port is published only on loopback.
        "ROUTER_ALLOW_ANONYMOUS": str(node.listens_on_loopback).lower(),
        "ROUTER_HANDOFF": deployment.handoff or deployment.stack.handoff,
        "ROUTER_AGGREGATORS": json.dumps(endpoints[: deployment.aggregator_count]),
        "ROUTER_WORKERS": json.dumps(endpoints[deployment.aggregator_count :]),
        "ROUTER_STATE_FILE": "state.json",
    }
    if node.kv_pool:
        variables["ROUTER_KV_POOL"] = deployment.master_metrics_url
    variables |= node.router_env
    variables |= deployment.fleet_keys
    variables["ROUTER_ADMIN_KEY"] = deployment.admin_key
    variables["ROUTER_METRICS_KEY"] = deployment.metrics_key
    return variables


def _checked_config(variables: dict[str, str]) -> Config:
    """Return the config that these variables give, unless the router would refuse it or could not work with it."""
    with _only_router_variables(variables):
        for given, meant in misspelt_variables().items():
            raise InputError(f"{given} is not a setting; is it {meant}?")
        config = load_config()
    check_files(config)
    for key in WRITTEN_PATHS:
        path = getattr(config, key)
        if path and (STATE_FOLDER / path).parent != STATE_FOLDER:
            raise InputError(
                f"{VARIABLE_PREFIX}{key.upper()} must be a name in {STATE_FOLDER}, the router's own folder"
            )
    return config


@contextmanager
def _only_router_variables(variables: dict[str, str]) -> Iterator[None]:
    """Put these in place of this process's own ROUTER_ variables for a while."""
    own = {name: os.environ.pop(name) for name in list(os.environ) if name.upper().startswith(VARIABLE_PREFIX)}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(own)


def _files_to_read(config: Config) -> list[str]:
    """Return the paths of the user's files that the router reads as it starts."""
    paths = [profile for profile in profiles_in(config) if Path(profile).is_file()]  # the others are shipped
    if config.tls.worker_ca:
        paths.append(str(config.tls.worker_ca))
    for path in paths:
        if not path.startswith("/"):
            raise InputError(f"give the absolute path of {path}")
    return paths


def _with_path_replaced(text: str, old: str, new: str) -> str:
    """Replace a path that is a variable's whole text, or a string in its JSON."""
    if text == old:
        return new
    return text.replace(json.dumps(old, ensure_ascii=False), json.dumps(new))


def _split(variables: dict[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the document of the config file, and the variables that are left."""
    document: dict[str, Any] = {"version": 1}
    env = {}
    for name, text in sorted(variables.items()):  # sorted, so that a section comes before its keys
        path = name.removeprefix(VARIABLE_PREFIX).lower().split("__")
        if not _is_reloadable(path[0], name + text):
            env[name] = text
        elif text:
            _set_key(document, path, name, text)
    return document, env


def _is_reloadable(top_key: str, line: str) -> bool:
    """Return whether a reload applies a variable. A subkey can stand in its name, or in the JSON of its text."""
    for key in ALWAYS_VARIABLES:
        section, _, subkey = key.partition(".")
        if section == top_key and subkey in line.lower():
            return False
    return top_key in Config.model_fields.keys() - {"version"}


def _set_key(document: dict[str, Any], path: list[str], name: str, text: str) -> None:
    """Put a variable in the document. Only JSON is parsed: the router reads other text in a file as in a variable."""
    is_json = text.startswith(("{", "[")) and not name.endswith("_KEY")
    try:
        section = document
        for key in path[:-1]:
            section = section.setdefault(key, {})
        section[path[-1]] = json.loads(text) if is_json else text
    except (ValueError, TypeError, AttributeError):
        raise InputError(f"{name}, or the line for its section, must hold valid JSON") from None
