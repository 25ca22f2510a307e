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
    extended: bool
    turns: Count
    idle_s: Annotated[float, msgspec.Meta(ge=0)]

    def __post_init__(self) -> None:
        if len(self.blocks) % 8:
            raise ValueError("blocks must be whole 64-bit hashes")

    @classmethod
    def of(cls, s: Session, now: float) -> Self:
        blocks = array("Q", s.blocks).tobytes()
        return cls(s.id, s.name, s.home, blocks, s.tokens, s.shared, s.extended, s.turns, max(0, now - s.last_seen))

    def session(self, now: float) -> Session:
        return Session(
            id=self.id,
            name=self.name,
            home=self.home,
            blocks=array("Q", self.blocks),
            tokens=self.tokens,
            shared=self.shared,
            extended=self.extended,
            turns=self.turns,
            last_seen=now - self.idle_s,
        )
