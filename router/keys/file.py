"""The keys file's format, and how it is read and edited.

Every released version of the format must still open whole, so a change needs a new version and a sample in
tests/promises.
"""

import fcntl
import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime
from functools import partial
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, Field, model_validator

from router.inputs import InputError, Location, read_yaml, validated
from router.protocols import as_dict
from router.proxy import ApiKey, fingerprint
from router.runtime.disk import replace_file
from router.util.versions import Version1

SECRET_PREFIX = "sk-"  # some clients refuse a key without it
SECRET_BYTES = 32  # too many to guess from the hash, so the hash needs no salt and need not be slow
ID_CHARACTERS = 8
NEW_FILE_MODE = 0o644  # a service often runs as a user that nobody can name in advance, and no secret is in the file
HEADER = (
    "# API keys, as hashes. You may edit their settings. `router keys` rewrites this file, and keeps no comments.\n"
)


class HashedKey(ApiKey):
    """One key of the file. It has the settings of `api_keys`, with a hash in place of the secret."""

    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    created: date | None = None

    @property
    def id(self) -> str:
        """The start of its hash, which tells it from another key of the same name."""
        return self.sha256[:ID_CHARACTERS]

    def has_secret(self, secret: str) -> bool:
        return fingerprint(secret).hex() == self.sha256

    @property
    def own_settings(self) -> dict[str, object]:
        """The settings that differ from the defaults."""
        return self.model_dump(exclude={"name", "sha256", "created"}, exclude_defaults=True)


class _KeysFile(BaseModel, extra="forbid"):
    """The stored format. `version` is required, so that a file which an editor has just emptied counts as damaged."""

    version: Version1
    keys: list[HashedKey] = []  # deleting the last key's lines leaves `keys:` with no value

    @model_validator(mode="after")
    def _check_hashes_differ(self) -> Self:
        if len({key.sha256 for key in self.keys}) < len(self.keys):
            raise ValueError("two keys have the same sha256; remove one")
        return self


class _EmptyFile(InputError):
    """The file has nothing but comments or white space."""


def new_key(settings: ApiKey) -> tuple[str, HashedKey]:
    """Return a new secret, and the entry that stands for it in the file."""
    secret = SECRET_PREFIX + secrets.token_urlsafe(SECRET_BYTES)
    today = datetime.now(UTC).date()
    return secret, HashedKey(**settings.model_dump(), sha256=fingerprint(secret).hex(), created=today)


def read_keys(path: Path) -> list[HashedKey]:
    """Return a file's keys. A missing file has none. Raises InputError if it is damaged, and OSError."""
    try:
        document = read_yaml(path)
    except FileNotFoundError:
        return []
    if not document:
        raise _EmptyFile(f"{path} is empty. Restore it, or start it with `router keys add`")
    with validated(_KeysFile, partial(_place_of_mistake, path, document)):
        return _KeysFile.model_validate(document).keys


def _place_of_mistake(path: Path, document: dict[str, Any], location: Location) -> str:
    """Return the file's path, with the name of the key that has the mistake. Its number is hard to find in a list."""
    match location:
        case ("keys", int(number), *_) if isinstance(document["keys"], list):
            if name := as_dict(document["keys"][number]).get("name"):
                return f"{path}, in the key {name!r}"
    return str(path)


@contextmanager
def editing_keys(path: Path) -> Iterator[list[HashedKey]]:
    """Yield a file's keys, and write the list back if the block raises nothing. Other editors wait meanwhile."""
    path = path.resolve()  # so that a symbolic link stays one
    # The lock is on the folder, since the file itself is replaced.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        try:
            keys = read_keys(path)
        except _EmptyFile:  # as after `touch`, to choose its owner and mode
            keys = []
        yield keys
        _write_keys(path, keys)
    finally:
        os.close(folder)


def _write_keys(path: Path, keys: Sequence[HashedKey]) -> None:
    entries = [{"name": key.name, "sha256": key.sha256, "created": key.created, **key.own_settings} for key in keys]
    text = HEADER + yaml.safe_dump({"version": 1, "keys": entries}, sort_keys=False, allow_unicode=True)
    set_access = _keep_access if path.exists() else _give_first_access
    try:
        replace_file(path, text.encode(), partial(set_access, path))
    except PermissionError:
        raise InputError(f"{path}: permission denied; run this as the owner of the file and its folder") from None
    except OSError as error:  # it names the draft, which the user has never seen
        raise OSError(error.errno, error.strerror, str(path)) from None


def _give_first_access(path: Path, draft: Path) -> None:
    """Let anyone who can enter the folder read a new file, and let the folder's owner edit it."""
    draft.chmod(NEW_FILE_MODE)
    folder = path.parent.stat()
    with suppress(OSError):  # only root may
        os.chown(draft, folder.st_uid, folder.st_gid)


def _keep_access(path: Path, draft: Path) -> None:
    """Give the draft the file's mode, access list and owner. Raises PermissionError if the router might lose access."""
    shutil.copystat(path, draft)
    old = path.stat()
    try:
        os.chown(draft, old.st_uid, old.st_gid)
    except PermissionError:
        if not old.st_mode & stat.S_IROTH:
            raise
