"""The rows of the matrix: which workload runs on which fleet, and at what load."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from bench.policy.fleets import Scenario
from bench.policy.saved_runs import Bench
from bench.policy.traffic import TRAFFIC
from bench.workloads import ROLLOUT_PROMPTS

ROOMY_SPAN_SHARE = 1 / 3


class SearchStarts(NamedTuple):
    """Where a row's capacity searches start: at their last answers. A poor start makes a search longer."""

    rules: float | None  # None where only our capacity is searched for
    ours: float


@dataclass(frozen=True)
class MatrixRow:
    """A scenario and its load. Capacity is searched for only where there are `starts`."""

    scenario: Scenario
    load: float
    starts: SearchStarts | None

    def fitted(self, bench: Bench) -> Bench:
        """Return the seeds and span for this row. Rows with the most requests to a seed get fewer of them."""
        is_recorded_or_agentic = TRAFFIC[self.scenario.workload].source is not None
        if self.scenario.worker == "roomy" and is_recorded_or_agentic:
            return replace(bench, seeds=bench.seeds[:1], span_share=ROOMY_SPAN_SHARE)
        if self.scenario.worker == "roomy" or (self.scenario.worker == "dense" and is_recorded_or_agentic):
            return replace(bench, seeds=bench.seeds[:1])
        return bench


# About 90% of the highest load that a plain rule carries. They were found with the rules alone, and stay as they are
# when our policy changes. A roomy worker's GPU holds more than a host tier would, so it has none.
LOADS = {
    "agentic/h20/gpu": 0.4,
    "agentic/h20/private": 0.41,
    "agentic/h20/pool": 0.58,
    "agentic/dense/gpu": 0.54,
    "agentic/dense/private": 0.59,
    "agentic/dense/pool": 0.74,
    "agentic/roomy/gpu": 2.2,
    "claude-code/h20/gpu": 0.022,
    "claude-code/h20/private": 0.042,
    "claude-code/h20/pool": 0.065,
    "claude-code/dense/gpu": 0.025,
    "claude-code/dense/private": 0.041,
    "claude-code/dense/pool": 0.063,
    "claude-code/roomy/gpu": 0.25,
    "claude-code-whole/h20/gpu": 0.0038,
    "claude-code-whole/h20/private": 0.0095,
    "claude-code-whole/h20/pool": 0.015,
    "claude-code-whole/dense/gpu": 0.0045,
    "claude-code-whole/dense/private": 0.0099,
    "claude-code-whole/dense/pool": 0.015,
    "claude-code-whole/roomy/gpu": 0.069,
    "mooncake/h20/gpu": 0.58,
    "mooncake/h20/private": 0.66,
    "mooncake/h20/pool": 0.76,
    "mooncake/dense/gpu": 0.66,
    "mooncake/dense/private": 0.81,
    "mooncake/dense/pool": 0.82,
    "mooncake/roomy/gpu": 3.6,
    "reasoning/h20/gpu": 0.45,
    "reasoning/dense/gpu": 0.5,
    "reasoning/roomy/gpu": 2.7,
    "rag/h20/gpu": 5.2,
    "rag/dense/gpu": 4.5,
    "rag/roomy/gpu": 32,
    "rag-unstreamed/h20/gpu": 5.2,
    "rag-unstreamed/dense/gpu": 4.5,
    "rag-unstreamed/roomy/gpu": 32,
    "chat/h20/gpu": 9.9,
    "chat/dense/gpu": 11,
    "chat/roomy/gpu": 40,
    "prefixes/h20/gpu": 5.8,
    "prefixes/dense/gpu": 6.8,
    "prefixes/roomy/gpu": 36,
    "rollouts/h20/gpu": ROLLOUT_PROMPTS,
    "rollouts/dense/gpu": ROLLOUT_PROMPTS,
    "rollouts/roomy/gpu": ROLLOUT_PROMPTS,
}

STARTS = {
    "agentic/h20/gpu": SearchStarts(0.453, 0.622),
    "agentic/h20/private": SearchStarts(0.453, 0.647),
    "agentic/h20/pool": SearchStarts(None, 0.7),
    "claude-code/h20/gpu": SearchStarts(0.0251, 0.0332),
    "claude-code/h20/private": SearchStarts(0.0455, 0.0625),
    "claude-code/h20/pool": SearchStarts(0.0704, 0.0732),
    "claude-code-whole/h20/gpu": SearchStarts(0.00431, 0.00536),
    "claude-code-whole/h20/private": SearchStarts(0.0107, 0.0136),
    "claude-code-whole/h20/pool": SearchStarts(None, 0.0169),
    "mooncake/h20/gpu": SearchStarts(0.634, 0.773),
    "mooncake/h20/private": SearchStarts(None, 0.888),
    "mooncake/h20/pool": SearchStarts(None, 0.924),
}

ROWS = {name: MatrixRow(Scenario(*name.split("/")), load, STARTS.get(name)) for name, load in LOADS.items()}
