"""Corrects each worker's indexes from its engine's KV events."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from functools import partial

from router.core.blocks import chain_seed
from router.core.job import Job
from router.core.mirror import Mirror
from router.core.worker import Worker
from router.engines import events, probe
from router.engines.client import TransportError
from router.engines.event_stream import EventStream
from router.proxy import logs
from router.proxy.member import Member
from router.proxy.services import Services
from router.telemetry.record import Record

LOOK_S = 0.25
"""Between looks at a worker's state, and between nudges."""
DISCOVER_EVERY_S = 30
EVENT_DELAY_S = 0.2
"""Events take another way than replies, and can come a little later."""
DEAF_AFTER_REQUESTS = 10

log = logs.guarded(__name__)


def start(services: Services, nudge: bool = False) -> None:
    CacheEvents(services, nudge)


class CacheEvents:
    def __init__(self, services: Services, nudge: bool) -> None:
        self.services = services
        self.nudges = nudge
        metrics = services.metrics
        self.counted = metrics.counter("kv_events", "KV events: stored, removed or malformed", "kind")
        self.dropped = metrics.counter("kv_index_drops", "Indexes dropped after a reset, restart or gap", "cause")
        for cause in "reset", "restart", "gap":
            self.dropped(cause)
        metrics.watch(
            "worker_kv_events", "Whether the worker's KV events have reached the router", self._heard, "worker"
        )
        self._followers: dict[Worker, Follower] = {}
        self._tagged: defaultdict[Job, list[tuple[Follower, str]]] = defaultdict(list)
        services.pool.on_added.append(self._added)
        services.on_planned.append(self._planned)
        services.on_ended.append(self._ended)

    def _added(self, member: Member) -> asyncio.Task[None]:
        self._followers[member.worker] = follower = Follower(member, self)
        task = self.services.spawn(follower.run())
        task.add_done_callback(lambda _: self._followers.pop(member.worker))
        return task

    def _heard(self) -> dict[tuple[str, ...], float]:
        return {(worker.id,): follower.heard for worker, follower in self._followers.items()}

    def _planned(self, job: Job) -> None:
        tag = events.session_tag(job.session.id)
        for follower in filter(None, map(self._followers.get, job.held_blocks)):
            follower.mirror.sent(tag)
            self._tagged[job].append((follower, tag))

    def _ended(self, record: Record, job: Job | None) -> None:
        if not job:
            return
        # A stored response's tokens are counted by the engine, but are not in the request's blocks.
        prompt_tokens = None if job.request.pinned_to else record.prompt_tokens
        for follower, tag in self._tagged.pop(job, ()):
            output_tokens = 1 if follower.member.worker.aggregator else record.output_tokens or 1
            ended = partial(follower.mirror.ended, tag, job.request, prompt_tokens, output_tokens)
            asyncio.get_running_loop().call_later(EVENT_DELAY_S, ended)
            follower.requests += bool(prompt_tokens and job.request.blocks)


class Follower:
    def __init__(self, member: Member, owner: CacheEvents) -> None:
        self.member = member
        self.mirror = Mirror(member.worker, owner.services.scheduler.settings.block_size)
        self.requests = 0
        """Served since it subscribed, and long enough to have caused events."""
        self._owner = owner
        self._stream: EventStream | None = None
        self._problem: str | None = None

    @property
    def heard(self) -> bool:
        return bool(self._stream and self._stream.heard)

    async def run(self) -> None:
        member = self.member
        while True:
            while not member.worker.up:
                await asyncio.sleep(LOOK_S / 10)
            try:
                async with asyncio.timeout(DISCOVER_EVERY_S):  # SGLang answers only between steps
                    source = await events.discover(self._owner.services.client, member.endpoint, member.engine)
            except TransportError:
                await asyncio.sleep(LOOK_S)
            except events.NoEvents as error:
                self._warn(str(error))
                await asyncio.sleep(DISCOVER_EVERY_S)
            else:
                await self._follow(source)

    async def _follow(self, source: events.Source) -> None:
        """For as long as the engine's process lives: the next may use other ports."""
        member, started_at = self.member, self.member.metrics.started_at
        log.info("%s: following KV events at %s", member.endpoint.id, source.live)
        self._stream, self.requests = EventStream(source, self._apply), 0
        listening = self._owner.services.spawn(self._stream.run())
        member.tags_sessions = True
        try:
            while member.metrics.started_at in (started_at, None):
                await asyncio.sleep(LOOK_S)
                if listening.done():
                    return await asyncio.sleep(LOOK_S)
                if self.requests >= DEAF_AFTER_REQUESTS and not self.heard:
                    self._warn(f"none has come from {source.live}; open that port, and give the engine tcp://*:PORT")
                if self._owner.nudges:
                    await self._nudge()
        finally:
            listening.cancel()
            member.tags_sessions, self._stream = False, None
            self.mirror.forget()

    async def _nudge(self) -> None:
        """vLLM publishes events only at the end of a step, so an idle one keeps a reset to itself."""
        member, worker, services = self.member, self.member.worker, self._owner.services
        has_cache = worker.index.tokens or any(self.mirror.tokens.values())
        if member.engine is probe.Engine.VLLM and worker.up and has_cache and not worker.jobs and not worker.draining:
            with suppress(*TransportError, probe.Unhealthy):  # the monitor judges its health
                async with asyncio.timeout(services.failures.probe_timeout_s):
                    await probe.generate_a_token(services.client, member.endpoint, self._model(None))

    def _apply(self, event: events.Event) -> None:
        match event:
            case events.Removed(keys, tier):
                self.mirror.removed(keys, tier)
                self._owner.counted("removed").inc()
            case events.Stored(keys, parent, tokens, tier, lora, salt, tag):
                self.mirror.stored(keys, parent, tokens, tier, chain_seed(self._model(lora), salt), tag)
                self._owner.counted("stored").inc()
            case events.Cleared(cause) if self._stream and self._stream.caught_up:
                log.warning("%s: dropping its index after a %s in its KV events", self.member.endpoint.id, cause)
                self.member.worker.clear_cache()
                self._owner.dropped(cause).inc()
            case events.Cleared():  # long ago: the estimate, which may be another replica's, is newer
                self.mirror.forget()
            case events.Malformed():
                self._owner.counted("malformed").inc()

    def _model(self, lora: str | None) -> str:
        """As a request names it."""
        listed = self.member.identity.models if self.member.identity else {}
        base = next((name for name, entry in listed.items() if not entry.get("parent")), "")
        return base if not lora else lora if lora in listed else f"{base}:{lora}"

    def _warn(self, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            log.warning("%s has no KV events, so its cache is only estimated: %s", self.member.endpoint.id, problem)
