"""The two kinds of panel, and the frame of a dashboard, in Grafana's foundation SDK."""

import json
import re

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model

Panel = stat.Panel | timeseries.Panel
Rows = dict[str, list[Panel]]

TAG = "prefill-router"
SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
_SELECTOR = re.compile(r"\b(router_\w+|process_\w+|master_\w+|segment_\w+|vllm:\w+|sglang:\w+|ALERTS)(?:\{([^}]*)\})?")


def figure(title: str, unit: str, bad: str, query: str, *, red_from: float = 0, red_under: float = 0) -> stat.Panel:
    """One number, as it is now."""
    colours = ("red", "green") if red_under else ("green", "red") if red_from else ("text",)
    steps = [model.Threshold(*step) for step in zip((None, red_under or red_from), colours, strict=False)]
    return (
        stat.Panel()
        .title(title)
        .description(bad)
        .unit(unit)
        .datasource(SOURCE)
        .span(4)
        .height(4)
        .no_value("no traffic")
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(options.BigValueGraphMode.NONE)
        .color_mode(options.BigValueColorMode.VALUE)
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .with_target(_target(query, "A").instant())
    )


def chart(title: str, unit: str, bad: str, queries: dict[str, str], *, stacked: bool = False) -> timeseries.Panel:
    """`queries` is by legend."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(bad)
        .unit(unit)
        .datasource(SOURCE)
        .span(8)
        .height(8)
        .min(0)
        .interval("15s")  # makes each rate span at least 20 s, as turns are few
        .fill_opacity(40 if stacked else 0)
        .stacking(common.StackingConfig().mode(options.StackingMode.NORMAL if stacked else options.StackingMode.NONE))
        .legend(legend.placement(options.LegendPlacement.BOTTOM))
        .tooltip(tooltip)
    )
    for letter, (name, query) in zip("ABCDEF", queries.items(), strict=False):
        panel.with_target(_target(query, letter).range().legend_format(name))
    return panel.axis_soft_max(1) if unit == "percentunit" else panel


def as_json(name: str, title: str, rows: Rows) -> str:
    namespaces = (
        dashboard.QueryVariable("namespace")
        .label("Namespace")
        .datasource(SOURCE)
        .query("label_values(router_sessions, namespace)")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .include_all(True)
        .all_value(".*")  # outside Kubernetes, series have no namespace
        .current(model.VariableOption(text="All", value="$__all"))
    )
    others = dashboard.DashboardLink("Dashboards").type(model.DashboardLinkType.DASHBOARDS).tags([TAG])
    board = (
        dashboard.Dashboard(f"Prefill router / {title}")
        .uid(f"{TAG}-{name}")
        .tags([TAG])
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.keep_time(True).include_vars(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(namespaces)
    )
    numbers = iter(range(1, 1000))
    for heading, panels in rows.items():
        board.with_row(dashboard.Row(heading).id(next(numbers)))
        for panel in panels:
            board.with_panel(panel.id(next(numbers)))
    document = json.loads(JSONEncoder().encode(board.build()))
    # A line for each panel, so that a diff shows which ones changed.
    lines = ",\n".join(json.dumps(panel, sort_keys=True) for panel in document.pop("panels"))
    return f'{json.dumps(document, sort_keys=True)[:-1]}, "panels": [\n{lines}\n]}}\n'


def _target(query: str, letter: str) -> prometheus.Dataquery:
    """Every series in the query is narrowed to the chosen namespace."""

    def narrowed(selector: re.Match[str]) -> str:
        return selector[1] + "{" + ", ".join(filter(None, ['namespace=~"$namespace"', selector[2]])) + "}"

    return prometheus.Dataquery().datasource(SOURCE).ref_id(letter).expr(_SELECTOR.sub(narrowed, query))
