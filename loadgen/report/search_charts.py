"""The charts of a capacity search: the share on time, and goodput, against load."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from loadgen.report.chart_style import (
    GUIDE_LINE,
    INK,
    LINE_WIDTH,
    LineStyle,
    label,
    new_figure,
    styled,
    with_line_styles,
)
from loadgen.runs.capacity_results import DeploymentResult
from loadgen.runs.folder import SearchResult
from loadgen.runs.score import MAX_SLOWDOWN, MIN_ON_TIME_SHARE


@styled
def on_time_chart(search: SearchResult) -> Figure:
    """Draw the share of requests on time against load, with a line for each deployment."""
    figure, (axes,) = new_figure([result.name for result in search.contenders], panels=1, height_in=3.6)
    scale, load_label = _load_axis(search)
    for result, style in with_line_styles(search.contenders):
        _draw_curve(axes, result, style, scale)
    axes.axhline(MIN_ON_TIME_SHARE, **GUIDE_LINE)

    lowest_share = min((point.on_time_share for result in search.contenders for point in result.curve), default=0)
    bottom = max(0, min(lowest_share, 0.8) - 0.05)
    axes.set(xlim=(0, None), ylim=(bottom, 1.01), ylabel="Requests on time")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_xlabel(load_label)
    keys = {
        "capacity": Line2D([], [], marker="D", linestyle="", color=INK),
        f"slowdown over {MAX_SLOWDOWN:g}×": Line2D([], [], marker="x", linestyle="", color=INK),
        "stopped early": Line2D([], [], marker="o", linestyle="", color=INK, markerfacecolor="white"),
    }
    axes.legend(list(keys.values()), list(keys), loc="lower left")
    return figure


def _load_axis(search: SearchResult) -> tuple[float, str]:
    """Return what a load is multiplied by on the x axis, and that axis's label."""
    if search.agents_per_load:
        return search.agents_per_load, "Agents working at once"
    return 1, f"Load ({label(search.load_unit)})"


def _draw_curve(axes: Axes, result: DeploymentResult, style: LineStyle, scale: float) -> None:
    """Draw one deployment's trials, and mark its capacity and the loads at which only its slowdown failed."""
    colour = style.colour
    points = sorted(result.curve, key=lambda point: point.load)
    loads = [scale * point.load for point in points]
    shares = [point.on_time_share for point in points]
    fills = ["white" if point.stopped_early else colour for point in points]
    axes.plot(loads, shares, color=colour, linestyle=style.dashes, linewidth=LINE_WIDTH)
    axes.scatter(loads, shares, s=14, facecolors=fills, edgecolors=colour, linewidths=1, zorder=3)
    for point in points:
        if point.on_time_share >= MIN_ON_TIME_SHARE and (point.slowdown or 0) > MAX_SLOWDOWN:
            axes.plot(scale * point.load, point.on_time_share, "x", color=colour, markersize=8)
    if result.capacity and result.score and result.score.on_time_share:
        capacity = scale * result.capacity
        share = np.interp(capacity, loads, shares) if points else result.score.on_time_share
        axes.plot(capacity, share, "D", color=colour, markeredgecolor="white", markersize=9, zorder=4)


@styled
def goodput_chart(search: SearchResult) -> Figure:
    """Draw goodput against load, for the deployments that were also run past their capacity."""
    results = [result for result in search.contenders if result.goodput]
    figure, (axes,) = new_figure([result.name for result in results], panels=1, height_in=3.0)
    scale, load_label = _load_axis(search)
    for result, style in with_line_styles(results):
        loads = [scale * point.load for point in result.goodput]
        rates = [point.on_time_per_s for point in result.goodput]
        axes.plot(loads, rates, "o", color=style.colour, linestyle=style.dashes, linewidth=LINE_WIDTH, markersize=4)
    if best_capacity := search.contenders[0].capacity:
        axes.axvline(scale * best_capacity, **GUIDE_LINE)
        axes.annotate("the best capacity", (scale * best_capacity, 0), (4, 4), textcoords="offset points", color=INK)
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.set(xlabel=load_label, ylabel="Requests on time a second")
    return figure
