"""Our names for the fields of a request, and what other programs call them. A new spelling is added here."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from loadgen.traces.columns.values import (
    MAX_TOKENS,
    UNIT_S,
    parse_block_ids,
    parse_block_size,
    parse_flag,
    parse_id,
    parse_id_scope,
    parse_non_negative,
    parse_session_id,
    parse_sub_agent,
    parse_time_unit,
    parse_timestamp,
    parse_token_count,
)


class ValueType(NamedTuple):
    """How one kind of value is parsed, and what an error message says that it expected."""

    parse: Callable[[Any], Any]
    expected: str


ANYTHING = ValueType(lambda value: value, "anything")
TOKEN_COUNT = ValueType(parse_token_count, f"a whole number of tokens from 0 to {MAX_TOKENS:,}")
TIMESTAMP = ValueType(parse_timestamp, "a number or a date and time")
DURATION = ValueType(parse_non_negative, "a time, 0 or more")
CHAT_ID = ValueType(parse_id, "a number or a name")
SESSION_ID = ValueType(parse_session_id, "a number or a name")
SUB_AGENT = ValueType(parse_sub_agent, "a name or a flag")
FLAG = ValueType(parse_flag, "true or false")
BLOCK_IDS = ValueType(parse_block_ids, "a list of block ids")
BLOCK_SIZE = ValueType(parse_block_size, "a whole number above 0")
TIME_UNIT = ValueType(parse_time_unit, " or ".join(UNIT_S))
ID_SCOPE = ValueType(parse_id_scope, "local or global")


class KnownField(NamedTuple):
    """A field that we read. Its own name is always its first spelling."""

    value_type: ValueType
    aliases: str = ""  # normalized keys, separated by spaces; the first that a file has wins

    @property
    def is_time(self) -> bool:
        """Whether the field's key may end with a unit, as `latency_ms` does."""
        return self.value_type in (TIMESTAMP, DURATION)


