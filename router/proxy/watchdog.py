"""One timer for all open requests: heartbeats, workers that say nothing, and clients that read nothing.

A timeout on each read would cost a sixth of the relay's CPU time.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from router.proxy.exchange import Exchange
from router.proxy.reply import ClientLeft
from router.proxy.services import Services


async def watch(services: Services, exchanges: Collection[Exchange]) -> None:
    clock = services.clock
    while True:
        await asyncio.sleep(max(clock.real(min(1, services.failures.heartbeat_s / 4)), 0.02))
        now = clock.now()
        for exchange in exchanges:
            stalled = exchange.reply.stalled
            _watch_client(services, exchange, stalled, now)
            _watch_worker(services, exchange, stalled, now)
        services.pool.forget_finished()


def _watch_client(services: Services, exchange: Exchange, stalled: bool, now: float) -> None:
    if exchange.reply.wrote:
        exchange.reply.wrote, exchange.wrote_at = False, now
    quiet_s = now - exchange.wrote_at
    if stalled:
        if quiet_s / services.clock.speed > services.gate.limits.client_stall_s:
            exchange.reply.abort()
    elif exchange.heartbeat and quiet_s >= services.failures.heartbeat_s:
        exchange.wrote_at = now
        services.spawn(_beat(exchange))


def _watch_worker(services: Services, exchange: Exchange, stalled: bool, now: float) -> None:
    if not (leg := exchange.upstream.leg):
        return
    leg.stalled = stalled
    if leg.heard:
        leg.heard = False
        leg.heard_at = leg.member.moved_at = now
    elif stalled:
        leg.heard_at = now
    elif now - leg.heard_at > services.failures.max_silence_s:
        leg.interrupt()


async def _beat(exchange: Exchange) -> None:
    if exchange.heartbeat and not exchange.reader.ended:
        with suppress(ClientLeft):
            await exchange.reply.beat(exchange.heartbeat)
