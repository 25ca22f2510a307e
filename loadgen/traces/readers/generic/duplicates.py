"""Merges the lines of a log that are about one request.

A request can be logged as it arrives, as it streams and as it ends, and two exports can overlap. The line for its
arrival has the body but no usage, so its row is one whose `input_estimated` is set.
"""

import re

from loadgen.traces.columns import MappedRecord, key_leaf
from loadgen.traces.rows import RequestRow

_REPLY_ID_PREFIXES = ("chatcmpl", "cmpl-", "msg_", "resp_")
_DIGIT = re.compile(r"\d")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


class DuplicateMerger:
    """Remembers rows by their request id, so that later lines with that id can complete or withdraw them."""

    def __init__(self) -> None:
        self._rows: dict[str, RequestRow] = {}
        self._failed: list[RequestRow] = []
        self._seen: set[tuple[object, ...]] = set()

    def merge(self, row: RequestRow, record: MappedRecord) -> bool:
        """Merge a row into an earlier row of the same request. Return False if there is none."""
        request_id = str(record.values.get("request_id"))
        if not _DIGIT.search(request_id):  # there is no id, or only a placeholder
            return False
        earlier = self._rows.get(request_id)

        # An id that other requests may have too only joins a body to the usage that follows it.
        if not _is_unique(record):
            if self._is_copy(row, request_id):
                return True
            if row.input_estimated:
                self._rows[request_id] = row
                return False
            if earlier is None or not earlier.input_estimated or row.pieces:
                return False

        if earlier is None or not _agree(earlier, row):
            self._rows[request_id] = row
            return False
        _complete(earlier, row)
        return True

    def _is_copy(self, row: RequestRow, request_id: str) -> bool:
        """Return whether a row came before with the same UUID, time and counts. Gemini CLI repeats its lines."""
        if row.timestamp is None or row.input_estimated or not _UUID.fullmatch(request_id):
            return False
        identity = (request_id, row.timestamp, row.input_length, row.output_length)
        is_copy = identity in self._seen
        self._seen.add(identity)
        return is_copy

    def mark_failed(self, record: MappedRecord) -> bool:
        """Mark the row with the body of the request that this record reports as failed. Return False if none has."""
        row = self._rows.get(str(record.values.get("request_id")))
        if row is None or not row.input_estimated:
            return False
        self._failed.append(row)
        return True

    def without_failed(self, rows: list[RequestRow]) -> list[RequestRow]:
        """Return the rows that did not fail. A failed request that got its usage after all was retried, and stays."""
        failed = {id(row) for row in self._failed if row.input_estimated}
        if not failed:
            return rows
        return [row for row in rows if id(row) not in failed]


def _is_unique(record: MappedRecord) -> bool:
    """Return whether the record's request id can be trusted to be unique. A counter or a plain `id` cannot."""
    request_id = record.values["request_id"]
    if not isinstance(request_id, str) or request_id.isdigit():
        return False
    return key_leaf(record.layout.keys["request_id"]) != "id" or request_id.startswith(_REPLY_ID_PREFIXES)


def _agree(earlier: RequestRow, later: RequestRow) -> bool:
    """Return whether the lengths and the sessions of two rows allow them to be one request."""
    only_one_is_estimated = earlier.input_estimated != later.input_estimated
    lengths_agree = only_one_is_estimated or earlier.input_length == later.input_length
    sessions_agree = not earlier.session_id or later.session_id in (None, earlier.session_id)
    return lengths_agree and sessions_agree


def _complete(earlier: RequestRow, later: RequestRow) -> None:
    """Give the earlier row what it lacked or had only estimated."""
    if not later.input_estimated:
        earlier.input_length = later.input_length
        earlier.input_estimated = False
    if not later.output_estimated:
        counted_so_far = 0 if earlier.output_estimated else earlier.output_length
        earlier.output_length = max(later.output_length, counted_so_far)
        earlier.output_estimated = False
    if earlier.pieces is None:
        earlier.pieces = later.pieces
    if earlier.cached_tokens is None:
        earlier.cached_tokens = later.cached_tokens
    if earlier.session_id is None:
        earlier.session_id = later.session_id
