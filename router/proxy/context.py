"""The state of one request, which each step of the proxy reads and adds to."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from aiohttp import web
from multidict import CIMultiDict

from router.backends import AuditedLeg, Backend, FailedLeg, OpenLeg
from router.engines import Fields, Handoff, TokenIds, WriteTimeEstimator
from router.protocols import Dialect, ReplyReader
from router.proxy.accounting import RequestTimeline
from router.proxy.auth import isolation
from router.proxy.auth.callers import Caller
from router.proxy.errors import LegFailed
from router.proxy.limits import Permit
from router.proxy.parsing.parser import ParsedRequest
from router.proxy.reply import ClientReply
from router.request import Usage
from router.scheduling import Job
from router.telemetry import Outcome, RequestRecord, RequestTrace

MAX_RESPONSE_ID_LENGTH = 1000


@dataclass(slots=True, eq=False)
class HandoffState:
    """How far a request's handoff has come."""

    protocol: Handoff
    prefill_worker: Backend
    decode_worker: Backend
    write_time: WriteTimeEstimator | None  # set if the KV goes through a store
    outcome: str | None = None  # its label in the metrics, once it has completed or failed
    prefill_usage: Usage = field(default_factory=Usage)
    decode_fields: Fields = field(default_factory=dict)  # for the decode leg's body, for as long as KV is pinned for it
    has_decode_leg: bool = False  # whether the decode leg has been sent
    load_failed: bool = False  # whether the decode worker answered as it does when it cannot load the KV
    audit: AuditedLeg | None = None  # from the decode leg on


@dataclass(frozen=True, slots=True)
class SliceSource:
    """The token ids from which a request's slices are cut."""

    ids: TokenIds
    permit: Permit  # counts their bytes against the limits, apart from the body's


@dataclass(slots=True, eq=False)
class RequestContext:
    """All that the proxy knows of one open request."""

    # Set when it arrives.
    http: web.BaseRequest
    dialect: Dialect
    began: float
    reply: ClientReply
    permit: Permit
    record: RequestRecord
    timeline: RequestTimeline
    trace: RequestTrace
    interruption: asyncio.Timeout  # never expires by itself; `interrupt` makes it

    # Kept by the watchdog.
    wrote_at: float  # when the client was last sent anything
    client_lagged: bool = False  # whether the reply has had to wait for the client

    # Set on its way to the scheduler.
    caller: Caller = field(init=False)
    worker_headers: CIMultiDict[str] = field(init=False)  # that every leg has
    parsed: ParsedRequest = field(init=False)
    charged_tokens: int = 0  # to its key's quota, so far
    job: Job | None = None

    # Set while its legs are sent.
    heartbeat: bytes | None = None  # set for as long as the client waits on a stream
    next_leg_id: str | None = None  # chosen early for the next leg to a home, so that a heartbeat can show it
    slice_source: SliceSource | None = None
    handoff: HandoffState | None = None
    leg: OpenLeg | None = None  # the latest
    reader: ReplyReader | None = None  # of the latest leg to a home
    lag_before_leg_s: float = 0.0  # the event loop's total lag when the latest leg left
    reconnect: bool = False  # whether the next leg must not use a pooled connection

    # Set when something goes wrong.
    failure: LegFailed | None = None  # the latest
    unjudged_failures: list[FailedLeg] = field(default_factory=list)  # until a retry shows whose fault they were
    abort_requested: bool = False  # through the router, before any engine had the request itself

    def interrupt(self) -> None:
        """End the request, whatever it waits for."""
        with suppress(RuntimeError):  # it is ending already
            self.interruption.reschedule(0)

    def drop_slice_source(self) -> None:
        """Free the request's token ids, if it has any."""
        if self.slice_source:
            self.slice_source.permit.release()
            self.slice_source = None

    @property
    def keeps_own_ids(self) -> bool:
        """Whether engines know the request by the ids that its client gave it."""
        return self.caller.key is None or self.caller.is_trainer

    @property
    def started(self) -> bool:
        """Whether the client has had part of a reply."""
        return self.reader is not None and self.reader.started

    @property
    def complete(self) -> bool:
        """Whether a stream has had its proper end, whatever happens to either connection after that."""
        return self.reader is not None and self.reader.ended and not self.reader.error

    @property
    def stored_name(self) -> str | None:
        """The name under which to remember the response's worker, if the worker may store the response."""
        if not (self.parsed.stores and self.reader):
            return None
        response_id = self.reader.response_id
        if not response_id or len(response_id) > MAX_RESPONSE_ID_LENGTH or not response_id.isprintable():
            return None
        return isolation.stored_name(self.caller.key, response_id)

    @property
    def background_id(self) -> str | None:
        """The id of the response that a worker is still generating for a key, though this request is answered."""
        if not (self.job and self.caller.key and self.parsed.background and self.leg and self.reader):
            return None
        if self.reader.started:
            return self.reader.response_id if self.reader.is_running else None
        return self.record.engine_request_id if self.record.outcome is Outcome.CLIENT_LEFT else None
