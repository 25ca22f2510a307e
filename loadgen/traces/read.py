"""Reads the trace at a path, by running the steps that the package's docstring lists."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from loadgen.traces.inference.block_size import choose_block_size
from loadgen.traces.inference.lengths import usable_rows
from loadgen.traces.inference.sessions import build_sessions, separate_sub_agents
from loadgen.traces.inference.sharing import compare_with_logged_hits, work_out_sharing
from loadgen.traces.inference.times import read_times, sort_by_time
from loadgen.traces.readers.dispatch import read_recording
from loadgen.traces.trace import Trace


@contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """Pause the garbage collector. Reading makes millions of objects and no cycles, so it would only cost time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_garbage_collector_paused()
def read_trace(
    path: Path, block_size: int | None = None, time_unit: str | None = None, columns: Mapping[str, str] | None = None
) -> Trace:
    """Read a file, a folder or an archive. The other arguments overrule what would be worked out from it."""
    recording = read_recording(path, columns)
    rows = usable_rows(recording, path)
    times = read_times(rows, time_unit, recording)
    rows, times = sort_by_time(rows, times)
    separate_sub_agents(rows)
    local_ids = all(row.id_scope and row.hash_ids for row in rows)
    marks_sessions = any(row.marks_session for row in rows)

    size = choose_block_size(rows, block_size, recording)
    sharing = work_out_sharing(rows, times, size, marks_sessions, recording)
    compare_with_logged_hits(rows, sharing, recording)

    sessions_inferred = recording.sessions_inferred or not marks_sessions
    sessions = build_sessions(rows, times, sharing.block_ids, sharing.session_names, sessions_inferred)
    if sessions_inferred:
        recording.note_guess("sessions", f"The trace marks no sessions; its prompts suggest {len(sessions):,}.")
    if times.unit.is_guess and times.starts_s.any():  # if all times are equal, their unit makes no difference
        recording.guesses.append("time unit")
    summary = (
        f"Read as {recording.format_name}. "
        f"Block size: {sharing.block_size.tokens} tokens ({sharing.block_size.reason}). "
        f"Time unit: {times.unit.name} ({times.unit.reason})."
    )
    return Trace(
        name=path.name or str(path),
        sessions=sessions,
        block_size=sharing.block_size.tokens,
        time_unit=times.unit.name,
        has_clock=times.has_clock,
        # With no times, a turn can only wait for the one before it.
        sessions_inferred=sessions_inferred and times.has_clock,
        notes=(summary, *recording.notes),
        guesses=tuple(dict.fromkeys(recording.guesses)),
        local_ids=local_ids,
    )
