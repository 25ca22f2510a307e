"""The workloads behind every published comparison. They are fixed, so that no policy is helped by moving them."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from loadgen.runs.simulated.deployment import Deployment
from loadgen.traces import agentic
from loadgen.traces.cuts import Cuts
from loadgen.traces.workload import Source, open_source


@dataclass(frozen=True)
class Yardstick:
    """The workload is `open(folder).workload(load, seed, span_s)`."""

    file: str | None  # in the folder of public traces
    span_s: float
    cuts: Cuts
    context: int = agentic.CONTEXT

    def open(self, folder: Path) -> Source:
        return _open(str(folder / self.file) if self.file else agentic.NAME, self.cuts)

    def fit(self, deployment: Deployment) -> Deployment:
        """With engines that have this workload's context."""
        return replace(deployment, profile=deployment.profile.model_copy(update={"context": self.context}))


_open = cache(open_source)  # a forked process inherits what has been read


YARDSTICKS = {
    "agentic": Yardstick(None, agentic.SPAN_S, Cuts()),
    "claude-code": Yardstick(
        "claude_code_traces.tar.xz",
        6_000,
        Cuts(main_only=True, max_turns=30, context=agentic.CONTEXT, max_think_s=60, min_output=2, max_output=4_000),
    ),
    "claude-code-whole": Yardstick(
        "claude_code_traces.tar.xz",
        15_000,
        Cuts(context=262_144, max_think_s=300, min_output=2, max_output=4_000),
        262_144,
    ),
    "mooncake": Yardstick("mooncake_conversation_trace.jsonl.gz", 2_400, Cuts()),
}
