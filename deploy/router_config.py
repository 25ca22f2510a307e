"""The router's settings, as a config file and variables. A reload rereads only the file."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from inputs import InputError

RELOADED = """
admin_key admission aggregators api_keys batch_max_wait_s batch_share cors_origins default_model drain_moves_per_s
failures heavy_threshold limits max_active max_queue max_sessions max_wait_s metrics_key model_aliases models policy
session_headers session_ttl_s slice_s tpot_target_s trusted_gateways trusted_trainers ttft_target_s tuner warmup_s
worker_api_key workers
""".split()
"""Any other stays a variable, so that a change to it restarts the router, and a misspelt one is only warned of."""
FIXED_PARTS = {"limits": "header_read_s", "failures": "probe_timeout_s", "models": "profile"}


class RouterConfig(NamedTuple):
    file: str
    env: dict[str, str]


def split(variables: dict[str, str]) -> RouterConfig:
    """Text stays text, which the router reads in a file as it does in a variable."""
    document: dict[str, Any] = {"version": 1}
    env = {}
    for name, text in sorted(variables.items()):  # a section comes before its keys
        path = name.removeprefix("ROUTER_").lower().split("__")
        is_fixed = path[0] in FIXED_PARTS and FIXED_PARTS[path[0]] in (name + text).lower()
        if is_fixed or path[0] not in RELOADED:
            env[name] = text
        elif text:
            _put(document, name, path, text)
    return RouterConfig(json.dumps(document, indent=2, ensure_ascii=False) + "\n", env)  # JSON is YAML


def _put(section: dict[str, Any], name: str, path: list[str], text: str) -> None:
    try:
        for key in path[:-1]:
            section = section.setdefault(key, {})
        section[path[-1]] = json.loads(text) if text.startswith(("{", "[")) and not name.endswith("_KEY") else text
    except (ValueError, TypeError, AttributeError):
        raise InputError(f"{name}, or the line for its section, must hold valid JSON") from None
