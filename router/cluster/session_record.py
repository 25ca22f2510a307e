"""A session as it is stored or sent. Routers share no clock, so it carries its age."""

from array import array
from typing import Annotated, Self

import msgspec

from router.core.sessions import Session

Count = Annotated[int, msgspec.Meta(ge=0, le=2**32)]


class SessionRecord(msgspec.Struct):
    id: str
    name: str | None
    home: str | None
    blocks: bytes
    tokens: Count
    shared: Count
    first_blocks: Count
    length: Annotated[float, msgspec.Meta(ge=0)]
    turns: Count
    idle_s: Annotated[float, msgspec.Meta(ge=0)]

    def __post_init__(self) -> None:
        if len(self.blocks) % 8:
            raise ValueError("blocks must be whole 64-bit hashes")

    @classmethod
    def of(cls, s: Session, now: float) -> Self:
        blocks = array("Q", s.blocks).tobytes()
        idle_s = max(0, now - s.last_seen)
        return cls(s.id, s.name, s.home, blocks, s.tokens, s.shared, s.first_blocks, s.length, s.turns, idle_s)

    def session(self, now: float) -> Session:
        return Session(
            id=self.id,
            name=self.name,
            home=self.home,
            blocks=array("Q", self.blocks),
            tokens=self.tokens,
            shared=self.shared,
            first_blocks=self.first_blocks,
            length=self.length,
            turns=self.turns,
            last_seen=now - self.idle_s,
        )
