"""A conversation's outline: one number for each of its tools, system blocks and messages, and none of its text.

Block hashes show how far two prompts agree. Outlines also show which part differs, and what they share after it.
"""

from array import array
from collections.abc import Sequence
from enum import IntEnum

from xxhash import xxh3_64_intdigest

from router.protocols import canonical

MAX_PARTS = 4096  # a longer conversation has no outline, which bounds the memory of each

# From its lowest bit, a part has its kind, whether it is in the list of messages, its size, and then a hash.
_KIND_MASK = 0b111
_IS_LISTED = 0b1000
_SIZE_SHIFT = 4
_MAX_SIZE = 2**24 - 1
_HASH_MASK = 2**64 - 2**28

Outline = Sequence[int]
"""A prompt's parts, in the order in which the engine sees them."""


class PartKind(IntEnum):
    """What a part of a prompt is. Those that come earlier in a prompt have the lower values."""

    CACHE_NAME = 0  # the model, the cache salt and the like, which have no text
    TOOL = 1
    SYSTEM = 2  # a block of the system prompt, or a system message
    INPUT = 3  # a user's message, or a tool's result
    REPLY = 4


def new_outline(seed: int) -> "array[int]":
    """Return the outline of a prompt that has no text yet. `seed` is that of its block hashes."""
    return array("Q", [seed & _HASH_MASK | PartKind.CACHE_NAME])


def new_part(field: str, item: object, text: bytes | bytearray) -> int:
    """Return the part for an item of one of a body's prompt fields, given the item's canonical text."""
    if field == "tools":
        flags: int = PartKind.TOOL
    elif field in ("system", "instructions"):
        flags = PartKind.SYSTEM
    elif isinstance(item, dict) and item.get("role") in ("system", "developer"):
        flags = PartKind.SYSTEM | _IS_LISTED
    elif canonical.is_reply(item):
        flags = PartKind.REPLY | _IS_LISTED
    else:
        flags = PartKind.INPUT | _IS_LISTED
    return xxh3_64_intdigest(text) & _HASH_MASK | min(len(text), _MAX_SIZE) << _SIZE_SHIFT | flags


def kind_of(part: int) -> int:
    """Return a part's `PartKind`, as a plain number."""
    return part & _KIND_MASK


def size_of(part: int) -> int:
    """Return the bytes of a part's canonical text."""
    return part >> _SIZE_SHIFT & _MAX_SIZE


def is_listed(part: int) -> bool:
    """Return whether a part is an item of the body's `messages`, or of its `input` in the Responses API."""
    return bool(part & _IS_LISTED)


def is_dialogue(part: int) -> bool:
    """Return whether a part is a message of the user's, a tool's or the model's."""
    return kind_of(part) >= PartKind.INPUT
