"""Predicts how long one model's work takes, in seconds. accounting/cost_updates.py teaches it from timings."""

import math

from router.scheduling.cost.profile import Profile
from router.scheduling.sessions.idle import ThinkTimes, ThinkTimesByTurn
from router.util.curve import Curve

Amounts = tuple[float, ...]
"""A piece of work, as one amount for each term of a `Curve`."""

FIRST_REPLY_TOKENS = 200.0  # the first guess at a reply's length
FIRST_GUESS_WEIGHT = 16  # in replies
REPLY_WINDOW = 128  # replies in the moving mean


class CostModel:
    """The times of one model's work on its median worker. They start as the profile's, and are then learnt."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.tokenize = Curve(profile.tokenize_token_s)
        overhead_s = profile.step_base_s + profile.prefill_step_s
        self.prefill = Curve(profile.prefill_token_s, profile.prefill_pair_s, overhead_s)
        self.decode = Curve(profile.step_base_s, profile.step_experts_s, profile.step_token_s, profile.step_request_s)
        same_node_token_s = profile.transfer_s(1, cross_node=False) - profile.transfer_base_s
        cross_node_token_s = profile.transfer_s(1, cross_node=True) - profile.transfer_base_s
        self.transfer = Curve(profile.transfer_base_s, same_node_token_s, cross_node_token_s)
        self.think_times = ThinkTimesByTurn()  # of interactive sessions
        self.reply_tokens = FIRST_REPLY_TOKENS  # a moving mean
        self._replies_in_mean = FIRST_GUESS_WEIGHT

    # Predictions

    def tokenize_s(self, tokens: float) -> float:
        """Return the time for which the engine reads a prompt, cached or not, before its GPU can start."""
        return self.tokenize.rates[0] * tokens

    def prefill_s(self, new_tokens: float, cached_tokens: float) -> float:
        """Return the GPU time to prefill new tokens after cached ones.

        The time of each step is the profile's. The curve's third term also absorbs the overhead of being timed.
        """
        token_s, pair_s, _ = self.prefill.rates
        steps = math.ceil(new_tokens / self.profile.step_budget) if new_tokens > 1 else 0
        mean_context = cached_tokens + new_tokens / 2
        return new_tokens * (token_s + pair_s * mean_context) + steps * self.profile.prefill_step_s

    def prefill_tokens(self, seconds: float, cached_tokens: float) -> float:
        """Return how many new tokens can be prefilled in this time. This solves the quadratic of `prefill_s`."""
        token_s, pair_s, _ = self.prefill.rates
        linear_s = token_s + pair_s * cached_tokens
        return 2 * seconds / (linear_s + math.sqrt(linear_s**2 + 2 * pair_s * seconds))

    def step_s(self, batch_size: float, tokens: float) -> float:
        """Return the time of one decode step for `batch_size` requests that hold `tokens` in all."""
        base_s, experts_s, token_s, request_s = self.decode.rates
        return base_s + experts_s * self._experts_touched(batch_size) + token_s * tokens + request_s * batch_size

    def reply_s(self, tokens: float) -> float:
        """Return the time of a usual reply to a prompt of this length, with the worker to itself."""
        return self.reply_tokens * self.step_s(1, tokens)

    def transfer_s(self, tokens: float, cross_node: bool = False) -> float:
        """Return the time to move this many tokens' KV from one worker to another."""
        base_s, same_node_token_s, cross_node_token_s = self.transfer.rates
        return base_s + tokens * (cross_node_token_s if cross_node else same_node_token_s)

    # Learning

    def record_reply(self, tokens: int) -> None:
        """Add a reply's length to the moving mean."""
        self._replies_in_mean = min(REPLY_WINDOW, self._replies_in_mean + 1)
        self.reply_tokens += (tokens - self.reply_tokens) / self._replies_in_mean

    @staticmethod
    def prefill_amounts(new_tokens: float, cached_tokens: float) -> Amounts:
        """Return a prefill as the `prefill` curve's terms: tokens, pairs of tokens in attention, and one overhead."""
        return new_tokens, new_tokens * (cached_tokens + new_tokens / 2), 1

    def decode_amounts(self, steps: int, batch_size: float, tokens: float) -> Amounts:
        """Return a reply as the `decode` curve's terms: steps, and the experts, KV and requests of those steps."""
        return steps, steps * self._experts_touched(batch_size), steps * tokens, steps * batch_size

    @staticmethod
    def transfer_amounts(tokens: float, cross_node: bool) -> Amounts:
        """Return a transfer as the `transfer` curve's terms: one overhead, and tokens within and between nodes."""
        return (1, 0, tokens) if cross_node else (1, tokens, 0)

    # Saving

    def snapshot(self) -> dict[str, list[float]]:
        """Return all that has been learnt, as the state file keeps it."""
        parts = {name: part.snapshot() for name, part in self._saved_parts().items()}
        return {"reply_tokens": [self.reply_tokens], **parts}

    def restore(self, saved: dict[str, list[float]]) -> None:
        """Take back saved figures. Raise ValueError, and change nothing, if they make no sense."""
        sizes = {name: len(figures) for name, figures in self.snapshot().items()}
        if len(saved.get("decode", ())) == sizes["decode"] - 1:  # older files lack the time for each request
            saved = saved | {"decode": [*saved["decode"], self.profile.step_request_s]}
        for name, figures in saved.items():
            if len(figures) != sizes.get(name):
                raise ValueError(f"the learnt figures for {name!r} are not in this version's form")
            if not all(0 <= figure < math.inf for figure in figures):
                raise ValueError(f"the learnt figures for {name!r} are not all finite and at least 0")

        if "reply_tokens" in saved:
            self.reply_tokens = saved["reply_tokens"][0]
        for name, part in self._saved_parts().items():
            if name in saved:
                part.restore(saved[name])

    def with_profile(self, profile: Profile) -> "CostModel":
        """Return a cost model that starts from another profile, and keeps whatever this one has learnt."""
        untaught = CostModel(self.profile).snapshot()
        changed = CostModel(profile)
        changed.restore({name: figures for name, figures in self.snapshot().items() if figures != untaught[name]})
        return changed

    def _saved_parts(self) -> dict[str, Curve | ThinkTimes]:
        """Return the parts that learn, by their names in the state file."""
        return {
            "tokenize": self.tokenize,
            "prefill": self.prefill,
            "decode": self.decode,
            "transfer": self.transfer,
            "first_pause": self.think_times.after_first_turn,
            "later_pause": self.think_times.after_later_turns,
        }

    def _experts_touched(self, batch_size: float) -> float:
        """Return the share of the experts whose weights a step must read."""
        return 1 - math.pow(1 - self.profile.step_expert_share, batch_size)
