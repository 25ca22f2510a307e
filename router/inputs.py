"""Turns what is wrong with a user's files and options into one message that says what to change.

`--help` loads this module, so pydantic is imported only where it is used.
"""

import difflib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

if TYPE_CHECKING:
    from pydantic import BaseModel
    from pydantic_core import ErrorDetails

Location = tuple[int | str, ...]
"""The keys and list indexes that lead to a value."""


class _Extra(NamedTuple):
    module: str  # that shows whether the extra is installed
    packages: str  # as `pip install` takes them


_EXTRAS = {
    "events": _Extra("zmq", "pyzmq"),
    "otel": _Extra(
        "opentelemetry.exporter.otlp.proto.http", "opentelemetry-sdk opentelemetry-exporter-otlp-proto-http"
    ),
    "valkey": _Extra("valkey", "valkey"),
    "kubernetes": _Extra("kubernetes_asyncio", "kubernetes-asyncio"),
}


class InputError(Exception):
    """Bad usage or input. Commands print the message and exit with status 2."""


def suggest_name(word: str, known: Iterable[str]) -> str:
    """Return a hint for a message about an unknown name: the closest known name, or else all of them."""
    names = sorted(known)
    close = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.5)
    if close:
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(names)}"


def suggest_file(path: Path) -> str:
    """Return a hint to append to a message about a missing file, or an empty string."""
    with suppress(OSError, ValueError):
        if not path.parent.exists():
            return f"; there is no folder {path.parent}"
        others = [other.name for other in path.parent.iterdir() if other.name != path.name]
        if close := difflib.get_close_matches(path.name, others, n=1, cutoff=0.8):
            return f"; did you mean {str(path.with_name(close[0]))!r}?"
    return ""


def describe_error(error: Exception) -> str:
    """Return an error's message for a user. An error about a file names the file, and has no error number."""
    if not (isinstance(error, OSError) and error.filename and error.strerror):
        return str(error)
    message = f"{error.filename}: {error.strerror.lower()}"
    if isinstance(error, FileNotFoundError):
        message += suggest_file(Path(str(error.filename)))
    return message


def require_extra(extra: str, setting: str) -> None:
    """Raise InputError if an optional dependency that `setting` needs is not installed."""
    module, packages = _EXTRAS[extra]
    try:
        is_installed = find_spec(module) is not None
    except ModuleNotFoundError:  # a parent package is missing
        is_installed = False
    if not is_installed:
        raise InputError(f"{setting} needs the `{extra}` extra, which is not installed: run `pip install {packages}`")


def cannot_listen(host: str, port: int, error: Exception) -> InputError:
    """Return the error for a server that could not open its port."""
    number = getattr(error, "errno", None) or 0  # negative for a name that does not resolve
    cause = os.strerror(number).lower() if number > 0 else error
    is_bare_ipv6 = ":" in host and "[" not in host
    address = f"[{host}]:{port}" if is_bare_ipv6 else f"{host}:{port}"
    return InputError(f"cannot listen on {address} ({cause}); change --host or --port")


class _UniqueKeyLoader(yaml.SafeLoader):
    """Refuses a repeated key. PyYAML would keep only the last, and so silently lose a first list of workers."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the keys and values of a YAML file.

    A key with nothing after it, such as a section whose lines are all commented out, counts as not given.
    """
    try:
        document = yaml.load(path.read_bytes(), _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, which may hold a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; if that is an IPv6 address, put it in quotes" if "found ':'" in str(error.problem) else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML; save it as UTF-8 text ({error})") from None
    except (ValueError, RecursionError):  # PyYAML lets these through, as for the date 2027-02-30
        raise InputError(f"{path}: not valid YAML; check its dates and its nesting") from None
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected `key: value` lines")
    return {str(key): value for key, value in document.items() if value is not None}


@contextmanager
def validated(model: "type[BaseModel]", source: str | Callable[[Location], str]) -> Iterator[None]:
    """Turn a failure to build `model` into an InputError that names each wrong key.

    The message repeats no value, since a value may be a secret. `source` names the input. Where there are several
    inputs, it is a function that names the one which gave a key.
    """
    from pydantic import ValidationError

    try:
        yield
    except ValidationError as error:
        messages_by_source: dict[str, list[str]] = {}
        for problem in error.errors():
            name = source if isinstance(source, str) else source(problem["loc"])
            messages_by_source.setdefault(name, []).append(_describe(model, problem))
        reports = [f"{name}: " + "\n  ".join(messages) for name, messages in messages_by_source.items()]
        raise InputError("\n  ".join(reports)) from None


def _describe(model: "type[BaseModel]", problem: "ErrorDetails") -> str:
    """Return one of pydantic's findings as `key: what to change`."""
    location = problem["loc"]
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        message = f"unknown key; {suggest_name(str(location[-1]), _keys_of_section(model, location[:-1]))}"
    elif problem["type"] == "model_type":  # pydantic's own message would name a class of ours
        message = f"expected `key: value` pairs, from {', '.join(_keys_of_section(model, location))}"
    else:
        message = problem["msg"].removeprefix("Value error, ")
    key = ".".join(map(str, location))
    return f"{key}: {message}" if key else message


def _keys_of_section(model: "type[BaseModel]", section: Location) -> list[str]:
    """Return the keys that a section of `model` accepts, with the required ones first."""
    root = model.model_json_schema()
    schema = root
    for step in section:
        entries = schema.get("items") or schema.get("additionalProperties")  # of a list or a dict
        schema = entries or schema["properties"][step]
        schema = schema.get("anyOf", [schema])[0]  # an optional section is "this, or null"
        if "$ref" in schema:
            schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    required = schema.get("required", ())
    return sorted(schema["properties"], key=lambda key: key not in required)
