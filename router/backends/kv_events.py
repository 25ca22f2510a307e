"""Subscribes to the engines' KV events, and corrects the router's cache indexes by them.

Without events, the router only estimates what each worker and pool has cached. This module needs the `events` extra.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from router.backends.backend import Backend
from router.backends.registry import BackendRegistry
from router.engines import (
    EngineClient,
    EventSource,
    NoEvents,
    TransportError,
    Unhealthy,
    events,
    find_event_source,
    generate_a_token,
    session_tag,
)
from router.engines.event_stream import EventStream
from router.kvcache import Key, KvEventIndex, Medium, PoolEventIndex, chain_seed
from router.runtime import Clock, Tasks, logs
from router.scheduling import Job, Phase, Scheduler, Worker
from router.telemetry import Metrics, Observer, RequestRecord

ENGINE_TIMEOUT_S = 30  # a busy engine may answer only between steps
RETRY_AFTER_ERROR_S = 0.25
RETRY_AFTER_NO_EVENTS_S = 30
NUDGE_INTERVAL_S = 0.25
EVENT_DELAY_S = 0.2  # events take another route than replies, and can come a little later
SILENT_REQUESTS_TO_WARN = 10

log = logs.get_redacting_logger(__name__)


class _TaggedLeg(NamedTuple):
    """A worker that has been sent a request with a session tag."""

    subscriber: "Subscriber"
    prefills_only: bool  # for a handoff


@dataclass
class KvEvents(Observer):
    """Runs a `Subscriber` for each worker, and tells it which sessions' requests the worker is serving.

    An event lists token ids, but the router knows a text prompt only by its bytes. The session tag that a request
    carries, and that its events repeat, lets the index connect the two.
    """

    scheduler: Scheduler
    registry: BackendRegistry
    client: EngineClient
    clock: Clock
    tasks: Tasks
    metrics: Metrics
    nudges: bool  # the config's `kv_events_nudge`

    def __post_init__(self) -> None:
        block_size = self.scheduler.settings.block_size
        self.subscribers: dict[Worker, Subscriber] = {}
        self.pool_indexes = {pool: PoolEventIndex(pool, block_size) for pool in self.scheduler.fleet.kv_pools}
        self._tagged_legs: defaultdict[Job, list[_TaggedLeg]] = defaultdict(list)
        self.registry.on_added.append(self._subscribe)

        metrics = self.metrics
        self.event_count = metrics.counter("kv_events", "KV events: stored, removed or malformed", "kind")
        self.index_drops = metrics.counter(
            "kv_index_drops",
            "Indexes dropped after a reset, restart or gap",
            "cause",
            values=("reset", "restart", "gap"),
        )
        metrics.watch("worker_kv_events", "Whether its KV events have reached the router", self._read_heard, "worker")

    def leg_sent(self, job: Job) -> None:
        subscriber = self.subscribers.get(job.leg.worker) if job.leg else None
        if subscriber is None:
            return
        tagged_legs = self._tagged_legs[job]
        if any(leg.subscriber is subscriber for leg in tagged_legs):
            return  # a later slice, or another try on the same worker
        subscriber.index.sent(session_tag(job.session.id))
        tagged_legs.append(_TaggedLeg(subscriber, prefills_only=job.phase is Phase.PREFILLING_FOR_HANDOFF))

    def ended(self, record: RequestRecord, job: Job | None) -> None:
        if not job:
            return
        request = job.request
        tag = session_tag(job.session.id)
        # The engine counts a stored response's tokens as part of the prompt, but the request's blocks lack them.
        prompt_tokens = None if request.pinned_to else record.prompt_tokens
        for subscriber, prefills_only in self._tagged_legs.pop(job, ()):
            output_tokens = 1 if prefills_only else (record.output_tokens or 1)
            tell_index = partial(subscriber.index.ended, tag, request, prompt_tokens, output_tokens)
            self.clock.call_later(EVENT_DELAY_S, tell_index)
            if prompt_tokens and request.blocks:
                subscriber.cacheable_requests += 1

    def _subscribe(self, backend: Backend) -> None:
        subscriber = Subscriber(backend, self)
        self.subscribers[backend.worker] = subscriber
        task = self.tasks.supervise("KV event subscriber", subscriber.run)
        task.add_done_callback(lambda _: self.subscribers.pop(backend.worker))
        backend.tasks.append(task)

    def _read_heard(self) -> dict[tuple[str, ...], float]:
        return {(worker.id,): subscriber.heard for worker, subscriber in self.subscribers.items()}


class Subscriber:
    """Follows one worker's KV events, and applies them to its index and to its pool's."""

    def __init__(self, backend: Backend, owner: KvEvents) -> None:
        worker = backend.worker
        pool_index = owner.pool_indexes[worker.kv_pool] if worker.kv_pool else None
        self.backend = backend
        self.index = KvEventIndex(worker.cache, owner.scheduler.settings.block_size, pool_index)
        self.stream: EventStream | None = None
        self.cacheable_requests = 0  # served since it subscribed, and long enough to have caused events
        self._owner = owner
        self._clock = owner.clock
        self._last_warning: str | None = None
        self._pending_pool_removals: set[Key] = set()

    @property
    def heard(self) -> bool:
        """Whether any event has come since it subscribed."""
        return bool(self.stream and self.stream.heard)

    async def run(self) -> None:
        """Find where the engine publishes its events and follow them, again after each restart of the engine."""
        backend = self.backend
        while True:
            await self._owner.registry.until(lambda: backend.worker.up)
            try:
                async with asyncio.timeout(ENGINE_TIMEOUT_S):
                    source = await find_event_source(self._owner.client, backend.endpoint, backend.adapter)
            except TransportError:
                await self._clock.sleep(RETRY_AFTER_ERROR_S)
            except NoEvents as error:
                self._warn_once(str(error))
                await self._clock.sleep(RETRY_AFTER_NO_EVENTS_S)
            else:
                await self._follow(source)

    async def _follow(self, source: EventSource) -> None:
        """Follow the events for as long as the engine's process lives. The next process may use other ports."""
        backend = self.backend
        started_at = backend.metrics.started_at
        log.info("%s: following KV events at %s", backend.endpoint.id, source.live)
        self.stream = EventStream(source, self._apply)
        self.cacheable_requests = 0
        backend.tags_sessions = True

        def has_restarted() -> bool:
            self._warn_if_silent(source)  # this runs after every probe, so it is a handy place to look
            return backend.metrics.started_at not in (started_at, None)

        try:
            async with asyncio.TaskGroup() as group:
                reading = group.create_task(self.stream.run())
                nudging = group.create_task(self._nudge())
                await self._owner.registry.until(has_restarted)
                reading.cancel()
                nudging.cancel()
        finally:
            backend.tags_sessions = False
            self.stream = None
            self.index.forget()

    async def _nudge(self) -> None:
        """Keep asking an idle engine for one token, if only a step would make it publish a reset of its cache."""
        backend = self.backend
        worker = backend.worker
        while self._owner.nudges and backend.adapter.publishes_events_only_after_steps:
            await self._clock.sleep(NUDGE_INTERVAL_S)
            has_cache = worker.index.tokens or any(self.index.tokens.values())
            is_idle = worker.up and not worker.jobs and not worker.draining
            if has_cache and is_idle:
                with suppress(*TransportError, Unhealthy):  # its health checker deals with those
                    async with asyncio.timeout(ENGINE_TIMEOUT_S):
                        await generate_a_token(self._owner.client, backend.endpoint, self._base_model())

    @property
    def _is_live(self) -> bool:
        """Whether events now come as they happen, and not from a replay of the engine's past."""
        return bool(self.stream and self.stream.caught_up)

    def _apply(self, event: events.Event) -> None:
        match event:
            case events.BlocksStored():
                self._on_stored(event)
                self._owner.event_count("stored").inc()
            case events.BlocksRemoved(keys, place):
                if medium := self._own_medium(place):
                    self.index.removed(keys, medium)
                else:
                    self._remove_from_pool(keys)
                self._owner.event_count("removed").inc()
            case events.CacheCleared(cause) if self._is_live:
                log.warning("%s: dropping its index after a %s in its KV events", self.backend.endpoint.id, cause)
                self._owner.scheduler.cache_lost(self.backend.worker)
                self._owner.index_drops(cause).inc()
                if cause != "gap":  # after a gap the engine still has its cache
                    self.backend.cache_lost_at = self._clock.now()
            case events.CacheCleared():
                # This happened long ago. The router's estimate, which may come from another replica, is newer.
                self.index.forget()
            case events.MalformedEvent():
                self._owner.event_count("malformed").inc()

    def _on_stored(self, event: events.BlocksStored) -> None:
        seed = chain_seed(self._cache_name(event.lora), event.salt)
        if medium := self._own_medium(event.medium):
            self.index.stored(event.keys, event.parent, event.tokens, medium, seed, event.tag)
        elif self.index.pool and self._is_live:  # a replayed event may be older than the pool
            self._pending_pool_removals.difference_update(event.keys)
            self.index.pool.stored(event.keys, event.parent, event.tokens, seed)

    def _own_medium(self, place: events.BlockLocation) -> Medium | None:
        """Return which of the worker's own memories an event is about, or None if it is about the pool."""
        if not isinstance(place, Medium):
            return None
        if place is Medium.HOST and self._host_memory_means_pool():
            return None
        return place

    def _host_memory_means_pool(self) -> bool:
        """Return whether the engine runs LMCache, which reports its pool as host memory.

        An engine on a declared pool is taken to, if it shows neither another kind of pool nor host memory of its own.
        """
        backend = self.backend
        metrics = backend.metrics
        if not backend.adapter.may_report_pool_as_host_memory:
            return False
        if metrics.uses_lmcache:
            return True
        return backend.worker.kv_pool is not None and metrics.pool_loads is None and not metrics.host_kv_tokens

    def _remove_from_pool(self, keys: list[Key]) -> None:
        """Remove blocks from the pool's index once the whole batch of events has been read.

        An idle worker reports its removals late, and the same batch may store a block again.
        """
        if not self._pending_pool_removals:
            self._clock.call_later(0, self._flush_pool_removals)
        self._pending_pool_removals.update(keys)

    def _flush_pool_removals(self) -> None:
        keys = list(self._pending_pool_removals)
        self._pending_pool_removals.clear()
        if self.index.pool:
            self.index.pool.removed(keys)

    def _base_model(self) -> str:
        """Return a name under which the worker serves its base model."""
        identity = self.backend.identity
        names_by_model = identity.base_names if identity else []
        return names_by_model[0][0] if names_by_model else ""

    def _cache_name(self, lora: str | None) -> str:
        """Return the name that seeds the block hashes of requests for the base model, or for this adapter."""
        identity = self.backend.identity
        if lora and identity and lora in identity.models:
            return lora
        base_model = self._owner.scheduler.fleet.names.main(self._base_model())
        return f"{base_model}:{lora}" if lora else base_model

    def _warn_if_silent(self, source: EventSource) -> None:
        if self.cacheable_requests >= SILENT_REQUESTS_TO_WARN and not self.heard:
            self._warn_once(
                f"none has come from {source.live}; let the router reach it, and keep the * in the endpoint"
            )

    def _warn_once(self, problem: str) -> None:
        if problem != self._last_warning:
            self._last_warning = problem
            log.warning("%s has no KV events, so its cache is only estimated: %s", self.backend.endpoint.id, problem)
