"""From records to rows: one reader for each format picks out the requests.

    dispatch.py      chooses the reader for each file
    base.py          says what a reader must do
    generic/         reads any file with a record for each request
    span_trees.py    is the base of the readers of tracing systems
    prompt_text.py   reduces a prompt's text to hashes

Each other file reads one format. To add a format:

1. If its records are requests, and only its keys are new, add those to `columns/names.py`. That is all.
2. If each record can be reshaped into requests on its own, subclass `GenericReader`, as `tracelab.py` does.
   If a request is spread over several records, subclass `Reader`, as `codex.py` does.
   If the records are the spans of a tracing system, subclass `SpanTreeReader`, as `langfuse.py` does.
3. Add the class to `READERS`.
"""

from loadgen.traces.readers.access_log import AccessLogReader
from loadgen.traces.readers.base import Reader
from loadgen.traces.readers.claude_code import ClaudeCodeReader
from loadgen.traces.readers.codex import CodexReader
from loadgen.traces.readers.conversations import ConversationReader
from loadgen.traces.readers.dynamo import DynamoReader
from loadgen.traces.readers.langfuse import LangfuseReader
from loadgen.traces.readers.langsmith import LangSmithReader
from loadgen.traces.readers.litellm import LiteLLMReader
from loadgen.traces.readers.opencode import OpenCodeReader
from loadgen.traces.readers.opentelemetry import OpenTelemetryReader
from loadgen.traces.readers.pi import PiReader
from loadgen.traces.readers.qwen_code import QwenCodeReader
from loadgen.traces.readers.swe_agent import SweAgentReader
from loadgen.traces.readers.tracelab import TraceLabReader
from loadgen.traces.readers.turn_lists import TurnListReader

READERS: tuple[type[Reader], ...] = (
    ConversationReader,
    QwenCodeReader,  # before Claude Code's, which would recognise its lines too
    ClaudeCodeReader,
    CodexReader,
    OpenCodeReader,
    PiReader,
    SweAgentReader,
    AccessLogReader,
    LangfuseReader,
    LangSmithReader,
    OpenTelemetryReader,
    LiteLLMReader,
    DynamoReader,
    TraceLabReader,
    TurnListReader,
)
"""The first of these that recognises a file reads it. `GenericReader` reads the files that none recognises."""
