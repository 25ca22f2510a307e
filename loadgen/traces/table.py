"""A table with a header. Lines above the header are a title."""

import csv
import re
from collections.abc import Iterator
from io import BytesIO, TextIOWrapper
from itertools import islice

from loadgen.traces.columns import Columns, Fields, plain
from loadgen.traces.fields import FIELDS
from router.inputs import InputError

SEPARATORS = ",;\t|"
TITLE_LINES = 50
# A spreadsheet's sums, or the rule and the count that psql prints.
NOT_A_REQUEST = re.compile(r"(?i)total:?\s*$|-{3}[-+]*$|\(\d+ rows?\)$")
TIME_OF_DAY = re.compile(r"\d\d?:\d\d.*")
COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A|#+$)")  # and not a spreadsheet's error

csv.field_size_limit(2**31 - 1)  # a cell can hold a whole prompt


def has_header(data: bytes, columns: Columns) -> bool:
    return _find_header(data, columns)[0] > 1


def records(name: str, data: bytes, columns: Columns) -> Iterator[tuple[Fields, str, int]]:
    place = f"{name}, line"
    known, top, separator = _find_header(data, columns)
    reader = csv.reader(islice(_lines(data), top, None), delimiter=separator, skipinitialspace=True)
    try:
        header = next(reader, None) or [""]
        opens_with_text = header[0] in map(columns.layout(header).keys.get, ("prompt", "reply"))
        names = list(map(plain, header))
        day, hour = (names.index("date"), names.index("time")) if {"date", "time"} <= set(names) else (0, 0)
        if not known:
            yield dict.fromkeys(header), place, top + 1  # for the message that lists them
        for cells in reader:
            number = top + reader.line_num
            if cells == header or not any(map(str.strip, cells)) or NOT_A_REQUEST.match(cells[0]):
                continue
            if COMMENT.match(cells[0]) and not (opens_with_text and len(cells) == len(header)):
                continue
            if known and "".join(cells[len(header) :]).strip():
                raise InputError(f"{place} {number}: more cells than the header; quote values that hold {separator!r}")
            cells += [""] * (len(header) - len(cells))
            if day != hour and TIME_OF_DAY.fullmatch(cells[hour]) and ":" not in cells[day]:
                cells[hour] = f"{cells[day]} {cells[hour]}"
            yield dict(zip(header, cells, strict=False)), place, number
    except csv.Error as error:
        raise InputError(f"{place} {top + reader.line_num}: not valid CSV ({error})") from None


def _lines(data: bytes) -> TextIOWrapper:
    return TextIOWrapper(BytesIO(data), "utf-8", errors="replace", newline="")


def _find_header(data: bytes, columns: Columns) -> tuple[int, int, str]:
    """How many of its columns we know, its line and its separator. With none known, the first line of several cells."""
    candidates = []
    for top, line in enumerate(islice(_lines(data), TITLE_LINES)):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator))
            names = [cell for cell in cells if len(cell) < 100]
            filled = sum(map(bool, map(str.strip, cells)))
            known = len(FIELDS.keys() & columns.layout(names).keys) if filled > 1 else 0
            candidates.append((known, min(filled, 3), -top, filled, separator))
    known, _, top, _, separator = max(candidates)
    return known, -top, separator
