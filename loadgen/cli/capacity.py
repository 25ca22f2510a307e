"""`loadgen capacity`: the capacity search, its verdict and its configs."""

from pathlib import Path
from typing import Annotated

import typer

from loadgen.cli.hardware_options import Hardware, takes_hardware
from loadgen.cli.options import OutOption, SeedOption, require_positive
from loadgen.cli.scheduler_options import (
    DEFAULT_HEAVY_THRESHOLD,
    DEFAULT_MAX_WAIT_S,
    DEFAULT_TPOT_LIMIT_MS,
    DEFAULT_TTFT_LIMIT_S,
    HeavyThresholdOption,
    MaxWaitOption,
    TpotOption,
    TtftOption,
    describe_settings,
    latency_limits,
    scheduler_settings,
)
from loadgen.cli.simulate import POLICY_HELP
from loadgen.cli.trace_options import SpanOption, cut_to_context, takes_trace
from loadgen.report.show import EXIT_INTERRUPTED, show
from loadgen.report.verdict import ESTIMATED_PROFILE, with_caveats
from loadgen.runs.capacity_results import FleetSize
from loadgen.runs.folder import RunSetup, SearchResult, save_search
from loadgen.runs.progress import Countdown, Progress
from loadgen.search import advice
from loadgen.search.candidates import candidate_sweeps, with_default_host_memory
from loadgen.search.checkpoint import Checkpoint
from loadgen.search.configs import save_configs
from loadgen.search.first_guess import FirstGuess, first_guess, mean_pauses_s
from loadgen.search.present_load import PresentLoad, present_load, size_fleet
from loadgen.search.ranking import recommended
from loadgen.search.seed_run import SearchTraffic
from loadgen.search.strategies import FullSearch, QuickSearch, SearchStrategy
from loadgen.search.sweep import LoadSweep
from loadgen.search.trials import TrialRunner
from loadgen.simulate.hardware import GpuSplit
from loadgen.simulate.rival_policies import parse_policy_names
from loadgen.traces.workload import TraceSource
from loadgen.traces.workload.caveats import TRUSTED_DURATION_S
from router.console import JsonFlag, stderr

_DEFAULT_POLICIES = ["aggregate", "threshold", "sticky", "cache-aware"]
_SEEDS = 3
_AGGREGATORS_HELP = "How many of the workers are aggregators; repeat to compare."
_LOAD_HELP = "Your present load, to size a fleet for: sessions/s, or a multiple of a recorded rate."
_FULL_HELP = "Search every deployment on every seed, which is far slower."


@takes_hardware
@takes_trace
def capacity(
    source: TraceSource,
    hardware: Hardware,
    policy: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=POLICY_HELP, show_default=", ".join(_DEFAULT_POLICIES))
    ] = None,
    aggregators: Annotated[
        list[int] | None,
        typer.Option(min=0, metavar="N", help=_AGGREGATORS_HELP, show_default="none, an eighth and a quarter"),
    ] = None,
    load: Annotated[
        float | None,
        typer.Option(metavar="X", callback=require_positive, help=_LOAD_HELP, show_default="the trace's busiest hour"),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help=_FULL_HELP)] = False,
    span: SpanOption = None,
    seed: SeedOption = 1,
    heavy_threshold: HeavyThresholdOption = DEFAULT_HEAVY_THRESHOLD,
    max_wait: MaxWaitOption = DEFAULT_MAX_WAIT_S,
    ttft_limit: TtftOption = DEFAULT_TTFT_LIMIT_S,
    tpot_limit: TpotOption = DEFAULT_TPOT_LIMIT_MS,
    out: OutOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Plan the search, run or resume it, and report what it found. After Ctrl-C, report the estimates so far."""
    limits = latency_limits(ttft_limit, tpot_limit)
    settings = scheduler_settings(heavy_threshold, max_wait, limits)
    policies = parse_policy_names(policy or _DEFAULT_POLICIES)
    splits, split_notes = hardware.splits_for(source.trace)
    if not hardware.host_memory_given:
        splits = with_default_host_memory(splits)
    source, cut_notes = cut_to_context(source, min(split.profile.context for split in splits))

    # Every TP size is scored against the ideal times of the smallest, or a faster worker would face a stricter SLO.
    smallest = splits[0]
    guess = first_guess(source, smallest.profile, smallest.workers)
    traffic = SearchTraffic(
        workload=source.resample,
        span_s=guess.span_s if span is None else span,
        limits=limits,
        seeds=list(range(seed, seed + _SEEDS)),
        ideal=smallest.profile,
    )
    sweeps = candidate_sweeps(splits, policies, aggregators or [], hardware.rdma, settings, guess.load)
    span_notes, caveats = _notes_and_caveats(source, guess, traffic)
    present = None if source.too_short_reason else present_load(source, load)

    checkpoint = _open_checkpoint(out, source, traffic, sweeps)
    runner = TrialRunner(traffic, checkpoint)
    strategy = FullSearch(sweeps, runner) if full else QuickSearch(sweeps, runner)
    finished, fleet_size = _run(strategy, runner, present)
    ranked = strategy.ranked()
    if not ranked:
        stderr.print(f"Stopped before any load had been tried. {advice.HOW_TO_RESUME}")
        raise SystemExit(EXIT_INTERRUPTED)

    choice = recommended(ranked)
    best = choice or ranked[0]
    if finished:
        verdict = _verdict(ranked, source, _sizing(present, fleet_size, best), caveats)
    else:
        verdict = advice.interrupted_verdict(ranked, len(strategy.sweeps), source.load_unit)
    result = SearchResult(
        setup=RunSetup(
            name="capacity",
            source="simulator",
            trace=source.name,
            profile=best.deployment.profile,
            limits=limits,
            settings={
                "workers": str(best.deployment.workers),
                "search": "full" if full else "quick",
                **_describe_traffic(traffic, splits),
                **describe_settings(settings),
                "trace notes": " ".join(source.notes) or "none",
            },
            notes=[*split_notes, *cut_notes, *span_notes],
        ),
        load_unit=source.load_unit,
        contenders=[sweep.to_result(with_tp=len(splits) > 1) for sweep in ranked],
        verdict=verdict,
        need=fleet_size,
    )
    if finished and choice:
        result.config = _save_configs(checkpoint.folder, choice, hardware, is_first_guess=bool(source.too_short_reason))
    save_search(checkpoint.folder, result)
    if finished:
        checkpoint.discard()
    show(checkpoint.folder, searches=[result], as_json=as_json)
    if not finished:
        raise SystemExit(EXIT_INTERRUPTED)


def _notes_and_caveats(source: TraceSource, guess: FirstGuess, traffic: SearchTraffic) -> tuple[list[str], list[str]]:
    """Return the warnings about the runs' span, and all the reasons to doubt the verdict."""
    span_s = traffic.span_s
    notes = []
    caveats = source.caveats()
    mean_session_s = mean_pauses_s(source.resample(guess.load, 0, span_s))
    if mean_session_s > span_s / 4:
        notes.append(
            f"Sessions last {mean_session_s:,.0f} s on average, so the fleet is still filling when the span of "
            f"{span_s:,.0f} s ends, and the rate is too high: rely on the concurrent sessions, or raise --span."
        )
        caveats.append("sessions outlast the span, so the rate is too high")
    if traffic.ideal and traffic.ideal.estimated:
        caveats.append(ESTIMATED_PROFILE)
    if span_s < min(guess.span_s, TRUSTED_DURATION_S):
        caveats.append(f"the span is under {TRUSTED_DURATION_S:g} s")
    return notes, caveats


