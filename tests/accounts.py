"""Asserts that the scheduler's accounts add up. Tests call these after each scenario."""

from router.kvcache import Medium
from router.scheduling import Turn


def check_fleet(fleet):
    """Assert that each worker's running totals are the sums over its jobs, and that no job is counted twice."""
    fleet.sessions.check()
    assert all(len(session.pending) <= session.active for session in fleet.sessions)
    for worker in fleet.workers.values():
        worker.index.check()
        assert worker.own_tokens == sum(job.request.tokens for job in worker.jobs)
        assert worker.batch_jobs == sum(job.request.batch for job in worker.jobs)
        assert worker.batch_tokens == sum(job.request.tokens for job in worker.jobs if job.request.batch)
        assert 0 <= worker.open_prefixes.repeated_tokens <= worker.own_tokens
        assert worker.replying <= worker.jobs
        assert worker.queued.keys() <= worker.jobs - worker.replying
        assert len(worker.prefills) == sum(job in worker.prefills for job in worker.jobs - worker.replying)
        assert all(key in worker.jobs or isinstance(key, Turn) for key in worker.cache.in_flight)


def check_fleet_at_rest(fleet):
    """Assert that the accounts add up, and that nothing is left of any request."""
    check_fleet(fleet)
    for worker in fleet.workers.values():
        assert not worker.jobs
        assert not worker.cache.in_flight
    for session in fleet.sessions:
        assert not session.active
        assert not session.pending


def check_event_index(index):
    """Assert that an index of KV events agrees with the blocks that it holds."""
    blocks = index._blocks.values()
    assert index._marked == {mark: block for block in blocks for mark in block.marks}
    assert all(block.on_gpu or block.on_host for block in blocks)
    assert index.tokens[Medium.GPU] == sum(block.on_gpu * len(block.tokens) for block in blocks)
    assert index.tokens[Medium.HOST] == sum(block.on_host * len(block.tokens) for block in blocks)
