"""OpenAI's chat and completions."""

import time
from collections.abc import Mapping
from typing import Any, ClassVar

from router.dialects import canonical
from router.dialects.base import Dialect, Event, event
from router.dialects.body import REMOVE, Body, Edits
from router.dialects.json_text import as_dict
from router.dialects.prompt import Prompt, PromptReader, Render


class _Choices(Dialect):
    generates = computes = True
    keywords = (b'"prompt_tokens"', b"[DONE]", b'"error"', b'"abort"')
    empty_chunk: ClassVar[tuple[str, str, dict[str, Any]]] = "cmpl", "text_completion", {"text": ""}

    def reads_cache(self, body: Body) -> bool:
        echoes_logprobs = body.flag("echo") and (logprobs := body.get("logprobs")) is not None and logprobs is not False
        return body.get("prompt_logprobs") is None and not echoes_logprobs

    def one_token(self, body: Body) -> Edits:
        dropped = dict.fromkeys(("stream_options", "stop", "stop_token_ids", "min_tokens"), REMOVE)
        return {**dropped, "stream": False, "max_tokens": 1, "ignore_eos": True}

    def ask_for_usage(self, body: Body) -> Edits:
        options = body.get("stream_options") or {}
        if not isinstance(options, dict) or options.get("include_usage"):
            return {}
        # Without `include_usage` the second option did nothing, and it must not start to now.
        options.pop("continuous_usage_stats", None)
        return {"stream_options": options | {"include_usage": True}}

    def classify(self, event: dict[str, Any]) -> Event:
        if event.get("error") or event.get("object") == "error":
            return Event.ERROR
        choices = event.get("choices")
        if not choices or not isinstance(choices, list):
            return Event.USAGE_ONLY if event.get("usage") else Event.OTHER
        for choice in map(as_dict, choices):
            delta = as_dict(choice.get("delta"))
            if choice.get("text") or choice.get("finish_reason") or any(delta[key] for key in delta.keys() - {"role"}):
                return Event.TOKEN
        return Event.OTHER

    def aborted(self, document: dict[str, Any]) -> bool:
        choices = document.get("choices")
        return isinstance(choices, list) and any(as_dict(c).get("finish_reason") in ("abort", "error") for c in choices)

    def heartbeat(self, request_id: str, model: str) -> bytes:
        """SSE comments are dropped by gateways, and a chunk with no choice breaks clients that read the first."""
        prefix, kind, nothing = self.empty_chunk
        chunk = {"id": f"{prefix}-{request_id}", "object": kind, "created": int(time.time()), "model": model}
        return event(chunk | {"choices": [{"index": 0, **nothing, "finish_reason": None}]})


class Chat(_Choices):
    conversation: ClassVar[Mapping[str, Render]] = {"tools": canonical.tool, "messages": canonical.message}
    empty_chunk = "chatcmpl", "chat.completion.chunk", {"delta": {}}

    def prompt(self, body: Body, seed: int, reader: PromptReader) -> Prompt:
        prompt = super().prompt(body, seed, reader)
        token_ids = body.get("input_ids")  # SGLang takes these in place of the messages
        return reader.plain(token_ids, seed) if token_ids else prompt

    def one_token(self, body: Body) -> Edits:
        return {**super().one_token(body), "max_completion_tokens": 1}


class Completions(_Choices):
    def prompt(self, body: Body, seed: int, reader: PromptReader) -> Prompt:
        return reader.plain(body.get("prompt"), seed)
