"""The engine model, and HTTP servers around it that stand in for vLLM and SGLang."""

from loadgen.fleet.asks import expected_reply
from loadgen.fleet.fleet import Fleet
from loadgen.fleet.settings import DEFAULT_MODEL

__all__ = ["DEFAULT_MODEL", "Fleet", "expected_reply"]
