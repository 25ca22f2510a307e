"""Every way in which one kind of server differs from another on a route that they share.

To give an engine a new quirk:

1. Add an attribute or a method to `Quirks`, with the other servers' behaviour as its default.
2. Override it in `engines/vllm.py` or `engines/sglang.py`.
3. Read it where it matters, as `quirks.NAME`. Shared code never branches on the engine's name.

A route or a metric that only one engine has needs no entry here. Add it in that engine's file. What every
server refuses in a request's options is in `options.py`.
"""

import math
from collections.abc import Mapping

from loadgen.fleet.api.encoding import Json
from loadgen.fleet.api.errors import EngineError
from loadgen.fleet.api.options import RequestOptions
from loadgen.fleet.model import EngineJob

RANK_HEADER = "x-data-parallel-rank"


class Quirks:
    """The behaviour of a server that has no quirks. Its error messages are worded as vLLM's."""

    # Reading a request

    allows_stream_options_without_stream = False
    reads_cache_salt = True  # False for a server with one cache for all clients
    reads_input_ids_in_chat = False  # whether a chat's `input_ids` replace its messages
    dropped_system_prefix: str | None = None  # Anthropic system blocks that start so are left out of the prompt
    # Where /v1/messages puts late system messages that the template cannot take. By default, in the turn before.
    joins_late_system_to_first = False
    session_header: str | None = None  # names the session, where the body has no `session_id`

    def needs_api_key(self, path: str) -> bool:
        """Return whether a server that was started with an API key asks for it on this path."""
        return path.startswith(("/v1", "/v2", "/inference"))

    def checks_model_name(self, path: str) -> bool:
        """Return whether this path refuses a model name that the server does not have."""
        return True

    def requested_rank(self, path: str, headers: Mapping[str, str], options: RequestOptions) -> str | None:
        """Return the data-parallel rank that a request asks for, if any."""
        return headers.get(RANK_HEADER) or None

    def priority(self, path: str, headers: Mapping[str, str], options: RequestOptions) -> float:
        """Return the priority of a request's job. By default a higher `priority` goes first, and none goes last."""
        return math.inf if options.priority is None else -options.priority

    # Refusing a request

    dies_of_unknown_token_id = False
    explains_missing_response_store = False  # if so, a lookup with the store off gets 400 in place of 404

    def error_body(self, error: EngineError, path: str, in_stream: bool = False) -> Json:
        """Return the JSON of an error response, or of an error event in a stream."""
        if path.startswith("/v1/messages"):
            return {"type": "error", "error": {"type": error.error_type, "message": str(error)}}
        return {"error": error.openai_fields()}

    def prompt_too_long(self, prompt_tokens: int, context: int) -> EngineError:
        """Return the error for a prompt that fills the context. It counts at most one token too many, as vLLM does."""
        counted = min(prompt_tokens, context + 1)
        return EngineError(
            400,
            f"This model's maximum context length is {context} tokens. However, your prompt contains at least "
            f"{counted} input tokens, which exceeds this limit even without any output tokens. Please reduce "
            f"the length of the input prompt. (parameter=input_tokens, value={counted})",
            param="input_tokens",
        )

    def check_room_for_reply(self, prompt_tokens: int, max_tokens: int, context: int) -> None:
        """Refuse a request whose `max_tokens` would pass the context. By default its reply is only cut short."""

    def check_thinking(self, thinking: Json, options: RequestOptions, has_reasoning_parser: bool) -> None:
        """Refuse an Anthropic `thinking` field that the server cannot honour."""
        if thinking.get("budget_tokens") and not has_reasoning_parser:
            raise EngineError(
                400,
                "thinking_token_budget is set but reasoning_config is not configured. Please set --reasoning-parser "
                "and/or --reasoning-config to use thinking_token_budget.",
            )

    # Caching

    prompt_logprobs_skip_cache = False
    offloads_replies = False  # whether host memory and the pool get replies as well as prompts

    # Replies

    has_full_model_cards = True  # whether /v1/models gives `root`, `parent` and `max_model_len`
    delays_chat_headers = False  # whether a chat stream's headers wait for its first token
    always_has_kv_transfer_params = False  # whether a whole completion has that field even when it is null
    stop_string_field = "stop_reason"  # the field of a choice that would name the stop string
    reports_lost_kv_as_cached = False  # see `EngineJob.masked_tokens`
    reports_cache_writes = False  # whether a chat's and a message's usage count the tokens that were newly cached
    omits_zero_cache_read = False  # whether /v1/messages leaves out `cache_read_input_tokens` when it is 0
    reports_cache_in_message_start = False  # if not, /v1/messages reports it at the end of the stream
    aborted_stop_reason: str | None = None  # in /v1/messages
    aborted_response_status = "completed"  # in /v1/responses
    sends_response_failed = False  # whether a /v1/responses stream fails with `response.failed` and not `error`

    def requested_reply_id(
        self, path: str, headers: Mapping[str, str], options: RequestOptions, choices: int, prefix: str
    ) -> str | None:
        """Return the id that a request has chosen for its reply, if any. `prefix` starts the route's usual ids."""
        return None

    def system_fingerprint(self, version: str) -> str | None:
        """Return a completion's `system_fingerprint`, or None to leave the field out."""
        return None

    def extra_usage_fields(self, options: RequestOptions, job: EngineJob) -> Json:
        """Return the engine's own fields that stand beside a completion's `usage`."""
        return {}

    # KV events

    publishes_pool_events = False
    has_signed_block_hashes = False
    host_medium = "CPU"  # the name of host memory

    def salt_event_fields(self, salt: str, start: int, stop: int) -> Json:
        """Return the fields with which a `BlockStored` event for blocks `start` to `stop` shows a cache salt."""
        if start > 0:
            return {}
        return {"extra_keys": [[salt]] + [None] * (stop - 1)}
