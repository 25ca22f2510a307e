"""What is remembered of a conversation's last turn."""

from collections.abc import Sequence

import msgspec

from router.protocols.outline import Outline


class ServedTurn(msgspec.Struct, weakref=True):
    """A turn whose reply was completed. It has hashes and counts, and no text."""

    key: str  # the name of its API key
    number: int  # in its session
    ended_at: float

    # Its prompt
    blocks: Sequence[int]
    length: float  # in blocks
    outline: Outline  # empty unless the prompt is a conversation
    template_options: int  # a hash of the body's other fields that a chat template reads
    tokens: int  # as the engine counted them
    cached_tokens: int  # as the worker that prefilled it reported them, or else as the router predicted

    # Its home
    home: str
    home_computed_tokens: float | None  # the engine's count of all the prompt tokens that it had computed by then
    home_index_corrections: int  # see `WorkerCache.corrections`

    had_unexplained_miss: bool = False  # whether the conversation has missed while its home had room for it

    @property
    def computed_tokens(self) -> int:
        return self.tokens - self.cached_tokens
