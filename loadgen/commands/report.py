"""`loadgen report`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from loadgen.commands.options import OutOption
from loadgen.report.show import show
from loadgen.runs.folder import load_results, new_folder
from router.console import JsonFlag


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="RUN_DIR...", help="What replay, simulate, capacity or demo wrote.")
    ],
    out: OutOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare saved runs, in a table and on one HTML page."""
    found = {folder: load_results(folder) for folder in folders}
    names = Counter(run.setup.name for runs, _ in found.values() for run in runs)
    for number, (folder, run) in enumerate(((f, run) for f, (runs, _) in found.items() for run in runs), 1):
        run.setup.settings["folder"] = str(folder)
        if names[run.setup.name] > 1:
            run.setup.name += f" #{number}"
    out = out or new_folder(None, "report")
    out.mkdir(parents=True, exist_ok=True)
    runs = [run for runs, _ in found.values() for run in runs]
    show(out / "report.html", runs, [search for _, searches in found.values() for search in searches], as_json=as_json)
