"""`router keys add | list | revoke`. `--help` loads this module, so each command imports what it needs when it runs."""

import difflib
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import yaml
from typer import Argument, Option, Typer

from router.console import JsonFlag, print_json, print_table, with_options
from router.inputs import InputError, Location, suggest_file, validated

if TYPE_CHECKING:
    from router.keys.file import HashedKey
    from router.proxy import ApiKey, ConfiguredKey

keys_cli = Typer(help="Add, list and revoke API keys. A running router follows within a second.", no_args_is_help=True)

_CONFIG_HELP = "The router's config, which names its keys_file."
_FILE_HELP = "The keys file. Default: the config's, or ROUTER_KEYS_FILE."
_ROTATE_HELP = "Give an existing name another key, with the same settings. The old one works until it is revoked."
_MODEL_HELP = "A model that it may use, or a pattern with *; repeat it. Default: all."
_REVOKE_HELP = "A name, to revoke all of its keys. For one key, its id or the key itself."
_OVERLOAD_HELP = "What its new sessions do when there is no room. Default: refuse."


class _Sources(NamedTuple):
    """Where a router's keys are."""

    file: Path
    configured: Sequence["ConfiguredKey"]  # its `api_keys`


def _source_options(
    config: Annotated[Path | None, Option("--config", metavar="FILE", help=_CONFIG_HELP)] = None,
    keys_file: Annotated[Path | None, Option(metavar="FILE", help=_FILE_HELP)] = None,
) -> _Sources:
    from router.config import load_key_settings

    settings = load_key_settings(config, keys_file=keys_file)
    if not settings.keys_file:
        raise InputError(
            "no keys file is named. Give --keys-file FILE both here and to `router serve`, "
            "or set `keys_file` in the file that --config names, or set ROUTER_KEYS_FILE"
        )
    return _Sources(settings.keys_file, settings.api_keys)


@keys_cli.command()
@with_options(_source_options)
def add(
    sources: _Sources,
    name: Annotated[str, Argument(help="Stands for the key in usage, logs and metrics.")],
    priority: Annotated[str | None, Option(metavar="interactive|batch", help="Default: interactive.")] = None,
    weight: Annotated[float | None, Option(help="Its share of the GPUs under overload. Default: 1.")] = None,
    on_overload: Annotated[str | None, Option(metavar="refuse|wait", help=_OVERLOAD_HELP)] = None,
    max_concurrency: Annotated[int | None, Option(metavar="N", help="Most open requests.")] = None,
    models: Annotated[list[str] | None, Option("--model", metavar="NAME", help=_MODEL_HELP)] = None,
    tokens_per_minute: Annotated[int | None, Option(metavar="N", help="Most prompt and output tokens.")] = None,
    cache_group: Annotated[str | None, Option(metavar="NAME", help="Keys in one group share a prefix cache.")] = None,
    gateway: Annotated[bool, Option("--gateway", help="Trust the priority that its requests ask for.")] = False,
    rotate: Annotated[bool, Option("--rotate", help=_ROTATE_HELP)] = False,
) -> None:
    """Make a key, and print it. Only its hash is kept, so it cannot be shown again."""
    from router.keys.file import editing_keys, new_key

    options = {
        "priority": priority,
        "weight": weight,
        "on_overload": on_overload,
        "max_concurrency": max_concurrency,
        "models": _split_at_commas(models) if models else None,
        "tokens_per_minute": tokens_per_minute,
        "cache_group": cache_group,
        "gateway": gateway or None,
    }
    given = {setting: value for setting, value in options.items() if value is not None}
    with editing_keys(sources.file) as keys:
        existing = [*sources.configured, *keys]
        fields = _settings_to_rotate(name, given, existing) if rotate else _new_settings(name, given, existing)
        secret, key = new_key(_validated_key(fields))
        keys.append(key)
    print(f"Added {name!r} (id {key.id}) to {sources.file}. Its key is shown only this once:", file=sys.stderr)
    print(secret)


