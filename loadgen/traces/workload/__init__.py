"""From a trace to workloads. A trace is read once, and each workload that is drawn from it is cheap.

source.py     opens what a command's TRACE argument names, and draws workloads from it at a load
agentic.py    defines the built-in workload
cuts.py       leaves parts of a trace out
compaction.py compacts the conversations that outgrow a context
arrivals.py   gives sessions their start times
surge.py      raises the rate of those starts for a while
caveats.py    says what a verdict must admit about the trace
roles.py      places the assistant's earlier replies in the prompts
"""

from loadgen.traces.workload.cuts import Cuts
from loadgen.traces.workload.source import TraceSource, open_source
from loadgen.traces.workload.surge import Surge

__all__ = ["Cuts", "Surge", "TraceSource", "open_source"]
