"""The fields of a request, and what other programs call them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from loadgen.traces import values
from loadgen.traces.values import MAX_TOKENS, UNIT_S


class Field(NamedTuple):
    aliases: str = ""  # without case or punctuation; the first that a file has wins
    read: Callable[[Any], Any] = lambda value: value
    expected: str = ""


COUNT = values.tokens, f"a whole number of tokens from 0 to {MAX_TOKENS:,}"
MOMENT = values.moment, "a number or a date and time"
NAME = values.name, "a number or a name"
SESSION = values.session, "a number or a name"
PAUSE = values.amount, "a time, 0 or more"
FIELDS = {
    "timestamp": Field(
        "starttime startedat arrivaltime arrivedat arrival requesttime requestreceived receivedat notbefore "
        "requestcreatedat createdtime ts timeiso8601 datetime createdat time t created date",
        *MOMENT,
    ),
    "input_length": Field(
        "contexttokens inputtokenstotal prompttokens inputtokens in requesttokens numprefilltokens inputtoks "
        "promptlength promptlen inputlen numprompttokens numinputtokens prompttokencount tokensin isl",
        *COUNT,
    ),
    "output_length": Field(
        "generatedtokens outputtokens completiontokens out responsetokens numdecodetokens outputtoks outputlen "
        "numoutputtokens numgeneratedtokens candidatestokencount tokensout osl",
        *COUNT,
    ),
    "cached_tokens": Field(
        "cachedinputtokens cachereadinputtokens cachereadtokens cachedprompttokens numcachedtokens "
        "promptcachehittokens cachehittokens cachedcontenttokencount prefixtokens",
        *COUNT,
    ),
    "hash_ids": Field("inputsequencehashes blockhashes", values.block_ids, "a list of block ids"),
    "session_id": Field(
        "xsessionid xclaudecodesessionid conversationid threadid trajectoryid programid session promptcachekey",
        *SESSION,
    ),
    "parent_session_id": Field("parenttrajectoryid parentprogramid", *SESSION),
    "chat_id": Field("", *NAME),
    "parent_chat_id": Field("", *NAME),
    "named": Field("", values.flag, "true or false"),
    "think_time": Field("", *PAUSE),
    "delay": Field("", *PAUSE),
    "end_time": Field("endedat finishedat completedat", *MOMENT),
    "duration": Field("requestduration latency totaltime elapsedtime", *PAUSE),
    "prompt": Field("messages contents input textinput prompttext inputtext text prompttokenids inputtokids inputids"),
    "reply": Field("choices output completion outputtext responsetext response answer"),
}
"""What `--column` can name."""
EXTRAS = {
    "block_size": Field("traceblocksize", values.block_size, "a whole number above 0"),
    "time_unit": Field("timestampunit", values.time_unit, " or ".join(UNIT_S)),
    "hash_id_scope": Field("", values.is_local, "local or global"),
    "cache_read_input_tokens": Field("cachereadtokens", *COUNT),
    "cache_creation_input_tokens": Field("cachecreationtokens cachewriteinputtokens cachewritetokens", *COUNT),
    "total_tokens": Field(),
    "request_count": Field("requests numrequests nummodelrequests nrequests apirequests totalrequests"),
    "system": Field("instructions"),
    "tools": Field(),
    "max_tokens": Field("maxcompletiontokens maxoutputtokens"),
    "request_id": Field("xrequestid reqid correlationid responseid rid id"),
    "previous_response_id": Field(),
    "user_id": Field("enduser"),
    "status": Field("statuscode httpstatus httpstatuscode responsestatus responsecode code"),
    "error": Field("errormessage exception"),
    "success": Field(),
    "context_mode": Field("assistantresponses"),
}
"""What else a header or a log can say, to work those out from."""
