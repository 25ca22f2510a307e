"""Turns live requests into rows of a trace: times, lengths, sessions and salted block ids, and no text."""

import secrets
from bisect import bisect_left
from collections import OrderedDict
from itertools import count
from typing import Any, NamedTuple, TypeVar

from xxhash import xxh3_64_intdigest

from router.core.request import Request

KNOWN_BLOCKS = 200_000
KNOWN_SESSIONS = 50_000

K = TypeVar("K")
V = TypeVar("V")


class Captured(NamedTuple):
    arrived_s: float
    ended_s: float
    session: str
    request: Request
    input_tokens: int
    output_tokens: int


def header(block_size: int) -> dict[str, Any]:
    return {"format": "prefill-router-trace", "version": 1, "block_size": block_size, "time_unit": "s"}


class TraceRows:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._salt = secrets.randbits(64)  # never written, so nobody can test a guessed prompt against the ids
        self._chat_ids = count(secrets.randbits(20) << 32)  # apart from those of a capture appended to
        self._ends: OrderedDict[int, float] = OrderedDict()  # where each prompt block ends, in tokens
        self._last_turns: OrderedDict[str, tuple[int, float]] = OrderedDict()

    def __call__(self, turn: Captured) -> dict[str, Any]:
        chat_id = next(self._chat_ids)
        parent, parent_ended_s = self._last_turns.get(turn.session, (-1, None))
        _remember(self._last_turns, turn.session, (chat_id, turn.ended_s), KNOWN_SESSIONS)
        row = {
            "chat_id": chat_id,
            "parent_chat_id": parent,
            "session_id": f"{self._salted(turn.session):x}",
            "timestamp": round(turn.arrived_s, 3),
            "input_length": turn.input_tokens,
            "output_length": turn.output_tokens,
            "hash_ids": self._token_blocks(turn, chat_id),
        }
        if parent_ended_s is not None:
            row["think_time"] = round(max(0, turn.arrived_s - parent_ended_s), 3)
        return row if turn.request.session_name else row | {"named": False}

    def _token_blocks(self, turn: Captured, chat_id: int) -> list[int]:
        """Text is cut in bytes. A token block takes its id from the text block in which it ends.

        A text block keeps the place that it was first given, so that every turn cuts a shared prefix alike.
        """
        ends: list[float] = []
        for done, block in enumerate(turn.request.blocks):
            start = ends[-1] if ends else 0
            ends.append(
                self._ends.get(block) or start + max(0, turn.input_tokens - start) / (turn.request.length - done)
            )
            _remember(self._ends, block, ends[-1], KNOWN_BLOCKS)
        ids = []
        for end in range(self._block_size, turn.input_tokens + self._block_size, self._block_size):
            within = bisect_left(ends, end - 0.01)
            whole = within < len(ends) and end <= turn.input_tokens
            ids.append(self._salted(f"{end}/{turn.request.blocks[within]}" if whole else f"{end}+{chat_id}"))
        return ids

    def _salted(self, text: str) -> int:
        return xxh3_64_intdigest(text.encode(), self._salt) >> 11  # exact in any JSON reader


def _remember(table: OrderedDict[K, V], key: K, value: V, most: int) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > most:
        table.popitem(last=False)
