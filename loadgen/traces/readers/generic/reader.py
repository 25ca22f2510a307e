"""Sorts a file's records into requests, headers and other lines, and makes a row of each request."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

from loadgen.traces.columns import Columns, Layout, MappedRecord, flatten, normalize
from loadgen.traces.columns.redact import describe_fields, quote_safely
from loadgen.traces.readers.base import (
    FAILED,
    NOT_TEXT_GENERATION,
    ROW_FIELDS,
    CountsNotRead,
    NoRequestsFound,
    Reader,
    build_row,
)
from loadgen.traces.readers.generic import bodies, checks, sums, unused_columns
from loadgen.traces.readers.generic.duplicates import DuplicateMerger
from loadgen.traces.readers.generic.unused_counts import UnusedCounts
from loadgen.traces.readers.prompt_text import PromptHasher
from loadgen.traces.records import CHAT_TRACE_FORMAT, CHAT_TRACE_VERSION, BrokenLine, Fields, FileRecord, Location
from loadgen.traces.rows import Recording, RequestRow
from router.inputs import InputError

MAX_LINES_BEFORE_A_REQUEST = 2_000  # a server's log opens with the messages of its start
MIN_HITS_TO_DOUBT = 5  # so many cache hits must fit inside their `input_tokens` before we suspect that they are in it

_REQUIRED_FIELDS = frozenset({"timestamp", "input_length", "output_length"})
_LENGTH_FIELDS = frozenset({"input_length", "output_length", "hash_ids"})
_SIGNS_OF_A_REQUEST = _LENGTH_FIELDS | {"prompt"}
_SIGNS_OF_A_HEADER = frozenset({"block_size", "time_unit", "hash_id_scope"})
# The usual time unit of BurstGPT's, Vidur's and AIPerf's files, by keys that only they have.
_TIME_UNIT_BY_KEY = {
    **dict.fromkeys(("requesttokens", "numprefilltokens"), "s"),
    **dict.fromkeys(("delay", "delayms", "textinput", "payloadmessages", "payloadprompt"), "ms"),
}


class GenericReader(Reader):
    """Reads a record for each request. A format that only has to reshape its records overrides `requests_in`."""

    format_name = "rows of requests"
    # Whether the format says which fields a request has. If not, each token count in a record must be accounted for.
    has_fixed_fields: ClassVar[bool] = False

    def __init__(self, recording: Recording, columns: Columns) -> None:
        super().__init__(recording, columns)
        self._hasher = PromptHasher()
        self._duplicates = DuplicateMerger()
        self._nested_spans = sums.NestedSpans()
        self._first_requests: dict[Layout, MappedRecord] = {}  # for each layout that is known to hold requests
        self._row_layouts: set[Layout] = set()  # those of them whose values are a row as they stand

        # What the records so far have shown.
        self._has_text = False
        self._has_nested_fields = False
        self._has_local_ids = False
        self._is_chat_trace = False
        self._models: set[str] = set()  # in a capture, where each model had workers of its own
        self._hits_fit_in_input: list[bool] = []  # for each cache hit that was added to an `input_tokens`

    @staticmethod
    def recognises(fields: Fields) -> bool:
        return True

    def requests_in(self, fields: Fields) -> Iterable[Fields]:
        """Return the fields of each request that a record holds, under keys that `columns/names.py` knows."""
        return (fields,)

    def may_skip(self, line: BrokenLine) -> bool:
        """Allow a log to be read while it is being written, and to hold other output.

        A capture can be cut short too. In any other trace, a broken line means that more has been lost.
        """
        is_log = self._has_text or self._has_nested_fields or type(self) is not GenericReader
        if is_log:
            return line.is_cut_short or line.is_plain_text
        return line.is_cut_short and self._is_chat_trace

    def read(self, records: Iterator[FileRecord]) -> None:
        unused = UnusedCounts(self.columns)
        try:
            self._read_records(records, unused)
        except NoRequestsFound as problem:
            self._refuse_unused_counts(unused, problem.is_single_record)
            raise
        self._refuse_unused_counts(unused, is_single_record=False)

    def _read_records(self, records: Iterator[FileRecord], unused: UnusedCounts) -> None:
        requests_before = self._requests_seen()
        first_other_line = None
        other_lines = 0
        for record in records:
            for fields in self.requests_in(record.fields):
                mapped = self._map(fields, record.location)
                if not self.has_fixed_fields:
                    unused.search(mapped)
                if self._try_request(mapped) or self._try_failure(mapped) or self._try_header(mapped):
                    continue
                first_other_line = first_other_line or mapped
                other_lines += 1
                if other_lines == MAX_LINES_BEFORE_A_REQUEST and self._requests_seen() == requests_before:
                    raise checks.no_requests_found(first_other_line)
        if first_other_line and self._requests_seen() == requests_before:
            raise checks.no_requests_found(first_other_line, is_single_record=other_lines == 1)
        self.recording.left_out["line(s) with no request"] += other_lines

    def _refuse_unused_counts(self, unused: UnusedCounts, is_single_record: bool) -> None:
        record = unused.first_record
        # If `--column` names something that the file lacks, that is the mistake to report.
        if record is None or self.columns.not_found:
            return
        has_time = "timestamp" in record.layout.keys or "delay" in record.layout.keys
        problem, *advice = unused.explanation([] if has_time else ["--column timestamp=FIELD"])
        lines = [f"{record.location}: {problem}", *advice, describe_fields(record.fields)]
        raise CountsNotRead(InputError("\n  ".join(lines)), is_single_record)

    def finish(self) -> None:
        recording = self.recording
        answered = self._duplicates.without_failed(recording.rows)
        recording.left_out[FAILED] += len(recording.rows) - len(answered)
        recording.rows = answered
        if len(self._hits_fit_in_input) >= MIN_HITS_TO_DOUBT and all(self._hits_fit_in_input):
            recording.note_guess(
                "prompt lengths",
                "Cache reads are added to the input tokens, as Anthropic counts them. If the log's input has them "
                "already, rename that column to prompt_tokens.",
            )
        if len(self._models) > 1:
            recording.guesses.append(f"model (its {len(self._models)} are taken for one)")
        if self._has_text:  # a client may name its session with words of the prompt
            for row in recording.rows:
                row.session_id = bodies.anonymize(row.session_id)
                row.parent_session_id = bodies.anonymize(row.parent_session_id)
                row.sub_agent_id = bodies.anonymize(row.sub_agent_id)
        if not self.has_fixed_fields:
            self._nested_spans.check()
            sums.note_running_totals(recording.rows, recording)
            recording.notes += unused_columns.notes(self._first_requests.values(), self.columns)

    def _requests_seen(self) -> int:
        return len(self.recording.rows) + self.recording.left_out.total()

    def _map(self, fields: Fields, location: Location) -> MappedRecord:
        """Match a record's fields, nested ones included, to our names."""
        layout = self.columns.layout(fields)
        if layout.container_keys:
            self._has_nested_fields = True
            fields = flatten(fields, self.columns)
            layout = self.columns.layout(fields)
        if self._is_chat_trace and "model" in fields:
            self._models.add(str(fields["model"]))
        return layout.read(fields, location)

    def _try_request(self, record: MappedRecord) -> bool:
        """Take in the record if it is a request, and return whether it was."""
        layout = record.layout
        if layout in self._row_layouts and len(record.values) == len(layout.keys):
            self.recording.rows.append(RequestRow(record.location, **record.values))  # the fast path for traces
            return True
        checks.refuse_message_line(record, self.columns)
        if layout not in self._first_requests:
            if not self._looks_like_request(record):
                return False
            self._accept_layout(record)
        self._add_request(record)
        return True

    def _try_failure(self, record: MappedRecord) -> bool:
        """Take in the record if it reports that an earlier request failed, and return whether it did."""
        return bodies.has_failed(record.values) and self._duplicates.mark_failed(record)

    def _try_header(self, record: MappedRecord) -> bool:
        """Take in the record if it is a header, and return whether it was."""
        if record.fields.get("format") == CHAT_TRACE_FORMAT:
            self._read_chat_trace_header(record)
        elif _SIGNS_OF_A_HEADER.isdisjoint(record.values) or not _SIGNS_OF_A_REQUEST.isdisjoint(record.values):
            return False
        self._read_stated_units(record)
        return True

    def _looks_like_request(self, record: MappedRecord) -> bool:
        keys = record.layout.keys
        if _SIGNS_OF_A_REQUEST.isdisjoint(keys):
            return False
        if not checks.missing_lengths(record.layout):
            return True
        if "prompt" in keys and ("input_length" in keys or checks.is_request_body(record, self.columns)):
            return True
        # Among other requests, a record that lacks a length is a broken request and not some other line.
        return bool(self.recording.rows) and not _LENGTH_FIELDS.isdisjoint(keys)

    def _accept_layout(self, record: MappedRecord) -> None:
        """Check the first request that has this layout, and take in what the keys say about the time unit."""
        layout = record.layout
        if not self.recording.rows:
            checks.refuse_missing_times(record)
        checks.refuse_duration_as_timestamp(record, self.columns)
        if layout.time_unit:
            self.recording.state_time_unit(layout.time_unit, record.location)
        for key in layout.keys.values():
            if unit := _TIME_UNIT_BY_KEY.get(normalize(key)):
                self.recording.default_time_unit = unit
        self._first_requests[layout] = record
        if _REQUIRED_FIELDS <= layout.keys.keys() <= ROW_FIELDS and not self._has_local_ids:
            self._row_layouts.add(layout)

    def _add_request(self, record: MappedRecord) -> None:
        """Make a row of a request, or count it as left out."""
        left_out = self.recording.left_out
        if bodies.has_failed(record.values):
            # If an earlier line has the request's body, `finish` counts that line's row.
            left_out[FAILED] += 0 if self._duplicates.mark_failed(record) else 1
            return
        if bodies.is_embedding(record.values):
            left_out[NOT_TEXT_GENERATION] += 1
            return
        sums.refuse_summary_row(record)
        self._nested_spans.add(record)

        bodies.fill_in_values(record, self._hasher)
        if "pieces" in record.values:
            self._has_text = True
        row = build_row(record)
        timestamp_key = record.layout.keys.get("timestamp")
        if timestamp_key and row.timestamp is None and row.delay is None:
            raise record.location.field_error(timestamp_key, "it is missing or empty")
        self._read_stated_units(record)
        if record.layout.input_excludes_cache and row.cached_tokens:
            logged_input_tokens = row.input_length - row.cached_tokens
            self._hits_fit_in_input.append(row.cached_tokens <= logged_input_tokens)
        if self._has_local_ids:
            row.id_scope = row.parent_session_id or row.session_id

        if self._duplicates.merge(row, record):
            left_out["repeated line(s)"] += 1
        else:
            self.recording.rows.append(row)

    def _read_chat_trace_header(self, record: MappedRecord) -> None:
        header = record.fields
        version = header.get("version", CHAT_TRACE_VERSION)
        if version not in (CHAT_TRACE_VERSION, str(CHAT_TRACE_VERSION)):
            raise InputError(
                f"{record.location}: the trace has version {quote_safely(version)}, "
                f"and this loadgen reads {CHAT_TRACE_VERSION}; upgrade it"
            )
        self._is_chat_trace = True
        self.recording.has_whole_prompts = True
        if header.get("inferred_sessions") is True:
            self.recording.sessions_inferred = True
        if isinstance(header.get("guessed"), list):
            self.recording.guesses += map(str, header["guessed"])

    def _read_stated_units(self, record: MappedRecord) -> None:
        """Take in the block size, the time unit and the scope of ids, which a header or any request may state."""
        values = record.values
        if "block_size" in values:
            self.recording.state_block_size(values["block_size"], record.location)
        if "time_unit" in values:
            self.recording.state_time_unit(values["time_unit"], record.location)
        if "hash_id_scope" in values:
            self._has_local_ids = values["hash_id_scope"] == "local"
