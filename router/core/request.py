"""What the scheduler knows of a request and of its reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(slots=True)
class Request:
    model: str
    blocks: Sequence[int]
    """Chained hashes of the prompt's whole blocks: equal hashes mean equal prefixes."""
    tokens: int
    length: float
    """The prompt's length in blocks, the partial last one included."""
    known: tuple[int, float] = (0, 0.0)
    """A number of leading blocks and their true token count, where an engine has reported it."""
    session_name: str | None = None
    opening: bool | None = None
    """Whether the prompt holds no earlier reply. Unknown for prompts that are not conversations."""
    may_hand_off: bool = True
    streams: bool = True
    generates: bool = True
    batch: bool = False
    pinned_to: str | None = None
    """The id of the only worker that can serve it."""

    def tokens_in(self, blocks: int) -> int:
        """Tokens in the first `blocks` blocks. Exact for token prompts; text is spread evenly over its blocks."""
        if not blocks:
            return 0
        known_blocks, known_tokens = self.known
        if blocks <= known_blocks:
            tokens = known_tokens * blocks / known_blocks
        else:
            tokens = known_tokens + (self.tokens - known_tokens) * (blocks - known_blocks) / (
                self.length - known_blocks
            )
        return round(tokens)


class Usage(NamedTuple):
    """As the engine reported it. What it left out is None, never zero."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
