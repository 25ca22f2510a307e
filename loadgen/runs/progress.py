"""A line on stderr for each run in progress."""

import threading
import time
from collections.abc import Callable
from typing import Self

from rich.live import Live
from rich.text import Text

from router.console import stderr

REDRAW_S, REPRINT_S = 0.5, 10  # on a terminal, and in a log


class Countdown:
    """Puts the time left into words, and counts it down until the estimate changes."""

    def __init__(self, estimate_s: Callable[[], float | None]) -> None:
        self._estimate_s = estimate_s
        self._last: tuple[float | None, float] = None, 0.0  # with when it was first given

    def __str__(self) -> str:
        if (seconds := self._estimate_s()) is None:
            return "timing the first runs"
        if seconds != self._last[0]:
            self._last = seconds, time.monotonic()
        seconds = max(seconds / 2, seconds - (time.monotonic() - self._last[1]))
        return (
            f"about {max(1, round(seconds / 10)) * 10} s left"
            if seconds < 95
            else f"about {seconds / 60:,.0f} min left"
        )


class Progress:
    """Draws from a thread, so that a slow terminal cannot delay a request."""

    def __init__(self) -> None:
        self._lines: list[Callable[[], str]] = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._draw, daemon=True)

    def watch(self, line: Callable[[], str]) -> None:
        self._lines.append(line)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _draw(self) -> None:
        if not stderr.is_interactive:
            while not self._done.wait(REPRINT_S):
                stderr.print(self._text(), soft_wrap=True)
            return
        with Live(console=stderr, auto_refresh=False, transient=True, redirect_stdout=False) as live:
            while not self._done.wait(REDRAW_S):
                live.update(self._text(), refresh=True)

    def _text(self) -> Text:
        return Text("\n".join(line() for line in self._lines))
