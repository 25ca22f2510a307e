"""Saves the runs of an unfinished capacity search, so that the same command can resume it.

DIR/unfinished-SEARCH/RUN.msgpack    SEARCH and RUN are hashes of everything that the results depend on
"""

import shutil
import uuid
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from pydantic import BaseModel
from xxhash import xxh3_128_hexdigest

import loadgen
import router
from loadgen.runs.folder import make_folder, new_folder
from router.inputs import InputError

T = TypeVar("T")


class Checkpoint:
    """The saved runs of one search, inside the folder where its results will go."""

    def __init__(self, out: Path | None, *inputs: object) -> None:
        """Find the unfinished search with these inputs in `out`, or by default under runs/. Else start a new one."""
        name = f"unfinished-{digest(_source_hashes(), inputs)}"
        self.folder = _folder_to_resume(out, name) or new_folder(out, "capacity")
        self._runs_folder = make_folder(self.folder / name)
        self.traffic_file = self._runs_folder / "traffic.pickle"  # written anew each time, for the search's processes

    def saved_runs(self) -> int:
        return len(list(self._runs_folder.glob("*.msgpack")))

    def path(self, *inputs: object) -> Path:
        """Return the file for the run with these inputs."""
        return self._runs_folder / f"{digest(inputs)}.msgpack"

    def discard(self) -> None:
        shutil.rmtree(self._runs_folder, ignore_errors=True)


def save_to_checkpoint(path: Path, run: object) -> None:
    """Save a run atomically. Several processes may save the same run at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(uuid.uuid4().hex)
    temporary.write_bytes(msgspec.msgpack.encode(run, enc_hook=np.ndarray.tobytes))
    temporary.replace(path)


def load_from_checkpoint(path: Path, kind: type[T]) -> T | None:
    """Return a saved run. Return None if its file is missing or damaged, since it can be run again."""
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=kind, dec_hook=lambda _, data: np.frombuffer(data))
    except (OSError, msgspec.DecodeError):
        return None


def digest(*inputs: object) -> str:
    """Return a hash of the inputs that is the same in every process."""
    return xxh3_128_hexdigest(msgspec.json.encode(inputs, enc_hook=_to_json))


def _to_json(value: object) -> object:
    if isinstance(value, np.ndarray):
        return xxh3_128_hexdigest(value.tobytes())
    if isinstance(value, BaseModel):
        return value.model_dump()
    return repr(value)


def _folder_to_resume(out: Path | None, name: str) -> Path | None:
    """Return the results folder that holds the checkpoint of this name, if there is one."""
    if out is None:
        newest_first = sorted(Path("runs").glob("capacity-*"), reverse=True)
        return next((folder for folder in newest_first if (folder / name).is_dir()), None)
    if (out / name).is_dir():
        return out
    if any(out.glob("unfinished-*")):
        raise InputError(
            f"{out} holds an unfinished search with another trace, other options or another version of loadgen: "
            "repeat that command to resume it, or give another --out"
        )
    return None


def _source_hashes() -> list[str]:
    """Return a hash of each source file, since any change to the code may change a result or a saved run's format."""
    files = [file for package in (loadgen, router) for file in sorted(Path(package.__path__[0]).rglob("*.py"))]
    return [xxh3_128_hexdigest(file.read_bytes()) for file in files]