def _open_checkpoint(
    out: Path | None, source: TraceSource, traffic: SearchTraffic, sweeps: list[LoadSweep]
) -> Checkpoint:
    """Return the checkpoint for all that the runs depend on. That excludes --full and --load, which may change."""
    deployments = [sweep.deployment for sweep in sweeps]
    inputs = (source.recording, source.cuts, traffic.span_s, traffic.limits, traffic.seeds, deployments)
    checkpoint = Checkpoint(out, *inputs)
    if saved_runs := checkpoint.saved_runs():
        stderr.print(f"Resuming the search in {checkpoint.folder}, from {saved_runs} runs.", soft_wrap=True)
    return checkpoint


def _run(strategy: SearchStrategy, runner: TrialRunner, present: PresentLoad | None) -> tuple[bool, FleetSize | None]:
    """Run the search. Return whether it finished without Ctrl-C, and the fleet that the present load needs."""
    stderr.print(
        f"Comparing up to {len(strategy.sweeps)} deployments, on runs of {runner.traffic.span_s:,.0f} s. "
        "Ctrl-C keeps what is done."
    )
    countdown = Countdown(strategy.time_left_s)
    try:
        with runner, Progress() as progress:
            progress.watch(lambda: f"Loads tried: {strategy.loads_tried}; {countdown.text()}")
            strategy.run()
            choice = recommended(strategy.ranked())
            fleet_size = size_fleet(choice, present, runner) if present and choice else None
    except KeyboardInterrupt:
        return False, None
    return True, fleet_size


def _sizing(present: PresentLoad | None, fleet_size: FleetSize | None, choice: LoadSweep) -> str:
    if present and fleet_size:
        return advice.describe_sizing(present.name, fleet_size, choice)
    return "The trace has no clock, so give your rate as --load to learn how many GPUs it needs."


def _verdict(ranked: list[LoadSweep], source: TraceSource, sizing: str, caveats: list[str]) -> str:
    if shortness := source.too_short_reason:
        return advice.short_trace_verdict(shortness)
    return with_caveats(advice.verdict(ranked, source.load_unit, sizing), caveats)


def _describe_traffic(traffic: SearchTraffic, splits: list[GpuSplit]) -> dict[str, str]:
    description = {"span": f"{traffic.span_s:,.0f} s", "seeds": ", ".join(map(str, traffic.seeds))}
    if len(splits) > 1:
        description["ideal times"] = f"those of TP {splits[0].tp}"
    return description


def _save_configs(folder: Path, choice: LoadSweep, hardware: Hardware, is_first_guess: bool) -> str:
    config = save_configs(folder, choice, hardware.profile, hardware.node_lines(choice.tp), is_first_guess)
    stderr.print(f"Wrote {folder / 'router.yaml'}, for `router serve --config`.", soft_wrap=True)
    stderr.print(f"Wrote {folder / 'node.env'}, for `router deploy --settings`.", soft_wrap=True)
    return config
