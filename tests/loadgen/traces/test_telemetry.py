"""Spans of OpenTelemetry, Langfuse and LangSmith, and the router's access log."""

import json

import msgspec
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import set_span_in_context

from router.telemetry.record import Outcome, RequestRecord
from tests.loadgen.traces.samples import hits, iso_time, lengths, lines, outline, table, totals

START_S = 1_767_571_200  # the midnight of `iso_time`
# When each request was sent, its prompt, and how much of that was cached. Each reply takes 4 s, and has 120 tokens.
TURNS = [(0, 9600, 0), (20, 11_200, 9600)]


def assert_is_the_session(trace):
    assert outline(trace, "time_s", "think_s", "input_tokens", "output_tokens") == [
        (0, None, 9600, 120),
        (20, 16, 11_200, 120),
    ]
    assert len(trace.sessions) == 1
    assert hits(trace) == [0, 9600]


def gen_ai(prompt, cached):
    counts = {"input_tokens": prompt, "output_tokens": 120, "cache_read.input_tokens": cached}
    return {"gen_ai.operation.name": "chat"} | {f"gen_ai.usage.{key}": count for key, count in counts.items()}


def gen_ai_with_anthropics_counts(prompt, cached):
    counts = {"prompt_tokens": 7, "completion_tokens": 120, "cache_read_input_tokens": cached}
    counts["cache_creation_input_tokens"] = prompt - cached - 7
    return {f"gen_ai.usage.{key}": count for key, count in counts.items()}


def openinference(prompt, cached):
    counts = {"prompt": prompt, "completion": 120, "total": prompt + 120, "prompt_details.cache_read": cached}
    counts["completion_details.reasoning"] = 20
    return {"openinference.span.kind": "LLM"} | {f"llm.token_count.{key}": count for key, count in counts.items()}


def langfuse_sdk(prompt, cached):
    usage = {"prompt_tokens": prompt, "completion_tokens": 120, "prompt_tokens_details": {"cached_tokens": cached}}
    return {"langfuse.observation.usage_details": json.dumps(usage)}


def camel_case_with_the_cache_apart(prompt, cached):
    counts = {"inputTokens": prompt - cached, "outputTokens": 120, "cachedInputTokens": cached}
    return {f"ai.usage.{key}": count for key, count in counts.items()} | {"ai.usage.totalTokens": prompt + 120}


def span(name, sent_s, attributes, parent=None):
    return {"name": name, "sent_s": sent_s, "attributes": attributes, "parent": parent}


def otlp(spans):
    """Return a line for each span, as the collector's file exporter writes them."""
    messages = []
    for one in spans:
        attributes = [
            {"key": key, "value": {"intValue" if isinstance(value, int) else "stringValue": str(value)}}
            for key, value in one["attributes"].items()
        ]
        start_ns = (START_S + one["sent_s"]) * 10**9
        written = {"traceId": "ab", "spanId": one["name"], "parentSpanId": one["parent"], "attributes": attributes}
        written |= {"startTimeUnixNano": str(start_ns), "endTimeUnixNano": str(start_ns + 4 * 10**9)}
        messages.append({"resourceSpans": [{"scopeSpans": [{"spans": [written]}]}]})
    return lines(*messages)


def console(spans):
    """Return the spans as the real SDK prints them."""
    exporter = InMemorySpanExporter()
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    contexts = {}
    for one in spans:
        start_ns = (START_S + one["sent_s"]) * 10**9
        started = provider.get_tracer("test").start_span(
            one["name"], contexts.get(one["parent"]), attributes=one["attributes"], start_time=start_ns
        )
        started.end(start_ns + 4 * 10**9)
        contexts[one["name"]] = set_span_in_context(started)
    return "\n".join(finished.to_json() for finished in exporter.get_finished_spans())


def phoenix(spans):
    rows = []
    for one in spans:
        row = {"context.span_id": one["name"], "context.trace_id": "ab", "parent_id": one["parent"]}
        row |= {"start_time": iso_time(one["sent_s"]), "end_time": iso_time(one["sent_s"] + 4)}
        rows.append(row | {f"attributes.{key}": value for key, value in one["attributes"].items()})
    return table(*rows)


@pytest.mark.parametrize("saved_as", [otlp, console, phoenix])
@pytest.mark.parametrize("convention", [gen_ai, gen_ai_with_anthropics_counts, openinference])
def test_each_request_counts_once_whatever_spans_surround_it(read, convention, saved_as):
    spans = [
        span("agent", 0, {"session.id": "s", "gen_ai.usage.input_tokens": 20_800, "gen_ai.usage.output_tokens": 240})
    ]
    for sent_s, prompt, cached in TURNS:
        spans.append(span(f"client{sent_s}", sent_s, convention(prompt, cached), parent="agent"))
        spans.append(span(f"http{sent_s}", sent_s, {}, parent=f"client{sent_s}"))
        spans.append(span(f"slice{sent_s}", sent_s + 1, gen_ai(4000, 0), parent=f"http{sent_s}"))
        spans.append(span(f"engine{sent_s}", sent_s + 2, gen_ai(prompt, cached), parent=f"http{sent_s}"))
    spans.append(span("search", 5, {"gen_ai.operation.name": "embeddings", "gen_ai.usage.input_tokens": 9}, "agent"))
    assert_is_the_session(read(saved_as(spans)))


@pytest.mark.parametrize("attributes_of", [langfuse_sdk, camel_case_with_the_cache_apart])
def test_counts_under_other_names_are_read_and_named(read, attributes_of):
    trace = read(otlp([span(str(sent_s), sent_s, attributes_of(prompt, cached)) for sent_s, prompt, cached in TURNS]))
    assert_is_the_session(trace)
    assert "token counts" in trace.guesses


