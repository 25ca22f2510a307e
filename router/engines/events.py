"""Decodes KV events, in which an engine says which blocks it has stored and removed. The engines share one format."""

from array import array
from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from router.kvcache import Key, Medium


class SharedLocation(Enum):
    """A place for blocks that is not one of the worker's own tiers."""

    POOL = auto()


BlockLocation = Medium | SharedLocation


class BlocksStored(NamedTuple):
    """The engine has cached a run of consecutive blocks."""

    keys: list[Key]  # the engine's own hashes of the blocks
    parent: Key | None  # of the block before the first
    tokens: "array[int]"  # of all the blocks; empty where the engine only names blocks that it has copied to the host
    medium: BlockLocation
    lora: str | None
    salt: str | None
    tag: str | None  # the `session_tag` of the request that computed them


class BlocksRemoved(NamedTuple):
    """The engine has evicted some blocks."""

    keys: list[Key]
    medium: BlockLocation


class CacheCleared(NamedTuple):
    """All that earlier events said is void."""

    cause: str = "reset"  # of the engine's cache; or a `restart` of the engine, or a `gap` in the events


class MalformedEvent(NamedTuple):
    """An event, or a whole batch, that could not be read."""


Event = BlocksStored | BlocksRemoved | CacheCleared | MalformedEvent

_LOCATIONS: dict[str | None, BlockLocation] = {
    None: Medium.GPU,
    "GPU": Medium.GPU,
    "CPU": Medium.HOST,  # LMCache's connector writes this for its pool too, so only the worker's set-up can tell
    "CPU_PINNED": Medium.HOST,
    "cpu": SharedLocation.POOL,  # from Mooncake's connector
}

_BLOCK_EVENT_FIELDS = {
    "BlockStored": ("type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
    "BlockRemoved": ("type", "block_hashes", "medium"),
}
"""The events about blocks, each with the order of its fields when it is sent as an array and not as a map."""

_FULL_ATTENTION_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
"""A hybrid model's other layers drop the blocks that leave their window, which costs a later turn nothing."""


class _Batch(msgspec.Struct, array_like=True):
    time: Any
    events: list[Any]


class _Fields(msgspec.Struct):
    """A `BlockStored` or `BlockRemoved` event as the engine sends it."""

    type: str
    block_hashes: list[int | bytes] = []
    parent_block_hash: int | bytes | None = None
    token_ids: list[Any] = []
    block_size: int = 0
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    cache_salt: str | None = None
    extra_keys: list[list[Any] | None] | None = None  # for each block, what else went into its hash
    session_id: str | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    locality: str | None = None
    ownership: str | None = None

    def key(self, block_hash: int | bytes) -> Key:
        """Return a block's key. Each group of a hybrid model's layers stores and evicts the same hashes on its own."""
        return (self.group_idx, block_hash) if self.group_idx else block_hash


def session_tag(session_id: str) -> str:
    """Return the tag by which the router recognises a session's blocks in KV events.

    It is a hash, since the id holds a hash of the session's prompt, and events reach whoever subscribes.
    """
    return xxh3_64_hexdigest(session_id.encode(errors="replace"))


def decode(payload: bytes) -> list[Event]:
    """Return the events in one batch, without those of unknown types and those about disks or other workers."""
    try:
        batch = msgspec.msgpack.decode(payload, type=_Batch)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return [MalformedEvent()]
    events: list[Event] = []
    for raw in batch.events:
        try:
            event = _decode_event(raw)
        except (msgspec.ValidationError, ValueError, TypeError, LookupError, OverflowError):
            event = MalformedEvent()
        if event is not None:
            events.append(event)
    return events


def _decode_event(raw: Any) -> Event | None:
    """Return one event, or None if it is of no use to the router."""
    if isinstance(raw, list):
        names = _BLOCK_EVENT_FIELDS.get(raw[0], ("type",))
        raw = dict(zip(names, raw, strict=False))
    if raw["type"] == "AllBlocksCleared":
        return CacheCleared()
    if raw["type"] not in _BLOCK_EVENT_FIELDS:
        return None

    fields = msgspec.convert(raw, _Fields, builtin_types=(bytes,))
    location = _LOCATIONS.get(fields.medium)
    belongs_to_another = fields.ownership or fields.locality == "REMOTE"
    if location is None or belongs_to_another:
        return None
    keys = list(map(fields.key, fields.block_hashes))
    if fields.type == "BlockRemoved":
        return BlocksRemoved(keys, location)
    if fields.kv_cache_spec_kind not in _FULL_ATTENTION_KINDS:
        return None
    return BlocksStored(
        keys=keys,
        parent=None if fields.parent_block_hash is None else fields.key(fields.parent_block_hash),
        tokens=_tokens(fields),
        medium=location,
        lora=_lora(fields),
        salt=_salt(fields),
        tag=fields.session_id,
    )


def _tokens(fields: _Fields) -> "array[int]":
    """Return the token ids of all the stored blocks. Raises ValueError if they do not fill the blocks exactly."""
    ids = fields.token_ids
    if ids and isinstance(ids[0], list):  # under EAGLE decoding, each token may be paired with the next
        ids = [pair[0] for pair in ids]
    if ids and len(ids) != len(fields.block_hashes) * fields.block_size:
        raise ValueError("the tokens do not fill the blocks")
    return array("q", ids)


def _lora(fields: _Fields) -> str | None:
    """Return the name of the blocks' LoRA, or a stand-in for it if the event has only its number."""
    if fields.lora_name:
        return fields.lora_name
    return f"#{fields.lora_id}" if fields.lora_id else None


def _salt(fields: _Fields) -> str | None:
    """Return the blocks' cache salt, from a field of its own or else from the first block's extra keys."""
    if fields.cache_salt:
        return fields.cache_salt
    if not fields.extra_keys:
        return None
    extra_keys = fields.extra_keys[0] or []  # the LoRA's name, the images and the salt, in that order
    if fields.lora_name:
        extra_keys = extra_keys[1:]
    return next((key for key in extra_keys if isinstance(key, str)), None)
