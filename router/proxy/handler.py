"""The life of one request, from top to bottom: authenticate, limit, parse, schedule, send its legs, and one exit."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from aiohttp import web

from router.backends import BorrowedKeys, FailureSettings, ModelResolver, StoredResponses
from router.protocols import ABORTED, ApiError, Dialect
from router.proxy import accounting, headers
from router.proxy.auth import isolation
from router.proxy.auth.callers import Callers, check_model, model_not_allowed
from router.proxy.context import RequestContext
from router.proxy.errors import ClientLeft, LegFailed
from router.proxy.limits import Limiter, OverQuota, Permit, TokenQuotas
from router.proxy.misses.tracker import MissTracker
from router.proxy.parsing.cache_keys import SharedCacheKeys
from router.proxy.parsing.parser import ParsedRequest, Parser
from router.proxy.reply import ClientReply
from router.proxy.settings import ApiKey
from router.proxy.upstream.background import BackgroundResponses
from router.proxy.upstream.dispatcher import Dispatcher
from router.proxy.upstream.failures import Crashes
from router.proxy.upstream.legs import Legs
from router.proxy.upstream.sender import Upstream
from router.request import Usage
from router.runtime import Clock, Tasks, logs
from router.scheduling import Job, LegKind, Scheduler, events
from router.telemetry import Outcome, RequestRecord, RequestTrace

INTERRUPT_GRACE_S = 1  # for the requests that a shutdown interrupts to send their errors
MAX_RETRY_AFTER_S = 60  # if it is told to wait longer, Claude Code gives up on the turn

log = logs.get_redacting_logger(__name__)


@dataclass(kw_only=True)
class Proxy:
    """Handles every request that goes to a worker."""

    callers: Callers
    borrowed_keys: BorrowedKeys
    limiter: Limiter
    quotas: TokenQuotas
    parser: Parser
    models: ModelResolver
    crashes: Crashes
    scheduler: Scheduler
    dispatcher: Dispatcher
    legs: Legs
    upstream: Upstream
    responses: StoredResponses
    background: BackgroundResponses
    failures: FailureSettings
    clock: Clock
    tasks: Tasks
    begin_trace: Callable[[str, Mapping[str, str]], RequestTrace] = lambda name, headers: RequestTrace()
    open_requests: set[RequestContext] = field(default_factory=set)
    stopping: bool = False

    def __post_init__(self) -> None:
        self._shared_cache_keys = SharedCacheKeys(self.scheduler.fleet)
        self.misses = MissTracker(self.scheduler.fleet, self.upstream.registry)
        self._drained = asyncio.Event()

    async def handle(
        self, http: web.BaseRequest, dialect: Dialect, cors_headers: Mapping[str, str], stored_id: str | None = None
    ) -> web.StreamResponse:
        """Serve one request to its end. `stored_id` is set for one that reads or cancels a stored response."""
        ctx = self._open(http, dialect)
        ctx.reply.headers |= cors_headers
        background_id = None
        try:
            try:
                async with ctx.interruption:
                    await self._authenticate_and_limit(ctx, reads_response=bool(stored_id))
                    job = await self._parse_and_submit(ctx, stored_id)
                    await self.legs.run(ctx, job)
            except (ClientLeft, ConnectionError):
                pass  # aiohttp usually cancels this task first
            except Exception as error:
                self._fail(ctx, error)
            finally:
                background_id = ctx.background_id
                if not background_id:
                    self._end(ctx)
            return await ctx.reply.finish(close=self.stopping)
        finally:
            if background_id:
                self.tasks.spawn(self._end_with_background_response(ctx, background_id))
            else:
                self._close(ctx)

    # The way in.

    def _open(self, http: web.BaseRequest, dialect: Dialect) -> RequestContext:
        """Return a new request's context. Its outcome is CLIENT_LEFT until it gets another."""
        request_id = headers.request_id(http.headers)
        now = self.clock.now()
        ctx = RequestContext(
            http=http,
            dialect=dialect,
            began=now,
            reply=ClientReply(http, dialect, request_id),
            permit=Permit(self.limiter),
            record=RequestRecord(
                time=time.time(), request_id=request_id, dialect=dialect.name, outcome=Outcome.CLIENT_LEFT
            ),
            timeline=accounting.RequestTimeline(now),
            trace=self.begin_trace(f"{http.method} {dialect.name}", http.headers),
            interruption=asyncio.timeout(None),
            wrote_at=now,
        )
        self.open_requests.add(ctx)
        return ctx

    async def _authenticate_and_limit(self, ctx: RequestContext, reads_response: bool) -> None:
        """Check the request's key, and count it against the limits. None of its body has been read yet."""
        http = ctx.http
        caller = self.callers.caller(http)
        ctx.caller = caller
        ctx.record.priority = caller.priority
        if caller.key:
            ctx.record.key = caller.key.name
            ctx.permit.client = caller.key.name
            if not reads_response and self.limiter.is_full_elsewhere(caller.key):
                await self.limiter.wait_for_replicas(caller.key)
        else:
            ctx.permit.client = http.remote or ""
        ctx.permit.acquire(caller, reads_response)

        worker_auth = self.upstream.worker_auth
        request_id = ctx.record.request_id
        ctx.worker_headers = headers.to_worker(http.headers, request_id, worker_auth, caller.may_set_priority)
        if worker_auth is None:
            await self.borrowed_keys.check(ctx.worker_headers)

    async def _parse_and_submit(self, ctx: RequestContext, stored_id: str | None) -> Job:
        """Read and parse the body, charge the key's quota, and give the request to the scheduler as a job."""
        data = b"" if stored_id else await self.parser.receive(ctx.http, ctx.permit)

        began = time.perf_counter()
        parsed = ParsedRequest.for_stored_response(stored_id, ctx.caller) if stored_id else await self._parse(ctx, data)
        ctx.parsed = parsed
        ctx.record.client_session = parsed.client_session
        ctx.record.client_parent = parsed.client_parent
        if parsed.previous_response:
            await self._pin_to_stored_response(ctx, parsed.previous_response)
        self.crashes.check(parsed.body)
        if parsed.named_by == "body":
            self._shared_cache_keys.drop_name_if_shared(parsed)
        if ctx.caller.key and parsed.computes:
            ctx.charged_tokens = self.quotas.take(ctx.caller.key, parsed.input_tokens)

        job = self.scheduler.new_job(parsed.request, self.clock.now())
        ctx.job = job
        self.dispatcher.send(events.Arrived(job))
        ctx.record.overhead_s = time.perf_counter() - began
        if not job.admitted and not job.refusal:
            self.limiter.check_below_reserve()
        return job

    async def _parse(self, ctx: RequestContext, data: bytes) -> ParsedRequest:
        """Parse the body, and check that the key may use its model."""
        key = ctx.caller.key
        try:
            parsed = await self.parser.parse(data, ctx.dialect, ctx.http, ctx.caller, ctx.permit.client)
        except ApiError as error:
            if key and key.models and error.code in ("model_not_found", "model_missing"):
                raise model_not_allowed(key) from None  # those errors would list models that the key may not use
            raise
        if key and key.models and parsed.body:
            check_model(key, self.models, parsed.request.model, parsed.body)
        return parsed

    async def _pin_to_stored_response(self, ctx: RequestContext, response_id: str) -> None:
        """Pin the request to the worker that holds a response. Another key's response gets an unknown one's 404."""
        key = ctx.caller.key
        name = isolation.stored_name(key, response_id)
        may_search = key is None or isolation.was_made_for(key, response_id)
        ctx.parsed.request.pinned_to = await self.responses.owner(name, response_id, ctx.worker_headers, may_search)
        ctx.parsed.unplaced_tokens = self.responses.tokens.get(name, 0)

    # The way out.

    def _fail(self, ctx: RequestContext, raised: Exception) -> None:
        """Put a failure into the request's reply and its record."""
        record = ctx.record
        if ctx.complete:
            return
        if ctx.abort_requested and (document := ctx.dialect.aborted_reply(record.request_id)):
            record.outcome = Outcome.CUT
            record.error = ABORTED
            ctx.reply.end_with(document, as_stream=ctx.parsed.request.streams)
            return
        if isinstance(raised, LegFailed) and raised.worker_reply is not None and ctx.reply.response is None:
            record.outcome = Outcome.of_status(raised.error.status)
            ctx.reply.set_whole(raised.worker_reply)
            return

        error = _error_for_client(ctx, raised)
        record.outcome = Outcome.CUT if ctx.started else Outcome.of_status(error.status)
        if error.code == "no_worker" and not ctx.started:  # its 503 makes clients retry, but it is no refusal
            record.outcome = Outcome.ERROR
        record.error = error.code
        if not record.client_session:  # it may have been refused before its body was parsed
            record.client_session = self.parser.client_session_in_headers(ctx.http)
        ctx.reply.headers |= self._retry_headers(ctx, error)
        response_id = ctx.reader.response_id if ctx.reader and ctx.started else None
        ctx.reply.fail(error, response_id or f"resp_{record.request_id}")

    def _retry_headers(self, ctx: RequestContext, error: ApiError) -> dict[str, str]:
        """Return the headers that say when to try again, as the key's quota, the scheduler or the worker has it."""
        wait_s = None
        if isinstance(error, OverQuota):
            wait_s = error.wait_s
        elif ctx.job:
            wait_s = ctx.job.retry_after_s
        if wait_s:
            real_s = min(wait_s / self.clock.speed, MAX_RETRY_AFTER_S)
            return {"Retry-After": str(max(1, round(real_s))), "Retry-After-Ms": str(round(real_s * 1000))}
        if ctx.leg and ctx.leg.retry_after.isdecimal():
            return {"Retry-After": ctx.leg.retry_after}
        return {}

    def _end(self, ctx: RequestContext) -> None:
        """Settle the request's accounts. This is the one exit: every request passes here once, however it ended."""
        record = ctx.record
        reader = ctx.reader
        now = self.clock.now()
        if reader and reader.aborted and reader.started and ctx.parsed.computes:
            record.outcome = Outcome.CUT
            record.error = ABORTED
        elif ctx.complete:
            record.outcome = Outcome.OK  # some clients hang up at the last event
        record.status = None if ctx.reply.response is None else ctx.reply.response.status
        record.latency_s = now - ctx.began

        usage = reader.usage if reader else Usage()
        if reader and ctx.leg:
            usage = ctx.leg.backend.fill_in_cached_tokens(usage, ctx.dialect.name)
        if ctx.job:
            self._end_job(ctx, ctx.job, usage, now)

        ctx.heartbeat = None
        ctx.leg = None
        ctx.failure = None  # its traceback holds this context, and a cycle would wait for a full collection
        self.legs.notify(lambda observer: observer.ended(record, ctx.job))
        ctx.trace.ended(record)

    def _end_job(self, ctx: RequestContext, job: Job, usage: Usage, now: float) -> None:
        """Record a scheduled request's usage, charge its key, and tell the scheduler that it has finished."""
        record = ctx.record
        parsed = ctx.parsed
        succeeded = record.outcome is Outcome.OK
        parsed.body = None  # an error's traceback can keep `parsed` alive until the next collection
        accounting.record_usage(record, parsed, job, usage)
        if ctx.caller.key:
            self._charge_key(ctx, ctx.caller.key, job, now)
        self.legs.end(ctx, job)

        stalled_s = job.stalled_s(now)
        self.dispatcher.send(events.Finished(job, usage if succeeded else None))
        ctx.timeline.write_to(record, job, usage, stalled_s, now)
        if succeeded and usage.prompt_tokens:
            parsed.teach(job.statistics.tokens.for_key(job.request.key), usage.prompt_tokens)
        if ctx.handoff:
            self.legs.handoffs.end(ctx, ctx.handoff, usage)
        if succeeded and ctx.leg:
            try:
                self.misses.on_served(ctx, job, ctx.leg.backend, now)
            except Exception as error:  # the request must still reach its exit
                self.tasks.failed("search for a miss's cause", error)

    def _charge_key(self, ctx: RequestContext, key: ApiKey, job: Job, now: float) -> None:
        """Correct the key's quota by what the request really used, and keep what later requests are charged by."""
        parsed = ctx.parsed
        streamed_events = ctx.reader.events if ctx.reader else 0
        used_tokens = accounting.tokens_to_charge(ctx.record, parsed, job, streamed_events, now)
        self.quotas.settle(key, ctx.charged_tokens, used_tokens)
        if ctx.reader and parsed.previous_response and not parsed.computes:
            self.background.on_response_read(parsed.previous_response, ctx.reader)
        elif used_tokens and (name := ctx.stored_name):
            self.responses.tokens.put(name, used_tokens)  # a request that continues this response pays for them again

    async def _end_with_background_response(self, ctx: RequestContext, response_id: str) -> None:
        """Keep a request open until the engine has ended its background response, so that it counts against its key."""
        assert ctx.job
        assert ctx.leg
        assert ctx.reader
        self.dispatcher.send(events.TimingSpoiled(ctx.job))
        ctx.heartbeat = None
        ctx.interruption = asyncio.timeout(None)
        try:
            with suppress(TimeoutError):
                async with ctx.interruption:
                    ctx.reader.usage = await self.background.wait_for_end(ctx.leg.backend, response_id)
        finally:
            self._end(ctx)
            self._close(ctx)

    def _close(self, ctx: RequestContext) -> None:
        """Give back the request's share of the limits, once the last byte of its reply has been sent."""
        ctx.permit.release()
        self.open_requests.remove(ctx)
        if self.limiter.closed and not self.open_requests:
            self._drained.set()

    # Ending requests from outside.

    def abort_unsent(self, rid: str | None, models: Collection[str]) -> None:
        """End the requests for these models that no engine can abort, since none has been sent them yet.

        With a `rid`, end only those that their clients gave this name.
        """
        for ctx in self.open_requests:
            job = ctx.job
            if not job or job.request.model not in models:
                continue
            is_at_engine = job.leg and job.leg.kind is LegKind.REPLY
            if not is_at_engine and (rid is None or _has_rid(ctx, rid)):
                ctx.abort_requested = True
                ctx.interrupt()

    async def shut_down(self) -> None:
        """Fail `/ready`, then refuse new requests, wait for the open ones, and interrupt those that take too long."""
        self.stopping = True
        try:
            await self.clock.sleep(self.failures.shutdown_delay_s)
            self.limiter.closed = True
            if self.open_requests:
                await self.clock.sleep(self.failures.shutdown_grace_s, or_until=self._drained)
        finally:  # a second signal cancels the waits above
            self.limiter.closed = True
            self._drained.clear()
            for ctx in self.open_requests:
                ctx.interrupt()
            if self.open_requests:
                await self.clock.sleep(INTERRUPT_GRACE_S, or_until=self._drained)


def _error_for_client(ctx: RequestContext, raised: Exception) -> ApiError:
    """Return the error that a client gets for an exception. An unexpected one is logged, and its text is not shown."""
    if isinstance(raised, ApiError):
        return raised
    if isinstance(raised, LegFailed):
        return raised.error
    if ctx.abort_requested:
        return ApiError(502, ABORTED, "The request was aborted before its prefill was done.")
    if ctx.interruption.expired():
        return ApiError(503, "shutting_down", "The router shut down before the reply was complete.")
    log.exception("request %s failed inside the router", ctx.record.request_id)
    return ApiError(500, "router_error", "The router failed; its log has the cause.")


def _has_rid(ctx: RequestContext, rid: str) -> bool:
    """Return whether an abort of this `rid` is meant for a request. Engines match a client's own ids by prefix."""
    own_rid = ctx.parsed.body.get("rid") if ctx.parsed.body else None
    if not isinstance(own_rid, str):
        return False
    return own_rid.startswith(rid) if ctx.keeps_own_ids else own_rid == rid
