"""Notices rows whose token counts add up those of other requests, and so would be counted twice."""

from collections.abc import Sequence

from loadgen.traces.columns import MappedRecord, key_leaf
from loadgen.traces.columns.values import looks_like_number
from loadgen.traces.records import Location
from loadgen.traces.rows import Recording, RequestRow
from router.inputs import InputError

_PARENT_KEYS = ("parentspanid", "parentobservationid", "parentid")
MIN_RISES = 10  # both counts would hardly rise so many times in a row by chance


def refuse_summary_row(record: MappedRecord) -> None:
    """Refuse a row that adds up several requests, as those of a daily usage report do, or an agent's `result`."""
    key = record.layout.keys.get("request_count")
    if record.fields.get("type") == "result" and "num_turns" in record.fields:
        key = "num_turns"
    if key and looks_like_number(record.fields[key]) and str(record.fields[key]) not in ("0", "1"):
        raise record.location.field_error(key, "the row sums several requests; export a row for each")


class NestedSpans:
    """Refuses a table of spans in which both a span and its parent have token counts."""

    def __init__(self) -> None:
        self._locations: dict[str, Location] = {}  # by a span's id
        self._parents: set[str] = set()

    def add(self, record: MappedRecord) -> None:
        """Take in a request, which need not be a span."""
        if "span_id" in record.values:
            self._locations[str(record.values["span_id"])] = record.location
            self._parents.update(str(value) for key, value in record.fields.items() if key_leaf(key) in _PARENT_KEYS)

    def check(self) -> None:
        for span_id, location in self._locations.items():
            if span_id in self._parents:
                raise InputError(
                    f"{location}: this span and one below it both have token counts, so a request would count twice. "
                    "Export only the spans of the model's calls"
                )


def note_running_totals(rows: Sequence[RequestRow], recording: Recording) -> None:
    """Tell the user if both counts rise from each of a session's rows to the next, as running totals do."""
    previous_rows: dict[str | None, RequestRow] = {}
    rises = 0
    for row in rows:
        if previous := previous_rows.get(row.session_id):
            if row.input_length <= previous.input_length or row.output_length <= previous.output_length:
                return
            rises += 1
        previous_rows[row.session_id] = row
    if rises >= MIN_RISES:
        recording.note_guess(
            "token counts",
            "Both token counts rise from each row to the next. If they are running totals, the trace is read wrongly: "
            "export each request's own counts.",
        )
