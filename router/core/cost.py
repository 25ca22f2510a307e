"""What work costs on this fleet, in seconds."""

from router.core.profile import Profile


class CostModel:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    def prefill_s(self, new: float, cached: float) -> float:
        return self.profile.prefill_s(new, cached)

    def transfer_s(self, tokens: float, cross_node: bool = False) -> float:
        return self.profile.transfer_s(tokens, cross_node)

    def learnt(self) -> dict[str, list[float]]:
        return {}

    def restore(self, learnt: dict[str, list[float]]) -> None:
        """Takes back what `learnt` gave. Raises ValueError if it makes no sense."""
