"""`loadgen capacity`: the capacity search, its verdict and its configs."""

import shlex
import time
from dataclasses import replace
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
from loadgen.cli.trace_options import compact_to_context, takes_trace
from loadgen.formatting import duration
from loadgen.report.show import EXIT_INTERRUPTED, show
from loadgen.report.verdict import ESTIMATED_PROFILE, describe_doubts
from loadgen.runs.folder import RunSetup, SearchResult, save_search
from loadgen.runs.progress import Progress
from loadgen.search import advice
from loadgen.search.candidates import Candidates, is_servable, with_default_host_memory
from loadgen.search.checkpoint import Checkpoint
from loadgen.search.comparison import Comparison, Findings
from loadgen.search.configs import save_configs
from loadgen.search.obstacles import obstacles
from loadgen.search.present_load import PresentLoad, present_load
from loadgen.search.traffic import SearchTraffic, measure_traffic
from loadgen.search.trials import TrialRunner
from loadgen.simulate.rival_policies import default_aggregators, parse_policy_names
from loadgen.traces.workload import TraceSource
from loadgen.traces.workload.caveats import TRUSTED_DURATION_S
from router.console import JsonFlag, stderr
from router.inputs import InputError
from router.scheduling import DEFAULT_POLICY

# The router's policy, and the plain ones that come out best somewhere in the benchmarks.
_DEFAULT_POLICIES = [DEFAULT_POLICY, "least-prefill", "lmetric", "sticky", "cache-aware", "kv-cost"]
_SEEDS = 3
_AGENTS_HELP = "How many agents work at once in your busiest hour."
_LOAD_HELP = "Your load as a rate, in place of --agents: sessions/s, or a multiple of a recorded rate."
_AGGREGATORS_HELP = "How many of the workers are aggregators; repeat to compare."
_SPAN_HELP = "How long each simulated run lasts."
_FULL_HELP = "Find every deployment's capacity, to 2%, and try aggregators too. This is far slower."


