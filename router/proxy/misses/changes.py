"""Compares the prompts of two turns: where the client changed the prompt, and how much of it the later one repeats."""

from typing import NamedTuple

from router.kvcache import common_blocks
from router.protocols.outline import Outline, PartKind, is_dialogue, is_listed, kind_of, size_of
from router.proxy.misses.turn import ServedTurn
from router.telemetry import MissCause

COMPACTED_SHARE = 0.5  # a changed prompt that is shorter than this share of the one before starts afresh


class Change(NamedTuple):
    """The first place where a prompt differs from the turn before."""

    cause: MissCause
    message: int | None  # counted from 1, if the place is in the list of messages
    later_tokens: int  # from there on, that the turn before had too. An estimate


def common_parts(one: Outline, other: Outline) -> int:
    """Return how many leading parts two outlines share."""
    if other[: len(one)] == one:
        return len(one)
    differences = (index for index, (mine, theirs) in enumerate(zip(one, other, strict=False)) if mine != theirs)
    return next(differences, len(other))


def extends(earlier: ServedTurn, turn: ServedTurn) -> bool:
    """Return whether a conversation's prompt begins with the whole of the earlier one."""
    return bool(earlier.outline) and turn.outline[: len(earlier.outline)] == earlier.outline


def unchanged_tokens(earlier: ServedTurn, turn: ServedTurn) -> int:
    """Return the tokens with which both prompts begin. This is exact if the client has only added to the prompt."""
    if extends(earlier, turn):
        return min(earlier.tokens, turn.tokens)
    common = common_blocks(earlier.blocks, turn.blocks)
    return round(common * min(earlier.tokens / earlier.length, turn.tokens / turn.length))


def continues(earlier: Outline, later: Outline) -> bool:
    """Return whether a prompt holds most of an earlier one's dialogue, and a new reply, whatever else has changed."""
    dialogue = [part for part in earlier if is_dialogue(part)]
    later_parts = set(later)
    kept = sum(part in later_parts for part in dialogue)
    return 2 * kept >= len(dialogue) > 0 and _has_new_reply(earlier, later)


def is_compaction(earlier: ServedTurn, turn: ServedTurn) -> bool:
    """Return whether the client has cut the conversation down. What is computed then is new, and no loss."""
    return turn.length < COMPACTED_SHARE * earlier.length


def find_change(earlier: ServedTurn, turn: ServedTurn) -> Change | None:
    """Return what the client changed in a conversation that it continues, or None if only the end differs."""
    before = earlier.outline
    after = turn.outline
    index = common_parts(before, after)
    if index in (len(before), len(after)) or not continues(before, after):
        return None
    tokens_per_byte = min(earlier.tokens / _size(before), turn.tokens / _size(after))
    later_tokens = round(_repeated_bytes(before[index:], after[index:]) * tokens_per_byte)

    kind = min(kind_of(before[index]), kind_of(after[index]))  # a part may have been added or removed
    if kind == PartKind.CACHE_NAME:
        return Change(MissCause.OPTIONS_CHANGED, None, later_tokens)
    if kind == PartKind.TOOL:
        return Change(MissCause.TOOLS_CHANGED, None, later_tokens)
    if kind == PartKind.SYSTEM and not any(map(is_dialogue, after[:index])):
        return Change(MissCause.SYSTEM_CHANGED, None, later_tokens)
    return Change(MissCause.MESSAGE_CHANGED, 1 + sum(map(is_listed, after[:index])), later_tokens)


def _repeated_bytes(before: Outline, after: Outline) -> int:
    """Return how much of the rest of a prompt the turn before had too. Both begin with the first part that differs.

    That part counts as repeated if it was edited in place, as a long system prompt is whose date has changed.
    """
    earlier_parts = set(before)
    repeated = sum(size_of(part) for part in after if part in earlier_parts)
    was_edited = kind_of(before[0]) == kind_of(after[0]) and after[0] not in earlier_parts and before[0] not in after
    if repeated and was_edited:
        repeated += min(size_of(before[0]), size_of(after[0]))
    return repeated


def _has_new_reply(earlier: Outline, later: Outline) -> bool:
    """Return whether the later prompt has a reply that the earlier lacks, as every next turn does."""
    earlier_replies = [part for part in earlier if kind_of(part) == PartKind.REPLY]
    later_replies = [part for part in later if kind_of(part) == PartKind.REPLY]
    return len(later_replies) > len(earlier_replies) or not set(later_replies) <= set(earlier_replies)


def _size(outline: Outline) -> int:
    return max(1, sum(map(size_of, outline)))
