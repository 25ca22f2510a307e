"""LiteLLM's spend logs, from its API or its table, and the records that its logging callbacks send."""

from collections import Counter
from collections.abc import Iterator

from loadgen.traces.bodies import NOT_FOR_TEXT
from loadgen.traces.columns import Fields, plain
from loadgen.traces.formats.requests import Requests

GENERATING = "completion", "messages", "responses", "generate_content", "pass_through", "passthrough"
REDACTED = "redacted-by-litellm"


class LiteLLM(Requests):
    name = "LiteLLM's spend logs"

    @staticmethod
    def recognises(fields: Fields) -> bool:
        keys = set(map(plain, fields))
        has_its_spellings = fields.keys() >= {"startTime", "request_id", "prompt_tokens"}  # in a choice of its columns
        return has_its_spellings or ("starttime" in keys and not keys.isdisjoint({"spend", "calltype"}))

    def requests(self, fields: Fields) -> Iterator[Fields]:
        own = {plain(key): value for key, value in fields.items()}
        generates = any(word in str(own.get("calltype") or "completion").lower() for word in GENERATING)
        if str(own.get("status")).strip().lower() == "failure":
            self.recording.left_out["failed request(s)"] += 1
        elif str(own.get("cachehit")).strip().lower() in ("true", "t"):
            self.recording.left_out["request(s) that LiteLLM answered from its own cache"] += 1
        elif not generates:
            self.recording.left_out[NOT_FOR_TEXT] += 1
        else:
            texts = {"messages", "proxyserverrequest"}
            kept = {key: value for key, value in fields.items() if not (plain(key) in texts and REDACTED in str(value))}
            yield kept if own.get("sessionid") else kept | {"session_id": own.get("traceid")}

    def finish(self) -> None:
        """LiteLLM makes up a session for each request whose client names none."""
        turns = Counter(row.session_id for row in self.recording.rows)
        for row in self.recording.rows:
            if turns[row.session_id] == 1:
                row.session_id = None
        self.recording.whole_prompts = True
        super().finish()
