"""Reads a trace's time column. A spelling or a unit is settled by the whole column, never row by row."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from statistics import median

import numpy as np
from numpy.typing import NDArray

from loadgen.traces.rows import Row
from router.inputs import InputError

UNIT_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86_400.0}
NUMBER = re.compile(r"[-+]?\d[\d.,\s]*([eE][-+]?\d+)?")
GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
DATE_AND_TIME = re.compile(r"(?i)(.+?)[\sT,]+(\d\d?)(:\d\d[\d:.,]*)\s*([AP]M)?\s*(Z|UTC|GMT|[-+][\d:]+)?")
DATE_SPELLINGS = ["%Y %m %d"] + [
    f"{day} {year}" for day in ("%d %m", "%m %d", "%d %b", "%b %d", "%d %B", "%B %d") for year in ("%Y", "%y")
]


def read_times(rows: list[Row], given: str | None, stated: str | None) -> tuple[NDArray[np.float64], str, str]:
    """Each row's seconds from the earliest, the unit, and how that is known."""
    first = rows[0].timestamp
    if isinstance(first, str) and not NUMBER.fullmatch(first):
        times, unit, reason = _dates(rows), "date", "dates and times"
    else:
        times = _numbers(rows)
        unit, reason = (given, "as given") if given else _work_out_unit(times, rows, stated)
    return np.round((times - times.min()) * UNIT_S.get(unit, 1.0), 6), unit, reason


def _numbers(rows: list[Row]) -> NDArray[np.float64]:
    commas = [row for row in rows if isinstance(row.timestamp, str) and "," in row.timestamp]
    decimal_comma = any(not GROUPED.fullmatch(str(row.timestamp)) for row in commas)
    if commas and not decimal_comma and all(re.fullmatch(r"\d+,\d+", str(row.timestamp)) for row in commas):
        problem = f"the comma in {commas[0].timestamp!r} may mark decimals or thousands; use a point, or no separator"
        raise commas[0].error("timestamp", problem)
    times = np.full(len(rows), np.nan)
    for index, row in enumerate(rows):
        if isinstance(value := row.timestamp, str):
            text = value.replace(".", "").replace(",", ".") if decimal_comma and "," in value else value
            with suppress(ValueError):
                times[index] = float(re.sub(r"[,\s]", "", text))
        else:
            times[index] = value
    for index in np.flatnonzero(~np.isfinite(times))[:1]:
        raise rows[index].error("timestamp", f"expected a number like the others, not {rows[index].timestamp!r:.60}")
    return times


def _work_out_unit(times: NDArray[np.float64], rows: list[Row], stated: str | None) -> tuple[str, str]:
    least, span = times.min(), np.ptp(times)
    for unit in ("s", "ms", "us", "ns"):
        if 9e8 < np.median(times) * UNIT_S[unit] < 5e9:  # the years 1998 to 2128
            if least < np.median(times) / 2:
                raise rows[times.argmin()].error(
                    "timestamp", "not an epoch time like the others; mend it, or give --time-unit"
                )
            if stated not in (None, unit):
                raise rows[0].error("timestamp", f"epoch {unit}, but the trace says {stated}; give --time-unit")
            return unit, "epoch times"
    if stated:
        return stated, "stated in the trace"
    whole = bool((times == np.round(times)).all())
    if 36_526 < least < 73_051 and span < 100 and not whole:  # the years 2000 to 2099
        raise InputError(
            f"{rows[0].place} {rows[0].number}: the times may be spreadsheet dates; give --time-unit days or s"
        )
    if not whole:
        return "s", "assumed, as the times have fractions"
    if pauses := _pauses(times, rows):
        # A usual pause is seconds long: neither under a second nor over a quarter of an hour.
        return ("ms" if median(pauses) >= 1_000 else "s"), "assumed from the pauses between turns"
    if rows[0].hash_ids is not None and rows[0].chat_id is None and span >= 2 * len(rows):
        return "ms", "assumed, as in Mooncake's traces"
    return "s", "assumed"


def _pauses(times: NDArray[np.float64], rows: list[Row]) -> list[float]:
    pauses = []
    last: dict[str | None, float] = {}
    for row, time in zip(rows[:10_000], times.tolist(), strict=False):
        if (before := row.session_id or row.parent_chat_id) is not None and before in last:
            pauses.append(abs(time - last[before]))
        last[row.session_id or row.chat_id] = time
    return pauses


def _dates(rows: list[Row]) -> NDArray[np.float64]:
    readings = []
    furthest = 0
    for spelling in (None, *DATE_SPELLINGS):
        moments: list[datetime] = []
        with suppress(ValueError):
            moments.extend(_moment(str(row.timestamp), spelling) for row in rows)
            origin = moments[0]
            readings.append(np.array([(moment - origin).total_seconds() for moment in moments]))
            if spelling is None:
                break
        furthest = max(furthest, len(moments))
    if not readings:
        row = rows[furthest]
        raise row.error(
            "timestamp", f"expected a number, or a time such as 2025-01-31 18:17:03.5, not {row.timestamp!r:.60}"
        )
    # Only the gaps matter, so 01/02 needs no decision unless the trace goes on to another day.
    for other in readings[1:]:
        for index in np.flatnonzero(other != readings[0])[:1]:
            row = rows[index]
            raise row.error("timestamp", f"{row.timestamp!r} may have the day or the month first; write YYYY-MM-DD")
    return readings[0]


def _moment(text: str, spelling: str | None) -> datetime:
    """A time with no zone is taken as UTC."""
    if spelling is None:
        moment = datetime.fromisoformat(text)
    elif match := DATE_AND_TIME.fullmatch(text):
        day, hour, rest, half, zone = match.groups("")
        zone = zone if zone[:1] in "+-" else ""
        moment = datetime.fromisoformat(
            f"{_iso_date(day, spelling)}T{int(hour) % 12 if half else int(hour):02}{rest}{zone}"
        )
        moment += timedelta(hours=12 * (half.upper() == "PM"))
    else:
        raise ValueError
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


@cache
def _iso_date(text: str, spelling: str) -> str:
    if "." in text and spelling.startswith("%m"):
        raise ValueError  # dates with points have the day first
    return datetime.strptime(re.sub(r"\W+", " ", text).strip(), spelling).date().isoformat()
