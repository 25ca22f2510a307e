"""The results of runs and capacity searches, and the folders that store them.

DIR/run.json, DIR/records.jsonl    one run: how it was made, and a line for each request
DIR/NAME/run.json, ...             the same for each of several runs
DIR/capacity.json                  a capacity search
"""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
import yaml

from loadgen.runs.capacity_results import DeploymentResult, FleetSize
from loadgen.runs.records import Record
from loadgen.runs.score import LatencyLimits, Sample, Score, sample, score
from router.inputs import InputError
from router.scheduling import Profile

RUN_FORMAT_VERSION = 1
SEARCH_FORMAT_VERSION = 2
"""Version 1 counted open sessions and not working agents. It opens as a search with no `agents_per_load`."""
CROWD_LOAD = "a crowd"  # how the "load" setting of a crowd's run begins
T = TypeVar("T")

_encoder = msgspec.json.Encoder(enc_hook=Profile.model_dump)


def _local_time() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


class RunSetup(msgspec.Struct, kw_only=True):
    """How a run or a search was made."""

    name: str  # its label in tables and charts
    source: Literal["simulator", "simulated fleet", "live"]
    trace: str
    profile: Profile
    limits: LatencyLimits = LatencyLimits()
    settings: dict[str, str] = {}  # shown as they are: {"load": "0.45 sessions/s", "workers": "8"}
    notes: list[str] = []  # warnings, and what was left out
    caveats: list[str] = []  # reasons to doubt the verdict, which are printed as part of it
    made_at: str = msgspec.field(default_factory=_local_time)

    @property
    def traffic(self) -> tuple[str | None, ...]:
        """A key that is equal for runs of the same trace, load and seed."""
        return self.trace, self.settings.get("load"), self.settings.get("seed")

    @property
    def is_crowd(self) -> bool:
        return self.settings.get("load", "").startswith(CROWD_LOAD)


@dataclass
class RecordedRun:
    """The result of one live or simulated run."""

    setup: RunSetup
    records: list[Record]
    complete: bool = True  # False if the run was interrupted

    @cached_property
    def admitted(self) -> list[Record]:
        """The requests that were sent and not refused."""
        return [record for record in self.records if not (record.refused or record.unsent)]

    @cached_property
    def sample(self) -> Sample:
        return sample(self.records, self.setup.limits)

    @cached_property
    def score(self) -> Score:
        return score(self.sample)


class SearchResult(msgspec.Struct, kw_only=True):
    """The result of a capacity search."""

    setup: RunSetup
    load_unit: str  # "sessions/s" or "× the recorded rate"
    agents_per_load: float | None = None  # the agents that work at once at a load of 1
    contenders: list[DeploymentResult]  # best first
    verdict: str  # a line for each paragraph
    config: str = ""  # the recommended router config, as YAML
    need: FleetSize | None = None


class _VersionedFile(msgspec.Struct):
    version: int


class _RunFile(_VersionedFile):
    setup: RunSetup
    complete: bool


class _SearchFile(_VersionedFile):
    search: SearchResult


# Choosing a folder


def new_folder(out: Path | None, command: str) -> Path:
    """Create the folder for a command's results: `out`, or else a new one under runs/.

    Earlier results are never overwritten, nor mixed with new ones.
    """
    if out is None:
        return make_folder(_unused_path(f"runs/{command}-{datetime.now():%Y%m%d-%H%M%S}"))
    if _run_files(out) or (out / "capacity.json").exists() or (out / "ctxsweep.json").exists():
        raise InputError(f"{out} already holds results: give another --out, or delete it")
    return make_folder(out)


def make_folder(folder: Path) -> Path:
    """Create a folder and check that it can be written, so that minutes of work are not lost at the end."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write in {folder} ({error.strerror}): give another --out") from None
    return folder


def _unused_path(stem: str) -> Path:
    """Return the first of STEM, STEM-2, STEM-3 and so on that does not exist."""
    path = Path(stem)
    number = 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}")
    return path


# Writing


class RunWriter:
    """Writes each record as it comes, so that a run can still be opened after it was interrupted or killed."""

    def __init__(self, folder: Path, setup: RunSetup) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.run = RecordedRun(setup, [], complete=False)
        self._folder = folder
        self._records_file = (folder / "records.jsonl").open("wb")
        self._write_run_file()

    def add(self, *records: Record) -> None:
        self.run.records += records
        self._records_file.write(_encoder.encode_lines(records))
        self._records_file.flush()

    def close(self, complete: bool) -> RecordedRun:
        self._records_file.close()
        self.run.complete = complete
        self._write_run_file()
        return self.run

    def _write_run_file(self) -> None:
        _write(self._folder / "run.json", _RunFile(RUN_FORMAT_VERSION, self.run.setup, self.run.complete))


def save_run(folder: Path, setup: RunSetup, records: Iterable[Record]) -> RecordedRun:
    writer = RunWriter(folder, setup)
    writer.add(*records)
    return writer.close(complete=True)


def save_search(folder: Path, search: SearchResult) -> None:
    _write(folder / "capacity.json", _SearchFile(SEARCH_FORMAT_VERSION, search))


def save_profile(profile: Profile, path: Path) -> None:
    path.write_text(yaml.safe_dump(profile.model_dump(), sort_keys=False), encoding="utf-8")


def as_builtins(document: object) -> object:
    """Convert results, and the profiles in them, to plain lists and dicts for `--json`."""
    return msgspec.to_builtins(document, enc_hook=Profile.model_dump)


def _write(path: Path, document: _VersionedFile) -> None:
    """Replace a JSON file atomically."""
    temporary = path.with_suffix(".tmp")
    temporary.write_bytes(msgspec.json.format(_encoder.encode(document)))
    temporary.replace(path)


# Reading


def load_results(folder: Path) -> tuple[list[RecordedRun], list[SearchResult]]:
    """Return the runs and the searches in a folder that a command wrote."""
    runs = [_load_run(path) for path in _run_files(folder)]
    searches = [_read(path, _SearchFile, SEARCH_FORMAT_VERSION).search for path in folder.glob("capacity.json")]
    if not runs and not searches:
        raise InputError(f"no results in {folder}: give a folder that replay, simulate, capacity or demo wrote")
    return runs, searches


def _run_files(folder: Path) -> list[Path]:
    return [*folder.glob("run.json"), *sorted(folder.glob("*/run.json"))]


def _load_run(path: Path) -> RecordedRun:
    """Read a run.json and the records.jsonl beside it."""
    run_file = _read(path, _RunFile, RUN_FORMAT_VERSION)
    run = RecordedRun(run_file.setup, [], run_file.complete)
    records_path = path.with_name("records.jsonl")
    with records_path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                run.records.append(msgspec.json.decode(line, type=Record))
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                if line.endswith(b"\n"):
                    raise InputError(f"{records_path}, line {number}: {error}") from None
                run.complete = False  # the writer was killed in the middle of its last line
    return run


def _read(path: Path, kind: type[T], newest: int) -> T:
    """Read a JSON file, after checking that its format version is known."""
    text = path.read_bytes()
    try:
        version = msgspec.json.decode(text, type=_VersionedFile, strict=False).version
        if not 1 <= version <= newest:
            raise InputError(f"{path} has format version {version}, and this loadgen reads up to version {newest}")
        return msgspec.json.decode(text, type=kind, strict=False, dec_hook=_decode_profile)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: {error}") from None


def _decode_profile(_: type, fields: object) -> Profile:
    return Profile.model_validate(fields)
