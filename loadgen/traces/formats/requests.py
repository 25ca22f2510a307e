"""A record for each request, in JSON or in a table: a trace of lengths and block ids, or a log of bodies and usage."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress

from xxhash import xxh3_64_hexdigest

from loadgen.traces import values
from loadgen.traces.columns import Columns, Fields, Layout, plain
from loadgen.traces.formats.base import Format, NotUnderstood
from loadgen.traces.records import FORMAT, VERSION, Broken, Record
from loadgen.traces.rows import Recording, Row
from loadgen.traces.text import Text, reply_tokens
from loadgen.traces.times import NUMBER
from router.inputs import InputError

USUAL_REPLY_TOKENS, LONGEST_LIKELY_REPLY = 250, 1_000  # about the median and 90th percentile of agent traces
MOST_OPENING_LINES = 2_000  # of a server's start, before its log's first request
_OF_A_ROW = frozenset(Row.__struct_fields__)
_REQUIRED = frozenset({"timestamp", "input_length", "output_length"})
_OF_A_REQUEST = frozenset({"input_length", "output_length", "hash_ids", "prompt"})
_OF_A_HEADER = frozenset({"block_size", "time_unit", "hash_id_scope"})
_ORDERED = frozenset({"session_id", "hash_ids", "prompt"})  # with one of these, a file says something without times
_IN_SECONDS = {"requesttokens", "numprefilltokens"}  # BurstGPT's and Vidur's tables
_LIKE_A_TIME = re.compile(r"time|date|stamp|when|start|arriv|sent|epoch|offset|clock|(^|[\W_])(at|ts)$", re.IGNORECASE)
_CLAUDE_SESSION = re.compile(r'(?:"session_id":\s*"|_session_)([\w-]+)')  # inside its `user_id`
_REPLY_IDS = "chatcmpl", "cmpl-", "msg_", "resp_"


class Requests(Format):
    """Formats that need only to say where their fields are override `requests`."""

    name = "rows of requests"

    def __init__(self, recording: Recording, columns: Columns) -> None:
        super().__init__(recording, columns)
        self._local_ids = self._has_text = self._captured = False
        self._by_id: dict[str, tuple[Row, set[str]]] = {}
        self._estimated: Counter[str] = Counter()
        self._plain: dict[int, bool] = {}  # for each layout of requests, whether it has just a row's fields

    def requests(self, fields: Fields) -> Iterable[Fields]:
        return (fields,)

    def goes_without(self, line: Broken) -> bool:
        """A log can be read while it is written. A trace that stops in mid-row has lost more than that row."""
        return line.cut_short and (self._captured or self._has_text or type(self) is not Requests)

    def read(self, records: Iterator[Record]) -> None:
        before, other, others = self._progress(), None, 0
        rows, layout_of, read = self.recording.rows, self.columns.layout, self.columns.read
        for record, place, number in records:
            for fields in self.requests(record):
                if (layout := layout_of(fields)).nests:
                    layout = layout_of(fields := self.columns.flat(fields))
                found = read(fields, layout, place, number)
                is_plain = self._plain.get(id(layout))
                if is_plain and len(found) == len(layout.keys):  # a trace's row, which needs no more thought
                    rows.append(Row(place, number, **found))
                elif is_plain is not None or self._is_request(fields, found, layout, place, number):
                    if self._complete(found, layout):
                        self._add(found, layout, place, number)
                elif not self._read_header(fields, found, f"{place} {number}"):
                    other, others = other or (fields, layout, place), others + 1
                    if others == MOST_OPENING_LINES and self._progress() == before:
                        raise _not_understood(*other)
        if other and self._progress() == before:
            raise _not_understood(*other, is_lone=others == 1)
        self.recording.left_out["lines that hold no request"] += others

    def finish(self) -> None:
        rows = self.recording.rows
        for what, how in (
            ("token counts", "have no count of their prompt's tokens, so it is estimated from the text"),
            ("reply lengths", "have no count of their reply's tokens, so it is estimated from the text or the limit"),
        ):
            if count := self._estimated[what]:
                self.recording.guess(what, f"{count:,} requests {how}.", count / len(rows))
        for row in rows if self._has_text else ():  # a client may name its session with words of the prompt
            row.session_id, row.parent_session_id = _hashed(row.session_id), _hashed(row.parent_session_id)

    def _progress(self) -> int:
        return len(self.recording.rows) + self.recording.left_out.total()

    def _is_request(self, fields: Fields, found: Fields, layout: Layout, place: str, number: int) -> bool:
        """Looks at a layout until it has held a request, and takes in what its keys say."""
        keys = layout.keys
        if "request_id" in fields and "dialect" in fields:
            raise InputError(
                f"{place} {number}: this is the router's access log, which does not say what prompts share; "
                "record a trace with `router serve --capture FILE`"
            )
        has_text = "prompt" in keys and (self._has_text or not _is_number(found.get("prompt")))
        if _OF_A_REQUEST.isdisjoint(keys) or not (has_text or self.recording.rows or _lacks(layout) == []):
            return False
        if "timestamp" not in keys and not self.recording.rows:
            unused = (key for key in fields if key not in keys.values())
            if _ORDERED.isdisjoint(keys) or any(map(_LIKE_A_TIME.search, unused)):
                raise _not_understood(fields, layout, place)
        if unit := layout.time_unit:
            self.recording.state_time_unit(unit, f"{place} {number}")
        if "delay" in keys or plain(keys.get("input_length", "")) in _IN_SECONDS:
            self.recording.usual_time_unit = "ms" if "delay" in keys else "s"
        self._plain[id(layout)] = _REQUIRED <= keys.keys() <= _OF_A_ROW and not self._local_ids
        return True

    def _read_header(self, fields: Fields, found: Fields, where: str) -> bool:
        if fields.get("format") == FORMAT:
            if (version := fields.get("version", VERSION)) not in (VERSION, str(VERSION)):
                problem = f"the trace has version {values.shown(version)}, and this loadgen reads {VERSION}; upgrade it"
                raise InputError(f"{where}: {problem}")
            self._captured = self.recording.whole_prompts = True
            self.recording.inferred |= fields.get("inferred_sessions") is True
            if isinstance(guesses := fields.get("guessed"), list):
                self.recording.guesses += map(str, guesses)
        elif _OF_A_HEADER.isdisjoint(found) or not _OF_A_REQUEST.isdisjoint(found):
            return False
        self._state(found, where)
        return True

    def _state(self, found: Fields, where: str) -> None:
        if "block_size" in found:
            self.recording.state_block_size(found["block_size"], where)
        if "time_unit" in found:
            self.recording.state_time_unit(found["time_unit"], where)
        self._local_ids = found.get("hash_id_scope", self._local_ids)

    def _complete(self, found: Fields, layout: Layout) -> bool:
        """Works out a row's fields from the others that a log has. Returns whether a model served the request."""
        status = str(found.get("status", "")).lower()
        failed = found.get("error") not in (None, False, "false", "null", "None", "0") or re.match(
            r"[45]\d\d$|fail|error", status
        )
        if failed and not found.get("output_length"):
            self.recording.left_out["failed requests"] += 1
            return False
        if session := _CLAUDE_SESSION.search(str(found.get("user_id", ""))):
            found["session_id"] = session[1]
        if mode := found.get("context_mode"):
            found["adds"] = str(mode).startswith(("delta", "live"))
        elif plain(layout.keys.get("prompt", "")).endswith("messages"):
            found["adds"] = False
        if found.get("prompt") and not (found.get("hash_ids") and "input_length" in found):
            self._read_text(found)
        if str(found.get("request_id")).startswith("resp_"):
            found.setdefault("chat_id", _hashed(found["request_id"]))
        if previous := found.get("previous_response_id"):  # the server holds the rest of the conversation
            adds = "token counts" in found.get("estimated", ())
            found |= {"parent_chat_id": _hashed(str(previous)), "pieces": None, "adds": adds}
        return True

    def _read_text(self, found: Fields) -> None:
        try:
            text = Text(found["prompt"], found.get("system"), found.get("tools"))
            reply = reply_tokens(found["reply"]) if "reply" in found and "output_length" not in found else None
        except (RecursionError, OverflowError):  # nested too deeply, or numbers that are no token ids
            return
        self._has_text, found["pieces"], found["estimated"] = True, text.pieces(), set()
        if "input_length" not in found:
            found["input_length"] = text.tokens()
            found["estimated"].add("token counts")
        if "output_length" not in found:
            found["output_length"] = reply or _likely_reply(found)
            found["estimated"].add("reply lengths")

    def _add(self, found: Fields, layout: Layout, place: str, number: int) -> None:
        row = new_row(found, layout, place, number)
        if row.timestamp is None and "timestamp" in layout.keys and row.delay is None:
            raise row.error(layout.keys["timestamp"].strip(), "it is missing or empty")
        if not found.keys() <= _OF_A_ROW:
            self._state(found, f"{place} {number}")
            if self._is_repeated(row, found, layout):
                self.recording.left_out["lines that repeat a request"] += 1
                return
            self._estimated.update(found.get("estimated", ()))
        if self._local_ids:
            row.scope = row.parent_session_id or row.session_id
        self.recording.rows.append(row)

    def _is_repeated(self, row: Row, found: Fields, layout: Layout) -> bool:
        """If so, the first row takes from this one what it lacked."""
        name, estimated = found.get("request_id"), found.get("estimated", set())
        if not isinstance(name, str) or name.isdigit() or not re.search(r"\d", name):  # a counter, or a placeholder
            return False
        if plain(layout.keys["request_id"].rpartition(".")[2]) == "id" and not name.startswith(_REPLY_IDS):
            return False
        first, lacked = self._by_id.setdefault(name, (row, estimated))
        alike = first.input_length == row.input_length or "token counts" in lacked ^ estimated
        if first is row or not alike or row.session_id not in (None, first.session_id or row.session_id):
            self._by_id[name] = row, estimated
            return False
        if "token counts" not in estimated:
            first.input_length = row.input_length
        if "reply lengths" not in estimated:
            first.output_length = max(row.output_length, 0 if "reply lengths" in lacked else first.output_length)
        self._estimated.subtract(lacked - estimated)
        lacked &= estimated
        first.pieces, first.cached_tokens = first.pieces or row.pieces, first.cached_tokens or row.cached_tokens
        return True


