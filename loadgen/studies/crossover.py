"""One request on a colocated worker against the same request on separate prefill and decode pools."""

from collections.abc import Sequence
from dataclasses import dataclass

DEFAULT_CASES = (
    (256, 100),
    (512, 200),
    (1024, 300),
    (2048, 400),
    (4096, 500),
    (8192, 800),
    (16384, 1200),
    (32768, 2000),
)
COLOCATED = "colocated"


@dataclass(frozen=True)
class Rates:
    prefill_tokens_per_ms: float
    colocated_tokens_per_ms: float
    pool_tokens_per_ms: float
    kv_token_bytes: int
    link_gb_per_s: dict[str, float]

    def transfer_token_ms(self, link: str) -> float:
        return self.kv_token_bytes / (self.link_gb_per_s[link] * 1e6)

    def latency_ms(self, prompt: float, output: float) -> dict[str, float]:
        prefill_ms = prompt / self.prefill_tokens_per_ms
        pool_ms = prefill_ms + output / self.pool_tokens_per_ms
        over_links = {link: pool_ms + prompt * self.transfer_token_ms(link) for link in self.link_gb_per_s}
        return {COLOCATED: prefill_ms + output / self.colocated_tokens_per_ms, **over_links}


@dataclass(frozen=True)
class Case:
    prompt_tokens: int
    output_tokens: int
    latency_ms: dict[str, float]  # colocated, then each link
    winner: str


@dataclass(frozen=True)
class Crossover:
    rates: Rates
    cases: list[Case]
    # For each link, the prompt/output ratio below which disaggregation wins; None where it never does.
    break_even: dict[str, float | None]


def compare(rates: Rates, lengths: Sequence[tuple[int, int]]) -> Crossover:
    # Prefill costs the same on both sides, so it is decode time saved against transfer time spent.
    saved_token_ms = 1 / rates.colocated_tokens_per_ms - 1 / rates.pool_tokens_per_ms
    break_even = {
        link: saved_token_ms / rates.transfer_token_ms(link) if saved_token_ms > 0 else None
        for link in rates.link_gb_per_s
    }
    cases = []
    for prompt, output in lengths:
        latency_ms = rates.latency_ms(prompt, output)
        cases.append(Case(prompt, output, latency_ms, min(latency_ms, key=latency_ms.__getitem__)))
    return Crossover(rates, cases, break_even)