@takes_hardware
@takes_trace
def capacity(
    source: TraceSource,
    hardware: Hardware,
    agents: Annotated[
        int | None, typer.Option(min=1, max=10**6, metavar="N", help=_AGENTS_HELP, show_default="the trace's")
    ] = None,
    load: Annotated[float | None, typer.Option(metavar="X", callback=require_positive, help=_LOAD_HELP)] = None,
    policy: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=POLICY_HELP, show_default=", ".join(_DEFAULT_POLICIES))
    ] = None,
    aggregators: Annotated[
        list[int] | None,
        typer.Option(min=0, metavar="N", help=_AGGREGATORS_HELP, show_default="none"),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help=_FULL_HELP)] = False,
    span: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", callback=require_positive, help=_SPAN_HELP, show_default="4,000 requests"),
    ] = None,
    seed: SeedOption = 1,
    heavy_threshold: HeavyThresholdOption = DEFAULT_HEAVY_THRESHOLD,
    max_wait: MaxWaitOption = DEFAULT_MAX_WAIT_S,
    ttft_limit: TtftOption = DEFAULT_TTFT_LIMIT_S,
    tpot_limit: TpotOption = DEFAULT_TPOT_LIMIT_MS,
    out: OutOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Plan the search, run or resume it, and report what it found. After Ctrl-C, report the capacities so far."""
    if agents and load:
        raise InputError("give --agents or --load, not both")
    limits = latency_limits(ttft_limit, tpot_limit)
    settings = scheduler_settings(heavy_threshold, max_wait, limits)
    policies = parse_policy_names(policy or _DEFAULT_POLICIES)
    _check_handoffs(hardware, policies, aggregators or [])
    splits, split_notes = hardware.splits_for(source.trace)
    if not hardware.host_memory_given:
        splits = with_default_host_memory(splits)
    source, compaction_notes = compact_to_context(source, min(split.profile.context for split in splits))

    # Every TP size is scored against the ideal times of the smallest, or a faster worker would face a stricter SLO.
    smallest = splits[0]
    seeds = tuple(range(seed, seed + _SEEDS))
    traffic = measure_traffic(source, smallest.profile, smallest.workers, limits, seeds, span)
    candidates = Candidates(
        splits=splits,
        policies=policies,
        aggregators=aggregators or [],
        tries_aggregators=full and hardware.can_hand_off,
        rdma=hardware.rdma,
        settings=settings,
        first_load=traffic.first_load,
    )
    layouts = candidates.layouts()
    present = None if source.too_short_reason else present_load(traffic, load, agents)
    doubts = describe_doubts(_caveats(traffic, hardware))
    for line in filter(None, [*obstacles(traffic, candidates, bool(present)), doubts]):
        stderr.print(line, soft_wrap=True)

    checkpoint = _open_checkpoint(out, traffic, candidates)
    comparison = Comparison(candidates, layouts, TrialRunner(traffic, checkpoint), full)
    findings = _run(comparison, present)
    ranked = comparison.ranked()
    if not ranked:
        stderr.print(advice.interrupted_verdict(comparison.trials_done))
        raise SystemExit(EXIT_INTERRUPTED)

    best = findings.choice if findings else ranked[0]
    result = SearchResult(
        setup=RunSetup(
            name="capacity",
            source="simulator",
            trace=source.name,
            profile=best.deployment.profile,
            limits=limits,
            settings={
                "workers": str(best.deployment.workers),
                "stack": hardware.stack,
                "search": "full" if full else "quick",
                **_describe_runs(traffic, candidates),
                **describe_settings(settings),
                "trace notes": " ".join(source.notes) or "none",
            },
            notes=[*split_notes, *compaction_notes],
        ),
        load_unit=source.load_unit,
        agents_per_load=traffic.agents,
        contenders=[sweep.to_result(traffic, with_tp=len(splits) > 1) for sweep in ranked],
        verdict=advice.interrupted_verdict(comparison.trials_done),
    )
    if findings:
        verdict = advice.Verdict(
            findings=findings,
            sweeps=comparison.sweeps,
            traffic=traffic,
            ram_gb=hardware.ram_gb,
            rdma=hardware.rdma,
            load_name=present.name if present else "",
        )
        result.verdict = f"{verdict.text()}\n{doubts}".strip()
        result.need = findings.fit.size if findings.fit else None
        if is_servable(best.policy):
            node_lines = hardware.node_lines(best.tp)
            is_first_guess = bool(source.too_short_reason)
            result.config = save_configs(checkpoint.folder, best, hardware.profile, node_lines, is_first_guess)
        checkpoint.discard()
    save_search(checkpoint.folder, result)
    show(checkpoint.folder, searches=[result], as_json=as_json)
    if result.config:
        _print_next_steps(checkpoint.folder, hardware)
    if not findings:
        raise SystemExit(EXIT_INTERRUPTED)


def _check_handoffs(hardware: Hardware, policies: list[str], aggregators: list[int]) -> None:
    """Refuse aggregators on a node where `router deploy` would."""
    needs_them = any(default_aggregators(policy, workers=2) for policy in policies if policy != DEFAULT_POLICY)
    has_aggregators = any(aggregators) if aggregators else needs_them
    if has_aggregators and not hardware.can_hand_off:
        raise InputError(f"{hardware.stack} needs RDMA for aggregators: give --rdma, or --aggregators 0")


def _caveats(traffic: SearchTraffic, hardware: Hardware) -> list[str]:
    """Return the reasons to doubt the verdict. A short trace gets no verdict to doubt."""
    if traffic.source.too_short_reason:
        return []
    caveats = traffic.source.caveats()
    if traffic.ideal.estimated:
        caveats.append(ESTIMATED_PROFILE)
    if not hardware.host_memory_given:
        caveats.append("the host memory is a guess, which --ram replaces")
    if traffic.given_span_s and traffic.given_span_s < TRUSTED_DURATION_S:
        caveats.append(f"the span is under {TRUSTED_DURATION_S:g} s")
    return caveats


def _open_checkpoint(out: Path | None, traffic: SearchTraffic, candidates: Candidates) -> Checkpoint:
    """Return the checkpoint for all that the runs depend on. That excludes --full and the load, which may change."""
    source = traffic.source
    runs = (source.recording, source.cuts, traffic.given_span_s, traffic.limits, traffic.seeds)
    checkpoint = Checkpoint(out, *runs, replace(candidates, tries_aggregators=False))
    if saved_runs := checkpoint.saved_runs():
        stderr.print(f"Resuming the search in {checkpoint.folder}, from {saved_runs} runs.", soft_wrap=True)
    return checkpoint


def _run(comparison: Comparison, present: PresentLoad | None) -> Findings | None:
    """Run the search, and return what it found. Return None if Ctrl-C or SIGTERM stopped it."""
    stderr.print("Searching. Ctrl-C keeps what is done.")
    started_at = time.monotonic()

    def status() -> str:
        done = comparison.trials_done
        elapsed = duration(time.monotonic() - started_at)
        return f"{done} of about {max(done + 1, comparison.trials_expected)} trials done, in {elapsed}"

    try:
        with comparison.runner, Progress() as progress:
            progress.watch(status)
            return comparison.run(present.load if present else None)
    except KeyboardInterrupt:
        return None


def _describe_runs(traffic: SearchTraffic, candidates: Candidates) -> dict[str, str]:
    span = duration(traffic.given_span_s) if traffic.given_span_s else f"{traffic.run_requests:,} requests or more"
    description = {
        "span": span,
        "seeds": ", ".join(map(str, traffic.seeds)),
        "policies": ", ".join(candidates.policies),
    }
    if len(candidates.splits) > 1:
        description["ideal times"] = f"those of TP {candidates.splits[0].tp}"
    return description


def _print_next_steps(folder: Path, hardware: Hardware) -> None:
    deploy = shlex.join(["router", "deploy", hardware.stack, "--settings", str(folder / "node.env")])
    stderr.print(f"To deploy it: {deploy}", soft_wrap=True)
    stderr.print(f"For engines of your own, put their URLs in {folder / 'router.yaml'}.", soft_wrap=True)
