"""What work costs on this fleet, in seconds, and how its sessions behave. It starts from a profile and learns."""

import math

from router.core.curve import Curve
from router.core.habits import Survival
from router.core.profile import Profile

Amounts = tuple[float, ...]

RETURN_HORIZON_S = 120.0
"""A session that pauses for longer counts as gone: on a busy fleet its cache will not last that long."""


class CostModel:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.prefill = Curve(profile.prefill_token_s, profile.prefill_pair_s, profile.step_base_s)
        self.decode = Curve(profile.step_base_s, profile.step_experts_s, profile.step_token_s)
        token_s = [(profile.transfer_s(1, cross) - profile.transfer_base_s) for cross in (False, True)]
        self.transfer = Curve(profile.transfer_base_s, *token_s)
        # Many sessions have one turn, so a first turn says less about the next than a later one does.
        self._pauses_s = (Survival(0.25, 8, 0.5), Survival(0.25, 8, 0.5))
        self.reply_tokens = Survival(2, 200, 1)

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

    def pauses_s(self, turns: int) -> Survival:
        """How long sessions pause after this many turns."""
        return self._pauses_s[turns > 1]

    def return_chance(self, turns: int, idle_s: float) -> float:
        pauses = self.pauses_s(turns)
        return max(0.0, 1 - pauses.beyond(RETURN_HORIZON_S) / pauses.beyond(idle_s))

    @staticmethod
    def prefill_amounts(new: float, cached: float) -> Amounts:
        return new, new * (cached + new / 2), 1

    def decode_amounts(self, steps: int, batch: float, tokens: float) -> Amounts:
        return steps, steps * self._experts_touched(batch), steps * tokens

    @staticmethod
    def transfer_amounts(tokens: float, cross_node: bool) -> Amounts:
        return (1, 0, tokens) if cross_node else (1, tokens, 0)

    def learnt(self) -> dict[str, list[float]]:
        return {name: part.learnt() for name, part in self._parts().items()}

    def restore(self, learnt: dict[str, list[float]]) -> None:
        """Takes back what `learnt` gave. Raises ValueError, and changes nothing, if it makes no sense."""
        parts = self._parts()
        for name, figures in learnt.items():
            if name not in parts or len(figures) != len(parts[name].learnt()):
                raise ValueError(f"the learnt figures for {name!r} are not in this version's form")
            if not all(0 <= figure < math.inf for figure in figures):
                raise ValueError(f"the learnt figures for {name!r} are not all finite and at least 0")
        for name, figures in learnt.items():
            parts[name].restore(figures)

    def _parts(self) -> dict[str, Curve | Survival]:
        return {
            "prefill": self.prefill,
            "decode": self.decode,
            "transfer": self.transfer,
            "first_pause": self._pauses_s[0],
            "later_pause": self._pauses_s[1],
            "reply_tokens": self.reply_tokens,
        }

    def _experts_touched(self, batch: float) -> float:
        return 1 - math.pow(1 - self.profile.step_expert_share, batch)
