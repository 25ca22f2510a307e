"""Turns a body's prompt into chained block hashes, by which the router predicts what each worker has cached.

The router has no tokenizer. A conversation is rendered as canonical text (canonical.py), and that text is cut into
blocks of about as many tokens as an engine's. Token ids are cut exactly.

Each turn repeats the one before, so the reader remembers its state near the end of every long list that it has read
(parse_cache.py). When the same JSON bytes come again, it parses only the items that follow them.
"""

import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import add
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from router.kvcache import TEXT_BYTES_PER_TOKEN, chain, chain_tokens
from router.protocols import canonical
from router.protocols.body import Body
from router.protocols.json_text import check_depth, loads_part, split_list
from router.protocols.outline import MAX_PARTS, Outline, new_outline, new_part
from router.protocols.parse_cache import STRIDE_BYTES, KnownPrefix, ParseCache
from router.scheduling import TextFeatures

Render = Callable[[Any, canonical.Rendering], None]
"""Appends one item of a conversation, such as a message or a tool, to the canonical text."""

CACHED_LISTS = 1024
MARKED_ITEMS = 3  # clients move `cache_control` along the last few messages, so a remembered prefix ends before those


class Prompt(msgspec.Struct, frozen=True):
    """What the router knows of a request's prompt."""

    blocks: Sequence[int]  # chained hashes of the whole blocks
    length: float  # in blocks, the partial last one included
    features: TextFeatures | None = None  # for text, from which its tokens are estimated
    tokens: int | None = None  # for token ids, and roughly for a batch
    opens_conversation: bool | None = None  # whether it holds no earlier reply; None if it is not a conversation
    batch_size: int | None = None  # set for a list of prompts, and for any other value that is not one prompt
    has_media: bool = False  # images, sounds or files
    has_media_ids: bool = False  # whether the client has named any of those with a `uuid`
    outline: Outline = ()  # for a conversation that is not too long for one

    @property
    def is_single(self) -> bool:
        """Whether this is one prompt of text or token ids. No other can be sliced or handed off."""
        return self.batch_size is None

    @property
    def prompt_count(self) -> int:
        """The number of prompts that the engine will answer."""
        return self.batch_size or 1


class _HashedText(msgspec.Struct, frozen=True):
    """The canonical text that has been read so far, as hashes and counts."""

    last_hash: int  # of the last whole block, or the seed if there is none yet
    blocks: "array[int]" = array("Q")
    tail: bytes = b""  # the text after the last whole block
    features: TextFeatures = TextFeatures()
    has_reply: bool = False
    media: int = 0
    has_media_ids: bool = False
    outline: "array[int]" = array("Q")  # it stops growing once it has over MAX_PARTS


class _ResumePoint(NamedTuple):
    """The reader's state at the end of a remembered prefix of a list."""

    context: int  # a hash of the list's name and of all the text before the list
    text: _HashedText


