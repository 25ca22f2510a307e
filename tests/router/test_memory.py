import asyncio
import gc
import weakref

from router.runtime import memory
from tests.rig import until


class Cycle:
    def __init__(self):
        self.itself = self


async def test_a_cycle_that_has_grown_old_is_freed_while_nothing_else_happens(monkeypatch):
    monkeypatch.setattr(memory, "FULL_COLLECTION_INTERVAL_S", 0.01)
    cycle = Cycle()
    reference = weakref.ref(cycle)
    gc.collect()  # moves it to the oldest generation
    del cycle
    assert reference() is not None

    collecting = asyncio.create_task(memory.collect_garbage_regularly())
    try:
        await until(lambda: reference() is None)
    finally:
        collecting.cancel()
