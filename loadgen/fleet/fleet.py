"""Simulated workers on one clock, each behind a real HTTP port."""

from collections.abc import Mapping
from functools import partial
from ssl import SSLContext
from typing import Any, Self

from loadgen.fleet.cache import Tier
from loadgen.fleet.clock import Clock
from loadgen.fleet.control import control_app
from loadgen.fleet.listener import Listener
from loadgen.fleet.routes import build_app
from loadgen.fleet.settings import Settings
from loadgen.fleet.worker import Worker
from router.core.cost.profile import Profile
from router.inputs import InputError
from router.profiles import load_profile

BOOTSTRAP_OFFSET = 898  # so that a worker on 8100 has Mooncake's default, 8998


class Fleet:
    """`settings` are those of `Settings`, for every worker; `overrides` changes them for some, by number.

    Workers listen on `port` and up, and the control port is the one below. With 0, all ports are free ones.
    """

    def __init__(
        self,
        workers: int = 8,
        *,
        profile: Profile | None = None,
        speed: float = 1,
        host: str = "127.0.0.1",
        port: int = 0,
        tls: SSLContext | None = None,
        record: bool = False,
        overrides: Mapping[int, Mapping[str, Any]] | None = None,
        **settings: Any,
    ) -> None:
        overrides = overrides or {}
        if strays := set(overrides) - set(range(workers)):
            raise InputError(f"no worker {min(strays)}; they are numbered 0 to {workers - 1}")
        if not 0 < speed <= 1e6:
            raise InputError("the speed must be above 0 and at most 1,000,000")
        self.profile = profile or load_profile()
        self.settings = Settings().changed(**settings)
        self.clock = Clock(speed)
        self.workers: list[Worker] = []
        self._control = Listener(host, port and port - 1)
        # The shared store is as large as SGLang's default host pools together: twice each GPU's.
        store = Tier(2 * workers * self.profile.kv_tokens // self.profile.block_size)
        app = partial(build_app, {})
        for index in range(workers):
            own = self.settings.changed(**overrides.get(index, {}))
            listener = Listener(host, port and port + index, tls)
            bootstrap = Listener(host, port and port + index + BOOTSTRAP_OFFSET)
            worker = Worker(own, self.profile, self.clock, store, self.workers, listener, bootstrap, app)
            worker.record = record
            self.workers.append(worker)

    @property
    def urls(self) -> list[str]:
        return [worker.url for worker in self.workers]

    @property
    def model(self) -> str:
        return self.settings.model

    @property
    def control_url(self) -> str:
        return self._control.url

    async def __aenter__(self) -> Self:
        try:
            for worker in self.workers:
                await worker.restart()
            await self._control.open(control_app(self.workers))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._control.close()
        for worker in self.workers:
            await worker.close()
        self.clock.stop()
