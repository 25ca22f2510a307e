"""Shows a status line on stderr for each run in progress.

This uses `rich.live` and not `rich.progress`. That one prints nothing to a log until the end, and needs a known total
for its estimate of the time left, which a crowd and a capacity search do not have.
"""

import threading
from collections.abc import Callable
from typing import Self

from rich.live import Live
from rich.text import Text

from router.console import stderr

_TERMINAL_INTERVAL_S = 0.5
_LOG_INTERVAL_S = 10


class Progress:
    """Redraws status lines on a terminal, or prints them now and then to a log.

    It draws from a thread, so that a slow terminal cannot delay a request.
    """

    def __init__(self) -> None:
        self._lines: list[Callable[[], str]] = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._redraw if stderr.is_interactive else self._log, daemon=True)

    def watch(self, line: Callable[[], str]) -> None:
        """Add a line, as a function that returns its current text."""
        self._lines.append(line)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _redraw(self) -> None:
        with Live(console=stderr, auto_refresh=False, transient=True, redirect_stdout=False) as live:
            while not self._done.wait(_TERMINAL_INTERVAL_S):
                live.update(self._text(), refresh=True)

    def _log(self) -> None:
        while not self._done.wait(_LOG_INTERVAL_S):
            stderr.print(self._text(), soft_wrap=True)

    def _text(self) -> Text:
        return Text("\n".join(line() for line in self._lines))
