"""One request's life, top to bottom: limit, parse, schedule, send its legs, and one exit."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from aiohttp import ClientResponse, web

from router.core import Job, LegKind, Scheduler, Usage, commands, events
from router.dialects import ABORTED, ApiError, Dialect, ReplyReader
from router.engines import Engine
from router.proxy import engine_ids, headers, relay
from router.proxy.background import BackgroundResponses
from router.proxy.cache_keys import CacheKeys
from router.proxy.callers import Callers
from router.proxy.charges import charge
from router.proxy.context import Context
from router.proxy.dispatcher import Dispatcher, refusal_error
from router.proxy.handoff import Handoffs
from router.proxy.leg_failures import LegFailures
from router.proxy.limiter import Limiter, Permit
from router.proxy.parser import ParsedRequest, Parser
from router.proxy.quotas import TokenQuotas, check_model, forbidden
from router.proxy.reply import ClientLeft, Reply
from router.proxy.reporting import fail, record_usage, show_plan
from router.proxy.slices import Slices
from router.proxy.timeline import Timeline
from router.proxy.upstream import LegFailed, Upstream
from router.runtime import Clock, Tasks
from router.telemetry import Metrics, Observer, Outcome, Record, Trace
from router.workers import BorrowedKeys, Failures, Leg, Models, StoredResponses

SHORT_LEG_S = 2.5  # a shorter leg's times are not given up for any less lag


@dataclass
class Proxy:
    callers: Callers
    limiter: Limiter
    parser: Parser
    scheduler: Scheduler
    dispatcher: Dispatcher
    upstream: Upstream
    leg_failures: LegFailures
    models: Models
    borrowed_keys: BorrowedKeys
    cache_keys: CacheKeys
    handoffs: Handoffs
    slices: Slices
    responses: StoredResponses
    background: BackgroundResponses
    observers: Sequence[Observer]
    metrics: Metrics
    clock: Clock
    tasks: Tasks
    quotas: TokenQuotas
    failures: Failures
    worker_auth: Mapping[str, str] | None  # replaces a client's key on the way to a worker; None passes that on
    begin_trace: Callable[[str, Mapping[str, str]], Trace] = lambda name, headers: Trace()
    open: set[Context] = field(default_factory=set)
    stopping: bool = False
    _drained: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self.metrics.watch("parser_seconds_total", "CPU time spent on bodies", lambda: self.parser.lanes.time.total_s)

    async def handle(
        self, http: web.BaseRequest, dialect: Dialect, shown: Mapping[str, str], stored_id: str | None = None
    ) -> web.StreamResponse:
        """`shown` are headers for the reply. `stored_id` is set to read or cancel a stored response."""
        record = Record(time.time(), headers.request_id(http.headers), dialect.name, Outcome.CLIENT_LEFT)
        reply, now = Reply(http, dialect, record.request_id), self.clock.now()
        reply.headers |= shown
        watchers = Timeline(now), self.begin_trace(f"{http.method} {dialect.name}", http.headers)
        ctx = Context(http, dialect, record, reply, Permit(self.limiter), now, now, asyncio.timeout(None), *watchers)
        self.open.add(ctx)
        background_id = None
        try:
            try:
                async with ctx.shutdown:
                    await self._serve(ctx, await self._schedule(ctx, stored_id))
            except (ClientLeft, ConnectionError):
                pass  # aiohttp usually cancels this task first
            except Exception as error:
                fail(ctx, error, self.clock.speed)
            finally:
                background_id = ctx.background_id
                if not background_id:
                    self._end(ctx)
            return await reply.finish(close=self.stopping)
        finally:
            if background_id:
                self.tasks.spawn(self._follow(ctx, background_id))
            else:
                self._release(ctx)

    async def _follow(self, ctx: Context, response_id: str) -> None:
        """Keep a background response open until the engine has ended it, so that it counts against its key."""
        assert ctx.job and ctx.leg and ctx.reader
        self.dispatcher.tell(events.TimingSpoiled(ctx.job))
        ctx.heartbeat = None
        ctx.shutdown = asyncio.timeout(None)
        try:
            with suppress(TimeoutError):
                async with ctx.shutdown:
                    ctx.reader.usage = await self.background.until_ended(ctx.leg.member, response_id)
        finally:
            self._end(ctx)
            self._release(ctx)

    def _release(self, ctx: Context) -> None:
        ctx.permit.release()
        self.open.remove(ctx)
        if self.limiter.closed and not self.open:
            self._drained.set()

    async def shut_down(self) -> None:
        self.stopping = True
        try:
            await self.clock.sleep(self.failures.shutdown_delay_s)
            self.limiter.closed = True
            if self.open:
                await self.clock.sleep(self.failures.shutdown_grace_s, or_until=self._drained)
        finally:
            self.limiter.closed = True
            self._drained.clear()
            for ctx in self.open:
                with suppress(RuntimeError):  # it is ending already
                    ctx.shutdown.reschedule(0)
            if self.open:
                await self.clock.sleep(1, or_until=self._drained)

    async def _schedule(self, ctx: Context, stored_id: str | None) -> Job:
        http, record = ctx.http, ctx.record
        ctx.caller = caller = self.callers.caller(http)
        key = caller.key
        record.key, record.priority = key.name if key else None, caller.priority
        ctx.permit.client = key.name if key else http.remote or ""
        if key and not stored_id and self.limiter.is_full_elsewhere(key):
            await self.limiter.wait_for_replicas(key)
        ctx.permit.acquire(caller, reads_response=bool(stored_id))
        ctx.headers = headers.to_worker(http.headers, record.request_id, self.worker_auth, caller.may_set_priority)
        if self.worker_auth is None:
            await self.borrowed_keys.check(ctx.headers)
        data = b"" if stored_id else await self.parser.receive(http, ctx.permit)

        began = time.perf_counter()
        parsed = ParsedRequest.about(stored_id, caller) if stored_id else await self._parse(ctx, data)
        ctx.parsed, request = parsed, parsed.request
        if parsed.previous_response:
            await self._pin_to_stored_response(ctx, parsed.previous_response)
        self.leg_failures.crashes.check(parsed.body)
        self.cache_keys.drop_if_shared(parsed)
        ctx.charged_tokens = self.quotas.take(key, parsed.input_tokens) if parsed.computes else 0
        ctx.job = job = self.scheduler.new_job(request, self.clock.now())
        self.dispatcher.tell(events.Arrived(job))
        record.overhead_s = time.perf_counter() - began
        if not job.admitted and not job.refusal:
            self.limiter.check_room_to_yield()
        return job

    async def _parse(self, ctx: Context, data: bytes) -> ParsedRequest:
        key = ctx.caller.key
        try:
            parsed = await self.parser.parse(data, ctx.dialect, ctx.http, ctx.caller, ctx.permit.client)
        except ApiError as error:
            if key and key.models and error.code in ("model_not_found", "model_missing"):
                raise forbidden(key) from None  # these would list the models that it may not use
            raise
        check_model(key, parsed, self.models)
        return parsed

    async def _pin_to_stored_response(self, ctx: Context, response_id: str) -> None:
        """Send the request to the worker that holds a response. Another key's gets the 404 of an unknown one."""
        key = ctx.caller.key
        name = engine_ids.stored_name(key, response_id)
        may_search = key is None or engine_ids.made_for(key, response_id)
        ctx.parsed.request.pinned_to = await self.responses.owner(name, response_id, ctx.headers, may_search)
        ctx.parsed.unplaced_tokens = self.responses.tokens.get(name, 0)

    async def _serve(self, ctx: Context, job: Job) -> None:
        """Carry out the scheduler's commands for a job, until there is a reply or an error to give."""
        ctx.heartbeat = _opening_heartbeat(ctx) if job.request.streams else None
        failure: LegFailed | None = None
        while True:
            command = await self.dispatcher.next_command(job)
            ctx.headers.update(self.worker_auth or {})  # a reload may have changed the key while the request waited
            match command:
                case commands.Send():
                    try:
                        await self._send(ctx, command)
                        if command.leg.kind is LegKind.REPLY:
                            return
                    except LegFailed as failed:
                        if ctx.complete:
                            return  # only the end of the connection was missing
                        failure = failed
                        await self._report_failure(ctx, job, failure)
                case commands.Tokenize(_, worker):
                    ctx.timeline.waited(job, self.clock.now())
                    tokens = await self.slices.tokenize(ctx, self.upstream.pool.member_of[worker])
                    ctx.timeline.lap("prefill", self.clock.now())
                    if tokens is None:
                        self.metrics.slices("no_ids").inc()
                    self.dispatcher.tell(events.Tokenized(job, tokens))
                case commands.AwaitWrite():
                    await self.handoffs.written(ctx)
                    self.dispatcher.tell(events.KvWritten(job))
                case commands.CancelHandoff():
                    assert failure
                    self.handoffs.failed(ctx, failure)
                case commands.Refuse():
                    raise refusal_error(job)
                case commands.GiveUp():
                    assert failure
                    raise failure

    async def _send(self, ctx: Context, command: commands.Send) -> None:
        job, leg, ctx.reconnect = command
        record = ctx.record
        if record.queue_s is None:
            record.queue_s = leg.sent_at - job.arrived_at
        if record.retries < job.attempts.reroutes and ctx.failure_cause:
            record.retries += 1
            self.metrics.retries(ctx.failure_cause).inc()
        if leg.kind is LegKind.REPLY and ctx.transfer and not ctx.transfer.has_decode_leg:
            self.handoffs.before_decode_leg(ctx, job)
        show_plan(ctx, job)
        ctx.timeline.leg_sent(job, leg, self.clock.now())
        self._tell(lambda each: each.leg_sent(job))
        if leg.kind is LegKind.REPLY:
            await self._home_leg(ctx, job)
            return

        if leg.kind is LegKind.SLICE:
            member = self.upstream.pool.member_of[leg.worker]
            async with self.handoffs.deadline(ctx, job, leg):
                usage = await self.slices.send(ctx, member, leg.tokens)
            record.slices += 1
            self.metrics.slices("done").inc()
        else:
            usage = await self.handoffs.prefill(ctx, job, leg)
        self._check_timing(ctx, job)
        ctx.timeline.prefilled(job, leg, self.clock.now())
        self.dispatcher.tell(events.Prefilled(job, usage))

    async def _report_failure(self, ctx: Context, job: Job, failure: LegFailed) -> None:
        """Tell the scheduler of a failed leg. Raise the failure if the request must go no further."""
        facts = await self.leg_failures.record(ctx, job, failure)
        self._check_timing(ctx, job)
        if not ctx.started:
            ctx.timeline.failed(self.clock.now())
        if job.leg and job.leg.kind is LegKind.SLICE:
            self.metrics.slices("failed").inc()
        if failure.is_abort and ctx.leg and ctx.leg.abort_was_asked:
            raise failure
        ctx.failure_cause = failure.cause
        self.dispatcher.tell(events.AttemptFailed(job, facts, self.failures.max_attempts))

    async def _home_leg(self, ctx: Context, job: Job) -> None:
        assert job.plan and job.leg
        parsed, transfer = ctx.parsed, ctx.transfer if job.plan.aggregator else None
        home = self.upstream.pool.member_of[job.plan.home]
        keeps_aborts = parsed.keeps_aborts or (parsed.has_rid and home.engine is Engine.SGLANG)
        # The engine counts the request's own slices as cached, and the client must not.
        cached_tokens = job.found_cached if ctx.record.slices else None
        ctx.reader = reader = ReplyReader(
            ctx.dialect, bool(parsed.usage_edits), keeps_aborts, cached_tokens=cached_tokens
        )
        sent = job.leg
        self.slices.release(ctx)

        def started(streamed: bool) -> None:
            now = self.clock.now()
            self.leg_failures.replying(ctx, job, home)
            if transfer:
                self.handoffs.completed(transfer, job, now if streamed else None)
            if streamed:
                ctx.record.ttft_s = now - ctx.began
                ctx.heartbeat = ctx.heartbeat and reader.heartbeat
                ctx.timeline.prefilled(job, sent, now)
                self.dispatcher.tell(events.FirstToken(job, served=not reader.aborted))
                ctx.timeline.replying(job, now)
            stored_name = _stored_name(ctx, reader.response_id)
            self._tell(lambda each: each.replying(job, stored_name))
            parsed.body = None
            ctx.permit.free_bytes()

        async def read(response: ClientResponse, leg: Leg) -> None:
            await relay.relay(response, leg, reader, ctx.reply, ctx.permit, started)
            ctx.record.outcome = Outcome.OK

        edits = {**parsed.usage_edits, **transfer.fields} if transfer else parsed.usage_edits
        await self.upstream.send(ctx, home, edits, read)

    def _check_timing(self, ctx: Context, job: Job) -> None:
        if not job.leg:
            return
        leg_s = (self.clock.now() - job.leg.sent_at) / self.clock.speed
        if ctx.client_lagged or self.clock.lag.explains(max(leg_s, SHORT_LEG_S), ctx.lost_s):
            self.dispatcher.tell(events.TimingSpoiled(job))

    def _end(self, ctx: Context) -> None:
        """The one exit: every request passes here once, however it ended."""
        record, reader, job, now = ctx.record, ctx.reader, ctx.job, self.clock.now()
        if reader and reader.aborted and reader.started and ctx.parsed.computes:
            record.outcome, record.error = Outcome.CUT, ABORTED
        elif ctx.complete:
            record.outcome = Outcome.OK  # some clients hang up at the last event
        record.status = None if ctx.reply.response is None else ctx.reply.response.status
        record.latency_s = now - ctx.began
        usage = reader.usage if reader else Usage()
        if reader and ctx.leg:
            usage = ctx.leg.member.with_hits(usage, ctx.dialect.name)
        if job:
            ctx.parsed.body = None  # an error's traceback can keep this object alive until the next collection
            record_usage(ctx, job, usage)
            self._settle_with_key(ctx, charge(ctx, job, now))
            self.leg_failures.ended(ctx, job)
            self._check_timing(ctx, job)
            stalled_s = job.stalled_s(now)
            self.dispatcher.tell(events.Finished(job, usage if record.outcome is Outcome.OK else None))
            ctx.timeline.ended(record, job, usage, stalled_s, now)
            if record.outcome is Outcome.OK and usage.prompt_tokens:
                ctx.parsed.teach(job.statistics.tokens.for_key(job.request.key), usage.prompt_tokens)
        if ctx.transfer:
            self.handoffs.ended(ctx, ctx.transfer, usage)
        self.slices.release(ctx)
        ctx.heartbeat = ctx.leg = None
        self._tell(lambda each: each.ended(record, job))
        ctx.trace.ended(record)

    def _settle_with_key(self, ctx: Context, used_tokens: int) -> None:
        self.quotas.settle(ctx.caller.key, ctx.charged_tokens, used_tokens)
        if not ctx.reader:
            return
        if ctx.parsed.previous_response and not ctx.parsed.computes:
            self.background.saw(ctx.parsed.previous_response, ctx.reader)
        elif used_tokens and (name := _stored_name(ctx, ctx.reader.response_id)):
            self.responses.tokens.put(name, used_tokens)

    def _tell(self, event: Callable[[Observer], None]) -> None:
        for observer in self.observers:
            try:
                event(observer)
            except Exception as error:
                self.tasks.failed(f"{type(observer).__name__} observer", error)


def _opening_heartbeat(ctx: Context) -> bytes:
    """Choose the id that the engine will be asked to give the reply, and return a heartbeat that has it."""
    has_own_id = ctx.caller.key is None or ctx.caller.is_trainer
    ctx.next_leg_id = None if has_own_id else engine_ids.new_id()
    ctx.reply.expected_id = ctx.dialect.id_prefix + (ctx.next_leg_id or ctx.record.request_id)
    return ctx.dialect.opening_heartbeat(ctx.reply.expected_id, ctx.parsed.request.model)


def _stored_name(ctx: Context, response_id: str | None) -> str | None:
    """Return the name under which to remember a response's worker, if the worker may store it."""
    if not (ctx.parsed.stores and response_id and len(response_id) <= 1000 and response_id.isprintable()):
        return None
    return engine_ids.stored_name(ctx.caller.key, response_id)
