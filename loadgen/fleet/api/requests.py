"""Reads a request as the engines do, refuses what they refuse, and makes up its reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from loadgen.fleet.api.encoding import Json
from loadgen.fleet.api.errors import EngineError, OutOfVocabulary, missing_field, refusing_malformed_body
from loadgen.fleet.api.options import RequestOptions
from loadgen.fleet.api.output import PlannedOutput, text_output, tool_call_output
from loadgen.fleet.api.quirks import Quirks
from loadgen.fleet.api.template import ChatMessage, read_messages, render, requested_tool_call, with_system_first
from loadgen.fleet.api.tokenizer import VOCABULARY_SIZE, Tokens, tokenize_prompt
from loadgen.fleet.settings import WorkerSettings

_DEFAULT_COMPLETION_TOKENS = 16
_REQUIRED_FIELDS = {
    "/v1/chat/completions": ("messages",),
    "/v1/completions": ("prompt",),
    "/v1/responses": ("input",),
    "/v1/messages": ("model", "messages", "max_tokens"),
    "/v1/messages/count_tokens": ("model", "messages"),
    "/v1/embeddings": ("input",),
    "/detokenize": ("tokens",),
    "/inference/v1/generate": ("token_ids", "sampling_params"),
}


@dataclass(slots=True)
class GenerationRequest:
    """A request to generate text, with the output that it will get."""

    options: RequestOptions
    messages: list[ChatMessage]  # empty unless the prompt is a chat
    tokens: Tokens  # of the prompt, or of all the prompts in a list
    choices: int
    output: PlannedOutput


@dataclass(frozen=True)
class RequestReader:
    """Reads request bodies as one server would."""

    settings: WorkerSettings
    quirks: Quirks
    context: int  # the most tokens in a prompt and its reply

    def read_options(self, path: str, body: Json) -> RequestOptions:
        """Return a body's options, without those that this route or this server ignores."""
        for field in _REQUIRED_FIELDS.get(path, ()):
            if body.get(field) is None:
                raise missing_field(field)
        with refusing_malformed_body():
            if path.endswith("/generate"):
                body = body | (body.get("sampling_params") or {})
            options = msgspec.convert(body, RequestOptions, strict=False)
        _drop_options_of_other_apis(path, options)
        if not self.quirks.reads_cache_salt:
            options.cache_salt = None

        if options.stream_options and not options.stream and not self.quirks.allows_stream_options_without_stream:
            raise EngineError(400, "Stream options can only be defined when `stream=True`.", param="stream_options")
        if path == "/v1/messages" and options.thinking:
            self.quirks.check_thinking(options.thinking, options, self.settings.reasoning_parser)
        return options

    def read_generation(
        self, path: str, body: Json, options: RequestOptions, history: Sequence[ChatMessage] = ()
    ) -> GenerationRequest:
        """Tokenize a body's prompt, and make up its output. `history` comes before the body's own messages."""
        messages: list[ChatMessage] = []
        with refusing_malformed_body():
            if path == "/v1/completions":
                prompts = self.read_prompts(body["prompt"])
            elif path == "/inference/v1/generate":
                prompts = [_read_token_ids(body["token_ids"])]
            elif path == "/generate" or (self.quirks.reads_input_ids_in_chat and body.get("input_ids")):
                prompts = self.read_prompts(body.get("input_ids") or body["text"])
            else:
                messages = [*history, *read_messages(path, body, self.quirks)]
                text = self._render(path, messages, body)
                prompts = [tokenize_prompt(text, self.context)]
            tool_call = requested_tool_call(messages, body)

        tokens = np.concatenate(prompts)
        self.check_prompt_length(len(tokens))
        max_tokens = self._max_output_tokens(len(tokens), options)
        if tool_call:
            output = tool_call_output(tool_call, max_tokens)
        else:
            output = text_output(tokens, options, max_tokens, is_chat=bool(messages))
        choices = len(prompts) * (options.n or 1)
        return GenerationRequest(options, messages, tokens, choices, output)

    def read_prompts(self, field: Any) -> list[Tokens]:
        """Return the tokens of each prompt in a field, which holds a text, token ids, or a list of either."""
        has_several = isinstance(field, list) and bool(field) and not isinstance(field[0], int)
        prompts = field if has_several else [field]
        return [self._read_prompt(prompt) for prompt in prompts]

    def read_text(self, path: str, body: Json) -> str:
        """Return the text of a body's prompt: its messages through the chat template, or else its `prompt`."""
        with refusing_malformed_body():
            if "messages" in body:
                return self._render(path, read_messages(path, body, self.quirks), body)
            return msgspec.convert(body["prompt"], str)

    def check_prompt_length(self, prompt_tokens: int) -> None:
        """Refuse a prompt that is empty, or that leaves no room for one output token."""
        if not prompt_tokens:
            raise EngineError(400, "The prompt cannot be empty.", param="prompt")
        if prompt_tokens >= self.context:
            raise self.quirks.prompt_too_long(prompt_tokens, self.context)

    def _render(self, path: str, messages: list[ChatMessage], body: Json) -> str:
        if self.settings.system_first:
            messages = with_system_first(path, messages, self.quirks)
        return render(messages, body, self.settings.hoist_system)

    def _read_prompt(self, prompt: Any) -> Tokens:
        if isinstance(prompt, str):
            return tokenize_prompt(prompt, self.context)
        return _read_token_ids(prompt)

    def _max_output_tokens(self, prompt_tokens: int, options: RequestOptions) -> int:
        """Return the longest reply that both the request and the context allow."""
        room = self.context - prompt_tokens
        limit = options.limit or room
        self.quirks.check_room_for_reply(prompt_tokens, limit, self.context)
        if (options.min_tokens or 0) > limit:
            message = f"min_tokens must be less than or equal to max_tokens={limit}, got {options.min_tokens}."
            raise EngineError(400, message)
        return min(limit, room)


def _drop_options_of_other_apis(path: str, options: RequestOptions) -> None:
    """Clear the options that this route does not know. Each API has its own fields for the reply's length."""
    if path == "/v1/responses":
        options.max_tokens = None
        options.max_completion_tokens = None
    else:
        options.max_output_tokens = None
    if path == "/v1/completions":
        options.max_tokens = options.max_tokens or _DEFAULT_COMPLETION_TOKENS
        options.max_completion_tokens = None
    if path == "/v1/messages":
        options.ignore_eos = None
        options.max_completion_tokens = None


def _read_token_ids(field: Any) -> Tokens:
    ids = np.array(msgspec.convert(field, list[int]), np.int64)
    unknown_ids = ids[(ids < 0) | (ids >= VOCABULARY_SIZE)]
    if len(unknown_ids):
        raise OutOfVocabulary(int(unknown_ids[0]))
    return ids.astype(np.uint32)
