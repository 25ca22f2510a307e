"""A format is a subclass of `Format` in a file of its own, and an entry in `FORMATS`."""

from loadgen.traces.formats.base import Format, NotUnderstood
from loadgen.traces.formats.claude_code import ClaudeCode
from loadgen.traces.formats.codex import Codex
from loadgen.traces.formats.conversations import Conversations
from loadgen.traces.formats.dynamo import Dynamo
from loadgen.traces.formats.litellm import LiteLLM
from loadgen.traces.formats.requests import Requests
from loadgen.traces.formats.tracelab import TraceLab
from loadgen.traces.formats.turns import Turns

__all__ = ["FORMATS", "KNOWN", "Format", "NotUnderstood", "Requests"]

FORMATS: tuple[type[Format], ...] = Conversations, ClaudeCode, Codex, LiteLLM, Dynamo, TraceLab, Turns
"""The first that recognises a file reads it. `Requests` reads the rest."""
KNOWN = (
    f"{', '.join(each.name for each in FORMATS)}, and {Requests.name} in JSON or CSV: captures, OpenAI-style "
    "requests, and the traces of Mooncake, AIPerf, Azure, BurstGPT and Vidur"
)
