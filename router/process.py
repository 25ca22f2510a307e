"""`router serve` as a process: SIGTERM ends it, SIGHUP rereads its config, and SIGUSR2 hands over to a new one.

`router.replication.upgrade` explains how the old process and the new one talk during such an upgrade.
"""

import asyncio
import logging
import os
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

from router.app import Router
from router.config import Config
from router.inputs import InputError
from router.replication import roster, upgrade
from router.replication.upgrade import Channel, ChannelLink, Inheritance, Successor
from router.runtime import Clock, memory

FIND_WORKER_S = 10.0  # for the new process of an upgrade, which otherwise gives up

log = logging.getLogger("router")


async def serve_until_signalled(config: Config, read_config: Callable[[], Config]) -> None:
    """Run a router until a signal or an upgrade ends it."""
    signals = _Signals()
    async with AsyncExitStack() as stack:
        router = Router(config, policy=None, clock=Clock(config.speed), stack=stack, read_config=read_config)
        process = _Process(router, signals)
        url = await process.start()
        memory.shorten_gc_pauses()
        memory.set_allocator_thresholds()
        router.tasks.supervise("garbage collection", memory.collect_garbage_regularly)
        log.info("serving on %s with the %s policy; that address has the status page", url, config.policy)
        stack.callback(router.tasks.supervise("reload", process.reload_when_signalled).cancel)
        stack.callback(router.tasks.supervise("upgrade", process.upgrade_when_signalled).cancel)
        await signals.stop.wait()
        log.info("shutting down once open requests have finished")


class _Signals:
    """Turns signals into events. A second SIGTERM or Ctrl-C cancels the task that made this object."""

    def __init__(self) -> None:
        self.stop = asyncio.Event()
        self.reload = asyncio.Event()
        self.upgrade = asyncio.Event()
        self._main_task = asyncio.current_task()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop_or_cancel)
        loop.add_signal_handler(signal.SIGINT, self._stop_or_cancel)
        loop.add_signal_handler(signal.SIGHUP, self.reload.set)
        loop.add_signal_handler(signal.SIGUSR2, self.upgrade.set)

    def _stop_or_cancel(self) -> None:
        assert self._main_task
        if self.stop.is_set():
            self._main_task.cancel()
        else:
            self.stop.set()


class _Process:
    """Starts a router and acts on its signals. It can be the new process of an upgrade, and later the old one."""

    def __init__(self, router: Router, signals: _Signals) -> None:
        self._router = router
        self._signals = signals
        self._link_to_old_process: asyncio.Task[None] | None = None  # runs until that process has gone

    async def start(self) -> str:
        """Start to serve, and return the router's URL."""
        inheritance = await upgrade.inherit()
        if inheritance:
            return await self._take_over(inheritance)
        running = await self._router.start()
        return running.url

    async def reload_when_signalled(self) -> None:
        while True:
            await self._signals.reload.wait()
            self._signals.reload.clear()
            with suppress(InputError):  # it has been logged
                await self._router.reload()

    async def upgrade_when_signalled(self) -> None:
        while True:
            await self._signals.upgrade.wait()
            try:
                if os.getpid() == 1:
                    log.error("no upgrade: a container ends with its first process. Start another replica instead")
                elif self._link_to_old_process and not self._link_to_old_process.done():
                    log.error("no upgrade yet: the process before this one is still finishing its requests")
                elif await self._hand_over():
                    self._signals.stop.set()
                    return
            finally:
                self._signals.upgrade.clear()  # only now, so that a signal during an upgrade starts no second one

    async def _take_over(self, old: Inheritance) -> str:
        """Start as the new process of an upgrade, with the old one's state and sockets. Return the router's URL."""
        router = self._router
        await router.join(old.state)
        try:
            await asyncio.wait_for(router.registry.until(router.routes.can_serve), FIND_WORKER_S)
        except TimeoutError:
            raise InputError("no worker is up with this config, so the old process goes on serving") from None
        if old.address != (router.config.host, router.config.port):
            while old.sockets:
                old.sockets.pop().close()

        link = router.tasks.spawn(self._run_link(old.channel, self._new_link(old.channel)))
        self._link_to_old_process = link
        running = await router.listen(old.sockets)
        old.channel.send(upgrade.READY)
        publishing = router.tasks.spawn(roster.publish(old.channel, router.registry, lambda: router.config.worker_key))
        link.add_done_callback(lambda _: publishing.cancel())
        return running.url

    async def _hand_over(self) -> bool:
        """Start a new process, and return whether it has taken over. If so, this one's last client has gone by then."""
        router = self._router
        successor = await Successor.start(router.config.host, router.config.port, router.listener.descriptors)
        log.info("upgrading: started process %d", successor.process.pid)
        self._set_handed_over(True)
        link = self._new_link(successor.channel)
        follower = roster.Follower(router.registry, router.scheduler, router.tasks, router.set_worker_key)
        successor.channel.on_roster = follower.follow

        has_taken_over = False
        try:
            successor.channel.send(router.state.dump())
            has_taken_over = await successor.takes_over()
        finally:
            if not has_taken_over:
                self._set_handed_over(False)
                successor.channel.close()
            router.tasks.spawn(self._run_link(successor.channel, link))
        if not has_taken_over:
            log.error("no upgrade: the new process did not start, and this one goes on serving")
            return False
        log.info("process %d has taken over; this one ends when its requests have", successor.process.pid)
        await router.listener.retire()
        return True

    def _set_handed_over(self, is_handed_over: bool) -> None:
        """Say whether the state file and edits to the list of workers are now the new process's business."""
        self._router.state.owns_state_file = not is_handed_over
        self._router.registry.is_handed_over = is_handed_over

    def _new_link(self, channel: Channel) -> ChannelLink | None:
        """Make the other process a replica of this one. With Valkey, return None: the two hear each other there."""
        if self._router.config.valkey:
            return None
        return ChannelLink(channel, self._router.add_replica())

    async def _run_link(self, channel: Channel, link: ChannelLink | None) -> None:
        """Exchange messages with the other process until it has gone."""
        if link:
            await link.run()
            self._router.observers.remove(link.replica)
        while await channel.receive():
            pass
        channel.close()
