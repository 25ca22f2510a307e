"""An event loop whose clock jumps to the next timer whenever no socket is ready. Loopback delivers at once."""

import asyncio
import selectors
import time


def run_in_virtual_time(main, monkeypatch):
    """Real sockets, but no real waiting and none of the machine's own delays. `main` must use no thread."""
    now = 0.0

    class Jumping(selectors.DefaultSelector):
        def select(self, timeout=None):
            nonlocal now
            ready = super().select(0 if timeout is not None else None)
            now += 1e-9 if ready else timeout
            return ready

    with monkeypatch.context() as patch, asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(Jumping())) as r:
        patch.setattr(time, "monotonic", lambda: now)
        patch.setattr(time, "perf_counter", lambda: now)
        return r.run(main)
