"""Remembers each conversation's last turn, and records why a later turn computed far more than it added."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from router.backends import Backend, BackendRegistry
from router.protocols.outline import Outline, is_dialogue, size_of
from router.proxy.context import RequestContext
from router.proxy.misses import changes
from router.proxy.misses.turn import ServedTurn
from router.proxy.misses.workers import LOST_SHARE, WorkerEvidence
from router.scheduling import Fleet, Job, Session
from router.telemetry import MissCause

MIN_LOST_TOKENS = 2048  # a smaller loss may be no more than an engine's last block, or the error of an estimate
LANDMARKS = 2  # the last messages by which a conversation is found. Some clients rewrite the very last
SEARCHED_MESSAGES = 64  # at the end of a prompt, among which the turn before must have ended
MIN_LANDMARK_BYTES = 100  # unless a session has a name, since many conversations have a message such as "go on"

_Landmark = tuple[str, str, str | None, int]  # an API key's name, a model, a session's name, and a message


class Miss(NamedTuple):
    cause: MissCause
    lost_tokens: int  # that were computed though the turn before had them too
    message: int | None = None  # the first that the client changed


class MissTracker:
    """Keeps a `ServedTurn` for each of the scheduler's sessions, and only for as long as the scheduler keeps those.

    To the scheduler, a prompt that has changed near its start begins a new session. Its turn before is then found by
    that turn's last messages, its *landmarks*. Sub-agents and side calls have other messages, and so are not confused
    with the main conversation of their session id.
    """

    def __init__(self, fleet: Fleet, registry: BackendRegistry) -> None:
        self._fleet = fleet
        self._registry = registry
        self.last_turns: WeakKeyDictionary[Session, ServedTurn] = WeakKeyDictionary()
        self.by_landmark: WeakValueDictionary[_Landmark, ServedTurn] = WeakValueDictionary()

    def on_served(self, ctx: RequestContext, job: Job, home: Backend, now: float) -> None:
        """Remember a turn whose reply is complete, and add any miss to its record. The record has its usage."""
        record = ctx.record
        request = job.request
        tokens = record.prompt_tokens or 0
        if tokens < MIN_LOST_TOKENS or not request.blocks or request.pinned_to:
            return
        reported = _reported_cached_tokens(ctx, job)
        turn = ServedTurn(
            key=request.key,
            number=job.turn.number,
            ended_at=now,
            blocks=request.blocks,
            length=request.length,
            outline=ctx.parsed.prompt.outline,
            template_options=ctx.parsed.template_options,
            tokens=tokens,
            cached_tokens=min(tokens, job.predicted_cached if reported is None else reported),
            home=home.worker.id,
            home_computed_tokens=home.metrics.computed_tokens,
            home_index_corrections=home.worker.cache.corrections,
        )
        miss = self._find_miss(job, turn)
        if miss and (reported is not None or _shows_without_report(miss, job)):
            record.miss_cause = miss.cause
            record.changed_message = miss.message
            record.lost_tokens = miss.lost_tokens
            record.lost_gpu_s = round(job.statistics.cost.prefill_s(miss.lost_tokens, turn.cached_tokens), 3)

        self.last_turns[job.session] = turn
        for landmark in islice(_landmarks(job, turn.outline), LANDMARKS):
            self.by_landmark[landmark] = turn

    def _find_miss(self, job: Job, turn: ServedTurn) -> Miss | None:
        in_session = self.last_turns.get(job.session)
        if in_session and in_session.key != turn.key:  # keys of one cache group can share a session with no name
            in_session = None
        if turn.computed_tokens < MIN_LOST_TOKENS:  # the usual case
            turn.had_unexplained_miss = in_session is not None and in_session.had_unexplained_miss
            return None

        earlier = self._turn_before(job, turn, in_session)
        if earlier is None or changes.is_compaction(earlier, turn):
            return None
        turn.had_unexplained_miss = earlier.had_unexplained_miss
        miss = self._explain(job, earlier, turn)
        added_tokens = turn.computed_tokens - miss.lost_tokens
        if miss.lost_tokens < max(MIN_LOST_TOKENS, added_tokens):
            return None
        if turn.number > 1 and not (in_session and in_session.number == turn.number - 1):
            return Miss(MissCause.UNKNOWN, miss.lost_tokens)  # a turn in between was cut off, or went by a replica
        if miss.cause is MissCause.TEMPLATE:
            return Miss(_blame_for_rendering(earlier, turn), miss.lost_tokens)
        return miss

    def _turn_before(self, job: Job, turn: ServedTurn, in_session: ServedTurn | None) -> ServedTurn | None:
        """Return the turn that a prompt continues: its session's last, or one that a landmark leads to."""
        if in_session and changes.extends(in_session, turn):
            return in_session
        found = map(self.by_landmark.get, islice(_landmarks(job, turn.outline), SEARCHED_MESSAGES))
        by_landmark = next(filter(None, found), None)
        if not by_landmark or not changes.continues(by_landmark.outline, turn.outline):
            return in_session
        if not in_session:
            return by_landmark
        return max(
            (in_session, by_landmark),
            key=lambda earlier: (changes.common_parts(earlier.outline, turn.outline), earlier.ended_at),
        )

    def _explain(self, job: Job, earlier: ServedTurn, turn: ServedTurn) -> Miss:
        """Return the tokens that were lost, with the cause of most of them: the client's change, or the fleet."""
        prefix_tokens = changes.unchanged_tokens(earlier, turn)
        change = changes.find_change(earlier, turn)
        repeated_tokens = min(turn.tokens, prefix_tokens + (change.later_tokens if change else 0))
        lost_tokens = repeated_tokens - turn.cached_tokens

        lost_in_prefix = prefix_tokens - turn.cached_tokens
        if not changes.extends(earlier, turn) and turn.cached_tokens >= LOST_SHARE * prefix_tokens:
            lost_tokens -= max(0, lost_in_prefix)  # the prefix is only an estimate, so this shortfall proves nothing
            lost_in_prefix = 0
        if change and change.later_tokens > lost_in_prefix:
            return Miss(change.cause, lost_tokens, change.message)
        if lost_in_prefix <= 0:
            return Miss(MissCause.UNKNOWN, 0)
        return Miss(WorkerEvidence(self._fleet, self._registry, job, earlier, turn).cause(prefix_tokens), lost_tokens)


