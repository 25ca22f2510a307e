"""AIPerf's rows hold only what a turn adds to its session. Dynamo's look the same, and hold whole prompts."""

from collections.abc import Sequence
from statistics import fmean

from loadgen.traces.rows import Recording, Row


def make_prompts_whole(rows: list[Row], names: Sequence[str], recording: Recording) -> bool:
    """Whether any row was lengthened by the prompt and the reply before it. Afterwards `adds` marks those."""
    if recording.whole_prompts and not any(row.adds for row in rows):
        return False
    pairs = []
    last: dict[str, Row] = {}
    for row, name in zip(rows, names, strict=True):
        if name in last:
            pairs.append((last[name], row))
        last[name] = row
    unsaid = [(before, row) for before, row in pairs if row.adds is None and row.chat_id is None]
    if unsaid and not recording.whole_prompts and _are_additions(unsaid, recording):
        for _, row in unsaid:
            row.adds = True
    if added := [(before, row) for before, row in pairs if row.adds]:
        recording.notes.append(
            "Later turns hold only what they add, as AIPerf's do, so the earlier prompts and replies "
            'are added to them. A "context_mode": "whole" in a row says otherwise.'
        )
    for before, row in added:
        row.input_length += before.input_length + before.output_length
        row.hash_ids = row.pieces = None
    return bool(added)


def _are_additions(pairs: list[tuple[Row, Row]], recording: Recording) -> bool:
    scripted = any(row.timestamp is None for _, row in pairs)
    if any(row.cached_tokens for _, row in pairs):
        return False
    grow = fmean(row.input_length > before.input_length for before, row in pairs) > 0.8
    if not (scripted or pairs[0][1].hash_ids):
        if not (grow or pairs[0][1].pieces):
            note = "Many turns are no longer than the one before, but each row is taken as a whole prompt."
            recording.guess("prompt lengths", f'{note} A "context_mode": "deltas" in a row says otherwise.')
        return False
    begin_alike = [_first_block(row) == _first_block(before) for before, row in pairs if _first_block(row) is not None]
    if begin_alike and fmean(begin_alike) > 0.1:
        return False
    if begin_alike and scripted:
        return True
    if begin_alike and (grow or all(row.input_length == before.input_length for before, row in pairs)):
        recording.guess("prompt lengths", "The turns of a session share nothing; each row is taken as a whole prompt.")
        return False
    recording.guesses.append("prompt lengths")
    return not grow


def _first_block(row: Row) -> int | None:
    blocks = row.hash_ids or (row.pieces.hashes if row.pieces else ())
    return blocks[0] if blocks else None
