"""Loads profiles: the ones that ship in this folder, and the files that `loadgen calibrate` writes."""

import os
from pathlib import Path

from router.inputs import InputError, read_yaml, validated
from router.scheduling import Profile

DEFAULT_PROFILE = "h20-qwen3-coder-30b"


def load_profile(name_or_file: str = DEFAULT_PROFILE) -> Profile:
    """Return the shipped profile of this name, or else the one in this file."""
    shipped = {path.stem: path for path in Path(__file__).parent.glob("*.yaml")}
    file = os.path.expanduser(name_or_file)  # noqa: PTH111  # Path's own would raise for an unknown user
    path = shipped.get(name_or_file.lower(), Path(file))
    if not path.exists():
        raise InputError(f"no profile {name_or_file!r}: give a file, or one of {', '.join(sorted(shipped))}")
    with validated(Profile, str(path)):
        return Profile.model_validate(read_yaml(path))
