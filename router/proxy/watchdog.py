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
    clock, failures = services.clock, services.failures
    while True:
        await asyncio.sleep(max(clock.real(min(1, failures.heartbeat_s / 4)), 0.02))
        now = clock.now()
        for exchange in exchanges:
            reply, leg = exchange.reply, exchange.leg
            if reply.wrote:
                reply.wrote, exchange.wrote_at = False, now
            if reply.stalled:
                if leg:
                    leg.heard_at = now  # it is we who have stopped reading
                if (now - exchange.wrote_at) / clock.speed > services.gate.limits.client_stall_s:
                    reply.abort()
                continue
            if exchange.heartbeat and now - exchange.wrote_at >= failures.heartbeat_s:
                exchange.wrote_at = now
                services.spawn(_beat(exchange))
            if leg and leg.heard:
                leg.heard = False
                leg.heard_at = leg.member.moved_at = now
            elif leg and now - leg.heard_at > failures.max_silence_s:
                leg.interrupt()


async def _beat(exchange: Exchange) -> None:
    if exchange.heartbeat and not exchange.reader.ended:
        with suppress(ClientLeft):
            await exchange.reply.beat(exchange.heartbeat)
