"""Reads LangSmith's runs. A chain's run has the sum of the tokens below it, and `session_id` is the project."""

from collections.abc import Iterator

from loadgen.traces.columns import as_object, normalize, normalized_keys
from loadgen.traces.readers.span_trees import Span, SpanTreeReader
from loadgen.traces.records import Fields, FileRecord

THREAD_KEYS = ("thread_id", "session_id", "conversation_id")  # in a run's metadata


class LangSmithReader(SpanTreeReader):
    """Makes a request of each run of a model."""

    format_name = "LangSmith's runs"

    @staticmethod
    def recognises(fields: Fields) -> bool:
        return normalized_keys(fields) >= {"runtype", "traceid", "starttime"}

    def spans_in(self, record: FileRecord) -> Iterator[Span]:
        run = {normalize(key): value for key, value in record.fields.items()}
        metadata = as_object(as_object(run.get("extra")).get("metadata"))
        request = {"timestamp": run.get("starttime"), "end_time": run.get("endtime"), "error": run.get("error")}
        if run.get("prompttokens") not in (None, "", 0, "0"):
            request["input_length"] = run["prompttokens"]
            request["output_length"] = run.get("completiontokens")
            request["cached_tokens"] = as_object(run.get("prompttokendetails")).get("cache_read")
        is_model_call = str(run.get("runtype")).strip().lower() == "llm"
        yield Span(
            trace_id=run.get("traceid"),
            span_id=run.get("id"),
            parent_id=run.get("parentrunid"),
            session=next(filter(None, map(metadata.get, THREAD_KEYS)), None),
            request=request if is_model_call or "input_length" in request else None,
            is_sum=not is_model_call,
        )