# The fields that `--column` can name.
REQUEST_FIELDS = {
    "timestamp": KnownField(
        TIMESTAMP,
        "starttime startedat arrivaltime arrivedat arrival requesttime requestreceived receivedat notbefore "
        "requestcreatedat createdtime ts timeiso8601 datetime createdat time t created date",
    ),
    "input_length": KnownField(
        TOKEN_COUNT,
        "contexttokens inputtokenstotal prompttokens inputtokens in requesttokens numprefilltokens inputtoks "
        "promptlength promptlen inputlen numprompttokens numinputtokens prompttokencount tokensin isl",
    ),
    "output_length": KnownField(
        TOKEN_COUNT,
        "generatedtokens outputtokens completiontokens out responsetokens numdecodetokens outputtoks outputlen "
        "numoutputtokens numgeneratedtokens candidatestokencount tokensout osl",
    ),
    "cached_tokens": KnownField(
        TOKEN_COUNT,
        "cachedinputtokens cachereadinputtokens cachereadtokens cachedprompttokens numcachedtokens "
        "promptcachehittokens cachehittokens cachedcontenttokencount prefixtokens",
    ),
    "hash_ids": KnownField(BLOCK_IDS, "inputsequencehashes blockhashes"),
    "session_id": KnownField(
        SESSION_ID,
        "xsessionid xclaudecodesessionid conversationid threadid trajectoryid programid session promptcachekey",
    ),
    "parent_session_id": KnownField(
        SESSION_ID,
        "parenttrajectoryid parentprogramid parentconversationid parentthreadid xcodexparentthreadid parentsession",
    ),
    "sub_agent_id": KnownField(
        SUB_AGENT, "xclaudecodeagentid agentid subagent subagentname issubagent issidechain sidechain"
    ),
    "chat_id": KnownField(CHAT_ID),
    "parent_chat_id": KnownField(CHAT_ID),
    "named": KnownField(FLAG),
    "think_time": KnownField(DURATION),
    "delay": KnownField(DURATION),
    "end_time": KnownField(TIMESTAMP, "endedat finishedat completedat"),
    "duration": KnownField(DURATION, "requestduration latency totaltime elapsedtime"),
    "prompt": KnownField(
        ANYTHING, "messages contents input textinput prompttext inputtext text prompttokenids inputtokids inputids"
    ),
    "reply": KnownField(ANYTHING, "choices output completion outputtext responsetext response answer"),
}
# What else a header or a log can say, from which the fields above are worked out.
SUPPORTING_FIELDS = {
    "block_size": KnownField(BLOCK_SIZE, "traceblocksize"),
    "time_unit": KnownField(TIME_UNIT, "timestampunit"),
    "hash_id_scope": KnownField(ID_SCOPE),
    "cache_read_input_tokens": KnownField(TOKEN_COUNT, "cachereadtokens"),
    "cache_creation_input_tokens": KnownField(
        TOKEN_COUNT, "cachecreationtokens cachewriteinputtokens cachewritetokens"
    ),
    "reasoning_tokens": KnownField(TOKEN_COUNT, "thoughtstokencount reasoningoutputtokens thinkingtokens"),
    "total_tokens": KnownField(ANYTHING, "totaltokencount"),
    "request_count": KnownField(ANYTHING, "requests numrequests nummodelrequests nrequests apirequests totalrequests"),
    "system": KnownField(ANYTHING, "instructions"),
    "tools": KnownField(ANYTHING),
    "max_tokens": KnownField(ANYTHING, "maxcompletiontokens maxoutputtokens"),
    "request_id": KnownField(ANYTHING, "xrequestid reqid correlationid responseid rid id"),
    "span_id": KnownField(ANYTHING, "observationid"),
    "previous_response_id": KnownField(ANYTHING),
    "user_id": KnownField(ANYTHING, "enduser"),
    "status": KnownField(ANYTHING, "statuscode httpstatus httpstatuscode responsestatus responsecode code"),
    "error": KnownField(ANYTHING, "errormessage exception"),
    "success": KnownField(ANYTHING),
    "context_mode": KnownField(ANYTHING, "assistantresponses"),
}
KNOWN_FIELDS = REQUEST_FIELDS | SUPPORTING_FIELDS

# The keys of objects that hold more fields. Those under `REPLY_CONTAINERS` describe the reply, and not the prompt.
REPLY_CONTAINERS = {"response", "responsebody", "resp", "respbody", "output", "out", "metadata"}
REQUEST_CONTAINERS = {"request", "requestbody", "req", "reqbody", "body", "proxyserverrequest", "obj"}
_OTHER_CONTAINERS = set(
    "payload input modelparameters headers requestheaders usage usageobject usagemetadata prompttokensdetails "
    "inputtokensdetails attributes event agentcontext replay metainfo additionalusagevalues".split()
)
CONTAINERS = REQUEST_CONTAINERS | REPLY_CONTAINERS | _OTHER_CONTAINERS

# The unit of a time whose key does not end with one. These keys are ours, AIPerf's and BurstGPT's.
DEFAULT_UNITS = {"thinktime": "s", "delay": "ms", "elapsedtime": "s"}


def spellings(name: str) -> list[str]:
    """Return the normalized keys that stand for one of our names, the most trusted first."""
    return [normalize(name), *KNOWN_FIELDS[name].aliases.split()]


@lru_cache(maxsize=4_096)
def normalize(key: str) -> str:
    """Return a key in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", key).lower()


def normalized_keys(keys: Iterable[str]) -> set[str]:
    return {normalize(key) for key in keys}


def key_leaf(key: str) -> str:
    """Return the last part of a dotted key, normalized: `prompttokens` for `usage.prompt_tokens`."""
    return normalize(key.rpartition(".")[2])


def key_parents(key: str) -> set[str]:
    """Return the other parts of a dotted key, normalized."""
    return normalized_keys(key.split(".")[:-1])
