"""The charts of `breakdown` and `crossover`."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from loadgen.report.study_tables import ratio_text
from loadgen.studies.breakdown import HIT_RATIOS, INPUT_TOKENS, Breakdown
from loadgen.studies.crossover import COLOCATED, Crossover
from router.console import stderr

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PURPLE, GREY = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#999999"


def save_chart(figure: Figure, stem: Path) -> None:
    for path in (stem.with_suffix(".png"), stem.with_suffix(".svg")):
        figure.savefig(path, dpi=130)
        stderr.print(f"Wrote {path}", soft_wrap=True)


def draw_breakdown(study: Breakdown, curve: bool) -> Figure:
    figure = Figure(figsize=(16 if study.run else 13, 6), layout="constrained")
    axes = figure.subplots()
    width = 0.44 if study.run else 0.86
    legend = {}
    # A few stalled requests must not flatten every other bar.
    seen_ms = [cell.measured.total_ms for cell in study.cells if cell.measured] or [0]
    model_ms = [cell.curve_total_ms if curve else cell.total_ms for cell in study.cells]
    ceiling = 2 * max(*model_ms, median(seen_ms))

    def stack(x: float, parts: list[tuple[str, float, str]]) -> None:
        top = 0.0
        for label, ms, colour in parts:
            legend[label] = bar = axes.bar(x, min(ms, max(0, ceiling - top)), width, min(top, ceiling), color=colour)
            top += ms
        total = f"{top:,.0f}" + (" (cut)" if top > ceiling else "")
        axes.bar_label(bar, [total], padding=2, fontsize=8, rotation=90 if study.run else 0)

    stride = len(HIT_RATIOS) + 1  # a gap between input lengths
    places = [INPUT_TOKENS.index(cell.input_tokens) * stride + HIT_RATIOS.index(cell.hit_ratio) for cell in study.cells]
    for x, cell in zip(places, study.cells, strict=True):
        prefill = ("Prefill", cell.curve_prefill_ms if curve else cell.prefill_ms, BLUE)
        parts = [prefill, ("KV transfer", cell.transfer_ms, ORANGE), ("Decode", cell.decode_ms, GREEN)]
        stack(x - width / 2 if study.run else x, parts)
        if seen := cell.measured:
            first_token = ("Measured: wait, prefill and transfer", seen.ttft_ms, PURPLE)
            stack(x + width / 2, [first_token, ("Measured: decode", seen.decode_ms, GREY)])

    axes.set_xticks(places, [f"{cell.hit_ratio:.0%}" for cell in study.cells], fontsize=8)
    groups = axes.secondary_xaxis("bottom")
    middles = [index * stride + (len(HIT_RATIOS) - 1) / 2 for index in range(len(INPUT_TOKENS))]
    groups.set_xticks(middles, [f"{tokens // 1024}k" for tokens in INPUT_TOKENS], fontsize=12)
    groups.tick_params(length=0, pad=20)
    groups.set_xlabel("Input tokens, by share of cache hits")
    prefill_rule = "the profile's curve" if curve else f"{study.prefill_token_ms:.3g} ms a token"
    measured = f"\nMeasured: medians of {study.run}" if study.run else ""
    axes.set_title(
        f"Latency of a disaggregated request\nModel of {study.profile}: prefill at {prefill_rule}, "
        f"{study.output_tokens:,} output tokens at {study.tpot_ms:.3g} ms{measured}",
        parse_math=False,
    )
    axes.set_ylabel("Latency (ms)")
    axes.set_ylim(0, axes.dataLim.y1 * (1.22 if study.run else 1.08))
    axes.margins(x=0.02)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(legend.values(), legend.keys(), loc="upper left", frameon=False)
    return figure


def draw_crossover(study: Crossover) -> Figure:
    figure = Figure(figsize=(13, 5.5), layout="constrained")
    figure.suptitle("Colocated against disaggregated serving (a model from the given rates)")
    bars, lines = figure.subplots(1, 2, width_ratios=(3, 2))
    colours = dict(zip([COLOCATED, *study.break_even], (GREY, BLUE, ORANGE), strict=True))

    for index, (name, colour) in enumerate(colours.items()):
        places = [place + (index - 1) * 0.28 for place in range(len(study.cases))]
        label = name if name == COLOCATED else f"disaggregated over {name}"
        drawn = bars.bar(places, [case.latency_ms[name] for case in study.cases], 0.28, color=colour, label=label)
        bars.bar_label(drawn, fmt="{:,.0f}", padding=2, fontsize=8, rotation=90)
    ticks = [f"{case.prompt_tokens:,}\n{case.output_tokens:,}\n{case.winner}" for case in study.cases]
    bars.set_xticks(range(len(study.cases)), ticks, fontsize=9)
    bars.set(xlabel="Prompt tokens, output tokens and the winner", ylabel="Latency (ms)")
    bars.margins(y=0.12)
    bars.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    bars.legend(loc="upper left", frameon=False)

    case_ratios = [case.prompt_tokens / case.output_tokens for case in study.cases]
    shown = case_ratios + [ratio for ratio in study.break_even.values() if ratio]
    low, high = min(shown) / 2, max(shown) * 8
    ratios = [low * (high / low) ** (step / 100) for step in range(101)]
    lines.axhline(1, color=GREY)
    for link, break_even in study.break_even.items():
        shares = [ms[link] / ms[COLOCATED] for ms in (study.rates.latency_ms(ratio, 1) for ratio in ratios)]
        label = f"{link} breaks even at {ratio_text(break_even)}" if break_even else f"{link} never wins"
        lines.plot(ratios, shares, color=colours[link], label=label)
        case_shares = [case.latency_ms[link] / case.latency_ms[COLOCATED] for case in study.cases]
        lines.plot(case_ratios, case_shares, ".", color=colours[link])
        if break_even:
            lines.plot(break_even, 1, "o", color=colours[link], markerfacecolor="white")
    lines.set(xscale="log", xlabel="Prompt / output tokens", ylabel="Latency over colocated (below 1 wins)")
    lines.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    lines.legend(loc="upper left", frameon=False)
    for axes in (bars, lines):
        axes.spines[["top", "right"]].set_visible(False)
    return figure
