"""A conversation's parts as canonical bytes: equal where an engine would see equal text, whatever the JSON spelling."""

import string
from typing import Any

from xxhash import xxh3_64_hexdigest

from router.core import TextFeatures
from router.dialects.json_text import as_dict, dumps

BILLING_PREFIX = "x-anthropic-billing-header"
"""Claude Code opens its system prompt with such a block, and parts of it change with every request."""

END_OF_TEXT, END_OF_MESSAGE, MEDIUM = "\x1f", "\x1e", "\x1d"
MEDIUM_FILL = "\x1c" * 4000  # an image stands for about a thousand tokens, whatever its size in bytes

_WORDS = (string.ascii_lowercase + " " + END_OF_TEXT).encode()
_CAPITALS, _DIGITS, _NON_ASCII = string.ascii_uppercase.encode(), string.digits.encode(), bytes(range(128, 256))
_KINDS = _WORDS, _NON_ASCII, MEDIUM_FILL[0].encode(), _CAPITALS, _DIGITS, END_OF_MESSAGE.encode()

_TEXTS = frozenset({"text", "input_text", "output_text"})
_MEDIA = frozenset({"image", "image_url", "input_image", "input_audio", "audio_url", "video_url", "file", "input_file"})
_UNSEEN = frozenset({"role", "type", "cache_control", "id", "status", "signature", "encrypted_content"})
"""Not rendered into the prompt, or (role) rendered first."""
_VERBATIM = frozenset({"input", "arguments"})  # a tool call's are the user's own JSON, in which no key is special


def is_billing(part: object) -> bool:
    return isinstance(part, dict) and isinstance(text := part.get("text"), str) and text.startswith(BILLING_PREFIX)


def is_reply(item: object) -> bool:
    return isinstance(item, dict) and (item.get("role") == "assistant" or str(item.get("type")).endswith("_call"))


def features(text: bytes) -> TextFeatures:
    """Each kind of byte is counted as it is taken out, the commonest first, so that little is read twice."""
    counts = []
    for kind in _KINDS:
        rest = text.translate(None, kind)
        counts.append(len(text) - len(rest))
        text = rest
    words, non_ascii, fill, capitals, digits, messages = counts
    return TextFeatures(words, capitals, digits, len(text), non_ascii, fill / len(MEDIUM_FILL), messages, templates=0)


def tool(definition: Any) -> str:
    """Templates print a tool's JSON, so the order of its keys counts."""
    function = as_dict(definition).get("function", definition)
    if isinstance(function, dict):
        function = {key: value for key, value in function.items() if key != "cache_control"}
    return dumps(function).decode() + END_OF_MESSAGE


def system_block(block: Any) -> str:
    return "" if is_billing(block) else _content(block)


def message(item: Any) -> str:
    return _content(item) + END_OF_MESSAGE


def _content(value: Any) -> str:
    if isinstance(value, str):
        return value and value + END_OF_TEXT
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
