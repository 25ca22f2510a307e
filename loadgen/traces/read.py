"""From a path to a `Trace`: reads the files, settles the units, and groups the rows into sessions."""

import re
from collections.abc import Iterator
from pathlib import Path

from loadgen.traces.blocks import BlockSet, are_chained, chain, work_out_block_size
from loadgen.traces.files import trace_files
from loadgen.traces.formats import FORMATS
from loadgen.traces.rows import Recording, Row
from loadgen.traces.times import read_times
from loadgen.traces.trace import Ids, Session, Trace, Turn
from router.inputs import InputError

HEAD_BYTES = 4_096
CHAIN_CHECK_ROWS = 100  # only for a note: ids are chained whatever it finds


def read_trace(path: Path, block_size: int | None = None, time_unit: str | None = None) -> Trace:
    recording = _read_files(path)
    rows = [row for row in recording.rows if row.input_length]
    if not rows:
        raise InputError(f"{path}: the trace is empty; expected at least one request with a prompt")
    notes = recording.notes
    if empty := len(recording.rows) - len(rows):
        notes.append(f"Left out {empty:,} requests with an empty prompt.")

    size, size_reason = block_size or recording.block_size, ""
    if size is None:
        size, size_reason = work_out_block_size(rows)
    times, unit, unit_reason = read_times(rows, time_unit, recording.time_unit)
    size_reason = size_reason or ("as given" if block_size else "stated in the trace")
    notes.insert(0, f"Block size: {size} tokens ({size_reason}). Time unit: {unit} ({unit_reason}).")

    order = times.argsort(kind="stable")
    if rows[0].conversation is not None:  # no common clock, so conversations keep the order of their files
        rank = {name: index for index, name in enumerate(dict.fromkeys(row.conversation for row in rows))}
        order = order[sorted(range(len(rows)), key=lambda index: rank[rows[order[index]].conversation])]
    rows, times = [rows[index] for index in order.tolist()], times[order]
    notes += _notes_on_ids(rows, size)
    ids = list(chain(rows, size))

    unmarked = all(row.session_id is None and row.parent_chat_id is None for row in rows)
    names = _inferred_sessions(rows, ids, size) if unmarked else _marked_sessions(rows)
    inferred = unmarked or recording.inferred
    sessions = _group(rows, times.tolist(), ids, names, inferred)
    if inferred:
        notes.append(f"The trace marks no sessions; {len(sessions):,} were inferred from its prompts.")
    has_ids = any(row.hash_ids for row in rows)
    unsure = {"prefixes": not has_ids, "sessions": inferred, "time unit": unit_reason.startswith("assumed")}
    guesses = tuple(name for name, guessed in unsure.items() if guessed)
    has_clock = rows[0].conversation is None
    return Trace(path.name or str(path), sessions, size, unit, has_clock, inferred, tuple(notes), guesses)


def _read_files(path: Path) -> Recording:
    recording = Recording()
    first_file: dict[str, str] = {}
    for name, data in trace_files(path):
        data = _unwrap(data)
        if not data or data.isspace():
            continue
        if b"\0" in data[:8]:
            raise InputError(f"{name}: not UTF-8 text; save it as UTF-8 CSV or JSON lines")
        kind = next(kind for kind, reader in FORMATS.items() if reader.recognises(data[:HEAD_BYTES]))
        first_file.setdefault(kind, name)
        if len(first_file) > 1:
            mixed = " and ".join(f"{file} is {kind}" for kind, file in first_file.items())
            raise InputError(f"{path} holds different traces ({mixed}); name one of them")
        FORMATS[kind].read(name, data, recording)
    return recording


def _unwrap(data: bytes) -> bytes:
    """Drops a Markdown fence around a pasted trace, or a comment above it, and keeps the line numbers."""
    wrapper = re.match(rb"(```|//).*", data)
    return data[wrapper.end() :].rstrip(b"`\r\n") if wrapper else data


def _notes_on_ids(rows: list[Row], block_size: int) -> Iterator[str]:
    if without := sum(not row.hash_ids and row.input_length >= block_size for row in rows):
        yield f"{without:,} requests have no block ids, so their prompts share nothing."
    misfits = [r for r in rows if r.hash_ids and abs(len(r.hash_ids) * block_size - r.input_length) >= block_size]
    if misfits:
        yield (
            f"{len(misfits):,} requests have too many or too few ids for blocks of {block_size} (the first: "
            f"{misfits[0].place} {misfits[0].number}). Spare ids are ignored; blocks without one share nothing."
        )
    if not are_chained(rows[:CHAIN_CHECK_ROWS]):
        yield "The block ids were not prefix-chained, and have been chained."


def _marked_sessions(rows: list[Row]) -> Iterator[str]:
    """A row's `session_id`, else its parent's session. A negative parent starts one; an unseen parent names one."""
    taken = {row.session_id for row in rows}
    session_of: dict[str | None, str] = {}
    for index, row in enumerate(rows):
        name, parent = row.session_id, row.parent_chat_id
        if name is None:
            starts = parent is None or (parent.startswith("-") and parent[1:].isdigit())
            root = row.chat_id if starts else parent
            if not starts and parent in session_of:
                name = session_of[parent]
            else:
                name = root if root is not None and root not in taken else f"{root or 'row'}@{index}"
                taken.add(name)
                session_of[root] = name
        session_of[row.chat_id] = name
        yield name


def _inferred_sessions(rows: list[Row], ids: list[Ids], block_size: int) -> Iterator[str]:
    """A prompt continues the session whose last prompt is the longest known prefix of it, in whole blocks."""
    seen = BlockSet()
    tips: dict[int, str] = {}
    started = 0
    for row, blocks in zip(rows, ids, strict=True):
        whole = blocks[: row.input_length // block_size if row.hash_ids else 0]
        known = seen.add(whole)
        continued = tips.pop(whole.item(known - 1), None) if known else None
        name = continued or str(started := started + 1)
        # A new session that holds only known blocks, such as a common system prompt, has nothing to be known by.
        if continued or known < len(whole):
            tips[whole.item(-1)] = name
        yield name


def _group(
    rows: list[Row], times: list[float], ids: list[Ids], names: Iterator[str], inferred: bool
) -> tuple[Session, ...]:
    firsts: dict[str, tuple[Row, float]] = {}
    turns: dict[str, list[Turn]] = {}
    for row, time_s, blocks, name in zip(rows, times, ids, names, strict=True):
        if name in firsts:
            offset_s = round(time_s - firsts[name][1], 6)
            turns[name].append(Turn(offset_s, row.think_time, row.input_length, row.output_length, blocks))
        else:
            firsts[name] = row, time_s
            turns[name] = [Turn(0.0, None, row.input_length, row.output_length, blocks)]
    return tuple(
        Session(
            name,
            row.named and not inferred,
            start_s,
            tuple(turns[name]),
            parent=row.conversation if row.conversation != name else None,
        )
        for name, (row, start_s) in firsts.items()
    )
