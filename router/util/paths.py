"""The types of the paths in a config. A leading `~` is the home folder, though no shell replaces it in a file."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, FilePath


def _expand_home(path: object) -> object:
    if not isinstance(path, str | Path):
        return path  # for pydantic to refuse
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ValueError("no home folder is known for its `~`; give the whole path") from None


UserPath = Annotated[Path, BeforeValidator(_expand_home)]
ExistingFile = Annotated[FilePath, BeforeValidator(_expand_home)]
