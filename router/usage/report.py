"""Adds sheets up into the rows that `/usage` and `router usage` give."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date
from typing import Literal, Self

import msgspec

from router.inputs import InputError
from router.usage.ledger import Ledger, SheetCopy, Totals

GPU_SECONDS_DIGITS = 3

_EXPECTED = {
    "since": "`since` must be a date such as 2027-01-31",
    "until": "`until` must be a date such as 2027-01-31",
    "by": "`by` must be key or day",
}
_UNKNOWN_PARAMETER = "the parameters are `since`, `until`, `name` and `by`"


class Query(msgspec.Struct, forbid_unknown_fields=True):
    """What to report. These are the parameters of `/usage`."""

    since: date = date.min
    until: date = date.max  # included
    name: str | None = None  # of the only key to report
    by: Literal["key", "day"] | None = None  # None gives a row for each day and key

    @classmethod
    def parse(cls, parameters: Mapping[str, str]) -> Self:
        """Return the query for these parameters. Raises InputError."""
        for parameter, value in parameters.items():
            try:
                msgspec.convert({parameter: value}, cls)
            except msgspec.ValidationError:
                raise InputError(_EXPECTED.get(parameter, _UNKNOWN_PARAMETER)) from None
        query = msgspec.convert(dict(parameters), cls)
        if query.since > query.until:
            raise InputError("`since` must not be after `until`")
        return query


class Row(Totals):
    """The totals of one day and key. `day` or `key` is None in a row that adds up all of them."""

    day: date | None = None
    key: str | None = None

    @classmethod
    def of(cls, day: date | None, key: str | None, parts: Iterable[Totals]) -> Self:
        row = cls(day=day, key=key)
        for part in parts:
            row.add(part)
        row.gpu_seconds = round(row.gpu_seconds, GPU_SECONDS_DIGITS)
        return row


class Report(msgspec.Struct):
    rows: list[Row]
    total: Row
    warnings: list[str]


async def make_report(ledger: Ledger, query: Query, warnings: list[str]) -> Report:
    """Return the ledger's totals, sorted by day and then by key.

    It works on one day at a time, and lets other tasks run in between, so that years of sheets stall no stream.
    """
    copies_by_day: defaultdict[date, list[SheetCopy]] = defaultdict(list)
    for copy in ledger.copies().values():
        if query.since <= copy.day <= query.until:
            copies_by_day[copy.day].append(copy)

    rows = []
    of_each_key: defaultdict[str, Totals] = defaultdict(Totals)
    for day in sorted(copies_by_day):
        of_this_day = _totals_by_key(copies_by_day[day], query.name)
        for key, totals in sorted(of_this_day.items()):
            of_each_key[key].add(totals)
            if query.by is None:
                rows.append(Row.of(day, key, [totals]))
        if query.by == "day" and of_this_day:
            rows.append(Row.of(day, None, of_this_day.values()))
        await asyncio.sleep(0)

    if query.name and not of_each_key:
        warnings = [*warnings, f"No key named {query.name!r} has any usage in these days."]
    if query.by == "key":
        rows = [Row.of(None, key, [totals]) for key, totals in sorted(of_each_key.items())]
    return Report(rows, Row.of(None, None, of_each_key.values()), warnings)


def _totals_by_key(copies: Iterable[SheetCopy], only_key: str | None) -> dict[str, Totals]:
    totals_by_key: defaultdict[str, Totals] = defaultdict(Totals)
    for copy in copies:
        for key, totals in copy.decode().keys.items():
            if only_key in (None, key):
                totals_by_key[key].add(totals)
    return totals_by_key