def new_row(found: Fields, layout: Layout, place: str, number: int) -> Row:
    if found.keys() <= _OF_A_ROW and found.keys() >= _REQUIRED:
        return Row(place, number, **found)
    for name in "input_length", "output_length":
        if name not in found:
            raise InputError(f"{place} {number}, field {layout.keys.get(name, name).strip()}: it is missing or empty")
    own: Fields = {name: found.get(name) for name in _REQUIRED | (_OF_A_ROW & found.keys())}
    return Row(place, number, **own)


def _likely_reply(found: Fields) -> int:
    with suppress(KeyError, ValueError, TypeError):
        return min(values.tokens(found["max_tokens"]), LONGEST_LIKELY_REPLY)
    return USUAL_REPLY_TOKENS


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) or (isinstance(value, str) and bool(NUMBER.fullmatch(value)))


def _lacks(layout: Layout) -> list[str]:
    return [name for name in ("input_length", "output_length") if name not in layout.keys]


def _not_understood(fields: Fields, layout: Layout, place: str, is_lone: bool = False) -> NotUnderstood:
    has_text = "prompt" in layout.keys and not _is_number(fields[layout.keys["prompt"]])
    lacking = ["timestamp"] * ("timestamp" not in layout.keys) + ([] if has_text else _lacks(layout))
    return NotUnderstood(place.rpartition(", ")[0], lacking, fields, is_lone)


def _hashed(name: str | None) -> str | None:
    return name and xxh3_64_hexdigest(name.encode(errors="replace"))
