"""Files of NAME=value lines. Like the rest of up.py, this needs only the standard library of Python 3.9."""

from __future__ import annotations

import re
from pathlib import Path


class InputError(Exception):
    """Says what to change."""


def read_lines(file: Path) -> dict[str, str]:
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except UnicodeError:
        raise InputError(f"{file}: save it as UTF-8 text") from None
    settings: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        # A value in one pair of quotes loses them. Any other is kept as typed, so that JSON needs no escapes.
        found = re.fullmatch(r"""(?a)(?:export +)?(\w+)\s*=(?:\s*"([^"]*)"|\s*'([^']*)'|(.*?))(?:\s+#.*)?""", line)
        if not found:
            raise InputError(f"{file}, line {number}: expected NAME=value")
        if found[1].upper() in settings:
            raise InputError(f"{file}, line {number}: {found[1]} is given twice")
        settings[found[1].upper()] = found[2] or found[3] or (found[4] or "").strip()
    return settings


def as_lines(settings: dict[str, str]) -> str:
    """`read_lines` gives back any values that it has read."""
    lines = []
    for name, value in settings.items():
        quote = next((mark for mark in "\"'" if mark not in value), "")
        lines.append(f"{name}={quote}{value}{quote}\n")
    return "".join(lines)
