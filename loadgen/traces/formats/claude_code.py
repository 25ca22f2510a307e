"""Claude Code conversations: one JSON document each, with its own clock and its own block ids."""

import re
from typing import Any

import msgspec

from loadgen.traces.rows import Recording, Row, json_error, plain, read_row
from router.inputs import InputError


def recognises(head: bytes) -> bool:
    return head.lstrip().startswith(b"{") and bool(re.search(rb'(?i)"requests"\s*:\s*\[', head))


def read(name: str, data: bytes, recording: Recording) -> None:
    try:
        document = _entry(msgspec.json.decode(data), name)
    except (ValueError, RecursionError) as error:
        raise json_error(data, error, name) from None
    if "blocksize" in document:
        recording.state_block_size(document["blocksize"], name)
    recording.time_unit = "s"
    conversation = str(document.get("id") or name)
    if conversation in recording.conversations:
        conversation = name
    recording.conversations.add(conversation)
    for row in _agent_rows(document, f"{name}, request", conversation, 0.0):
        row.conversation = conversation
        recording.rows.append(row)


def _entry(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{where}: expected a JSON object")
    return {plain(key): item for key, item in value.items()}


def _agent_rows(agent: dict[str, Any], place: str, session_id: str, start_s: float) -> list[Row]:
    """The rows of an agent and of its sub-agents, whose clocks start again at 0."""
    if not isinstance(agent.get("requests"), list):
        raise InputError(f"{place}s: expected a list")
    rows = []
    reply_end_s = start_s
    for number, value in enumerate(agent["requests"], 1):
        where = f"{place} {number}"
        entry = _entry(value, where)
        sent_s = start_s + _seconds(entry, "t", where)
        if "requests" in entry:
            rows += _agent_rows(entry, f"{where}, request", f"{session_id}/agent-{number}", sent_s)
            continue
        row = read_row(value, place, number)
        row.timestamp, row.session_id = sent_s, session_id
        if row.think_time is None:
            row.think_time = max(0.0, sent_s - reply_end_s)
        reply_end_s = sent_s + (_seconds(entry, "apitime", where) if entry.get("apitime") else 0.0)
        rows.append(row)
    return rows


def _seconds(entry: dict[str, Any], key: str, where: str) -> float:
    try:
        return msgspec.convert(entry.get(key), float, strict=False)
    except msgspec.ValidationError:
        raise InputError(f"{where}, field {key}: expected seconds, not {entry.get(key)!r:.60}") from None
