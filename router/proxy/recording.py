"""What the client's headers and the access log say of a request."""

from router.core.job import Job
from router.core.request import Usage
from router.proxy.intake import Call
from router.proxy.reply import Reply
from router.telemetry.record import Record


def note_plan(job: Job, record: Record, reply: Reply) -> None:
    """As each leg leaves, so that a plan which was never tried is never shown."""
    assert job.plan
    home, aggregator, reason = job.plan
    record.worker, record.reason, record.prefill_worker = home.id, reason, aggregator.id if aggregator else None
    shown = reply.headers
    shown["x-router-worker"], shown["x-router-reason"] = home.id.partition("#")[0], reason.value
    if aggregator:
        shown["x-router-prefill-worker"] = aggregator.id.partition("#")[0]
    else:
        shown.pop("x-router-prefill-worker", None)


def note_end(job: Job, call: Call, usage: Usage, record: Record) -> None:
    request = job.request
    record.model = request.model
    if record.dialect == "embeddings":
        record.prompt_tokens = usage.prompt_tokens
    if not request.generates:
        return
    record.session, record.estimated_tokens = job.session.key, request.tokens
    record.prompt_tokens, record.output_tokens = usage.prompt_tokens, usage.output_tokens
    record.identified_by = "none" if job.first_turn and not request.session_name else call.named_by
    # After a handoff, engines count transferred tokens, or the aggregator's hits, as cached.
    if record.worker and not record.prefill_worker and not request.pinned_to:
        record.predicted_cached_tokens, record.cached_tokens = job.predicted_cached, usage.cached_tokens
