"""One JSON object a request: chat traces, the router's captures and Mooncake. A JSON array of them reads too."""

import re
from typing import Any

import msgspec

from loadgen.traces.rows import Recording, json_error, read_row
from loadgen.traces.times import UNIT_S
from router.inputs import InputError

FORMAT = "prefill-router-trace"
VERSION = 1
HEADER = re.compile(rb'\{\s*"format"\s*:\s*"' + FORMAT.encode())


def recognises(head: bytes) -> bool:
    return bool(re.search(rb"(?m)^\s*(\[\s*)?\{", head))


def read(name: str, data: bytes, recording: Recording) -> None:
    if re.match(rb"\s*\[\s*\{", data):
        for number, item in enumerate(_decode(data, name), 1):
            _add(item, f"{name}, item", number, recording)
        return
    place = f"{name}, line"
    lines = [(number, line) for number, raw in enumerate(data.splitlines(), 1) if (line := raw.strip(b" \t,\0"))]
    # What is above the first line with a key in it is a title.
    first = next((index for index, (_, line) in enumerate(lines) if b'":' in line or line[:1] == b"{"), 0)
    captured = False
    for index in range(first, len(lines)):
        number, line = lines[index]
        try:
            item = msgspec.json.decode(line)
        except (ValueError, RecursionError):
            if line.startswith((b"#", b"//")):
                continue
            # A capture can stop in the middle of a row, and the next one can be joined on right there.
            joined = HEADER.search(line, 1)
            last = index + 1 == len(lines) or HEADER.match(lines[index + 1][1])
            if captured and (joined or (last and not line.endswith(b"}"))):
                recording.notes.append(f"Left out {place} {number}, where a capture was cut short.")
                if not joined:
                    continue
                line = line[joined.start() :]
            item = _decode(line, f"{place} {number}")
        captured |= _add(item, place, number, recording)


def _decode(data: bytes, where: str) -> Any:
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError) as error:
        raise json_error(data, error, where) from None


def _add(item: object, place: str, number: int, recording: Recording) -> bool:
    """Returns whether the item was a header."""
    if not isinstance(item, dict):
        raise InputError(f"{place} {number}: expected a JSON object, not {item!r:.60}")
    if item.get("format") == FORMAT:
        _read_header(item, f"{place} {number}", recording)
        return True
    if "request_id" in item and "dialect" in item:
        raise InputError(
            f"{place} {number}: this is the router's access log, which does not say what prompts share; "
            "record a trace with `router serve --capture FILE`"
        )
    recording.rows.append(read_row(item, place, number))
    return False


def _read_header(header: dict[str, Any], where: str, recording: Recording) -> None:
    if (version := header.get("version")) not in (VERSION, str(VERSION)):
        raise InputError(
            f"{where}: the trace has version {version!r:.20}, and this loadgen reads {VERSION}; upgrade it"
        )
    recording.state_block_size(header.get("block_size"), where)
    allowed = [recording.time_unit] if recording.time_unit else list(UNIT_S)
    if (unit := header.get("time_unit")) not in allowed:
        raise InputError(f"{where}, field time_unit: expected {' or '.join(allowed)}, not {unit!r:.60}")
    recording.time_unit = unit
    recording.inferred |= header.get("inferred_sessions") is True
