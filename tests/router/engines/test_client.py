from contextlib import AsyncExitStack

from tests.rig import body, routed
from tests.router.proxy.sockets import MockWorker


async def test_a_request_that_kills_each_worker_before_its_status_cannot_fell_the_fleet():
    def dying(worker):
        async def die(writer):
            worker._server.close()
            writer.close()

        return die

    async with AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(MockWorker()) for _ in range(4)]
        for worker in workers:
            worker.reply = dying(worker)
        async with routed(workers=[worker.url for worker in workers], failures={"max_attempts": 2}) as r:
            assert (await r.ask("chat", body("chat", "hi"))).status == 502
    assert sum(bool(worker.received) for worker in workers) == 2
