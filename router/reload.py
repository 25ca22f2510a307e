"""Applies a reloaded config to a running router, by changing the running Config object in place.

The router's parts keep references to that object and to its sections (`limits`, `failures`, `tls`), and read a value
whenever they need it. Setting a key on those same objects therefore reaches every part at once. The few parts that
derive something from a value are updated by `Router.reload`.
"""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from router.config import Config
from router.inputs import InputError

SECTIONS = ("limits", "failures", "tls")
"""The sections that are compared and changed key by key. Any other value is replaced whole."""

NEEDS_RESTART = frozenset(
    "host port speed profile block_size handoff kv_pool access_log capture state_file usage_dir otlp_endpoint "
    "kv_events kv_events_nudge valkey kubernetes limits.header_read_s failures.probe_timeout_s tls.worker_ca".split()
)
"""The keys that are read only at the start. So is each model's `profile`, and whether TLS is on at all."""


class Changes(NamedTuple):
    """The keys that differ in a reloaded config, as dotted names."""

    applied: list[str]
    need_restart: list[str]

    def __str__(self) -> str:
        text = f"changed {', '.join(self.applied)}" if self.applied else "changed no key"
        if self.need_restart:
            text += f"; these need a restart: {', '.join(self.need_restart)}"
        return text


def change_in_place(running: Config, wanted: Config) -> Changes:
    """Copy each changed key that needs no restart from `wanted` into `running`, and return what differed.

    Raises InputError, and changes nothing, if those keys alone would open the router against `allow_anonymous`.
    """
    if not wanted.may_listen_on(running.host):
        raise InputError(
            f"the router listens on {running.host or 'every address'} until it restarts, so with no api_keys anyone "
            "could use it. Restart it to apply the new host"
        )
    changes = _compare(running, wanted)
    running_profiles = _model_profiles(running)
    for key in changes.applied:
        section_name, _, name = key.rpartition(".")
        section = getattr(running, section_name) if section_name else running
        setattr(section, name, attrgetter(key)(wanted))

    # `models` may have been replaced whole. Put back the profiles in use, so that the next reload reports them again.
    for model in running_profiles.keys() | running.models.keys():
        running.models[model] = running.for_model(model).model_copy(update={"profile": running_profiles.get(model)})
    return changes


def _compare(running: Config, wanted: Config) -> Changes:
    fixed_keys = NEEDS_RESTART
    if bool(running.tls.cert) != bool(wanted.tls.cert):
        fixed_keys |= {"tls.cert", "tls.key"}

    changes = Changes(applied=[], need_restart=[])
    for key in _dotted_keys(running):
        value_in = attrgetter(key)
        if value_in(running) == value_in(wanted):
            continue
        if key in fixed_keys:
            changes.need_restart.append(key)
        else:
            changes.applied.append(key)

    running_profiles = _model_profiles(running)
    wanted_profiles = _model_profiles(wanted)
    for model in sorted(running_profiles.keys() | wanted_profiles.keys()):
        if running_profiles.get(model) != wanted_profiles.get(model):
            changes.need_restart.append(f"models.{model}.profile")
    return changes


def _dotted_keys(config: Config) -> Iterator[str]:
    for name in Config.model_fields:
        if name in SECTIONS:
            section = type(getattr(config, name))
            yield from (f"{name}.{key}" for key in section.model_fields)
        else:
            yield name


def _model_profiles(config: Config) -> dict[str, str]:
    """Return the profile of each model that has its own."""
    return {model: settings.profile for model, settings in config.models.items() if settings.profile}
