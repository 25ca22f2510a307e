"""Reads OpenTelemetry's spans with the attributes of its GenAI conventions, or of OpenInference.

They come as OTLP JSON, which the collector's file exporter writes, or with a record for each span, as the SDK's console
exporter and Phoenix write them.
"""

import re
from collections.abc import Iterator

from loadgen.traces.columns import Columns, as_object, as_objects, normalized_keys
from loadgen.traces.columns.counts import Counted, token_counts, what_is_counted
from loadgen.traces.readers.base import NOT_TEXT_GENERATION, iso_time
from loadgen.traces.readers.span_trees import Span, SpanTreeReader
from loadgen.traces.records import Fields, FileRecord
from loadgen.traces.rows import Recording

# The prefixes of the attributes with token counts. The last is on this router's own spans.
USAGE_PREFIXES = ("gen_ai.usage.", "llm.token_count.", "router.cached_tokens")
SESSION_ATTRIBUTES = ("gen_ai.conversation.id", "session.id", "router.session")
KIND_ATTRIBUTES = ("gen_ai.operation.name", "openinference.span.kind")
GENERATING_KINDS = ("chat", "text_completion", "generate_content", "llm")
SUMMING_KINDS = ("invoke_agent", "invoke_workflow", "agent", "chain")
ERROR_STATUSES = (2, "STATUS_CODE_ERROR", "ERROR")

_CAMEL_CASE_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WRAPPER = re.compile(r"^(attributes|context)\.")


class OpenTelemetryReader(SpanTreeReader):
    """Makes a request of each span that has a model's usage."""

    format_name = "OpenTelemetry's spans"

    def __init__(self, recording: Recording, columns: Columns) -> None:
        super().__init__(recording, columns)
        self._unusual_attributes: set[str] = set()

    @staticmethod
    def recognises(fields: Fields) -> bool:
        if _otlp_resources(fields):
            return True
        if "starttime" not in normalized_keys(fields):
            return False
        span = _dotted(fields)
        has_usage = any(_WRAPPER.sub("", key).startswith(USAGE_PREFIXES) for key in span)
        return "start_time" in span and ("context.span_id" in span or ("span_id" in span and has_usage))

    def spans_in(self, record: FileRecord) -> Iterator[Span]:
        is_otlp = bool(_otlp_resources(record.fields))
        for fields in _spans_of_otlp(record.fields) if is_otlp else [record.fields]:
            span = {_WRAPPER.sub("", key): value for key, value in _dotted(fields).items()}
            kind = str(_first(span, KIND_ATTRIBUTES) or span.get("span_kind")).lower()
            request = _request(span, self._usage(span))
            is_request = kind in GENERATING_KINDS or "input_length" in request
            if kind.startswith("embedding"):
                self.recording.left_out[NOT_TEXT_GENERATION] += 1
                is_request = False
            yield Span(
                trace_id=span.get("trace_id"),
                span_id=span.get("span_id"),
                parent_id=span.get("parent_id") or span.get("parent_span_id"),
                session=_first(span, SESSION_ATTRIBUTES),
                request=request if is_request else None,
                response_id=span.get("gen_ai.response.id"),
                is_sum=kind in SUMMING_KINDS,
            )

    def finish(self) -> None:
        super().finish()
        if self._unusual_attributes:
            example = min(self._unusual_attributes)
            note = f"Some token counts follow neither convention, and were told by their names, such as {example}."
            self.recording.note_guess("token counts", note)

    def _usage(self, span: Fields) -> dict[str, int]:
        """Return a span's token counts. If it has none under either convention, look at its other attributes' names."""
        if usage := token_counts({key: value for key, value in span.items() if key.startswith(USAGE_PREFIXES)}):
            return usage
        usage = token_counts({key: value for key, value in span.items() if "token" in key or "usage" in key})
        prompt_paths = [path for path in usage if what_is_counted(path) is Counted.INPUT]
        self._unusual_attributes.update(prompt_paths)
        return usage if prompt_paths else {}


def _otlp_resources(fields: Fields) -> list[Fields]:
    """Return the resources of an OTLP message. Tempo calls them batches."""
    resources = as_objects(fields.get("resourceSpans") or fields.get("batches"))
    return [resource for resource in resources if "scopeSpans" in resource]


def _spans_of_otlp(fields: Fields) -> Iterator[Fields]:
    """Yield the spans of an OTLP message, each as the SDK's console exporter would write it."""
    for resource in _otlp_resources(fields):
        for scope in as_objects(resource["scopeSpans"]):
            for span in as_objects(scope.get("spans")):
                # A value is an object with one key, which gives its type.
                pairs = [(pair.get("key"), as_object(pair.get("value"))) for pair in as_objects(span.get("attributes"))]
                yield {
                    "trace_id": span.get("traceId"),
                    "span_id": span.get("spanId"),
                    "parent_id": span.get("parentSpanId"),
                    "start_time": iso_time(span.get("startTimeUnixNano"), unit_s=1e-9),
                    "end_time": iso_time(span.get("endTimeUnixNano"), unit_s=1e-9),
                    "status_code": as_object(span.get("status")).get("code"),
                    "attributes": {str(key): value for key, typed in pairs for value in typed.values()},
                }


def _dotted(fields: Fields, prefix: str = "") -> Fields:
    """Return a span's fields with dotted keys. Some programs nest the attributes, and a table holds them as text."""
    dotted: Fields = {}
    for spelling, value in fields.items():
        key = _CAMEL_CASE_BREAK.sub("_", spelling.strip()).lower()
        inner = as_object(value) if key in ("attributes", "context") else value
        if isinstance(inner, dict):
            dotted |= _dotted(inner, f"{prefix}{key}.")
        elif value not in (None, ""):
            dotted[prefix + key] = value
    return dotted


def _first(span: Fields, keys: tuple[str, ...]) -> object:
    return next((span[key] for key in keys if key in span), None)


def _request(span: Fields, usage: dict[str, int]) -> Fields:
    request = {
        "timestamp": span.get("start_time"),
        "end_time": span.get("end_time"),
        "error": _first(span, ("status_code", "status.status_code")) in ERROR_STATUSES,
    }
    # Libraries spell the counts in many ways, and some write two. A breakdown is smaller than its whole.
    tokens: dict[Counted | None, int] = {}
    for path, count in usage.items():
        kind = what_is_counted(path)
        tokens[kind] = max(count, tokens.get(kind, 0))
    if Counted.INPUT not in tokens:
        return request

    # Both conventions count the cache in the input, but some libraries pass on Anthropic's counts as they are.
    prompt_tokens = tokens[Counted.INPUT]
    cache_tokens = tokens.get(Counted.CACHE_READ, 0) + tokens.get(Counted.CACHE_WRITE, 0)
    has_cache_beside_it = tokens.get(Counted.TOTAL) == prompt_tokens + cache_tokens + tokens.get(Counted.OUTPUT, 0)
    if cache_tokens > prompt_tokens or has_cache_beside_it:
        prompt_tokens += cache_tokens
    return request | {
        "input_length": prompt_tokens,
        "output_length": tokens.get(Counted.OUTPUT),
        "cached_tokens": tokens.get(Counted.CACHE_READ),
        "reasoning_tokens": tokens.get(Counted.REASONING),
        "total_tokens": tokens.get(Counted.TOTAL),
    }
