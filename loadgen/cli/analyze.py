"""`loadgen analyze`: what a trace asks of the default policy, its shape, and the `threshold` study."""

from typing import Annotated

import typer

from loadgen.cli.options import ProfileOption, SeedOption
from loadgen.cli.scheduler_options import DEFAULT_HEAVY_THRESHOLD, HeavyThresholdOption
from loadgen.cli.trace_options import LoadOption, print_new_notes, takes_trace
from loadgen.report.studies.analyze import print_analysis
from loadgen.studies.analyze import analyze_trace
from loadgen.traces.workload import TraceSource
from router.console import JsonFlag, print_json, stderr
from router.profiles import DEFAULT_PROFILE, load_profile


@takes_trace
def analyze(
    source: TraceSource,
    combined: Annotated[int, typer.Option(min=1, max=4_096, metavar="N", help="Workers that keep sessions.")] = 7,
    heavy_threshold: HeavyThresholdOption = DEFAULT_HEAVY_THRESHOLD,
    load: LoadOption = None,
    seed: SeedOption = 1,
    profile: ProfileOption = DEFAULT_PROFILE,
    as_json: JsonFlag = False,
) -> None:
    """Analyze the trace, and print the result."""
    with stderr.status("Matching prefixes"):
        analysis = analyze_trace(source, load_profile(profile), combined, heavy_threshold, load, seed)
    print_new_notes(analysis.notes, source)
    if as_json:
        print_json(analysis)
    else:
        print_analysis(analysis)
