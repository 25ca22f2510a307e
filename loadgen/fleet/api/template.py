"""The chat template: it turns the messages of any API into one text, and finds the tool call that they ask for."""

import json
import re
from typing import Any, NamedTuple

import xxhash

from loadgen.fleet.api.encoding import Json
from loadgen.fleet.api.errors import EngineError
from loadgen.fleet.api.quirks import Quirks

_MESSAGE_START = "\1"
_MESSAGE_END = "\2"
_CALL_MARKER = re.compile(r"\[\[call (?P<name>[\w.-]+) *(?P<arguments>\{.*?\})?\]\]", re.DOTALL)

# An image costs tokens by its area: far fewer than its base64 would cost as text.
_IMAGE_BASE_TOKENS = 64
_IMAGE_BYTES_PER_TOKEN = 400
_IMAGE_MAX_TOKENS = 1280


class ChatMessage(NamedTuple):
    role: str
    text: str


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


def read_messages(path: str, body: Json, quirks: Quirks) -> list[ChatMessage]:
    """Return the messages of a Chat Completions, Messages or Responses body, with its system prompt first."""
    if path == "/v1/responses":
        items = body["input"]
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        system = body.get("instructions")
    else:
        items = body["messages"]
        system = body.get("system") if path.startswith("/v1/messages") else None
        if isinstance(system, list) and quirks.dropped_system_prefix:
            system = [block for block in system if not block.get("text", "").startswith(quirks.dropped_system_prefix)]
    if not isinstance(items, list) or not items:
        raise ValueError("expected a list of at least one message")

    messages = [ChatMessage("system", _content_text(system))] if system else []
    messages.extend(_read_message(item) for item in items)
    return messages


def with_system_first(path: str, messages: list[ChatMessage], quirks: Quirks) -> list[ChatMessage]:
    """Return the messages for a template that takes a system message only at the start, as Qwen3.5's does."""
    if all(message.role != "system" for message in messages[1:]):
        return messages
    if not path.startswith("/v1/messages"):
        raise EngineError(400, "System message must be at the beginning.")
    if quirks.joins_late_system_to_first:
        system = "".join(text for role, text in messages if role == "system")
        return [ChatMessage("system", system), *(message for message in messages if message.role != "system")]

    placed = messages[:1]
    for role, text in messages[1:]:
        before = placed[-1]
        if role != "system":
            placed.append(ChatMessage(role, text))
        elif before.role == "assistant":
            placed.append(ChatMessage("user", f"<system>{text}</system>"))
        else:
            placed[-1] = ChatMessage(before.role, f"{before.text}\n\n<system>{text}</system>")
    return placed


def render(messages: list[ChatMessage], body: Json, hoist_system: bool) -> str:
    """Return a chat's prompt: the body's tools, the messages, and the start of the assistant's turn."""
    if hoist_system:
        messages = sorted(messages, key=lambda message: message.role != "system")
    if tools := _read_tools(body):
        messages = [ChatMessage("tools", json.dumps(tools, ensure_ascii=False)), *messages]
    conversation = "".join(f"{_MESSAGE_START}{role}\n{text}{_MESSAGE_END}\n" for role, text in messages)
    return f"{conversation}{_MESSAGE_START}assistant\n"


def requested_tool_call(messages: list[ChatMessage], body: Json) -> ToolCall | None:
    """Return the call that `[[call NAME {JSON}]]` asks for in an unanswered user message, or `tool_choice` forces."""
    schemas = {tool["name"]: tool["parameters"] or {} for tool in _read_tools(body)}
    choice = body.get("tool_choice") or "auto"
    if isinstance(choice, str):
        choice = {"type": choice}
    if not schemas or choice.get("type") == "none":
        return None

    for role, text in reversed(messages):
        if role in ("assistant", "tool"):
            break
        marker = _CALL_MARKER.search(text) if role == "user" else None
        if marker and marker["name"] in schemas:
            arguments = json.loads(marker["arguments"] or "{}")
            return ToolCall(marker["name"], json.dumps(arguments, ensure_ascii=False))

    forced_name = (choice.get("function") or choice).get("name")
    if forced_name is None and choice.get("type") not in ("required", "any"):
        return None
    name = forced_name or next(iter(schemas))
    arguments = dict.fromkeys(schemas[name].get("required", ()), "example")
    return ToolCall(name, json.dumps(arguments))


def _read_tools(body: Json) -> list[Json]:
    """Return a body's tools in one shape, whichever API it is written in."""
    tools = [tool.get("function", tool) for tool in body.get("tools") or ()]
    return [
        {
            "name": tool.get("name") or tool["type"],
            "description": tool.get("description"),
            "parameters": tool.get("parameters") or tool.get("input_schema"),
        }
        for tool in tools
    ]


def _read_message(item: Json) -> ChatMessage:
    """Return the role and text of a message, or of a Responses item such as a tool call or its output."""
    item_type = item.get("type", "message")
    if item_type.endswith("_output"):
        return ChatMessage("tool", _content_text(item.get("output")))
    if item_type != "message":
        return ChatMessage("assistant", _part_text(item))

    content = item.get("content")
    role = item["role"]
    if isinstance(content, list) and any(_is_tool_result(part) for part in content):
        role = "tool"
    elif role == "developer":
        role = "system"
    calls = [{**call["function"], "type": "function_call"} for call in item.get("tool_calls") or ()]
    return ChatMessage(role, _content_text(content) + _content_text(calls))


def _is_tool_result(part: Json | str) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_result"


def _content_text(content: str | list[Any] | None) -> str:
    """Return the text of a message's content, which is a string or a list of parts."""
    if isinstance(content, str):
        return content
    return "\n".join(part if isinstance(part, str) else _part_text(part) for part in content or ())


def _part_text(part: Json) -> str:
    """Return the text that stands for one part of a message. A part of unknown type stands as its JSON."""
    part_type = part.get("type", "text")
    if "image" in part_type:
        source = json.dumps(part.get("source") or part.get("image_url")).encode()
        tokens = min(_IMAGE_MAX_TOKENS, _IMAGE_BASE_TOKENS + len(source) // _IMAGE_BYTES_PER_TOKEN)
        return xxhash.xxh64_hexdigest(source) + " pixel" * tokens
    if part_type in ("function_call", "tool_use"):
        arguments = part.get("arguments") or json.dumps(part.get("input"), ensure_ascii=False)
        return f"<call>{part['name']} {arguments}</call>"
    if part_type == "tool_result":
        return _content_text(part.get("content"))
    if "text" in part:
        return _content_text(part["text"])
    return json.dumps({key: value for key, value in part.items() if key != "cache_control"}, ensure_ascii=False)
