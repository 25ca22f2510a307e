"""Makes running out of memory a message. Left alone, Linux grants too much and then kills without a word."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ADVICE = (
    "Read fewer files or a shorter log, lower --span, --load or --workers, or use a machine with more memory. "
    "`loadgen convert --sample` there makes a small trace of a large one."
)
_ROOM = 0.95  # the rest is for page tables and for the message


@contextmanager
def within_free_memory() -> Iterator[None]:
    """Asking for more than is free now raises `MemoryError`, in this process and in those that it starts."""
    with ExitStack() as undo:
        with suppress(ImportError, OSError, ValueError):  # not Linux
            from resource import RLIM_INFINITY, RLIMIT_DATA, getrlimit, setrlimit

            free, (soft, hard) = free_bytes(), getrlimit(RLIMIT_DATA)
            limit = _bytes(Path("/proc/self/status"), "VmData") + int(_ROOM * free)
            if free > 0 and (soft == RLIM_INFINITY or limit < soft):
                setrlimit(RLIMIT_DATA, (limit, hard))
                undo.callback(setrlimit, RLIMIT_DATA, (soft, hard))
        yield


def free_bytes(root: Path = Path("/")) -> int:
    return min([_bytes(root / "proc/meminfo", "MemAvailable", "SwapFree"), *_container_room(root)])


def _bytes(file: Path, *names: str) -> int:
    return 1024 * sum(map(int, re.findall(rf"(?m)^(?:{'|'.join(names)}):\s*(\d+) kB", file.read_text())))


def _container_room(root: Path) -> Iterator[int]:
    """What each control group above this process still allows it, in either version of them."""
    held = _bytes(root / "proc/self/status", "VmRSS")
    for kind, group in re.findall(r"(?m)^\d+:(memory|):/(.*)", (root / "proc/self/cgroup").read_text()):
        for folder in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                file = "memory.limit_in_bytes" if kind else "memory.max"
                yield int((root / "sys/fs/cgroup" / kind / folder / file).read_text()) - held
