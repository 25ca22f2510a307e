"""A format is a module with `recognises` and `read`, and an entry in `FORMATS`."""

from typing import Protocol

from loadgen.traces.formats import claude_code, json_lines, table
from loadgen.traces.rows import Recording


class Format(Protocol):
    def recognises(self, head: bytes) -> bool:
        """Whether a file that begins with `head` is in this format."""

    def read(self, name: str, data: bytes, recording: Recording) -> None:
        """Adds the file's rows to the recording."""


# The first one that recognises a file reads it.
FORMATS: dict[str, Format] = {"Claude Code": claude_code, "JSON lines": json_lines, "CSV": table}
