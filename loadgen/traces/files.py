"""Finds the files behind a path: one file, a folder or an archive, compressed or not."""

import bz2
import codecs
import gzip
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from io import BytesIO
from pathlib import Path, PurePath
from typing import Any

from router.inputs import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
    ".zst": zstd.open,
}
# In a folder or an archive, other files (a README, a licence) are passed over.
TRACE_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv"}
AGENT_FOLDERS = {".claude", ".codex"}  # hidden, and wanted all the same
_ROTATION = re.compile(r"(?<=.)[.-]\d[\d_-]*(?=(\.\w+)?$)")  # a.jsonl.2.gz, a.jsonl-20250131
DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zstd.ZstdError)


def trace_files(path: Path) -> Iterator[tuple[str, bytes]]:
    """Each file's name and content, in the order of the names."""
    if path.is_dir():
        for file in sorted(path.rglob("*")):
            if file.is_file() and _is_trace(file.relative_to(path)):
                yield from _unpack(str(file), file.read_bytes())
    else:
        yield from _unpack(str(path), path.read_bytes())


def _is_trace(path: PurePath) -> bool:
    hidden = any(part.startswith(".") and part not in AGENT_FOLDERS for part in path.parts)
    suffixes = PurePath(_ROTATION.sub("", path.name)).suffixes[-2:]
    return not hidden and any(suffix.lower() in TRACE_SUFFIXES for suffix in suffixes)


def _unpack(name: str, data: bytes) -> Iterator[tuple[str, bytes]]:
    suffix = PurePath(name).suffix.lower()
    try:
        if suffix in OPENERS:
            with OPENERS[suffix](BytesIO(data)) as file:
                data = file.read()
        members = _members(data, suffix)
    except (*DAMAGE, tarfile.TarError, zipfile.BadZipFile) as error:
        raise InputError(f"{name}: cannot unpack it as {suffix} ({error}); is it cut short or misnamed?") from None
    if members is None:
        yield name, data.removeprefix(codecs.BOM_UTF8)
    else:
        for member in sorted(members):
            yield from _unpack(f"{name}:{member}", members.pop(member))


def _members(data: bytes, suffix: str) -> dict[str, bytes] | None:
    if suffix == ".zip":
        with zipfile.ZipFile(BytesIO(data)) as archive:
            return {name: archive.read(name) for name in archive.namelist() if _is_trace(PurePath(name))}
    if data[257:262] == b"ustar":  # the mark in a tar file's first header
        with tarfile.open(fileobj=BytesIO(data)) as tar:
            wanted = [member for member in tar if member.isfile() and _is_trace(PurePath(member.name))]
            return {member.name: file.read() for member in wanted if (file := tar.extractfile(member))}
    return None
