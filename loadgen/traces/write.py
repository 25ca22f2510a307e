"""Writes a trace as chat-trace JSON lines, which read back as the same sessions, times and shared prefixes."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import msgspec

from loadgen.traces.files import OPENERS
from loadgen.traces.records import FORMAT, VERSION
from loadgen.traces.trace import Trace


def write_trace(trace: Trace, path: Path) -> None:
    """The trace needs a clock. The file is compressed as its name says, and appears whole or not at all."""
    unfinished = path.with_name(f".{path.name}.part")
    try:
        with OPENERS.get(path.suffix.lower(), open)(unfinished, "wb") as file:
            file.writelines(msgspec.json.encode(line) + b"\n" for line in _lines(trace))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _lines(trace: Trace) -> Iterator[dict[str, object]]:
    header: dict[str, object] = {"format": FORMAT, "version": VERSION, "block_size": trace.block_size, "time_unit": "s"}
    marks = {"inferred_sessions": trace.inferred, "guessed": trace.guesses}
    yield header | {key: value for key, value in marks.items() if value}
    # Small numbers keep the file small, and survive tools that read every number as a float.
    numbers: dict[int, int] = defaultdict(count().__next__)
    last_chat: dict[str, int] = {}
    for chat_id, (time_s, session, turn) in enumerate(trace.in_order()):
        name = session.parent if trace.inferred and session.parent else session.id
        hashes = trace.block_hashes(session, turn, trace.block_size, partial=True)
        row = {
            "chat_id": chat_id,
            "parent_chat_id": last_chat.get(name, -1),
            "session_id": name,
            "timestamp": time_s,
            "input_length": turn.input_tokens,
            "output_length": turn.output_tokens,
            "hash_ids": list(map(numbers.__getitem__, hashes)),
        }
        if turn.think_s is not None:
            row["think_time"] = round(turn.think_s, 6)
        if turn.logged_cached_tokens is not None:
            row["cached_tokens"] = turn.logged_cached_tokens
        if session.parent and not trace.inferred:
            row["parent_session_id"] = session.parent
        if not session.named:
            row["named"] = False
        last_chat[name] = chat_id
        yield row