def _split_at_commas(lists: Sequence[str]) -> list[str]:
    return [item.strip() for text in lists for item in text.split(",")]


def _new_settings(name: str, given: dict[str, Any], existing: Sequence["ApiKey"]) -> dict[str, Any]:
    if not name or not name.isprintable() or name != name.strip():
        raise InputError("NAME must be printable text, with no space at either end")
    for taken in {key.name for key in existing}:
        if taken.casefold() == name.casefold():  # or revoking `ann` would leave `Ann` in force
            raise InputError(f"{taken!r} has a key already. Choose another name, or give it a second key with --rotate")
    return {"name": name, **given}


def _settings_to_rotate(name: str, given: dict[str, Any], existing: Sequence["ApiKey"]) -> dict[str, Any]:
    from router.proxy import ApiKey

    if given:
        raise InputError("--rotate keeps the key's settings. To change them, edit the keys file")
    keys_by_name = {key.name: key for key in existing}
    if name not in keys_by_name:
        raise _unknown_key(name, existing)
    return keys_by_name[name].model_dump(include=set(ApiKey.model_fields))


def _validated_key(fields: dict[str, Any]) -> "ApiKey":
    from router.proxy import ApiKey

    def option_for(location: Location) -> str:
        return "--" + str(location[0]).replace("_", "-")

    with validated(ApiKey, option_for):
        return ApiKey(**fields)


@keys_cli.command("list")
@with_options(_source_options)
def list_keys(sources: _Sources, json: JsonFlag = False) -> None:
    """Show the keys in the file, with the settings that differ from the defaults."""
    from router.keys.file import read_keys

    _require_file(sources.file)
    keys = read_keys(sources.file)
    if json:
        print_json({"keys": [{"id": key.id, **key.model_dump(exclude={"sha256"})} for key in keys]})
        return
    rows = [[key.name, key.id, str(key.created or ""), _settings_in_words(key)] for key in keys]
    print_table(["name", "id", "created", "settings"], rows)
    if sources.configured:
        print(f"The config's api_keys has {len(sources.configured)} more.", file=sys.stderr)


def _settings_in_words(key: "HashedKey") -> str:
    """Return a key's settings as one line of YAML, without its braces."""
    line = yaml.safe_dump(
        key.own_settings, default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf
    )
    return line.strip()[1:-1]


@keys_cli.command()
@with_options(_source_options)
def revoke(
    sources: _Sources,
    name: Annotated[str, Argument(help=_REVOKE_HELP, metavar="NAME|ID|KEY")],
) -> None:
    """Remove a key from the file. Its open requests finish, and its usage is kept."""
    from router.keys.file import editing_keys

    _require_file(sources.file)
    with editing_keys(sources.file) as keys:
        revoked = [key for key in keys if key.name == name]
        if not revoked:
            revoked = [key for key in keys if key.id == name or key.has_secret(name)]
        configured = [key for key in sources.configured if name in (key.name, key.key.get_secret_value())]
        if not revoked and not configured:
            raise _unknown_key(name, keys)
        keys[:] = [key for key in keys if key not in revoked]
    for key in revoked:
        print(f"Revoked {key.name!r} (id {key.id}).")
    if configured:
        holder = configured[0].name
        raise InputError(f"{holder!r} still has a key in the config's api_keys. Remove it there, and reload the router")


def _require_file(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist{suggest_file(path) or '; `router keys add` makes it'}")


def _unknown_key(name: str, keys: Sequence["ApiKey"]) -> InputError:
    """Return the error for a name that no key has. It does not repeat what may be a secret."""
    from router.keys.file import SECRET_PREFIX

    if name.startswith(SECRET_PREFIX):
        return InputError("that key is not in the keys file")
    close = difflib.get_close_matches(name, {key.name for key in keys}, n=1)
    hint = f"did you mean {close[0]!r}?" if close else "`router keys list` shows the keys"
    return InputError(f"no key is named {name!r}; {hint}")
