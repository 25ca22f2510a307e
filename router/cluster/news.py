"""What replicas tell each other, as MessagePack. A change that an older replica would misread needs a new VERSION."""

import msgspec

from router.cluster.session_record import SessionRecord
from router.core.tokens import Known
from router.core.worker import Load

VERSION = 1
"""It is part of every key and channel, so replicas of different versions do not hear each other."""


class Turn(msgspec.Struct, tag=True):
    """A session's request has been planned, or has ended."""

    session: SessionRecord
    open: bool = False
    """Whether the sender has a request of the session open."""


class Owner(msgspec.Struct, tag=True):
    response_id: str
    worker_id: str


class TokenCount(msgspec.Struct, tag=True):
    """What an engine counted in the text prompt that ends with this block."""

    model: str
    block: int
    known: Known

    def __post_init__(self) -> None:
        _check(self.known.tokens, self.known.length - 1, *self.known.makeup)


Fact = Turn | Owner | TokenCount


class News(msgspec.Struct):
    replica: str
    loads: dict[str, Load] = {}
    """All that the sender has on each worker now."""
    facts: list[Fact] = []
    retold: bool = False
    """The sender was cut off, and has put all that it knows into the history."""

    def __post_init__(self) -> None:
        for load in self.loads.values():
            _check(*load)


def _check(*figures: float) -> None:
    if not all(0 <= figure < 1e12 for figure in figures):
        raise ValueError("a figure is out of range")
