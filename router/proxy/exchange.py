"""One request's life, top to bottom: admit, read, plan, prefill elsewhere if so planned, relay, and one exit."""

import asyncio
import time
from contextlib import suppress

from aiohttp import web

from router.core.job import Job, Plan
from router.dialects.base import Dialect
from router.dialects.errors import ApiError
from router.dialects.stream import ReplyReader
from router.proxy import headers, logs, recording, relay
from router.proxy.gate import Ticket
from router.proxy.intake import Call
from router.proxy.leg import LegFailed
from router.proxy.member import Member
from router.proxy.offload import Offload
from router.proxy.reply import ClientLeft, Reply
from router.proxy.services import Services
from router.proxy.upstream import Upstream
from router.telemetry.record import Outcome, Record

log = logs.guarded(__name__)


class Exchange:
    _call: Call
    _job: Job

    def __init__(self, services: Services, http: web.BaseRequest, dialect: Dialect, stored_id: str | None) -> None:
        """`stored_id` is set for a request that reads or cancels a stored response."""
        self.record = Record(time.time(), headers.request_id(http.headers), dialect.name, Outcome.CLIENT_LEFT)
        self.reply = Reply(http, dialect, self.record.request_id)
        self.upstream = Upstream(services, http, dialect, self.record.request_id)
        self.reader = ReplyReader(dialect)
        self.heartbeat: bytes | None = None
        """Set for as long as the client waits on a stream."""
        self.wrote_at = self._began = services.clock.now()
        self._services = services
        self._http = http
        self._dialect = dialect
        self._stored_id = stored_id
        self._ticket = Ticket(services.gate)
        self._offload: Offload | None = None
        self._shutdown = asyncio.timeout(None)

    async def run(self) -> web.StreamResponse:
        try:
            try:
                await self._answer()
            finally:
                self._settle()
            return await self.reply.finish(close=self._services.stopping)
        finally:
            self._ticket.leave()

    def cut_short(self) -> None:
        with suppress(RuntimeError):  # it is ending already
            self._shutdown.reschedule(0)

    async def _answer(self) -> None:
        try:
            async with self._shutdown:
                await self._admit()
                await self._serve()
        except ApiError as error:
            self._fail(error)
        except (ClientLeft, ConnectionError):
            pass  # aiohttp usually cancels this task first
        except Exception:
            if self._shutdown.expired():
                self._fail(ApiError(503, "shutting_down", "The router shut down before the reply was complete."))
            else:
                log.exception("request %s failed inside the router", self.record.request_id)
                self._fail(ApiError(500, "router_error", "The router failed; its log has the cause."))

    async def _admit(self) -> None:
        services, http, record = self._services, self._http, self.record
        key = services.gate.identify(http)
        priority = services.gate.priority(http, key)
        record.key, record.priority = key.name if key else None, priority
        self._ticket.enter(key, priority)
        data = b"" if self._stored_id else await services.intake.receive(http, self._ticket)

        began = time.perf_counter()
        if self._stored_id:
            call = Call.about(self._stored_id)
        else:
            call = await services.intake.parse(data, self._dialect, http)
        self._call, request = call, call.request
        if call.previous_response:
            owner = await services.responses.owner(call.previous_response, self.upstream.headers)
            request.pinned_to = owner.endpoint.id
        request.batch = priority == "batch"
        self._job = services.scheduler.arrive(request, services.clock.now())
        call.session_id = self._job.session.id
        record.overhead_s = time.perf_counter() - began
        if request.streams:
            self.heartbeat = self._dialect.heartbeat(record.request_id, request.model)

    async def _serve(self) -> None:
        """Tries one home after another. Nothing is tried again once the client has a token."""
        services, job = self._services, self._job
        attempts_left = services.failures.max_attempts
        plan = await services.dispatcher.plan_for(job)
        self.record.queue_s = job.leg_started_at - job.arrived_at
        while True:
            home = services.pool.member_of(plan.home)
            try:
                return await self._attempt(plan, home)
            except LegFailed as failed:
                failure = failed
            if self.reader.ended and not self.reader.error:
                return None  # only the end of the connection was missing
            await self.upstream.blame(home, failure, self._call)
            attempts_left -= failure.cause != "connect"  # a worker that was never reached has taken no harm
            if self.reader.started or not attempts_left:
                raise failure.error
            services.scheduler.retry(job, services.clock.now())
            services.dispatcher.poll()
            plan = await services.dispatcher.plan_for(job)
            if plan.home.id in job.failed_on:
                raise failure.error  # there is nowhere else
            services.metrics.retries(failure.cause).inc()
            self.record.retries += 1

    async def _attempt(self, plan: Plan, home: Member) -> None:
        """By handoff, if so planned. When that comes to nothing, the home prefills the plain request."""
        services, job = self._services, self._job
        for listener in services.on_planned:
            listener(job)
        if plan.aggregator:
            recording.note_plan(job, self.record, self.reply)
            self._offload = offload = Offload(services, self.upstream, job, plan.aggregator, home)
            if await offload.prefill(self._call, self._dialect):
                with offload.decode_leg():
                    return await self._decode(home, offload)
            services.scheduler.fall_back(job, services.clock.now())
            services.dispatcher.poll()
        return await self._decode(home, None)

    async def _decode(self, home: Member, offload: Offload | None) -> None:
        """The home's leg, relayed to the client."""
        services, call, job = self._services, self._call, self._job
        self.reader = reader = ReplyReader(self._dialect, drop_usage=bool(call.usage_edits))
        recording.note_plan(job, self.record, self.reply)
        if prefill := home.worker.prefills.get(job):
            services.metrics.stall().inc(prefill.seconds * home.worker.decoding)
        edits = {**call.usage_edits, **offload.fields} if offload else call.usage_edits

        def started(streamed: bool) -> None:
            now = services.clock.now()
            if offload:
                offload.completed(now if streamed else None)
            if streamed:
                self.record.ttft_s = now - self._began
                services.scheduler.first_token(job, now)
                services.dispatcher.poll()
            if call.stores and reader.response_id:
                services.responses.stored(reader.response_id, home.endpoint.id)
            call.body = None
            self._ticket.free_bytes()

        leg = self.upstream.new_leg(home, call)
        async with self.upstream.send(leg, call, edits) as response:
            if response.status >= 400:
                await relay.refusal(response, self.reply, retry_any=offload is not None)
            else:
                await relay.answer(response, leg, reader, self.reply, started, retry_any=offload is not None)
                services.pool.succeeded(home, leg.computes)
        self.record.outcome = Outcome.of_status(response.status)

    def _fail(self, error: ApiError) -> None:
        record, reader = self.record, self.reader
        if reader.ended and not reader.error:
            return
        record.outcome = Outcome.CUT if reader.started else Outcome.of_status(error.status)
        record.error = error.code
        response_id = (reader.started and reader.response_id) or f"resp_{record.request_id}"
        if (leg := self.upstream.leg) and leg.retry_after.isdecimal():
            self.reply.headers["Retry-After"] = leg.retry_after
        self.reply.fail(error, response_id)

    def _settle(self) -> None:
        """The one exit: every request passes here once, however it ended."""
        services, record, reader, now = self._services, self.record, self.reader, self._services.clock.now()
        self.heartbeat = self.upstream.leg = None
        if reader.ended and not reader.error:
            record.outcome = Outcome.OK  # some clients hang up at the last event
        record.status = None if self.reply.response is None else self.reply.response.status
        record.latency_s = now - self._began
        job: Job | None = getattr(self, "_job", None)
        if job:
            self._call.body = None  # an error's traceback can keep this object alive until the next collection
            recording.note_end(job, self._call, reader.usage, record)
            usage = reader.usage if record.outcome is Outcome.OK else None
            services.scheduler.finish(job, now, usage)
            services.dispatcher.poll()
            if usage and usage.prompt_tokens:
                services.intake.learn(self._call, usage.prompt_tokens)
        if self._offload:
            self._offload.count(record.outcome)
        services.metrics.observe(record)
        for listener in services.on_ended:
            listener(record, job)
