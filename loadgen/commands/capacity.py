"""`loadgen capacity`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from loadgen.commands.options import (
    DEFAULT_LIMITS,
    HeavyOption,
    OutOption,
    ProfileOption,
    SeedOption,
    TpotOption,
    TtftOption,
)
from loadgen.commands.simulate import (
    DEFAULT_SETTINGS,
    POLICY_HELP,
    MaxWaitOption,
    WorkersOption,
    layouts,
    settings_from,
    shown_settings,
    within_context,
)
from loadgen.commands.trace_options import SpanOption, takes_trace
from loadgen.report.show import show
from loadgen.report.verdict import qualified
from loadgen.runs import peers
from loadgen.runs.progress import Progress
from loadgen.runs.results.folder import Search, Setup, new_folder, save_profile, save_search
from loadgen.runs.results.score import Limits
from loadgen.runs.simulated import advice
from loadgen.runs.simulated.capacity import Ladder, climb_all, mean_pauses_s, measure_goodput, size_up
from loadgen.runs.simulated.deployment import Deployment
from loadgen.runs.simulated.trials import Traffic, Trials
from loadgen.traces.workload import Source
from router.console import JsonFlag, stderr
from router.inputs import InputError
from router.profiles import DEFAULT_PROFILE, load_profile

USUAL_POLICIES = ["aggregate", "threshold", "sticky", "cache-aware"]
SEEDS = 3
USUAL_HOST_BYTES = 98 * 10**9


@takes_trace
def capacity(
    source: Source,
    policy: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=POLICY_HELP, show_default=", ".join(USUAL_POLICIES))
    ] = None,
    workers: WorkersOption = 8,
    aggregators: Annotated[
        list[int] | None,
        typer.Option(min=0, metavar="N", help="Repeat to compare.", show_default="none, an eighth and a quarter"),
    ] = None,
    host_kv: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="TOKENS",
            help="Host memory for each worker, tried as private tiers and as one pool; 0 for neither.",
            show_default="the profile's, or 98 GB",
        ),
    ] = None,
    span: SpanOption = None,
    seed: SeedOption = 1,
    heavy_threshold: HeavyOption = DEFAULT_SETTINGS.heavy_threshold,
    max_wait: MaxWaitOption = DEFAULT_SETTINGS.max_wait_s,
    ttft_limit: TtftOption = DEFAULT_LIMITS.ttft_s,
    tpot_limit: TpotOption = DEFAULT_LIMITS.tpot_s * 1e3,
    profile: ProfileOption = DEFAULT_PROFILE,
    out: OutOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the highest load that each policy, layout and use of host memory carries on a trace, and recommend one."""
    engines, settings = load_profile(profile), settings_from(heavy_threshold, max_wait, ttft_limit, tpot_limit)
    tiered, engines = engines, engines.model_copy(update={"host_kv_tokens": 0})
    shares = [count for count in (0, max(1, workers // 8), workers // 4) if count < workers]
    deployments = [
        Deployment(name, engines, workers, count, settings)
        for name in peers.policy_names(policy or USUAL_POLICIES)
        for count in layouts(name, workers, aggregators or (shares if name == "aggregate" else []))
    ]
    source, notes = within_context(source, engines)
    first_load, usual_span_s = size_up(source, engines, workers)
    ladders = [Ladder(deployment, first_load) for deployment in deployments]
    if host_kv != 0:
        ladders += _with_host_memory(ladders, host_kv or tiered.host_kv_tokens, asked=bool(aggregators))

    span_s, limits = usual_span_s if span is None else span, Limits(ttft_limit, tpot_limit / 1e3)
    notes += [*source.warnings, *_span_warnings(source, first_load, span_s)]
    folder, seeds = new_folder(out, "capacity"), range(seed, seed + SEEDS)
    stderr.print(f"Deployments to search: {len(ladders)}. Each load is run with {SEEDS} seeds of {span_s:,.0f} s.")
    with Trials(Traffic(source.resample, span_s, limits, seeds)) as trials, Progress() as progress:
        progress.watch(lambda: _progress(ladders))
        ranked = climb_all(ladders, trials)
        measure_goodput(ranked, trials)

    shown = {"workers": str(workers), "span": f"{span_s:,.0f} s", "seeds": ", ".join(map(str, seeds))}
    shown |= shown_settings(settings)
    search = Search(
        setup=Setup(
            name="capacity",
            source="simulator",
            trace=source.name,
            profile=engines,
            limits=limits,
            settings=shown | {"trace notes": " ".join(source.notes) or "none"},
            notes=notes,
        ),
        load_unit=source.load_unit,
        contenders=[ladder.contender for ladder in ranked],
        verdict=qualified(advice.verdict(ranked, source.load_unit), source.caveats()),
        config=_save_config(folder, advice.recommended(ranked), profile),
    )
    save_search(folder, search)
    show(folder / "report.html", [], [search], as_json=as_json)


def _with_host_memory(ladders: list[Ladder], tokens: int, asked: bool) -> list[Ladder]:
    """The first policy again. `asked` is whether the user chose its layouts."""
    first = ladders[0].deployment
    gpu_tokens = first.profile.kv_tokens
    if 0 < tokens <= gpu_tokens:
        raise InputError(f"host memory holds a copy of the GPU's KV too, so give --host-kv over {gpu_tokens:,}, or 0")
    tokens = tokens or max(round(USUAL_HOST_BYTES // first.profile.kv_token_bytes, -4), 2 * gpu_tokens)
    profile, load = first.profile.model_copy(update={"host_kv_tokens": tokens}), ladders[0].first_load
    layouts = [ladder.deployment for ladder in ladders if ladder.deployment.policy == first.policy]
    private = [Ladder(replace(each, profile=profile), load, label=advice.PRIVATE) for each in layouts]
    # With a pool any worker prefills for another, so fixed aggregators add no capacity.
    pooled = [replace(each, pool_tokens=tokens * each.workers) for each in (layouts if asked else layouts[:1])]
    return private + [Ladder(each, load, label=advice.POOLED) for each in pooled]


def _span_warnings(source: Source, load: float, span_s: float) -> list[str]:
    if (mean_s := mean_pauses_s(source.resample(load, 0, span_s))) > span_s / 4:
        return [
            f"Sessions last {mean_s:,.0f} s on average, so the fleet is still filling when the span of {span_s:,.0f} s "
            "ends, and the rate is too high: trust the sessions at once, or raise --span."
        ]
    return []


def _progress(ladders: list[Ladder]) -> str:
    tried = sum(len(ladder.trials) for ladder in ladders)
    done = sum(ladder.done for ladder in ladders)
    if done == len(ladders):
        return "The searches are done; trying loads past the capacity"
    return f"{done} of {len(ladders)} searches done; {tried} loads tried, of about {7 * len(ladders)}"


def _save_config(folder: Path, choice: Ladder | None, profile: str) -> str:
    if choice is None:
        return ""
    if choice.deployment.profile.host_kv_tokens:
        profile = str(folder / "profile.yaml")
        save_profile(choice.deployment.profile, Path(profile))
    text = advice.config(choice, str(Path(profile).resolve()) if Path(profile).is_file() else profile)
    (folder / "router.yaml").write_text(text, encoding="utf-8")
    (folder / "node.env").write_text(advice.node_settings(choice), encoding="utf-8")
    stderr.print(f"Wrote {folder / 'router.yaml'}, for `router serve --config`.", soft_wrap=True)
    stderr.print(f"Wrote {folder / 'node.env'}, for `deploy/up.py --settings`.", soft_wrap=True)
    return text
