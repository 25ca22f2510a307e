"""What one model's work costs, in seconds, and how its sessions behave. It starts from a profile and learns."""

import math
from dataclasses import dataclass, field

from router.core.cost.profile import Profile
from router.core.cost.tokens import TokenEstimator
from router.core.curve import Curve
from router.core.sessions.session import Session
from router.core.sessions.think_times import Outlook, ThinkTimes
from router.core.settings import SchedulerSettings
from router.core.tuner import BatchTuner

Amounts = tuple[float, ...]

FIRST_REPLY_TOKENS = 200.0
REPLY_MEMORY = 128


class CostModel:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.prefill = Curve(profile.prefill_token_s, profile.prefill_pair_s, profile.step_base_s)
        self.decode = Curve(profile.step_base_s, profile.step_experts_s, profile.step_token_s)
        token_s = [(profile.transfer_s(1, cross) - profile.transfer_base_s) for cross in (False, True)]
        self.transfer = Curve(profile.transfer_base_s, *token_s)
        # Many sessions have one turn, so a first turn says less about the next than a later one does.
        self._think_times = (ThinkTimes(), ThinkTimes())
        self.reply_tokens = FIRST_REPLY_TOKENS  # a moving mean
        self.seen_reply_tokens = 0.0  # the same with no first guess, on which nobody should be refused
        self._replies = 0

    def prefill_s(self, new: float, cached: float) -> float:
        """Leaves out the curve's third term, the overhead in a timing, which keeps no GPU busy."""
        token_s, pair_s, _ = self.prefill.rates
        return new * (token_s + pair_s * (cached + new / 2))

    def step_s(self, batch: float, tokens: float) -> float:
        base_s, experts_s, token_s = self.decode.rates
        return base_s + experts_s * self._experts_touched(batch) + token_s * tokens

    def transfer_s(self, tokens: float, cross_node: bool = False) -> float:
        rates = self.transfer.rates
        return rates[0] + tokens * rates[1 + cross_node]

    def pauses(self, turns: int) -> ThinkTimes:
        """The think times of sessions that have had this many turns."""
        return self._think_times[turns > 1]

    def outlook(self, turns: int, idle_s: float) -> Outlook:
        return self.pauses(turns).outlook(idle_s)

    def saw_reply(self, tokens: int) -> None:
        self.reply_tokens += (tokens - self.reply_tokens) / REPLY_MEMORY
        self._replies = min(REPLY_MEMORY, self._replies + 1)
        self.seen_reply_tokens += (tokens - self.seen_reply_tokens) / self._replies

    @staticmethod
    def prefill_amounts(new: float, cached: float) -> Amounts:
        return new, new * (cached + new / 2), 1

    def decode_amounts(self, steps: int, batch: float, tokens: float) -> Amounts:
        return steps, steps * self._experts_touched(batch), steps * tokens

    @staticmethod
    def transfer_amounts(tokens: float, cross_node: bool) -> Amounts:
        return (1, 0, tokens) if cross_node else (1, tokens, 0)

    def learnt(self) -> dict[str, list[float]]:
        return {"reply_tokens": [self.reply_tokens]} | {name: part.learnt() for name, part in self._parts().items()}

    def restore(self, learnt: dict[str, list[float]]) -> None:
        """Takes back what `learnt` gave. Raises ValueError, and changes nothing, if it makes no sense."""
        sizes = {name: len(figures) for name, figures in self.learnt().items()}
        for name, figures in learnt.items():
            if len(figures) != sizes.get(name):
                raise ValueError(f"the learnt figures for {name!r} are not in this version's form")
            if not all(0 <= figure < math.inf for figure in figures):
                raise ValueError(f"the learnt figures for {name!r} are not all finite and at least 0")
        [self.reply_tokens] = learnt.get("reply_tokens", [self.reply_tokens])
        for name, part in self._parts().items():
            if name in learnt:
                part.restore(learnt[name])

    def _parts(self) -> dict[str, Curve | ThinkTimes]:
        pauses = {"first_pause": self._think_times[0], "later_pause": self._think_times[1]}
        return {"prefill": self.prefill, "decode": self.decode, "transfer": self.transfer, **pauses}

    def _experts_touched(self, batch: float) -> float:
        return 1 - math.pow(1 - self.profile.step_expert_share, batch)


@dataclass(eq=False)
class ModelStatistics:
    """All that is learnt about one model. Its LoRA adapters share its weights and tokenizer, and so its statistics."""

    name: str
    settings: SchedulerSettings  # with any of its own
    cost: CostModel
    tuner: BatchTuner
    tokens: TokenEstimator = field(default_factory=TokenEstimator)
    plans: int = 0  # made so far, for rotating ties
    turn_tokens: float = 0.0  # that a later turn adds to its session: a moving mean
    session_tokens: float = 0.0  # that it then has
    _turns: int = 0
    _batch_pauses: tuple[ThinkTimes, ThinkTimes] = field(default_factory=lambda: (ThinkTimes(), ThinkTimes()))

    def pauses(self, session: Session) -> ThinkTimes:
        """Batch work keeps its own, or a flood of single requests would teach that people never come back."""
        return self._batch_pauses[session.turns > 1] if session.batch else self.cost.pauses(session.turns)

    def saw_turn(self, tokens: int, added_tokens: int) -> None:
        self._turns = min(REPLY_MEMORY, self._turns + 1)
        self.session_tokens += (tokens - self.session_tokens) / max(16, self._turns)
        self.turn_tokens += (max(0, added_tokens) - self.turn_tokens) / max(16, self._turns)