def _landmarks(job: Job, outline: Outline) -> Iterator[_Landmark]:
    """Yield the messages of a prompt by which its conversation can be told from others, from the last one back."""
    request = job.request
    for part in reversed(outline):
        if is_dialogue(part) and (request.session_name or size_of(part) >= MIN_LANDMARK_BYTES):
            yield request.key, request.model, request.session_name, part


def _blame_for_rendering(earlier: ServedTurn, turn: ServedTurn) -> MissCause:
    """Return the cause of a miss on a worker that had room for the prompt, and note the miss in the turn.

    One such miss may be a reset of the cache that the router did not see. A template does it again.
    """
    if turn.template_options != earlier.template_options:
        return MissCause.OPTIONS_CHANGED
    turn.had_unexplained_miss = True
    return MissCause.TEMPLATE if earlier.had_unexplained_miss else MissCause.UNKNOWN


def _reported_cached_tokens(ctx: RequestContext, job: Job) -> int | None:
    """Return the tokens that were cached before the turn's own prefill began, if the worker that did it says."""
    if not (ctx.record.prefill_worker and ctx.handoff):
        return ctx.record.cached_tokens
    return None if ctx.handoff.prefill_usage.cached_tokens is None else job.found_cached


def _shows_without_report(miss: Miss, job: Job) -> bool:
    """Return whether a miss is sure enough to record, though the router has only predicted the cached tokens."""
    is_handoff = job.plan is not None and job.plan.prefill_worker is not None  # the prediction is for the home
    return not is_handoff and miss.cause not in (MissCause.TEMPLATE, MissCause.UNKNOWN)
