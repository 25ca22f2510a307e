"""Gets a report for `router usage`, from a running router or from its folder."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

import msgspec

from router.engines import TransportError
from router.inputs import InputError, suggest_file
from router.remote import client_with_key, router_url
from router.usage.ledger import Ledger
from router.usage.report import Query, Report, make_report
from router.usage.route import USAGE_PATH
from router.usage.stores import NAME_PATTERN, Folder, pull

TIMEOUT_S = 60
_FOLDER_HINT = "or read its usage folder with --dir. The router's log names that folder when it starts"


async def ask_router(url: str, key: str | None, parameters: Mapping[str, str]) -> Report:
    """Return the report of the router at `url`. Raises InputError, with what to change, if that fails."""
    Query.parse(parameters)
    url = router_url(url, USAGE_PATH)
    try:
        async with asyncio.timeout(TIMEOUT_S), client_with_key(key) as client:
            status, body = await client.call(f"{url}{USAGE_PATH}?{urlencode(parameters)}")
    except TransportError as error:
        cause = str(error) or "timed out"
        raise InputError(f"no router answers at {url} ({cause}). Give --url, {_FOLDER_HINT}") from None
    if status == 401:
        problem = "does not know that key" if key else "needs a key"
        raise InputError(f"{url} {problem}. Give its metrics_key, admin_key or an API key with --key, {_FOLDER_HINT}")
    if status == 403:
        raise InputError("another key's usage needs the router's metrics_key or admin_key, given with --key")
    if status == 200:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(body, type=Report)
    raise InputError(f"{url} gave no usage (status {status}); --url must be the address of a router of this release")


async def read_folders(folders: Sequence[Path], parameters: Mapping[str, str]) -> Report:
    """Return the totals of these folders. A sheet that several of them hold counts once."""
    query = Query.parse(parameters)
    ledger = Ledger()
    warnings = []
    for path in folders:
        _check_is_usage_folder(path)
        unreadable = await _read_folder(Folder(path), ledger)
        warnings += [f"{path / name} is left out: {problem}." for name, problem in sorted(unreadable.items())]
    return await make_report(ledger, query, warnings)


def _check_is_usage_folder(path: Path) -> None:
    """Raise InputError for a wrong folder, whose totals would be zero. An empty one may be an idle router's."""
    if not path.is_dir():
        raise InputError(f"{path} is not a folder{suggest_file(path)}")
    is_empty = not any(path.iterdir())
    if is_empty or any(path.glob(NAME_PATTERN)):
        return
    inner = sorted({sheet.parent for sheet in path.glob(f"*/{NAME_PATTERN}")})
    hint = f"did you mean {inner[0]}?" if inner else "the router's log names its usage folder when it starts"
    raise InputError(f"{path} has no usage files; {hint}")


async def _read_folder(folder: Folder, ledger: Ledger) -> dict[str, str]:
    """Merge every sheet of a folder. A running router may replace one meanwhile, so look again until none is new."""
    tried: set[str] = set()
    unreadable: dict[str, str] = {}
    while names := await folder.names() - tried:
        unreadable |= await pull(folder, ledger, names)
        tried |= names
    return unreadable
