from typing import Annotated

import typer

from loadgen.commands.options import HeavyOption, ProfileOption, SeedOption
from loadgen.commands.trace_options import LoadOption, takes_trace
from loadgen.report.analysis import print_analysis
from loadgen.studies.analyze import analyze_trace
from loadgen.traces.workload import Source
from router.console import JsonFlag, print_json, stderr
from router.profiles import DEFAULT_PROFILE, load_profile


@takes_trace
def analyze(
    source: Source,
    combined: Annotated[int, typer.Option(min=1, max=4_096, metavar="N", help="Workers that keep sessions.")] = 7,
    heavy_threshold: HeavyOption = 20_000,
    load: LoadOption = None,
    seed: SeedOption = 1,
    profile: ProfileOption = DEFAULT_PROFILE,
    as_json: JsonFlag = False,
) -> None:
    """Show a trace's shape, and what the plain threshold rule would offload and transfer."""
    costs, load = load_profile(profile), source.checked_load(load)
    trace = source.recording or source.workload(load, seed)
    for note in trace.notes[len(source.notes) :]:
        stderr.print(note)
    with stderr.status("Matching prefixes"):
        analysis = analyze_trace(trace, costs, combined, heavy_threshold, load, source.has_clock)
    (print_json if as_json else print_analysis)(analysis)
