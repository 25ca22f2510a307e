"""Says in a sentence or two which run did best, and where the figures come from."""

import math
from collections.abc import Sequence

from loadgen.report.run_warnings import send_delays_s
from loadgen.report.tables import FIGURES, SLO_IN_WORDS
from loadgen.report.text import percent
from loadgen.runs.folder import RecordedRun, SearchResult
from loadgen.runs.score import per_second
from loadgen.traces.workload.caveats import SHORT, no_verdict

ESTIMATED_PROFILE = "the profile is an estimate, which `loadgen calibrate` replaces"
_MAX_DELAYED_SHARE = 0.25  # of a run's requests. If the load generator sent more of them late, there is no verdict
_SOURCES = {
    "simulator": "the simulator: an engine model in virtual time, not GPUs",
    "simulated fleet": "the simulated fleet: an engine model behind real HTTP, not GPUs",
    "live": "a live URL",
}


def verdict(runs: Sequence[RecordedRun], searches: Sequence[SearchResult] = ()) -> str:
    """Return the first search's verdict, or else one on the runs."""
    if searches:
        return searches[0].verdict
    if not any(run.records for run in runs):
        return "No request ended."
    if all(run.score.failed == run.score.requests for run in runs):
        return "No request succeeded."
    if any(len(send_delays_s(run)) > _MAX_DELAYED_SHARE * len(run.records) for run in runs):
        return "No verdict: this machine fell too far behind the schedule. Lower --speed, or run it when idle."

    caveats = [caveat for run in runs for caveat in run.setup.caveats]
    for caveat in caveats:
        if caveat.startswith(SHORT):
            return no_verdict(caveat)
    if any(run.setup.profile.estimated for run in runs):
        caveats.append(ESTIMATED_PROFILE)
    return f"{_outcome(runs)} {describe_doubts(caveats)}".strip()


def describe_doubts(caveats: Sequence[str]) -> str:
    """Return the reasons to doubt a verdict, if any. They are part of it because people quote it without the notes."""
    if not caveats:
        return ""
    return f"This verdict is rough: {'; '.join(dict.fromkeys(caveats))}."


def provenance(runs: Sequence[RecordedRun], searches: Sequence[SearchResult]) -> str:
    """Return a sentence that says whether the figures are simulated or live."""
    setups = [search.setup for search in searches] + [run.setup for run in runs]
    sources = dict.fromkeys(_SOURCES[setup.source] for setup in setups)
    return f"Figures from {'; and from '.join(sources)}."


def _outcome(runs: Sequence[RecordedRun]) -> str:
    ranked = sorted(runs, key=lambda run: (-(run.score.on_time_share or 0), run.score.slowdown or math.inf))
    if all(run.setup.is_crowd for run in runs):
        return _crowd_outcome(ranked)
    if len(runs) == 1:
        return _single_outcome(runs[0])
    return _comparison_outcome(ranked)


def _single_outcome(run: RecordedRun) -> str:
    on_time = percent(run.score.on_time_share)
    slowdown = FIGURES["Slowdown"](run.score)
    outcome = "meets" if run.score.meets_slo else "misses"
    return (
        f"{on_time} of requests were on time, with a slowdown of {slowdown}: that {outcome} the SLO ({SLO_IN_WORDS})."
    )


def _comparison_outcome(ranked: Sequence[RecordedRun]) -> str:
    best, *others = ranked
    on_time = percent(best.score.on_time_share)
    passing = ", ".join(run.setup.name for run in ranked if run.score.meets_slo)
    slo = f"The SLO ({SLO_IN_WORDS}) was met by {passing or 'none of them'}."

    tied = [run.setup.name for run in ranked if run.score.on_time_share == best.score.on_time_share]
    if len(tied) > 1:
        return f"{', '.join(tied)}: a tie, with {on_time} of requests on time. {slo}"
    runners_up = " and ".join(f"{percent(run.score.on_time_share)} for {run.setup.name}" for run in others[:2])
    return f"{best.setup.name} had the most requests on time: {on_time}, against {runners_up}. {slo}"


def _crowd_outcome(ranked: Sequence[RecordedRun]) -> str:
    """Compare the runs' throughput, which is what matters to a crowd."""
    rates = sorted(((_turns_per_s(run), run.setup.name) for run in ranked), reverse=True)
    comparison = ", ".join(f"{rate:.2f} for {name}" for rate, name in rates)
    return f"With {ranked[0].setup.settings['load']}, turns served per second: {comparison}."


def _turns_per_s(run: RecordedRun) -> float:
    served = [record for record in run.records if record.error is None]
    last_session_start_s = max((record.due_s for record in run.records if record.turn == 0), default=0)
    if last_session_start_s:
        return per_second(served, last_session_start_s)
    # No agent started a second session.
    return len(served) / max((record.end_s for record in served), default=1)
