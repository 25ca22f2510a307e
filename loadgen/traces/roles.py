"""Where the earlier replies lie in a trace's prompts. They show a router whether a prompt opens a conversation."""

from bisect import bisect_left
from collections.abc import Sequence


class Roles:
    """Show it one workload's prompts as they are sent. A later turn's new part opens with the previous reply.

    A block keeps the roles with which it was first sent, or a chat template would part prompts that share it.
    """

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._seen: set[int] = set()
        self._reply_tokens: dict[int, int] = {}  # the blocks that open with an assistant message, and its length

    def replies(self, blocks: Sequence[int], tokens: int, previous_reply_tokens: int) -> list[tuple[int, int]]:
        """The tokens at which each assistant message starts and ends. `blocks` includes the partial last one."""
        known = bisect_left(blocks, True, key=lambda block: block not in self._seen)
        self._seen.update(blocks[known:])
        if previous_reply_tokens and known < len(blocks) and self._block_size > 2:
            # A reply stays inside its block, so that the next block is the user's whichever it is.
            self._reply_tokens[blocks[known]] = min(previous_reply_tokens, self._block_size - 2)
        spans = []
        for index, block in enumerate(blocks):
            if block in self._reply_tokens:
                start = max(1, index * self._block_size)
                if start < (end := min(start + self._reply_tokens[block], tokens - 1)):
                    spans.append((start, end))
        return spans
