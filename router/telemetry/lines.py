"""Writes JSON lines from a thread, so that a slow or full disk never holds up a request."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import IO, Generic, Self, TypeVar

import msgspec

from router.core import Job
from router.telemetry.observer import Observer, Record

T = TypeVar("T")

MAX_WAITING = 20_000
FLUSH_S = 0.1

log = logging.getLogger(__name__)


class LineWriter(Generic[T]):
    def __init__(self, name: str, file: IO[bytes], to_row: Callable[[T], object] = lambda item: item) -> None:
        self.name = name
        self.dropped = 0
        self._file = file
        self._to_row = to_row
        self._waiting: deque[T] = deque()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join(timeout=2)

    def write(self, item: T) -> None:
        if self._stop.is_set() or len(self._waiting) >= MAX_WAITING:
            self.dropped += 1
        else:
            self._waiting.append(item)

    def _run(self) -> None:
        encode = msgspec.json.Encoder().encode_lines
        try:
            while not self._stop.wait(FLUSH_S) or self._waiting:
                lines = memoryview(encode([self._to_row(self._waiting.popleft()) for _ in range(len(self._waiting))]))
                while lines:
                    lines = lines[self._file.write(lines) or 0 :]
        except OSError as error:
            self._stop.set()
            self._waiting.clear()
            log.error("the %s has stopped, and requests go on: %s", self.name, error)


class AccessLog(LineWriter[Record], Observer):
    def ended(self, record: Record, job: Job | None) -> None:
        self.write(record)
