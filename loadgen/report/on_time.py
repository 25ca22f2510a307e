"""Says what "on time" means in a run's figures, and how that differs from the figure in `router status`."""

from collections.abc import Sequence

from loadgen.report.text import percent
from loadgen.runs.folder import RecordedRun


def explain_on_time(runs: Sequence[RecordedRun]) -> list[str]:
    """Return the definition, and what each run scores by the router's own measure."""
    if not runs:
        return []
    limits = "; or ".join(dict.fromkeys(str(run.setup.limits) for run in runs))
    shares = [percent(first_tokens_on_time(run)) for run in runs]
    if len(runs) > 1:
        shares = [f"{share} for {run.setup.name}" for share, run in zip(shares, runs, strict=True)]
    return [
        f"On time means {limits}. A failed or refused request is late.",
        "`router status` counts only first tokens, and allows more time for a cache miss or for slower engines. "
        f"At the profile's speed, it would show about {', '.join(shares)}.",
    ]


def first_tokens_on_time(run: RecordedRun) -> float | None:
    """Return the share of first tokens that came on time, given the cache hits that their requests really had.

    The router cannot know a request's ideal cache hits, so it judges by these. It also uses the prefill times that it
    has learned, where this uses the profile's.
    """
    timed = 0
    on_time = 0
    for record in run.records:
        if record.ttft_s is None:
            continue
        cached_tokens = record.likely_hit_tokens
        prefill_s = run.setup.profile.prefill_s(max(0, record.input_tokens - cached_tokens), cached_tokens)
        timed += 1
        if record.ttft_s <= run.setup.limits.allowed_ttft_s(prefill_s):
            on_time += 1
    return on_time / timed if timed else None
