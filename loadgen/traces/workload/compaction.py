"""Compacts the conversations that outgrow a context, as coding agents do.

An agent whose context is full asks the model for a summary, and goes on with that in place of its history:

    recorded     [ system prompt | history ........................ | newer turns ]
    compacted    [ system prompt | summary | newer turns ]

The lengths are medians of the 84 compactions in the public Claude Code traces: 14,000 tokens stay cached, and the next
prompt has 35,000. Those traces leave out the request for the summary, so the length of its reply is an assumption.
"""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from loadgen.formatting import counted
from loadgen.traces.trace import Session, Trace, TraceTotals, Turn, blocks_covering, mix64

SYSTEM_PROMPT_TOKENS = 14_000  # with the tools' definitions
SUMMARY_TOKENS = 21_000  # with the files that the agent reads again
SUMMARY_REPLY_TOKENS = 4_000  # the part of the summary that the model writes
FULL_SIZE_CONTEXT = 131_072  # in a smaller context, these three shrink in proportion


def compact(trace: Trace, context: int) -> Trace:
    """Return the trace with its conversations compacted to fit the context, and a note if that changed any.

    A session that fits is unchanged. So is a lone request, which has no history to summarize.
    """
    sessions = tuple(_compact_session(session, context, trace.block_size) for session in trace.sessions)
    changed = sum(new is not old for new, old in zip(sessions, trace.sessions, strict=True))
    if not changed:
        return trace

    compacted = replace(trace, sessions=sessions)
    if trace.totals_before_cuts:  # compacting is not a cut, so it must not count as one
        totals = zip(trace.totals_before_cuts, trace.totals, compacted.totals, strict=True)
        shifted = TraceTotals._make(before_cuts - old + new for before_cuts, old, new in totals)
        compacted = replace(compacted, totals_before_cuts=shifted)
    return compacted.with_note(
        f"Compacted {changed:,} of {counted(len(sessions), 'session(s)')} to fit the context of {context:,} tokens. "
        f"That adds {counted(compacted.requests - trace.requests, 'request(s)')} for summaries, and takes the mean "
        f"prompt from {trace.input_tokens / trace.requests:,.0f} to "
        f"{compacted.input_tokens / compacted.requests:,.0f} tokens."
    )


@dataclass(frozen=True)
class _Compactor:
    """Shortens one session's prompts.

    Each compaction frees the same number of blocks, so a prompt's recorded length says how many came before it.
    Prompts that were equal up to a block therefore stay so, if they have been compacted equally often.
    """

    block_size: int
    system_blocks: int
    summary_blocks: int
    full_blocks: int  # a longer prompt is compacted
    summary_reply_tokens: int

    @property
    def freed_blocks(self) -> int:
        return self.full_blocks - self.system_blocks - self.summary_blocks

    def compactions_before(self, turn: Turn) -> int:
        excess_blocks = blocks_covering(turn.input_tokens, self.block_size) - self.full_blocks
        return max(0, blocks_covering(excess_blocks, self.freed_blocks))

    def summary_id(self, turn: Turn, compactions: int) -> int:
        """Return the id of the last block that a summary replaces. Ids are chained, so it stands for all of them."""
        return int(turn.block_ids[self._summarized_blocks(compactions) - 1])

    def shortened(self, turn: Turn, compactions: int) -> Turn:
        """Return the turn as it is after this many compactions."""
        if compactions == 0:
            return turn
        summary_id = np.uint64(self.summary_id(turn, compactions))
        summary = mix64(np.arange(self.summary_blocks, dtype=np.uint64)) ^ summary_id
        newer = mix64(turn.block_ids[self._summarized_blocks(compactions) :]) ^ summary_id
        return replace(
            turn,
            input_tokens=turn.input_tokens - compactions * self.freed_blocks * self.block_size,
            block_ids=np.concatenate([turn.block_ids[: self.system_blocks], summary, newer]),
            shared_blocks=min(turn.shared_blocks, self.system_blocks),
            logged_cached_tokens=None,
        )

    def summary_request(self, turn: Turn, compactions: int) -> Turn:
        """Return the request for the summary that a turn needs. Its prompt is the full context."""
        overfull = self.shortened(turn, compactions - 1)
        return replace(
            overfull,
            input_tokens=self.full_blocks * self.block_size,
            output_tokens=self.summary_reply_tokens,
            block_ids=overfull.block_ids[: self.full_blocks],
            shared_blocks=min(overfull.shared_blocks, self.full_blocks),
            logged_cached_tokens=None,
        )

    def _summarized_blocks(self, compactions: int) -> int:
        """Return how many of a recorded prompt's leading blocks come before its newer turns."""
        return self.full_blocks + (compactions - 1) * self.freed_blocks


def _compact_session(session: Session, context: int, block_size: int) -> Session:
    fits = all(turn.input_tokens + turn.output_tokens <= context for turn in session.turns)
    if fits or len(session.turns) == 1:
        return session
    compactor = _compactor_for(session, context, block_size)
    if compactor.freed_blocks < 1:  # the context is only a block or two
        return session

    turns: list[Turn] = []
    summaries = set()
    # A session that opens with a long prompt was resumed, and has been compacted before.
    previous_compactions = compactor.compactions_before(session.turns[0])
    for turn in session.turns:
        compactions = compactor.compactions_before(turn)
        shortened = compactor.shortened(turn, compactions)
        if compactions:
            summary_id = compactor.summary_id(turn, compactions)
            # After a short side request, such as one for a title, the agent goes on with the summary that it has.
            if compactions > previous_compactions and summary_id not in summaries:
                turns.append(compactor.summary_request(turn, compactions))
                shortened = replace(shortened, think_s=0.0)  # the pause came before the summary
            summaries.add(summary_id)
        turns.append(shortened)
        previous_compactions = compactions
    is_changed = any(map(compactor.compactions_before, session.turns))
    return replace(session, turns=tuple(turns)) if is_changed else session


def _compactor_for(session: Session, context: int, block_size: int) -> _Compactor:
    """Return a compactor that leaves room for the session's longest reply, up to half of the context."""
    scale = min(1.0, context / FULL_SIZE_CONTEXT)
    summary_reply_tokens = max(1, round(SUMMARY_REPLY_TOKENS * scale))
    longest_reply = max(summary_reply_tokens, *(turn.output_tokens for turn in session.turns))
    reply_room = min(longest_reply, context // 2)
    return _Compactor(
        block_size=block_size,
        system_blocks=round(SYSTEM_PROMPT_TOKENS * scale) // block_size,
        summary_blocks=blocks_covering(round(SUMMARY_TOKENS * scale), block_size),
        full_blocks=(context - reply_room) // block_size,
        summary_reply_tokens=summary_reply_tokens,
    )
