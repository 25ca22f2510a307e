"""`loadgen replay`: a trace sent to a live server."""

from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from typing import Annotated

import typer

from loadgen.cli.options import ApiKeyOption, ModelOption, OutOption, ProfileOption, SeedOption, SpeedOption
from loadgen.cli.overload_options import (
    CrowdOption,
    Demand,
    RetriesOption,
    SurgeAtOption,
    SurgeForOption,
    SurgeOption,
)
from loadgen.cli.scheduler_options import (
    DEFAULT_TPOT_LIMIT_MS,
    DEFAULT_TTFT_LIMIT_S,
    TpotOption,
    TtftOption,
    latency_limits,
)
from loadgen.cli.trace_options import LoadOption, SpanOption, print_new_notes, takes_trace
from loadgen.replay.client import Target, find_context, find_model
from loadgen.replay.replay import replay as replay_workload
from loadgen.report.show import show_and_exit
from loadgen.runs.clients import SDK_RETRIES
from loadgen.runs.folder import RunSetup, RunWriter, new_folder
from loadgen.runs.progress import Progress
from loadgen.traces.workload import TraceSource
from router.console import JsonFlag, run_async
from router.profiles import DEFAULT_PROFILE, load_profile


class PromptForm(StrEnum):
    chat = "chat"
    tokens = "tokens"


@takes_trace
def replay(
    source: TraceSource,
    url: Annotated[str, typer.Option("--url", metavar="URL", help="Any OpenAI-compatible server or router.")],
    model: ModelOption = None,
    api_key: ApiKeyOption = None,
    prompts: Annotated[PromptForm, typer.Option(help="Chat text, or token ids to /v1/completions.")] = PromptForm.chat,
    load: LoadOption = None,
    span: SpanOption = None,
    speed: SpeedOption = 1.0,
    seed: SeedOption = 1,
    surge: SurgeOption = None,
    surge_at: SurgeAtOption = None,
    surge_for: SurgeForOption = None,
    crowd: CrowdOption = None,
    retries: RetriesOption = SDK_RETRIES,
    salt: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Change it to avoid earlier runs' cache hits.")] = 0,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", min=0.001, max=1e6, help="Fail a request after this long; default: never."),
    ] = None,
    ttft_limit: TtftOption = DEFAULT_TTFT_LIMIT_S,
    tpot_limit: TpotOption = DEFAULT_TPOT_LIMIT_MS,
    profile: ProfileOption = DEFAULT_PROFILE,
    name: Annotated[str | None, typer.Option(help="The run's label in reports; default: the URL's host.")] = None,
    out: OutOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay the trace, save the run, and show its score. After Ctrl-C, show the requests that had ended."""
    demand = Demand(source=source, load=load, span_s=span, seed=seed, retries=retries, crowd=crowd)
    demand = demand.with_surge_options(surge, surge_at, surge_for)
    worker_profile = load_profile(profile)
    target = Target(url, model, api_key, chat=prompts is PromptForm.chat, timeout_s=timeout)
    target = replace(target, model=run_async(find_model(target)))

    context = run_async(find_context(target)) or worker_profile.context
    demand = replace(demand, source=source.within_context(context))
    workload = demand.workload()
    notes = print_new_notes(workload.notes, source)

    settings = {
        **demand.describe(),
        "salt": str(salt),
        "url": str(target.root),
        "model": str(target.model),
        "prompts": prompts.value,
        "clock": f"{speed:g}×",
        "trace notes": " ".join(workload.notes) or "none",
    }
    setup = RunSetup(
        name=name or target.root.authority,
        source="live",
        trace=source.name,
        profile=worker_profile,
        limits=latency_limits(ttft_limit, tpot_limit),
        settings=settings,
        notes=notes,
        caveats=demand.source.caveats(workload),
    )

    folder = new_folder(out, "replay")
    writer = RunWriter(folder, setup)
    with suppress(KeyboardInterrupt), Progress() as progress:
        run_async(
            replay_workload(
                workload, target, writer, speed=speed, salt=salt, progress=progress, clients=demand.new_clients()
            )
        )
    show_and_exit(folder, [writer.run], as_json=as_json, expects_overload=demand.is_overload)
