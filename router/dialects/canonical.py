"""A conversation's parts as canonical bytes: equal where an engine would see equal text, whatever the JSON spelling."""

from typing import Any

from xxhash import xxh3_64_hexdigest

from router.dialects.json_text import as_dict, dumps

BILLING_PREFIX = "x-anthropic-billing-header"
"""Claude Code opens its system prompt with such a block, and parts of it change with every request."""

END_OF_TEXT, END_OF_MESSAGE, MEDIUM = "\x1f", "\x1e", "\x1d"
MEDIUM_FILL = "\x1c" * 4000
"""An image takes the room of about a thousand tokens, whatever its size in bytes, so blocks stay even in tokens."""

_TEXTS = frozenset({"text", "input_text", "output_text"})
_MEDIA = frozenset({"image", "image_url", "input_image", "input_audio", "audio_url", "video_url", "file", "input_file"})
_UNSEEN = frozenset({"role", "type", "cache_control", "id", "status", "signature", "encrypted_content"})
"""Not rendered into the prompt, or (role) rendered first."""
_VERBATIM = frozenset({"input", "arguments"})
"""A tool call's arguments are the user's own JSON, in which no key is special."""


def is_billing(part: object) -> bool:
    return isinstance(part, dict) and isinstance(text := part.get("text"), str) and text.startswith(BILLING_PREFIX)


def is_reply(item: object) -> bool:
    return isinstance(item, dict) and (item.get("role") == "assistant" or item.get("type") == "function_call")


def tool(definition: Any) -> str:
    """Templates print a tool's JSON, so the order of its keys counts."""
    if isinstance(definition, dict):
        definition = {key: value for key, value in definition.items() if key != "cache_control"}
    return dumps(definition).decode() + END_OF_MESSAGE


def system_block(block: Any) -> str:
    return "" if is_billing(block) else _content(block)


def message(item: Any) -> str:
    return _content(item) + END_OF_MESSAGE


def _content(value: Any) -> str:
    if isinstance(value, str):
        return value + END_OF_TEXT
    if isinstance(value, list):
        return "".join(map(_content, value))
    if not isinstance(value, dict):
        return "" if value is None else f"{value}{END_OF_TEXT}"
    kind = str(value.get("type"))
    if kind in _TEXTS:
        return _content(value.get("text"))
    keys = sorted(value.keys() - _UNSEEN)
    if kind in _MEDIA or as_dict(value.get("source")).get("type") == "base64":
        source = "".join(_content(value[key]) for key in keys)
        return MEDIUM + xxh3_64_hexdigest(source.encode(errors="surrogatepass")) + MEDIUM_FILL
    parts = (
        dumps(value[key]).decode() if key in _VERBATIM and isinstance(value[key], dict) else _content(value[key])
        for key in keys
    )
    return _content(value.get("role")) + "".join(parts)
