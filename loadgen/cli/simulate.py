"""`loadgen simulate`: one simulated run for each policy."""

import re
from typing import Annotated

import typer

from loadgen.cli.hardware_options import Hardware, takes_hardware
from loadgen.cli.options import OutOption, SeedOption
from loadgen.cli.overload_options import (
    CrowdOption,
    Demand,
    RetriesOption,
    SurgeAtOption,
    SurgeForOption,
    SurgeOption,
)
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
from loadgen.cli.trace_options import LoadOption, SpanOption, print_new_notes, takes_trace
from loadgen.report.show import show_and_exit
from loadgen.runs.clients import SDK_RETRIES, Clients
from loadgen.runs.folder import RunSetup, new_folder, save_run
from loadgen.runs.progress import Progress
from loadgen.runs.records import Record
from loadgen.simulate.deployment import Deployment, WorkerVariant
from loadgen.simulate.hardware import GpuSplit
from loadgen.simulate.rival_policies import POLICY_NAMES, aggregator_counts, parse_policy_names
from loadgen.traces.trace import Trace
from loadgen.traces.workload import TraceSource
from router.console import JsonFlag
from router.inputs import InputError
from router.profiles import load_profile
from router.scheduling import DEFAULT_POLICY, Profile

POLICY_HELP = f"{', '.join(POLICY_NAMES)} or all; repeat to compare."
_AGGREGATORS_HELP = "How many of the workers are aggregators, under the policies that hand off."
_MIX_HELP = "Give COUNT workers another profile, or make them FACTOR times slower, as in 4:2.5; repeat for more."
_ADMISSION_HELP = "Admit only the sessions that fit."
_MIX = re.compile(r"\s*(?P<count>\d{1,9})\s*[:=]\s*(?:(?P<factor>\d{1,6}(?:\.\d+)?)\s*[xX×]?|(?P<profile>.+?))\s*")


@takes_hardware
@takes_trace
def simulate(
    source: TraceSource,
    hardware: Hardware,
    policy: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=POLICY_HELP, show_default=DEFAULT_POLICY)
    ] = None,
    aggregators: Annotated[
        int | None, typer.Option(min=0, help=_AGGREGATORS_HELP, show_default="1; half if disaggregated")
    ] = None,
    kv_pool: Annotated[int, typer.Option(min=0, metavar="TOKENS", help="A KV pool that all workers share.")] = 0,
    mix: Annotated[list[str] | None, typer.Option(metavar="COUNT:PROFILE|COUNT:FACTOR", help=_MIX_HELP)] = None,
    load: LoadOption = None,
    span: SpanOption = None,
    seed: SeedOption = 1,
    surge: SurgeOption = None,
    surge_at: SurgeAtOption = None,
    surge_for: SurgeForOption = None,
    crowd: CrowdOption = None,
    retries: RetriesOption = SDK_RETRIES,
    admission: Annotated[
        bool | None, typer.Option(help=_ADMISSION_HELP, show_default="under aggregate", rich_help_panel="Overload")
    ] = None,
    heavy_threshold: HeavyThresholdOption = DEFAULT_HEAVY_THRESHOLD,
    max_wait: MaxWaitOption = DEFAULT_MAX_WAIT_S,
    ttft_limit: TtftOption = DEFAULT_TTFT_LIMIT_S,
    tpot_limit: TpotOption = DEFAULT_TPOT_LIMIT_MS,
    out: OutOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run the same workload under each policy, save the runs, and compare them."""
    split, split_notes = hardware.one_split_for(source.trace)
    limits = latency_limits(ttft_limit, tpot_limit)
    settings = scheduler_settings(heavy_threshold, max_wait, limits).model_copy(update={"admission": admission})
    variants = _parse_mix(mix or [], split)
    deployments = [
        Deployment(
            policy=name,
            profile=split.profile_for(count, has_pool=kv_pool > 0),
            workers=split.workers,
            aggregators=count,
            settings=settings,
            pool_tokens=kv_pool,
            mixed=variants,
        )
        for name in parse_policy_names(policy or [DEFAULT_POLICY])
        for count in _aggregator_counts(name, split.workers, aggregators, hardware)
    ]

    compacted = source.within_context(split.profile.context)
    demand = Demand(source=compacted, load=load, span_s=span, seed=seed, retries=retries, crowd=crowd)
    demand = demand.with_surge_options(surge, surge_at, surge_for)
    workload = demand.workload()
    notes = [*split_notes, *print_new_notes(workload.notes, source)]

    folder = new_folder(out, "simulate")
    runs = []
    for deployment in deployments:
        setup = RunSetup(
            name=deployment.policy,
            source="simulator",
            trace=source.name,
            profile=deployment.profile,
            limits=limits,
            settings={
                **demand.describe(),
                **_describe_fleet(deployment, mix or []),
                **describe_settings(settings),
                "trace notes": " ".join(workload.notes) or "none",
            },
            notes=notes,
            caveats=compacted.caveats(workload),
        )
        records = _run_with_progress(workload, deployment, demand.new_clients())
        runs.append(save_run(folder / deployment.policy, setup, records))
    show_and_exit(folder, runs, as_json=as_json, expects_overload=True)  # a refusal is a result, not a failure


def _aggregator_counts(policy: str, workers: int, requested: int | None, hardware: Hardware) -> list[int]:
    """Return the policy's number of aggregators, as a list. A node that cannot hand off has none."""
    if requested is None and policy == DEFAULT_POLICY and not hardware.can_hand_off:
        requested = 0
    counts = aggregator_counts(policy, workers, [] if requested is None else [requested])
    if any(counts) and not hardware.can_hand_off:
        raise InputError(
            f"`{policy}` would hand off to an aggregator, which the stack {hardware.stack} does only with --rdma"
        )
    return counts