class PromptReader:
    """Reads the prompts of all requests. Several threads may use it at once."""

    def __init__(self, block_size: int, max_depth: int, max_media: int, cached_lists: int = CACHED_LISTS) -> None:
        self._block_size = block_size
        self._block_bytes = block_size * TEXT_BYTES_PER_TOKEN
        self._max_field_depth = max_depth - 1  # the body itself is a level
        self._max_media = max_media
        self._cache: ParseCache[_ResumePoint] = ParseCache(cached_lists)

    def split(self, data: bytes, prompt_fields: Mapping[str, Render]) -> Body:
        """Return `Body(data)`, but skip the known beginning of the last prompt field, which holds the history."""
        if not prompt_fields or len(data) <= 2 * STRIDE_BYTES:
            return Body(data)
        name = list(prompt_fields)[-1]
        opening = re.search(rb'"%b": ?\[' % name.encode(), data)
        if not opening:
            return Body(data)
        start = opening.end() - 1  # at the bracket
        known = self._cache.find(memoryview(data)[start:])
        body = Body.skipping(data, name, start, start + known.end) if known.end else None
        if body is None:
            return Body(data)
        body.known_prefixes[name] = known
        return body

    def check_depth(self, body: Body, skip: Mapping[str, Render]) -> None:
        """Raise TooDeep if a field is nested too deeply. The fields in `skip` are checked as the prompt is read."""
        max_depth = self._max_field_depth
        for name, raw in body.fields.items():
            if name in skip or len(raw) <= 2 * max_depth:  # each level takes two brackets
                continue
            json = bytes(raw)
            if json.count(b"[") + json.count(b"{") > max_depth:
                check_depth(loads_part(json), max_depth)

    def read_conversation(self, body: Body, seed: int, prompt_fields: Mapping[str, Render]) -> Prompt:
        """Return the prompt of a conversation. `prompt_fields` are in the order in which the engine sees them."""
        text = _HashedText(seed, outline=new_outline(seed))
        history_field = list(prompt_fields)[-1]
        for name, render in prompt_fields.items():
            raw = body.fields.get(name)
            if raw is None:
                continue
            if len(raw) > STRIDE_BYTES:
                # Many API keys send the same tools, and each key's seed needs an entry of its own. The history has no
                # scope, because `split` looks it up before the seed is known.
                scope = 0 if name == history_field else seed
                with suppress(msgspec.DecodeError):  # not a list, or JSON that only Python's parser accepts
                    text = self._append_long_list(text, body, name, scope, render)
                    continue
            text = self._append_items(text, name, _as_items(name, loads_part(raw)), render)
        return self._as_prompt(text, opens_conversation=not text.has_reply)

    def read_completion(self, value: object, seed: int) -> Prompt:
        """Return the prompt of a completion, whose `value` is text, token ids, or a list of either."""
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], (str, list)):
            value = value[0]
        if isinstance(value, str):
            text = self._append(_HashedText(seed), value.encode(errors="surrogatepass"))
            return self._as_prompt(text, opens_conversation=None)
        if isinstance(value, list):
            with suppress(TypeError, OverflowError):  # the items are not token ids
                blocks = array("Q", chain_tokens(seed, value, self._block_size))
                return Prompt(blocks, len(value) / self._block_size, tokens=len(value))
        check_depth(value, self._max_field_depth)
        batch = value if isinstance(value, list) else []
        tokens = sum(map(_rough_length, batch))
        return Prompt((), tokens / self._block_size, tokens=tokens, batch_size=len(batch))

    def _append_long_list(self, text: _HashedText, body: Body, name: str, scope: int, render: Render) -> _HashedText:
        """Append the list in a field, parsing only the items that are new, and remember where the next turn can resume.

        Raises msgspec.DecodeError if the field is not a list that msgspec can split.
        """
        json = memoryview(body.fields[name])
        known: KnownPrefix[_ResumePoint] = body.known_prefixes.get(name) or self._cache.find(json, scope)
        context = xxh3_64_intdigest(name.encode() + text.tail, text.last_hash)
        if known.value and known.value.context == context:
            text = known.value.text
            unread = b"[null" + json[known.end :]  # a null stands in for the known items, so this is still a list
            items = split_list(unread)[1:]
        else:
            unread = bytes(json)
            items = split_list(unread)

        # The next turn may spell the last items differently, so only those before them are remembered.
        changing_count = MARKED_ITEMS if unread.find(b"cache_control") >= 0 else 1
        stable_items = items[:-changing_count]
        changing_items = items[-changing_count:]
        if stable_items:
            text = self._append_items(text, name, list(map(loads_part, stable_items)), render)
            comma = _comma_after(stable_items[-1], changing_items, unread)
            skipped_bytes = len(json) - len(unread)
            self._cache.add(json, known.stride_hashes, skipped_bytes + comma, _ResumePoint(context, text))
        return self._append_items(text, name, list(map(loads_part, changing_items)), render)

    def _append_items(self, text: _HashedText, name: str, items: list[Any], render: Render) -> _HashedText:
        """Append parsed items of the field `name`. Raises TooDeep, or ApiError if there are too many media."""
        check_depth(items, self._max_field_depth)
        added = canonical.Rendering(self._max_media, text.media, text.has_media_ids)
        parts = array("Q")
        room = MAX_PARTS - len(text.outline)
        for item in items:
            start = len(added.text)
            render(item, added)
            if len(parts) <= room and len(added.text) > start:
                parts.append(new_part(name, item, added.text[start:]))
        has_reply = text.has_reply or any(map(canonical.is_reply, items))
        return self._append(text, added.text, has_reply, added.media, added.has_media_ids, text.outline + parts)

    def _append(
        self,
        text: _HashedText,
        added: bytes | bytearray,
        has_reply: bool = False,
        media: int = 0,
        has_media_ids: bool = False,
        outline: "array[int] | None" = None,
    ) -> _HashedText:
        """Append canonical text, and hash the blocks that it completes. The last four describe the whole result."""
        unhashed = text.tail + added
        new_blocks = chain(text.last_hash, unhashed, self._block_bytes)
        return _HashedText(
            last_hash=new_blocks[-1] if new_blocks else text.last_hash,
            blocks=text.blocks + array("Q", new_blocks),
            tail=unhashed[len(new_blocks) * self._block_bytes :],
            features=TextFeatures(*map(add, text.features, canonical.features(added))),
            has_reply=has_reply,
            media=media,
            has_media_ids=has_media_ids,
            outline=outline or text.outline,
        )

    def _as_prompt(self, text: _HashedText, opens_conversation: bool | None) -> Prompt:
        return Prompt(
            blocks=text.blocks,
            length=len(text.blocks) + len(text.tail) / self._block_bytes,
            features=text.features,
            opens_conversation=opens_conversation,
            has_media=text.media > 0,
            has_media_ids=text.has_media_ids,
            outline=text.outline if len(text.outline) <= MAX_PARTS else (),
        )


def _as_items(name: str, value: object) -> list[Any]:
    """Return the value of a prompt field as a list of items."""
    if isinstance(value, list):
        return value
    if isinstance(value, str) and name == "input":  # in Responses, this is short for one message from the user
        return [{"role": "user", "content": value}]
    return [value] if value else []


def _comma_after(item: msgspec.Raw, later_items: list[msgspec.Raw], json_list: bytes) -> int:
    """Return the offset of the comma that follows `item`, in a list that ends with `item` and then `later_items`.

    msgspec gives no offsets, so each item is found by searching backwards from the start of the one after it.
    """
    start = len(json_list)
    for later_item in reversed(later_items):
        start = json_list.rindex(later_item, 0, start)
    start = json_list.rindex(item, 0, start)
    return json_list.index(b",", start + len(item))


def _rough_length(prompt: object) -> int:
    """Return about how many tokens one prompt of a batch has."""
    if isinstance(prompt, str):
        return len(prompt) // TEXT_BYTES_PER_TOKEN
    if isinstance(prompt, list):
        return len(prompt)
    return 1
