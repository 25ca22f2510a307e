"""One request's life, top to bottom: admit, read, plan, prefill elsewhere if so planned, relay, and one exit."""

import asyncio
import logging
import time
from contextlib import AbstractAsyncContextManager, suppress

from aiohttp import ClientResponse, web
from xxhash import xxh3_64_intdigest

from router.core.job import Job
from router.core.request import Request, Usage
from router.dialects.base import Dialect
from router.dialects.body import Edits
from router.dialects.errors import CONTEXT_EXCEEDED, ApiError, engine_error
from router.dialects.json_text import as_dict, try_loads
from router.dialects.prompt import Prompt
from router.dialects.stream import ReplyReader
from router.engines.client import TransportError
from router.engines.handoffs.base import Fields, Handoff, HandoffError
from router.engines.probe import Engine
from router.proxy import headers, relay
from router.proxy.gate import Ticket
from router.proxy.intake import Call
from router.proxy.leg import Leg, LegFailed
from router.proxy.member import Member, State
from router.proxy.reply import ClientLeft, Reply
from router.proxy.services import Services
from router.telemetry.record import Outcome, Record

log = logging.getLogger(__name__)


class Exchange:
    _call: Call
    _job: Job

    def __init__(self, services: Services, http: web.BaseRequest, dialect: Dialect, stored_id: str | None) -> None:
        """`stored_id` is set for a request that reads or cancels a stored response."""
        self.services = services
        self.record = Record(time.time(), headers.request_id(http.headers), dialect.name, Outcome.CLIENT_LEFT)
        self.reply = Reply(http, dialect, self.record.request_id)
        self.reader = ReplyReader(dialect)
        self.leg: Leg | None = None
        self.heartbeat: bytes | None = None
        self.wrote_at = self._began = services.clock.now()
        self._http = http
        self._dialect = dialect
        self._stored_id = stored_id
        self._headers = headers.to_worker(http.headers, self.record.request_id, services.worker_auth)
        self._ticket: Ticket | None = None
        self._handoff_outcome: str | None = None
        self._alarm = asyncio.timeout(None)

    async def run(self) -> web.StreamResponse:
        try:
            try:
                async with self._alarm:
                    await self._admit()
                    await self._serve()
            except ApiError as error:
                await self._fail(error)
            except TimeoutError:
                await self._fail(ApiError(503, "shutting_down", "The router shut down before the reply was complete."))
        except (ClientLeft, ConnectionError):
            pass  # aiohttp usually cancels this task first
        except Exception:
            log.exception("request %s failed inside the router", self.record.request_id)
            with suppress(ClientLeft):
                await self._fail(ApiError(500, "router_error", "The router failed; its log has the cause."))
        finally:
            self._exit()
        return web.Response(status=499) if self.reply.response is None else self.reply.response

    def cut_short(self) -> None:
        with suppress(RuntimeError):  # it is ending already
            self._alarm.reschedule(0)

    async def _admit(self) -> None:
        services, http, record = self.services, self._http, self.record
        key = services.gate.identify(http)
        record.key, record.priority = key.name if key else None, services.gate.priority(http, key)
        self._ticket = services.gate.enter(key)
        data = b"" if self._stored_id else await services.intake.receive(http, self._ticket)

        began = time.perf_counter()
        if self._stored_id:
            request = Request("", (), 0, 0, may_hand_off=False, streams=False, generates=False)
            call = Call(request, None, {}, {}, Prompt((), 0), previous_response=self._stored_id)
        else:
            call = await services.intake.parse(data, self._dialect, http)
        self._call, request = call, call.request
        if call.previous_response:
            request.pinned_to = (await services.responses.owner(call.previous_response, self._headers)).endpoint.id
        request.batch = record.priority == "batch"
        self._job = services.scheduler.arrive(request, services.clock.now())
        record.overhead_s = time.perf_counter() - began
        if request.streams:
            self.heartbeat = self._dialect.heartbeat(record.request_id, request.model)

    async def _serve(self) -> None:
        """Tries one home after another. Nothing is tried again once the client has a token."""
        services, job = self.services, self._job
        attempts_left, failure = services.failures.max_attempts, None
        while True:
            plan = await services.dispatcher.plan_for(job)
            if failure and plan.home.id in job.failed_on:
                raise failure.error  # there is nowhere else
            home = services.pool.member_of(plan.home)
            if self.record.queue_s is None:
                self.record.queue_s = job.leg_started_at - job.arrived_at
            for listener in services.on_planned:
                listener(job)
            try:
                if not (plan.aggregator and await self._hand_off(services.pool.member_of(plan.aggregator), home)):
                    await self._decode(home, {})
                return
            except LegFailed as failed:
                failure = failed
                self._blame(home, failure)
                # A worker that was never reached has taken no harm from the request.
                attempts_left -= failure.cause != "connect"
                if self.reader.started or not attempts_left:
                    raise failure.error from None
                services.metrics.retries(failure.cause).inc()
                self.record.retries += 1
            services.scheduler.retry(job, services.clock.now())
            services.dispatcher.poll()

    async def _hand_off(self, aggregator: Member, home: Member) -> bool:
        """Whether the reply came by handoff. If not, the home is to prefill the plain request."""
        services = self.services
        self._handoff_outcome = "abandoned"
        handoff = services.handoff(services.client, aggregator.endpoint)
        fields = await self._prefill(handoff, aggregator, home)
        if fields is not None and await self._decode_handed_off(handoff, fields, aggregator, home):
            return True
        services.scheduler.fall_back(self._job, services.clock.now())
        services.dispatcher.poll()
        return False

    async def _prefill(self, handoff: Handoff, aggregator: Member, home: Member) -> Fields | None:
        """The aggregator's leg. Returns what to add to the decode leg, or None if it failed."""
        services, job, clock = self.services, self._job, self.services.clock
        assert self._call.body
        allowed_s = 3 * job.predicted_prefill_s + services.failures.handoff_grace_s
        self._show_plan()
        try:
            async with asyncio.timeout(clock.real(allowed_s, at_least=2)):
                edits = {**self._dialect.one_token(self._call.body), **await handoff.prefill_fields()}
                async with self._open(aggregator, edits) as response:
                    data = await response.read()
            if response.status != 200:
                raise LegFailed("status", engine_error(response.status, data))
            services.pool.succeeded(aggregator)
            document = as_dict(try_loads(data))
            fields = handoff.decode_fields(document)
        except TimeoutError:
            self._handoff_outcome = "prefill_late"
        except LegFailed as failure:
            # A prompt that the aggregator refuses is no fault of the handoff; the home will say what is wrong with it.
            self._handoff_outcome = "abandoned" if failure.error.code == CONTEXT_EXCEEDED else "prefill_failed"
            self._blame(aggregator, failure)
        except HandoffError as error:
            log.warning("no handoff from %s: %s", aggregator.endpoint.id, error)
            self._handoff_outcome = "prefill_failed"
            services.transfers.failed(aggregator.endpoint.id, home)
        else:
            services.metrics.handoff_time("prefill").observe(clock.now() - job.leg_started_at)
            services.scheduler.prefilled(job, clock.now(), self._dialect.usage(document))
            services.dispatcher.poll()
            return fields
        return None

    async def _decode_handed_off(self, handoff: Handoff, fields: Fields, aggregator: Member, home: Member) -> bool:
        """The params are good for one try: after any refusal they are spent."""
        try:
            await self._decode(home, fields, aggregator)
        except LegFailed as failure:
            if not self.reader.started:
                self._handoff_outcome = "decode_failed"
            if self.reader.started or failure.cause != "status":
                raise
            if failure.error.status not in (400, 429, 503):
                self.services.transfers.failed(aggregator.endpoint.id, home)
            return False
        finally:
            if fields and not self.reader.started and not (self.leg and self.leg.answered):
                self.services.spawn(self._release(handoff, fields, home))
        return True

    async def _release(self, handoff: Handoff, fields: Fields, home: Member) -> None:
        """The home may never have seen the decode leg, and so may never tell the aggregator to unpin its blocks."""
        others = [m for m in self.services.pool.members.values() if m.worker.up and not m.worker.aggregator]
        for via in sorted(others, key=lambda member: member is not home)[:2]:
            with suppress(*TransportError):
                async with asyncio.timeout(self.services.failures.probe_timeout_s):
                    return await handoff.release(via.endpoint, fields)
        return None

    async def _decode(self, home: Member, fields: Fields, aggregator: Member | None = None) -> None:
        """The home's leg, relayed to the client."""
        services, call, job = self.services, self._call, self._job
        self.reader = ReplyReader(self._dialect, drop_usage=bool(call.usage_edits))
        self._show_plan()
        if prefill := home.worker.prefills.get(job):
            services.metrics.stall().inc(prefill.seconds * home.worker.decoding)
        edits = {**call.usage_edits, **fields}
        if home.tags_sessions and call.request.generates:
            edits["session_id"] = job.session.id

        def started(streamed: bool) -> None:
            now = services.clock.now()
            if streamed:
                self.record.ttft_s = now - self._began
                services.scheduler.first_token(job, now)
                services.dispatcher.poll()
            if aggregator:
                self._handed_off(aggregator, home, now - job.leg_started_at if streamed else None)
            if call.stores and self.reader.response_id:
                services.responses.stored(self.reader.response_id, home.endpoint.id)
            call.body = None
            if self._ticket:
                self._ticket.free_bytes()

        async with self._open(home, edits) as response:
            assert self.leg
            self.leg.answered = response.status != 200
            if response.status >= 400:
                await relay.refusal(response, self.reply, retry_any=aggregator is not None)
            else:
                await relay.answer(
                    response, self.leg, self.reader, self.reply, started, retry_any=aggregator is not None
                )
        services.pool.succeeded(home)
        self.record.outcome = Outcome.of_status(response.status)

    def _open(self, member: Member, edits: Edits) -> AbstractAsyncContextManager[ClientResponse]:
        body, url = self._call.body, self._http.rel_url
        if body and member.engine is Engine.SGLANG:
            edits = {**self._dialect.for_sglang(body), **edits}
        data = body.edited({**self._call.edits, **edits}) if body else None
        self.leg = Leg(member, self.services.clock.now())
        return self.leg.open(self.services.client, self._http.method, url.raw_path_qs, self._headers, data)

    def _show_plan(self) -> None:
        plan, shown = self._job.plan, self.reply.headers
        assert plan
        shown["x-router-worker"], shown["x-router-reason"] = plan.home.id.partition("#")[0], plan.reason.value
        shown.pop("x-router-prefill-worker", None)
        if plan.aggregator:
            shown["x-router-prefill-worker"] = plan.aggregator.id.partition("#")[0]

    def _handed_off(self, aggregator: Member, home: Member, waited_s: float | None) -> None:
        services, tokens = self.services, self._job.request.tokens - self._job.predicted_cached
        self._handoff_outcome = "completed"
        services.metrics.handoff_tokens().inc(tokens)
        services.transfers.expect(aggregator, home, tokens)
        if waited_s is not None:
            services.metrics.handoff_time("decode").observe(waited_s)

    def _blame(self, member: Member, failure: LegFailed) -> None:
        pool, body = self.services.pool, self._call.body
        if failure.cause == "connect":
            pool.set_state(member, State.DOWN, "it takes no connection")
        elif failure.error.status >= 500:
            pool.failed(member, xxh3_64_intdigest(body.data) if body else hash(self.record.request_id))

    async def _fail(self, error: ApiError) -> None:
        self.record.outcome = Outcome.CUT if self.reader.started else Outcome.of_status(error.status)
        self.record.error = error.code
        response_id = self.reader.started and self.reader.response_id
        streams, self.heartbeat = self.heartbeat is not None, None
        await self.reply.fail(error, streams, response_id or f"resp_{self.record.request_id}")

    def _exit(self) -> None:
        """Every request passes here once, however it ended."""
        services, record, reader, now = self.services, self.record, self.reader, self.services.clock.now()
        self.heartbeat = self.leg = None
        if self._ticket:
            services.gate.leave(self._ticket)
        if reader.ended and not reader.error:
            record.outcome = Outcome.OK  # some clients hang up at the last event
        record.status = None if self.reply.response is None else self.reply.response.status
        record.latency_s = now - self._began
        job = getattr(self, "_job", None)
        if job:
            usage = reader.usage if record.outcome is Outcome.OK else None
            self._describe(job, reader.usage)
            services.scheduler.finish(job, now, usage)
            services.dispatcher.poll()
            if usage and usage.prompt_tokens:
                services.intake.learn(self._call, usage.prompt_tokens)
        if self._handoff_outcome:
            services.metrics.handoffs(self._handoff_outcome).inc()
        services.metrics.observe(record)
        for listener in services.on_ended:
            listener(record, job)

    def _describe(self, job: Job, usage: Usage) -> None:
        record, request, plan = self.record, job.request, job.plan
        record.model = request.model
        if request.generates:
            record.session, record.estimated_tokens = job.session.key, request.tokens
            record.prompt_tokens, record.output_tokens = usage.prompt_tokens, usage.output_tokens
            record.identified_by = "none" if job.first_turn and not request.session_name else self._call.named_by
        if plan:
            record.reason, record.worker = plan.reason, plan.home.id
            record.prefill_worker = plan.aggregator.id if plan.aggregator else None
            # After a handoff, engines count transferred tokens, or the aggregator's hits, as cached.
            if request.generates and not plan.aggregator and not request.pinned_to:
                record.predicted_cached_tokens, record.cached_tokens = job.predicted_cached, usage.cached_tokens
