"""What replicas tell each other, as MessagePack. A change that an older replica would misread needs a new VERSION."""

import msgspec

from router.cluster.session_record import SessionRecord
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


Fact = Turn | Owner


class News(msgspec.Struct):
    replica: str
    loads: dict[str, Load] = {}
    """All that the sender has on each worker now."""
    facts: list[Fact] = []
    retold: bool = False
    """The sender was cut off, and has put all that it knows into the history."""

    def __post_init__(self) -> None:
        if not all(0 <= figure < 1e12 for load in self.loads.values() for figure in load):
            raise ValueError("a load must be a plausible figure, at least 0")
