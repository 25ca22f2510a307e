"""How numbers and tables are written, for the terminal and the HTML page alike."""

from typing import NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text

from router.console import stdout

MISSING = "–"


class Grid(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def __rich__(self) -> Table:
        wide = len(self.header) > 6
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=wide)
        for index, title in enumerate(self.header):
            stacked = "\n".join(title.rsplit(" ", 1)) if wide else title
            table.add_column(Text(stacked), justify="right" if index else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*map(Text, row))
        return table


def number(value: float | None, form: str) -> str:
    return MISSING if value is None else form.format(value)


def whole(value: float | None) -> str:
    return number(value, "{:,.0f}")


def percent(share: float | None) -> str:
    return number(share, "{:.1%}")


def seconds(value: float | None) -> str:
    if value is None:
        return MISSING
    if value < 0.9995:
        return f"{value * 1e3:.{1 if value < 0.1 else 0}f} ms"
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f} s"


def say(*lines: str) -> None:
    """Leaves wrapping to the terminal, so that a path or a command can be copied whole."""
    for line in lines:
        stdout.print(line, soft_wrap=True)
