"""What the readers of tracing systems share. Those log a tree of spans, of which some are requests to a model."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from loadgen.traces.columns import Columns
from loadgen.traces.readers.base import FAILED, Reader, build_row, forget_lone_sessions
from loadgen.traces.readers.generic import bodies
from loadgen.traces.readers.prompt_text import PromptHasher
from loadgen.traces.records import Fields, FileRecord, Location
from loadgen.traces.rows import Recording, RequestRow, ancestors


class Span(NamedTuple):
    """One span of a trace, in the sense of tracing."""

    trace_id: object
    span_id: object
    parent_id: object
    session: object
    request: Fields | None = None  # under keys that `columns/names.py` knows; None if the span is not a model's call
    response_id: object = None  # the server's id for the reply
    is_sum: bool = False  # it says that it is an agent or a chain, whose tokens are those of the calls below it


class SpanTreeReader(Reader):
    """Counts each request once, however many spans around it repeat its tokens or add them up."""

    def __init__(self, recording: Recording, columns: Columns) -> None:
        super().__init__(recording, columns)
        self._hasher = PromptHasher()
        # These are by the span's key, which is TRACE/SPAN.
        self._parents: dict[str, str] = {}
        self._rows: dict[str, RequestRow] = {}
        self._sums: set[str] = set()
        self._response_ids: dict[str, str] = {}
        self._sessions: dict[str, str] = {}  # also by the trace's id alone

    @abstractmethod
    def spans_in(self, record: FileRecord) -> Iterator[Span]:
        """Yield each span that a record holds."""

    def read(self, records: Iterator[FileRecord]) -> None:
        for record in records:
            for span in self.spans_in(record):
                key = f"{span.trace_id}/{span.span_id or len(self._rows)}"
                if span.parent_id:
                    self._parents[key] = f"{span.trace_id}/{span.parent_id}"
                if span.session:
                    self._sessions[key] = str(span.session)
                    self._sessions.setdefault(str(span.trace_id), str(span.session))
                if span.is_sum:
                    self._sums.add(key)
                if span.response_id:
                    self._response_ids[key] = str(span.response_id)
                if span.request is not None:
                    self._add_request(key, span.request, record.location)

    def finish(self) -> None:
        lineages = {key: ancestors(key, self._parents) for key in self._rows}
        longest_below: dict[str, int] = {}
        for key, row in self._rows.items():
            for ancestor in lineages[key]:
                longest_below[ancestor] = max(row.input_length, longest_below.get(ancestor, 0))
        # A span with no more tokens than one below it is the same request, as a client or a gateway saw it.
        requests = {
            key
            for key, row in self._rows.items()
            if key not in self._sums and row.input_length <= longest_below.get(key, row.input_length)
        }
        left_out = self.recording.left_out
        replies = set()  # an SDK and a library that wraps it can each make a span, side by side, for one reply
        for key, row in self._rows.items():
            reply = (self._response_ids.get(key, key), row.input_length, row.output_length)
            is_outermost = key in requests and requests.isdisjoint(lineages[key])
            if is_outermost and reply not in replies:
                replies.add(reply)
                row.session_id = bodies.anonymize(self._session_of(key, lineages[key]))
                self.recording.rows.append(row)
            elif is_outermost or key in longest_below or not requests.isdisjoint(lineages[key]):
                left_out["span(s) whose tokens other spans have too"] += 1
            else:
                left_out["span(s) with only the sum of an agent's tokens"] += 1
        if not self._sessions:
            forget_lone_sessions(self.recording.rows)
        self.recording.has_whole_prompts = True

    def _add_request(self, key: str, request: Fields, location: Location) -> None:
        record = self.columns.read(request, location)
        if bodies.has_failed(record.values):
            self.recording.left_out[FAILED] += 1
            return
        bodies.fill_in_values(record, self._hasher)
        if "input_length" in record.values and "output_length" in record.values:
            self._rows[key] = build_row(record)
        else:
            self.recording.left_out["request(s) with no token counts"] += 1

    def _session_of(self, key: str, lineage: list[str]) -> str:
        """Return the session of the nearest span that names one, or else the trace's id."""
        trace_id = key.partition("/")[0]
        return next((self._sessions[span] for span in (key, *lineage, trace_id) if span in self._sessions), trace_id)