def _parse_mix(texts: list[str], split: GpuSplit) -> tuple[WorkerVariant, ...]:
    """Return one variant for each worker that the --mix options name."""
    variants: list[WorkerVariant] = []
    for text in texts:
        match = _MIX.fullmatch(text)
        if not match:
            raise InputError(
                f"--mix {text!r}: expected a count and a profile or a slowdown, as in 4:h100.yaml or 4:2.5"
            )
        count = int(match["count"])
        if len(variants) + count > split.workers:
            raise InputError(f"--mix names more workers than the fleet's {split.workers}")
        if match["profile"]:
            variant = WorkerVariant(profile=_with_host_memory_of(split.profile, load_profile(match["profile"])))
        else:
            variant = WorkerVariant(slowdown=float(match["factor"]))
        if variant.slowdown == 0:
            raise InputError(f"--mix {text!r}: the slowdown must be above 0")
        variants += [variant] * count
    return tuple(variants)


def _with_host_memory_of(others: Profile, own: Profile) -> Profile:
    """Give a worker with a profile of its own the other workers' host memory, unless that profile sets its own."""
    if own.host_kv_tokens:
        return own
    host_bytes = others.host_kv_tokens * others.kv_token_bytes
    return own.model_copy(update={"host_kv_tokens": host_bytes // own.kv_token_bytes})


def _describe_fleet(deployment: Deployment, mix: list[str]) -> dict[str, str]:
    description = {"workers": str(deployment.workers), "aggregators": str(deployment.aggregators)}
    if deployment.profile.host_kv_tokens:
        description["host memory"] = f"{deployment.profile.host_kv_tokens:,} tokens for each worker"
    if deployment.pool_tokens:
        description["KV pool"] = f"{deployment.pool_tokens:,} tokens"
    if mix:
        description["mix"] = ", ".join(mix)
    return description


def _run_with_progress(workload: Trace, deployment: Deployment, clients: Clients) -> list[Record]:
    from loadgen.simulate.simulation import Simulation  # it imports aiohttp, which --help does not need

    records: list[Record] = []
    total = "" if clients.crowd else f" of {workload.requests:,}"
    with Progress() as progress:
        progress.watch(lambda: f"{deployment.policy}: {len(records):,}{total} requests")
        for record in Simulation(workload, deployment, clients).records():
            records.append(record)
    return records
