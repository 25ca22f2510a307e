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
    generates = True
    telling = (b'"prompt_tokens"', b"[DONE]", b'"error"')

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

    @staticmethod
    def _empty_chunk(chunk_id: str, kind: str, model: str, nothing: dict[str, Any]) -> bytes:
        """SSE comments are dropped by gateways, and a chunk with no choice breaks clients that read the first."""
        choice = {"index": 0, **nothing, "finish_reason": None}
        return event({"id": chunk_id, "object": kind, "created": int(time.time()), "model": model, "choices": [choice]})


class Chat(_Choices):
    conversation: ClassVar[Mapping[str, Render]] = {"tools": canonical.tool, "messages": canonical.message}

    def prompt(self, body: Body, seed: int, reader: PromptReader) -> Prompt:
        prompt = super().prompt(body, seed, reader)
        token_ids = body.get("input_ids")  # SGLang takes these in place of the messages
        return reader.plain(token_ids, seed) if token_ids else prompt

    def one_token(self, body: Body) -> Edits:
        return {**super().one_token(body), "max_completion_tokens": 1}

    def heartbeat(self, request_id: str, model: str) -> bytes:
        return self._empty_chunk(f"chatcmpl-{request_id}", "chat.completion.chunk", model, {"delta": {}})


class Completions(_Choices):
    def prompt(self, body: Body, seed: int, reader: PromptReader) -> Prompt:
        return reader.plain(body.get("prompt"), seed)

    def heartbeat(self, request_id: str, model: str) -> bytes:
        return self._empty_chunk(f"cmpl-{request_id}", "text_completion", model, {"text": ""})
