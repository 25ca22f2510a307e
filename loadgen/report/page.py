"""One HTML page that needs nothing else: no script, font or picture is fetched."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from loadgen.report import charts, series, tables, timeline, verdict
from loadgen.runs.results.folder import Run, Search


def write_page(path: Path, runs: Sequence[Run], searches: Sequence[Search]) -> None:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = pages.get_template("page.html").render(
        runs=runs,
        drawn=[run for run in runs if run.records],
        searches=searches,
        setups=[result.setup for result in searches] + [run.setup for run in runs],
        tables=tables,
        charts=charts,
        series=series,
        timeline=timeline,
        verdict=verdict,
    )
    path.write_text(page, encoding="utf-8")
