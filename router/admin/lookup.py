"""Finds recent requests, open or ended, by whatever a user can quote: a request id, a session id or a key's name.

The cause of a cache miss finds the requests that had it.
"""

import heapq
import math
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import msgspec

from router.admin.causes import describe_ended, describe_miss, describe_open
from router.admin.misses import EXPLANATIONS
from router.protocols import session_digest
from router.proxy import RequestContext
from router.telemetry import EndedRequest, Outcome, RequestHistory, RequestRecord

DEFAULT_LIMIT = 20
MAX_LIMIT = 1000
OPEN_SHARE = 0.25  # of the places, which open requests get. They also get those that ended ones leave free

Matches = Callable[[RequestRecord], bool]


class FoundRequest(msgspec.Struct):
    """One request, as `router requests --json` gives it."""

    state: str  # `open`, or else its outcome
    summary: str
    elapsed_s: float
    reused_tokens: int | None  # that the worker which prefilled it found cached
    record: dict[str, Any]  # its line in the access log, or what is known of that so far
    miss: str | None = None  # why it missed its cache, if it did
    advice: str | None = None  # on that miss


class FoundRequests(msgspec.Struct):
    """The open requests that match, oldest first, and then those that have ended, newest first."""

    requests: list[FoundRequest]
    searched: int  # how many ended requests the history holds


def find_requests(
    query: str,
    problems_only: bool,
    limit: int,
    open_requests: Iterable[RequestContext],
    history: RequestHistory,
    now: float,
) -> FoundRequests:
    """Return at most `limit` requests. An empty query matches all."""
    matches = _matcher(query)
    still_open = [ctx for ctx in open_requests if _is_open_match(ctx, query, matches)]
    if problems_only:
        still_open = [ctx for ctx in still_open if _is_overdue(ctx, now)]

    kinds = history.interactive, history.batch, history.unsent
    of_each_kind = [_newest_matches(reversed(kind), matches, problems_only) for kind in kinds]
    newest_first = heapq.merge(*of_each_kind, key=lambda request: request.ended_at, reverse=True)
    kept_for_open = min(len(still_open), math.ceil(limit * OPEN_SHARE))
    ended = list(islice(newest_first, limit - kept_for_open))
    longest_open = heapq.nsmallest(limit - len(ended), still_open, key=lambda ctx: ctx.began)
    return FoundRequests(
        requests=[_found_open(ctx, now) for ctx in longest_open] + [_found_ended(request) for request in ended],
        searched=sum(map(len, kinds)),
    )


def _matcher(query: str) -> Matches:
    """Return a test for the records that a query names. A client's own session id also finds its sub-agents."""
    if not query:
        return lambda record: True
    digest = session_digest(query)

    def matches(record: RequestRecord) -> bool:
        if query in (record.request_id, record.engine_request_id, record.key, record.session, record.miss_cause):
            return True
        return digest in (record.client_session, record.client_parent)

    return matches


def _is_open_match(ctx: RequestContext, query: str, matches: Matches) -> bool:
    if ctx.record.latency_s is not None:
        return False  # it is in the history already, and only sending its last bytes
    return matches(ctx.record) or (ctx.job is not None and ctx.job.session.key == query)


def _newest_matches(requests: Iterable[EndedRequest], matches: Matches, problems_only: bool) -> Iterable[EndedRequest]:
    if problems_only:
        requests = (request for request in requests if _had_problem(request.record))
    return (request for request in requests if matches(request.record))


def _had_problem(record: RequestRecord) -> bool:
    return record.outcome is not Outcome.OK or record.on_time is False or record.miss_cause is not None


def _is_overdue(ctx: RequestContext, now: float) -> bool:
    """Return whether an open request has missed the target for its first token, and still has none."""
    return ctx.job is not None and ctx.job.reply is None and now > ctx.job.first_token_due_at


def _found_open(ctx: RequestContext, now: float) -> FoundRequest:
    record = msgspec.to_builtins(ctx.record)
    del record["outcome"]  # it has none yet
    job = ctx.job
    if job:  # the proxy fills these in only at the end
        record["model"] = job.request.model
        record["estimated_tokens"] = job.request.tokens
        if job.request.generates:
            record["session"] = job.session.key
    return FoundRequest("open", describe_open(job), now - ctx.began, None, record)


def _found_ended(request: EndedRequest) -> FoundRequest:
    record = request.record
    fields = msgspec.to_builtins(record)
    summary = describe_ended(record, request.reused_tokens)
    found = FoundRequest(record.outcome, summary, record.latency_s or 0, request.reused_tokens, fields)
    if record.miss_cause:
        found.miss = describe_miss(record)
        found.advice = EXPLANATIONS[record.miss_cause].advice
    return found
