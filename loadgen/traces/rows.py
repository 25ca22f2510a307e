"""One request as a file has it. Every format reads its fields here, so all accept the same spellings."""

import math
import re
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from router.inputs import InputError

MAX_TOKENS = 20_000_000  # past any model's context; a larger number is some other column


class Row(Struct, gc=False):
    place: str  # "FILE, line", which `number` completes
    number: int
    timestamp: float | str  # text is read later, when the whole column can settle its spelling
    input_length: int
    output_length: int
    hash_ids: "array[int] | None" = None
    chat_id: str | None = None
    parent_chat_id: str | None = None
    session_id: str | None = None
    think_time: float | None = None
    named: bool = True
    conversation: str | None = None  # set where block ids and times mean something only within one conversation

    def error(self, name: str, problem: str) -> InputError:
        return InputError(f"{self.place} {self.number}, field {name}: {problem}")


@dataclass
class Recording:
    """The rows of all the files of a trace, and what the files say about themselves."""

    rows: list[Row] = field(default_factory=list)
    block_size: int | None = None
    time_unit: str | None = None
    inferred: bool = False
    conversations: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def state_block_size(self, value: object, where: str) -> None:
        try:
            size = _tokens(value)
        except (ValueError, TypeError, OverflowError):
            size = 0
        if not size:
            raise InputError(f"{where}, field block_size: expected a whole number above 0, not {value!r:.60}")
        if self.block_size not in (None, size):
            raise InputError(f"{where}: block_size is {size}, but {self.block_size} before it; read the parts apart")
        self.block_size = size


def _tokens(value: Any) -> int:
    if type(value) is not int:
        # A count has no fraction, so a point before three digits can only group thousands.
        if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}([,.'\s]\d{3})+", value):
            value = re.sub(r"\D", "", value)
        number = _seconds(value)
        if (value := int(number)) != number:
            raise ValueError
    if not 0 <= value <= MAX_TOKENS:
        raise ValueError
    return int(value)


def _seconds(value: Any) -> float:
    number = float(value.replace(",", ".") if isinstance(value, str) else value)
    if isinstance(value, bool) or not 0 <= number < math.inf:
        raise ValueError
    return number


def _timestamp(value: Any) -> float | str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool) or not math.isfinite(value):
        raise ValueError
    return float(value)


def _name(value: Any) -> str:
    if type(value) is int:
        return str(value)
    if isinstance(value, (list, dict, bool)):
        raise TypeError
    text = str(value).strip()
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdigit() else text


def _block_ids(value: Any) -> "array[int]":
    if isinstance(value, str):
        value = re.findall(r"""[^\s,;|\[\]"']+""", value)
    if not isinstance(value, list) or (value and value[0] is None):
        raise TypeError
    try:
        return array("Q", value)
    except (TypeError, OverflowError):
        return array("Q", map(_block_id, value))


def _block_id(value: Any) -> int:
    """Digests, negative and very large numbers become 64 bits; 7 and "7" are one id."""
    if value is None:
        raise TypeError
    text = _name(value)
    return int(text) if text.isdecimal() and int(text) < 2**64 else xxh3_64_intdigest(text.encode())


def _flag(value: Any) -> bool:
    return ("false", "true", "0", "1", "no", "yes").index(str(value).lower()) % 2 == 1


class Field(Struct, frozen=True):
    read: Callable[[Any], Any]
    expected: str
    aliases: tuple[str, ...] = ()


COUNT = f"a whole number of tokens from 0 to {MAX_TOKENS:,}"
FIELDS = {
    "timestamp": Field(_timestamp, "a number or a date and time", ("time", "t")),
    "input_length": Field(_tokens, COUNT, ("contexttokens", "inputtokens", "prompttokens", "in")),
    "output_length": Field(_tokens, COUNT, ("generatedtokens", "outputtokens", "completiontokens", "out")),
    "hash_ids": Field(_block_ids, "a list of block ids"),
    "chat_id": Field(_name, "a number or a name"),
    "parent_chat_id": Field(_name, "a number or a name"),
    "session_id": Field(_name, "a number or a name"),
    "think_time": Field(_seconds, "seconds, 0 or more"),
    "named": Field(_flag, "true or false"),
}
REQUIRED = ("timestamp", "input_length", "output_length")


def plain(key: str) -> str:
    """A key without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", key).lower()


@lru_cache(maxsize=256)
def match_keys(keys: tuple[str, ...]) -> dict[str, str]:
    """Our field names, each with the key that stands for it here."""
    spelt = {plain(key): key for key in keys}
    # Reversed, so that the first spelling that is present wins.
    spellings = ((name, alias) for name, spec in FIELDS.items() for alias in reversed((plain(name), *spec.aliases)))
    return {name: spelt[alias] for name, alias in spellings if alias in spelt}


def missing_fields(names: Iterable[str]) -> list[str]:
    return [name for name in REQUIRED if name not in names]


def read_row(fields: Mapping[str, Any], place: str, number: int) -> Row:
    values = {}
    keys = match_keys(tuple(fields))
    for name, key in keys.items():
        value = fields[key]
        if type(value) is str:
            value = value.strip() or None
        if value is not None:
            try:
                values[name] = FIELDS[name].read(value)
            except (ValueError, TypeError, OverflowError):
                problem = f"expected {FIELDS[name].expected}, not {value!r:.60}"
                raise InputError(f"{place} {number}, field {key.strip()}: {problem}") from None
    try:
        return Row(place, number, **values)
    except TypeError:
        name = missing_fields(values)[0]
        raise InputError(f"{place} {number}, field {keys.get(name, name).strip()}: it is missing or empty") from None


def json_error(data: bytes, error: Exception, where: str) -> InputError:
    """Names the last key before the fault, which the parser gives only as a byte's position."""
    end = int(position[1]) if (position := re.search(r"byte (\d+)", str(error))) else len(data)
    keys = re.findall(rb'"(\w+)"\s*:', data[max(0, end - 100_000) : end])
    return InputError(f"{where}{f', field {keys[-1].decode()}' if keys else ''}: not valid JSON ({error})")
