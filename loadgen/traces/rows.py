"""One request as a file has it, and what the files of a trace say about themselves."""

from array import array
from collections import Counter
from dataclasses import dataclass, field

from msgspec import Struct

from loadgen.traces.text import Pieces
from router.inputs import InputError


class Row(Struct, gc=False):
    """It holds no text: a prompt is reduced to `pieces` as it is read."""

    place: str  # "FILE, line", which `number` completes
    number: int
    timestamp: float | str | None  # text is read later, when the whole column can settle its spelling
    input_length: int
    output_length: int
    hash_ids: "array[int] | None" = None
    end_time: float | str | None = None  # of the reply, spelt like `timestamp`
    duration: float | None = None  # seconds, as are the next two
    think_time: float | None = None
    delay: float | None = None  # a think time that stands in for the timestamp
    cached_tokens: int | None = None
    scope: str | None = None  # set where block ids mean something only within one conversation
    pieces: Pieces | None = None
    adds: bool | None = None  # whether the row holds only what its turn adds to the session, if the file says
    chat_id: str | None = None
    parent_chat_id: str | None = None
    session_id: str | None = None
    parent_session_id: str | None = None  # of a sub-agent
    named: bool = True
    input_estimated: bool = False  # the log had no count
    output_estimated: bool = False

    def error(self, name: str, problem: str) -> InputError:
        return InputError(f"{self.place} {self.number}, field {name}: {problem}")


@dataclass
class Recording:
    rows: list[Row] = field(default_factory=list)
    format: str = ""
    block_size: int | None = None
    time_unit: str | None = None
    usual_time_unit: str | None = None  # that of the format, which epoch times overrule
    has_clock: bool = True
    inferred: bool = False
    whole_prompts: bool = False  # no row holds only what its turn adds
    notes: list[str] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # by what they are, such as "failed request(s)"

    def state_block_size(self, size: int, where: str) -> None:
        if self.block_size not in (None, size):
            raise InputError(f"{where}: block_size is {size}, but {self.block_size} before it; read the parts apart")
        self.block_size = size

    def state_time_unit(self, unit: str, where: str) -> None:
        if self.time_unit not in (None, unit):
            raise InputError(f"{where}: times are in {unit}, but in {self.time_unit} before it; read the parts apart")
        self.time_unit = unit

    def guess(self, what: str, note: str, share: float = 1.0) -> None:
        """A verdict admits the guess unless it concerns only a small `share` of the requests."""
        self.notes.append(note)
        if share >= 0.1:
            self.guesses.append(what)
