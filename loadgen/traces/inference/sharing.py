"""Works out what the prompts share: the block ids of each prompt, and the session that it belongs to."""

from typing import NamedTuple

from loadgen.traces.blocks import SessionCache
from loadgen.traces.inference.block_ids import chain_block_ids, convert_ids_to_pieces
from loadgen.traces.inference.block_size import BlockSize, size_for_inferred_ids
from loadgen.traces.inference.deltas import expand_deltas
from loadgen.traces.inference.prefixes import find_matches, note_how_prefixes_were_found
from loadgen.traces.inference.sessions import join_unmarked_rows, names_as_marked, names_from_ids
from loadgen.traces.inference.times import RowTimes
from loadgen.traces.rows import Recording, RequestRow
from loadgen.traces.trace import BlockIds

HIT_RATIO_TOLERANCE = 0.05  # how far our hit ratio may fall short of the log's before the prefixes count as a guess


class Sharing(NamedTuple):
    """What the prompts of a list of rows share. Each list has an item for each row."""

    block_ids: list[BlockIds]
    session_names: list[str]
    block_size: BlockSize


def work_out_sharing(
    rows: list[RequestRow], times: RowTimes, size: BlockSize, marks_sessions: bool, recording: Recording
) -> Sharing:
    """Take the prefixes from the file's block ids if those can be used as they are, and else match the prompts."""
    has_ids = any(row.hash_ids for row in rows)
    has_text = any(row.pieces for row in rows)
    has_logged_hits = any(row.cached_tokens for row in rows)
    marked_names = names_as_marked(rows) if marks_sessions else []
    has_deltas = marks_sessions and expand_deltas(rows, marked_names, recording)
    can_match_by_lengths = not has_ids and (marks_sessions or has_logged_hits)
    if has_text or has_deltas or size.needs_scaling or can_match_by_lengths:
        return _from_matches(rows, times, size, marked_names or names_as_marked(rows), has_ids, recording)

    if not has_ids:
        note_how_prefixes_were_found(rows, [], recording)
    block_ids = chain_block_ids(rows, size.tokens)
    return Sharing(block_ids, marked_names or names_from_ids(rows, block_ids, size.tokens), size)


def _from_matches(
    rows: list[RequestRow], times: RowTimes, size: BlockSize, names: list[str], has_ids: bool, recording: Recording
) -> Sharing:
    """Match each prompt to an earlier one, and give it the ids of the whole blocks that the two have in common."""
    if size.needs_scaling:
        convert_ids_to_pieces(rows)
    matches = find_matches(rows, names, times.starts_s.tolist(), has_ids)
    if not has_ids:
        note_how_prefixes_were_found(rows, matches, recording)
    if not size.is_fixed:
        size = size_for_inferred_ids(rows)

    block_ids = chain_block_ids(rows, size.tokens)
    for ids, match in zip(block_ids, matches, strict=True):
        if match:
            shared_blocks = match.tokens // size.tokens
            ids[:shared_blocks] = block_ids[match.earlier][:shared_blocks]
    join_unmarked_rows(rows, names, matches)
    return Sharing(block_ids, names, size)


def compare_with_logged_hits(rows: list[RequestRow], sharing: Sharing, recording: Recording) -> None:
    """Tell the user the log's own hit ratio, if it has one, beside that of the prefixes that we found."""
    logged_hits = [row.cached_tokens for row in rows if row.cached_tokens is not None]
    if not logged_hits:
        return
    cache = SessionCache()
    ideal_hits = (
        min(row.input_length, cache.add(session, ids) * sharing.block_size.tokens)
        for row, session, ids in zip(rows, sharing.session_names, sharing.block_ids, strict=True)
    )
    input_tokens = sum(row.input_length for row in rows)
    logged_ratio = sum(logged_hits) / input_tokens
    ideal_ratio = sum(ideal_hits) / input_tokens
    note = f"Hit ratio: {logged_ratio:.1%} in the log; {ideal_ratio:.1%} as read, with one unbounded cache."
    if ideal_ratio < logged_ratio - HIT_RATIO_TOLERANCE:
        note += " So the prompts shared more than was read, perhaps with earlier traffic."
        recording.note_guess("prefixes", note)
    else:
        recording.notes.append(note)
