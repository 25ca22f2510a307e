"""Checks of the values that the studies' commands take."""

import math
import re

import typer

from router.inputs import InputError


def positive(value: float | None) -> float | None:
    """A typer callback. Its own `min` cannot exclude zero, and lets NaN through."""
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("must be a number above 0")
    return value


def pair(text: str, option: str, example: str) -> tuple[int, int]:
    match = re.fullmatch(r"[\s(]*(\d{1,9})\s*[,;:/x× ]\s*(\d{1,9})[\s)]*", text, re.IGNORECASE)
    if not match or min(int(match[1]), int(match[2])) < 1:
        raise InputError(f"{option} {text!r}: expected two whole numbers from 1 to 999999999, such as {example}")
    return int(match[1]), int(match[2])