def test_two_spans_side_by_side_for_one_reply_count_once(read):
    spans = [
        span(f"{maker}{sent_s}", sent_s, gen_ai(prompt, cached) | {"gen_ai.response.id": f"msg_{sent_s}"})
        for sent_s, prompt, cached in TURNS
        for maker in ("sdk", "wrapper")
    ]
    assert_is_the_session(read(otlp(spans)))


def test_equal_requests_with_different_replies_all_count(read):
    spans = [span(name, 0, gen_ai(800, 0) | {"gen_ai.response.id": name}) for name in "ab"]
    assert read(otlp(spans)).requests == 2


def test_spans_that_hold_no_one_requests_tokens_are_counted_as_left_out(read):
    remote_agent = span("a", 0, gen_ai(900_000, 0) | {"gen_ai.operation.name": "invoke_agent"})
    trace = read(otlp([remote_agent, span("b", 1, {"gen_ai.operation.name": "chat"}), span("c", 2, gen_ai(800, 0))]))
    assert totals(trace) == (1, 800, 120)
    assert "Left out 1 span with only the sum of an agent's tokens." in trace.notes
    assert "Left out 1 request with no token counts." in trace.notes


def observations(usage_of):
    root = {"id": "root", "traceId": "t", "type": "SPAN", "startTime": iso_time(0), "input": "Fix it.", "usage": {}}
    found = [root, root | {"id": "embedding", "type": "EMBEDDING", "usageDetails": {"input": 9}}]
    for sent_s, prompt, cached in TURNS:
        generation = {"id": f"g{sent_s}", "type": "GENERATION", "parentObservationId": "root"}
        generation |= {"startTime": iso_time(sent_s), "endTime": iso_time(sent_s + 4), "level": "DEFAULT"}
        found.append(root | generation | {"usageDetails": usage_of(prompt, cached) | {"total": prompt + 120}})
    found.append(root | {"id": "failed", "type": "GENERATION", "level": "ERROR"})
    return found


def openai_buckets(prompt, cached):
    return {"input": prompt - cached, "input_cached_tokens": cached, "output": 100, "output_reasoning_tokens": 20}


def anthropic_buckets(prompt, cached):
    cache = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": prompt - cached - 7}
    return {"input": 7, "output": 120, **cache}


def overlapping_buckets(prompt, cached):
    return {"input": prompt, "cached_tokens": cached, "output": 120}


LANGFUSE_FILES = {
    "API": lambda found: json.dumps({"data": found, "meta": {"page": 1, "totalPages": 1}}),
    "one trace": lambda found: json.dumps({"trace": {"id": "t", "sessionId": "s"}, "observations": found}, indent=2),
    "CSV": lambda found: table(*found),
    "blob storage": lambda found: lines(*found).replace("usageDetails", "usage_details").replace("traceId", "trace_id"),
}


@pytest.mark.parametrize("saved_as", LANGFUSE_FILES)
@pytest.mark.parametrize("buckets", [openai_buckets, anthropic_buckets, overlapping_buckets])
def test_langfuses_generations_are_the_requests(read, buckets, saved_as):
    trace = read(LANGFUSE_FILES[saved_as](observations(buckets)))
    assert_is_the_session(trace)
    assert "Left out 1 failed request." in trace.notes


@pytest.mark.parametrize("saved_as", [lines, table])
def test_langsmiths_runs_of_a_model_are_the_requests(read, saved_as):
    chain = {"id": "root", "trace_id": "root", "session_id": "project", "run_type": "chain", "start_time": iso_time(0)}
    runs = [chain | {"prompt_tokens": 20_800, "completion_tokens": 240}]
    for sent_s, prompt, cached in TURNS:
        run = {"id": f"r{sent_s}", "parent_run_id": "root", "run_type": "llm"}
        run |= {"start_time": iso_time(sent_s), "end_time": iso_time(sent_s + 4)}
        run |= {"prompt_tokens": prompt, "completion_tokens": 120, "prompt_token_details": {"cache_read": cached}}
        runs.append(chain | run)
    assert_is_the_session(read(saved_as(*runs)))


def access_line(sent_s, outcome=Outcome.OK, **more):
    record = RequestRecord(
        time=START_S + sent_s, request_id="same", dialect="chat", outcome=outcome, latency_s=4, **more
    )
    return msgspec.json.encode(record).decode() + "\n"


@pytest.mark.parametrize("prefix", ["", "Jan 05 00:00:00 node router[7]: "], ids=["stdout", "journalctl"])
def test_the_routers_access_log_is_read(read, prefix):
    session = {"session": "s", "identified_by": "header", "estimated_tokens": 5, "output_tokens": 120}
    log = [access_line(sent_s, prompt_tokens=prompt, cached_tokens=hit, **session) for sent_s, prompt, hit in TURNS]
    log.append("INFO a worker joined\n")
    log.append(access_line(30, Outcome.OVERLOADED, status=429))
    log.append(access_line(31, prompt_tokens=9))
    trace = read("".join(prefix + line for line in log))
    assert_is_the_session(trace)
    assert trace.sessions[0].named
    assert "Left out 1 request that the router refused." in trace.notes


def test_a_session_that_the_router_recognised_by_its_prompt_has_no_name(read):
    unnamed = {"session": ".a1.1", "output_tokens": 1}
    first = access_line(0, prompt_tokens=800, identified_by="none", **unnamed)
    trace = read(first + access_line(9, prompt_tokens=900, identified_by="prompt", **unnamed))
    assert lengths(trace) == [[800, 900]]
    assert not trace.sessions[0].named
