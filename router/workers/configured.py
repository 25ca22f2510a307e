"""The workers that the config lists, as against those that were added through /admin or discovered."""

from collections.abc import Sequence

from router.engines import Endpoint
from router.workers.pool import WorkerPool


class ConfiguredWorkers:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._listed: dict[str, tuple[Endpoint, bool]] = {}
        self._unlisted: set[str] = set()

    def list(self, workers: Sequence[Endpoint], aggregators: Sequence[Endpoint]) -> None:
        """One that is listed as before is left as it is, even if an operator has drained or removed it."""
        pool, before = self._pool, self._listed
        self._listed = {each.id: (each, each in aggregators) for each in (*aggregators, *workers)}
        self._unlisted = (self._unlisted | before.keys()) - self._listed.keys()
        for name, (endpoint, aggregator) in self._listed.items():
            if before.get(name) == (endpoint, aggregator):
                continue
            for member in pool.find(name):
                pool.change(member, endpoint.model_copy(update={"rank": member.endpoint.rank}), aggregator)
            if not pool.find(name):
                pool.add(endpoint, aggregator)

    def remove_unlisted(self) -> None:
        """Call it once the new ones have been probed, so that a fleet can be replaced with no gap."""
        while self._unlisted:
            for member in self._pool.find(self._unlisted.pop()):
                if member.endpoint.id not in self._listed and member.endpoint.url not in self._listed:
                    self._pool.remove(member)
        self._pool.edited.set()
