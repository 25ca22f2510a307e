"""Reads SWE-agent's trajectories, its `.traj` files. They have the text of each step, but only totals of the tokens."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from loadgen.traces.columns import Columns, as_object, as_objects
from loadgen.traces.columns.values import count_or_zero
from loadgen.traces.readers.base import Reader
from loadgen.traces.readers.prompt_text import LoggedPrompt, PromptHasher, estimate_reply_tokens
from loadgen.traces.records import Fields, FileRecord, Location
from loadgen.traces.rows import Recording

SENT_KEYS = ("role", "content", "tool_calls")  # the rest of a message is SWE-agent's own bookkeeping


class _Call(NamedTuple):
    prompt: LoggedPrompt
    reply: Fields
    tool_s: object  # how long the action in the reply ran


class SweAgentReader(Reader):
    """Makes a session of each attempt, and shares out its total tokens by the length of each step's text."""

    format_name = "SWE-agent's trajectories"
    is_agent_log = True

    def __init__(self, recording: Recording, columns: Columns) -> None:
        super().__init__(recording, columns)
        self._hasher = PromptHasher()
        self._sessions = 0
        self._has_totals = False

    @staticmethod
    def recognises(fields: Fields) -> bool:
        attempt, *_ = as_objects(fields.get("attempts")) or [fields]
        return isinstance(attempt.get("trajectory"), list) and isinstance(attempt.get("history"), list)

    def read(self, records: Iterator[FileRecord]) -> None:
        for record in records:
            for attempt in as_objects(record.fields.get("attempts")) or [record.fields]:
                self._read_attempt(attempt, record.location)

    def finish(self) -> None:
        self.recording.has_whole_prompts = True
        if self._has_totals:
            self.recording.notes.append(
                "Each trajectory's total tokens are shared among its steps, by their text. "
                "Tool calls, which the totals leave out, are estimated."
            )

    def _read_attempt(self, attempt: Fields, location: Location) -> None:
        stats = as_object(as_object(attempt.get("info")).get("model_stats"))
        api_calls = count_or_zero(stats.get("api_calls"))
        # SWE-agent writes the last answer itself when it gives up, and keeps no call that it had to repeat.
        calls = _calls_in(attempt)[: api_calls or None]
        if not calls:
            return
        api_calls = api_calls or len(calls)
        self.recording.left_out["call(s) that SWE-agent repeated"] += api_calls - len(calls)
        kept_share = len(calls) / api_calls
        sent = count_or_zero(stats.get("tokens_sent")) * kept_share
        received = count_or_zero(stats.get("tokens_received")) * kept_share
        inputs = _scaled([call.prompt.estimate_tokens() for call in calls], sent)
        # `tokens_received` counts only the text of the replies, and leaves out their tool calls.
        texts = _scaled([_tokens_of(call.reply, "content") for call in calls], received)
        outputs = [text + _tokens_of(call.reply, "tool_calls") for text, call in zip(texts, calls, strict=True)]
        self._has_totals |= sent > 0

        self._sessions += 1
        pause_s = None
        for call, input_tokens, output_tokens in zip(calls, inputs, outputs, strict=True):
            request = {"input_length": input_tokens, "output_length": output_tokens, "think_time": pause_s}
            row = self.row_of(request, location)
            row.session_id = f"trajectory-{self._sessions}"
            row.pieces = self._hasher.pieces(call.prompt)
            row.input_estimated = not sent
            row.output_estimated = not received
            self.recording.rows.append(row)
            pause_s = call.tool_s


def _calls_in(attempt: Fields) -> list[_Call]:
    """Return a call for each answer. Newer versions keep each step's prompt, from which old observations are cut."""
    history = as_objects(attempt.get("history"))
    steps = as_objects(attempt.get("trajectory"))
    calls = []
    for index, message in enumerate(history):
        if message.get("role") == "assistant" and not message.get("is_demo"):
            step = _take_step(steps, message.get("action"))
            prompt = as_objects(step.get("query")) or history[:index]
            calls.append(
                _Call(LoggedPrompt(list(map(_as_sent, prompt))), _as_sent(message), step.get("execution_time"))
            )
    return calls


def _take_step(steps: list[Fields], action: object) -> Fields:
    """Remove the steps up to the one with this action, and return it. Those before it failed, and were asked again."""
    index = next((index for index, step in enumerate(steps) if step.get("action") == action), 0)
    step = steps[index] if steps else {}
    del steps[: index + 1]
    return step


def _tokens_of(reply: Fields, key: str) -> int:
    return estimate_reply_tokens({key: reply[key]}) if key in reply else 0


def _as_sent(message: Fields) -> Fields:
    return {key: message[key] for key in SENT_KEYS if message.get(key)}


def _scaled(estimates: list[int], total: float) -> list[int]:
    """Return whole numbers in the proportions of the estimates that add up to the total, if there is one."""
    if not total:
        return estimates
    scale = total / max(sum(estimates), 1)
    bounds = [round(running * scale) for running in accumulate(estimates, initial=0)]
    return [end - start for start, end in pairwise(bounds)]
