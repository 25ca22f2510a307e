"""Options that several commands take, so that each has one name and one help text."""

from pathlib import Path
from typing import Annotated

import typer

ProfileOption = Annotated[str, typer.Option("--profile", metavar="NAME|FILE", help="The GPU, model and link.")]
SpeedOption = Annotated[
    float, typer.Option("--speed", min=0.001, max=1e4, help="Run the clock this much faster; fleet, router and replay alike.")
]
SeedOption = Annotated[int, typer.Option("--seed", help="Seed for everything that is drawn at random.")]
OutOption = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Where to write; default: under runs/.")]
HeavyOption = Annotated[
    int, typer.Option("--heavy-threshold", metavar="TOKENS", min=1, help="New tokens that make a prefill heavy.")
]
