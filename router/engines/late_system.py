"""Keeps a conversation's late system messages in place, on a vLLM that would move them to the front.

Claude Code adds messages with the role `system` as a conversation goes on. If the chat template takes a system message
only at the start, vLLM's `/v1/messages` appends their text to the system prompt. Each new one then changes the start of
the prompt, and the whole conversation is prefilled again. SGLang instead appends the text to the message before it,
between `<system>` tags. This module does the same to the body, before vLLM sees it.
"""

from itertools import groupby
from typing import Any

import msgspec

from router.engines.client import BUSY_STATUSES, EngineClient, Unhealthy
from router.engines.endpoint import Endpoint
from router.protocols import MESSAGES_PATH, Body, Edits, as_dict, dumps, is_billing_block, try_loads

COUNT_PATH = f"{MESSAGES_PATH}/count_tokens"
MAX_MESSAGES = 10_000  # a longer list is left alone, since editing it would hold up other requests
_TEMPORARY_STATUSES = (401, 403, *BUSY_STATUSES)

# The two texts meet in the middle of a word, so they have fewer tokens joined than apart, under any template.
_SYSTEM_PROMPT = "Read each quest"
_LATE_TEXT = "ion twice before you answer it."
_GREETING = {"role": "user", "content": "Hello"}

_Message = dict[str, msgspec.Raw]
_Block = dict[str, Any]

_split_messages = msgspec.json.Decoder(list[_Message]).decode


async def moves_late_system_messages(client: EngineClient, endpoint: Endpoint, model: str) -> bool:
    """Return whether the server joins late system messages to the system prompt. This needs only its tokenizer.

    If it does, a prompt with such a message has exactly as many tokens as one in which the text is joined already.
    Raises Unhealthy if the server cannot say yet.
    """
    late = {"system": _SYSTEM_PROMPT, "messages": [_GREETING, {"role": "system", "content": _LATE_TEXT}]}
    joined = {"system": _SYSTEM_PROMPT + _LATE_TEXT, "messages": [_GREETING]}
    late_tokens = await _count_tokens(client, endpoint, {"model": model, **late})
    return late_tokens is not None and late_tokens == await _count_tokens(client, endpoint, {"model": model, **joined})


async def _count_tokens(client: EngineClient, endpoint: Endpoint, request: dict[str, object]) -> int | None:
    """Return the tokens in a request's prompt, or None if the server does not take the request."""
    status, reply = await client.call(endpoint.url + COUNT_PATH, dumps(request))
    if status in _TEMPORARY_STATUSES:
        raise Unhealthy(f"{COUNT_PATH} answered {status}")
    tokens = as_dict(try_loads(reply)).get("input_tokens")
    return tokens if isinstance(tokens, int) else None


def keep_late_system_messages_in_place(body: Body) -> Edits:
    """Return the edit that makes each late system message a part of the user's turn, or none if there are none.

    Only those messages and the ones just before them are parsed. A malformed list is left for the engine to refuse.
    """
    try:
        messages = _split_messages(body.fields.get("messages", b"[]"))
    except (msgspec.DecodeError, UnicodeError):
        return {}
    if len(messages) > MAX_MESSAGES:
        return {}

    edited: list[_Message] = []
    has_late_text = False
    for is_system, run in groupby(messages, key=lambda message: _role(message) == "system"):
        if is_system and edited:
            has_late_text |= _fold_into_last_turn(list(run), edited)
        else:
            edited += run
    return {"messages": _raw(edited)} if has_late_text else {}


def _fold_into_last_turn(system_messages: list[_Message], conversation: list[_Message]) -> bool:
    """Add consecutive system messages to a conversation, with their text in a user's turn. Return whether any had text.

    Blocks that add or remove tools stay in a system message, the only place where vLLM takes them.
    """
    notes: list[_Block] = []
    kept: list[_Message] = []
    for message in system_messages:
        blocks = _as_blocks(_content(message))
        if blocks is None:
            kept.append(message)
            continue
        texts = [block["text"] for block in blocks if _is_text(block) and not is_billing_block(block)]
        if text := "\n".join(texts).strip():
            notes.append({"type": "text", "text": f"<system>{text}</system>"})
        if others := [block for block in blocks if not _is_text(block)]:
            kept.append(message | {"content": _raw(others)})
    if notes:
        _append_to_users_turn(notes, conversation)
    conversation += kept
    return bool(notes)


def _append_to_users_turn(notes: list[_Block], conversation: list[_Message]) -> None:
    """Append text blocks to the conversation's last message if that is the user's, and otherwise as a new message."""
    last = conversation[-1]
    blocks = _as_blocks(_content(last)) if _role(last) == "user" else None
    if blocks is None:
        conversation.append({"role": _raw("user"), "content": _raw(notes)})
        return
    # Text beside tool results would become a new question, before which some templates drop all earlier reasoning.
    has_only_results = bool(blocks) and all(block.get("type") == "tool_result" for block in blocks)
    last_result = _as_blocks(blocks[-1].get("content") or []) if has_only_results else None
    if last_result is None:
        blocks += notes
    else:
        blocks[-1]["content"] = last_result + notes
    last["content"] = _raw(blocks)


def _as_blocks(content: object) -> list[_Block] | None:
    """Return content as a list of blocks, or None if it is malformed.

    Clients send one text now as a string and now as a block, and both must give the same prompt.
    """
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if isinstance(content, list) and all(isinstance(block, dict) for block in content):
        return content
    return None


def _is_text(block: _Block) -> bool:
    return block.get("type") == "text" and isinstance(block.get("text"), str)


def _role(message: _Message) -> object:
    return try_loads(message.get("role", b"null"))


def _content(message: _Message) -> object:
    return try_loads(message.get("content", b"null"))


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(dumps(value))
