"""Refuses records that look like requests, but that would be misread if they were taken for such."""

import re

from loadgen.traces.columns import Columns, Layout, MappedRecord, as_objects, key_leaf
from loadgen.traces.columns.layout import without_unit
from loadgen.traces.columns.names import REQUEST_CONTAINERS, key_parents
from loadgen.traces.columns.values import looks_like_number
from loadgen.traces.readers.base import NoRequestsFound
from loadgen.traces.readers.prompt_text import decode_if_list
from loadgen.traces.records import Fields
from router.inputs import InputError

_USEFUL_WITHOUT_TIMES = frozenset({"session_id", "hash_ids", "prompt"})
_TIME_LIKE_KEY = re.compile(r"(?i)time|date|stamp|when|start|arriv|sent|epoch|offset|clock|(^|[\W_])(at|ts)$")
_SMALL_NUMBER = re.compile(r"\d{1,7}([.,]\d+)?")
_CLOCK_OR_EPOCH_TIME = re.compile(r"\d:\d\d|^\d{10}")

_SPEAKER_KEYS = ("role", "type", "from", "sender", "speaker", "author")
_ANSWERING_SPEAKERS = {"assistant", "model", "gpt", "ai", "bot", "agent"}
_MESSAGE_KEYS = {"role", "from", "call_id"}  # of a chat's message, of ShareGPT's, and of a tool's output in Responses
_EVENT_KEYS = {"type", "kind", "event", "eventtype", "eventname", "hookeventname", "role"}  # say what a line is about
_SIGNS_OF_A_CALL = {"model", "samplingparams", "reply", "max_tokens", "output_length", "hash_ids"}
_AIPERF_KEYS = set(
    "text timestamp delay sessionid contextmode role type outputlength extra image images audio audios".split()
)
_AIPERF_TYPES = (None, "single_turn", "multi_turn", "random_pool")


def refuse_message_line(record: MappedRecord, columns: Columns) -> None:
    """Refuse a record that is a model's answer, and whose text would be taken for a prompt."""
    key = record.layout.keys.get("prompt")
    if not key or not (key_leaf(key) == "text" or "prompt" in columns.given):
        return
    parent, dot, _ = key.rpartition(".")
    speakers = (str(record.fields.get(parent + dot + speaker_key)).lower() for speaker_key in _SPEAKER_KEYS)
    if _ANSWERING_SPEAKERS.isdisjoint(speakers):
        return
    if "input_length" in record.values:
        advice = "To read only the answers' token counts, give --column prompt="
    else:
        advice = 'Write each conversation as one line, with a list of its "messages"'
    raise InputError(f"{record.location}: this is a model's answer, so the lines are messages, not requests. {advice}")


def is_request_body(record: MappedRecord, columns: Columns) -> bool:
    """Return whether a record that has text but no token counts is in a form that we know to be a request.

    Any program's log can have a field called `messages`, `input` or `text`, so its name alone is not enough.
    """
    key = record.layout.keys["prompt"]
    if "prompt" in columns.given or not REQUEST_CONTAINERS.isdisjoint(key_parents(key)):
        return True
    prompt = decode_if_list(record.fields[key])
    if isinstance(prompt, list):
        messages = as_objects(prompt)
        if messages:
            return any(map(_is_message, messages))
        if key_leaf(key) == "messages":
            return False
    elif not isinstance(prompt, str) or looks_like_number(prompt):
        return False

    leaves = {key_leaf(other) for other in record.fields}
    is_aiperf = leaves <= _AIPERF_KEYS and record.fields.get("type") in _AIPERF_TYPES
    if is_aiperf:
        return True
    has_telling_key = key_leaf(key) not in ("input", "text", "messages", "contents")
    has_more_of_a_call = not _SIGNS_OF_A_CALL.isdisjoint(leaves | record.layout.keys.keys())
    if _EVENT_KEYS.isdisjoint(leaves):
        return has_telling_key or has_more_of_a_call
    return has_telling_key and (has_more_of_a_call or "request_id" in record.values)


def _is_message(item: Fields) -> bool:
    """Return whether an item of a prompt is a message of an API that we know."""
    is_geminis = "parts" in item and item.keys() <= {"role", "parts"}
    return is_geminis or not _MESSAGE_KEYS.isdisjoint(item)


def refuse_missing_times(record: MappedRecord) -> None:
    """Refuse a record with no timestamp, unless it says something without one and no unused key looks like a time."""
    keys = record.layout.keys
    if "timestamp" in keys:
        return
    unused_keys = [key for key in record.fields if key not in keys.values()]
    if _USEFUL_WITHOUT_TIMES.isdisjoint(keys) or any(map(_TIME_LIKE_KEY.search, unused_keys)):
        raise NoRequestsFound(record.location.container, ["timestamp"], record.fields)


def refuse_duration_as_timestamp(record: MappedRecord, columns: Columns) -> None:
    """Refuse a `time` or `request_time` that is a small number, if another field has a date.

    nginx's `request_time`, and many a `time`, is how long the request took.
    """
    key = record.layout.keys.get("timestamp", "")
    if "timestamp" in columns.given or key_leaf(without_unit(key)) not in ("time", "requesttime"):
        return
    other_key = columns.layout(other for other in record.fields if other != key).keys.get("timestamp")
    if not other_key:
        return
    if _SMALL_NUMBER.fullmatch(str(record.fields[key])) and _CLOCK_OR_EPOCH_TIME.search(str(record.fields[other_key])):
        advice = f"say which is its start: --column timestamp={other_key} or --column timestamp={key}"
        raise record.location.field_error(key, f"this may be how long the request took; {advice}")


def missing_lengths(layout: Layout) -> list[str]:
    """Return our names for the token counts that a layout lacks. A total can stand in for the output's."""
    needed = ["input_length"] if "total_tokens" in layout.keys else ["input_length", "output_length"]
    return [name for name in needed if name not in layout.keys]


def no_requests_found(first: MappedRecord, is_single_record: bool = False) -> NoRequestsFound:
    """Return the error for a file that holds no request, with what its first record lacks."""
    keys = first.layout.keys
    missing = [] if "timestamp" in keys else ["timestamp"]
    missing += missing_lengths(first.layout)
    text_key = keys.get("prompt")
    if text_key and (not isinstance(first.fields[text_key], str) or looks_like_number(first.fields[text_key])):
        text_key = None
    return NoRequestsFound(first.location.container, missing, first.fields, is_single_record, text_key)
