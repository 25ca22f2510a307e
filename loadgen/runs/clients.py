"""How a run's clients behave, live and simulated alike: retries after a refusal, giving up, and crowds."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from loadgen.runs.results.records import UNSENT, Record
from loadgen.traces.trace import Session

SDK_RETRIES = 2
REFUSALS = (429, 503, 529)  # statuses


@dataclass(frozen=True)
class Crowd:
    """Agents that each start the next conversation when theirs has ended, as in rollouts and evals."""

    agents: int
    span_s: float
    conversations: Iterator[list[Session]]

    def next_at(self, now_s: float) -> list[Session]:
        """A main session and its sub-agents; nothing once the span is over."""
        group = next(self.conversations) if now_s < self.span_s else []
        return [replace(each, start_s=now_s + each.start_s - group[0].start_s) for each in group]


@dataclass(frozen=True)
class Clients:
    retries: int = 0
    crowd: Crowd | None = None  # in place of the workload's own starts. It retries until its span is over

    def retry_in_s(self, retries: int, retry_after_s: float | None, now_s: float, rng: random.Random) -> float | None:
        """After a refusal, as OpenAI's and Anthropic's SDKs do it. None to give up."""
        if retries >= self.retries and now_s >= (self.crowd.span_s if self.crowd else -math.inf):
            return None
        if retry_after_s is not None and 0 < retry_after_s <= 60:
            return retry_after_s
        return min(0.5 * 2.0 ** min(retries, 4), 8) * (1 - 0.25 * rng.random())


NO_RETRIES = Clients()


def unsent(session: Session, first: int, now_s: float, refused: bool = True) -> Iterator[Record]:
    """The turns that a session never gets to send. They count as late."""
    for index, turn in enumerate(session.turns[first:], first):
        yield Record(
            session=session.id,
            turn=index,
            due_s=now_s,
            sent_s=now_s,
            end_s=now_s,
            input_tokens=turn.input_tokens,
            output_tokens=0,
            ideal_prefill_s=0,
            ideal_latency_s=0,
            error=f"{UNSENT}: {'its session had been refused' if refused else 'the run had ended'}",
            refused=refused,
        )
