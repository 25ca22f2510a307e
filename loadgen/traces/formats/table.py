"""A table with a header, such as Azure's CSV. Lines above the header are a title."""

import csv
import re

from loadgen.traces.rows import Recording, match_keys, missing_fields, read_row
from router.inputs import InputError

SEPARATORS = ",;\t|"
TITLE_LINES = 50
NOT_A_REQUEST = re.compile(r"(?i)#|total:?\s*$")  # a comment, or a spreadsheet's sums


def recognises(head: bytes) -> bool:
    return True  # the last resort, so its error speaks for every format


def read(name: str, data: bytes, recording: Recording) -> None:
    lines = data.decode(errors="replace").splitlines(keepends=True)
    place = f"{name}, line"
    top = 0
    reader = csv.reader(())
    try:
        top, separator = _find_header(name, lines)
        reader = csv.reader(lines[top:], delimiter=separator, skipinitialspace=True)
        header = next(reader)
        for cells in reader:
            number = top + reader.line_num
            if cells == header or not "".join(cells).strip() or NOT_A_REQUEST.match(cells[0]):
                continue
            if "".join(cells[len(header) :]).strip():
                raise InputError(f"{place} {number}: more cells than the header; quote values that hold {separator!r}")
            recording.rows.append(read_row(dict(zip(header, cells, strict=False)), place, number))
    except csv.Error as error:
        raise InputError(f"{place} {top + reader.line_num}: not valid CSV ({error})") from None


def _find_header(name: str, lines: list[str]) -> tuple[int, str]:
    missing, top, separator = min(
        (
            (missing_fields(match_keys(tuple(next(csv.reader([line[:10_000]], delimiter=separator))))), top, separator)
            for top, line in enumerate(lines[:TITLE_LINES])
            for separator in SEPARATORS
        ),
        key=lambda candidate: len(candidate[0]),
    )
    if len(missing) == 1:
        raise InputError(f"{name}, line {top + 1}: the header has no {missing[0]} column")
    if missing:
        raise InputError(
            f"{name}: not a trace. Expected UTF-8 text: JSON lines, a Claude Code conversation, "
            "or CSV with the columns timestamp, input_length and output_length"
        )
    return top, separator
