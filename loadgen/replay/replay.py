"""Sends a workload to a server on the trace's own schedule, and records every request."""

import asyncio
import math
import random
import time
from dataclasses import dataclass, replace

import aiohttp
import msgspec

from loadgen.replay.client import StreamedReply, Target, connect, find_model, send
from loadgen.replay.prompts import Prompts
from loadgen.runs.clients import NO_RETRIES, Clients, Crowd, SessionClient
from loadgen.runs.folder import RecordedRun, RunWriter
from loadgen.runs.progress import Progress
from loadgen.runs.records import CUT_OFF, Record
from loadgen.runs.score import Ideal, IdealWorker
from loadgen.traces.trace import Session, Trace

_REFUSAL_STATUSES = (429, 503, 529)
_MIN_SLEEP_S = 1e-3


async def replay(
    workload: Trace,
    target: Target,
    writer: RunWriter,
    speed: float = 1,
    salt: int = 0,
    progress: Progress | None = None,
    clients: Clients = NO_RETRIES,
    until_s: float = math.inf,
) -> RecordedRun:
    """Replay a workload, and return its run. A request that has not ended by `until_s` fails.

    The writer is closed however the replay ends. After a cancellation, `writer.run` has every request that had ended.
    """
    complete = False
    try:
        target = replace(target, model=target.model or await find_model(target))
        async with connect(target) as http:
            player = _Player(
                workload=workload,
                target=target,
                writer=writer,
                http=http,
                speed=speed,
                salt=salt,
                clients=clients,
                until_s=until_s,
            )
            if progress:
                progress.watch(player.status)
            await player.play()
            complete = True
    finally:
        writer.close(complete)
    return writer.run


@dataclass(kw_only=True)
class _Player:
    """Plays a workload's clients over HTTP. Its times are the trace's seconds: wall-clock seconds times `speed`."""

    workload: Trace
    target: Target
    writer: RunWriter
    http: aiohttp.ClientSession
    speed: float
    salt: int
    clients: Clients
    until_s: float

    def __post_init__(self) -> None:
        self._url = self.target.root / ("v1/chat/completions" if self.target.chat else "v1/completions")
        self._prompts = Prompts(self.workload.block_size, self.salt)
        self._ideal_worker = IdealWorker(self.writer.run.setup.profile, self.workload.block_size)
        self._retry_rng = random.Random(self.salt)
        self._refused_sessions: set[str] = set()
        self._total_requests = self.workload.requests
        self._open_requests = 0
        self._failed_requests = 0
        self._refused_requests = 0
        self._short_replies = 0
        self._started_at = time.perf_counter()

    async def play(self) -> None:
        """Send every session, and wait for all to end."""
        try:
            async with asyncio.TaskGroup() as tasks:
                if crowd := self.clients.crowd:
                    for _ in range(crowd.agents):
                        tasks.create_task(self._play_agent(crowd))
                else:
                    for session in self.workload.sessions:
                        await self._sleep_until(session.start_s)
                        tasks.create_task(self._play_session(session))
        except* OSError as errors:  # from the disk. A network error only fails its request
            raise errors.exceptions[0] from None
        finally:
            self._add_notes()

    def status(self) -> str:
        """Return the run's line for the progress display."""
        run = self.writer.run
        total = "" if self.clients.crowd else f" of {self._total_requests:,}"
        counts = [f"{len(run.records):,}{total} requests ended", f"{self._failed_requests:,} failed"]
        if self._refused_requests:
            counts.append(f"{self._refused_requests:,} sessions refused")
        counts.append(f"{self._open_requests:,} open")
        return f"{run.setup.name}: {', '.join(counts)}"

    def _now_s(self) -> float:
        return (time.perf_counter() - self._started_at) * self.speed

    async def _sleep_until(self, due_s: float) -> None:
        while (left_s := due_s - self._now_s()) > 0:  # timers round to a millisecond, and may fire early
            await asyncio.sleep(max(left_s / self.speed, _MIN_SLEEP_S))

    async def _play_agent(self, crowd: Crowd) -> None:
        """Play one conversation after another, until the crowd's span is over."""
        while sessions := crowd.next_conversation(self._now_s()):
            await asyncio.gather(*map(self._play_session, sessions))

    async def _play_session(self, session: Session) -> None:
        client = SessionClient(session, self._refused_sessions, self.writer.add)
        while not client.done:
            await self._sleep_until(min(client.due_s, self.until_s))
            if not client.begin_turn(self._now_s()):
                return
            if client.due_s >= self.until_s:
                client.give_up(self._now_s(), refused=False)
                return

            self._open_requests += 1
            record = await self._play_turn(session, client.index, client.due_s)
            self._open_requests -= 1
            if record.refused:
                self._refused_requests += 1
            elif record.error is not None:
                self._failed_requests += 1
            client.end_turn(record)

    async def _play_turn(self, session: Session, index: int, due_s: float) -> Record:
        """Send one turn, and return its record."""
        turn = session.turns[index]
        max_tokens = max(1, turn.output_tokens)
        blocks = self.workload.block_hashes(session, turn, self.workload.block_size, partial=True)
        ideal = self._ideal_worker.serve(blocks, turn.input_tokens, max_tokens)
        body = self._body(blocks, turn.input_tokens, max_tokens, session.previous_reply_tokens(index))

        sent_s = self._now_s()
        reply, retries = await self._send_with_retries(body, session)

        output_tokens = _output_tokens(reply, max_tokens)
        if reply.error is None and output_tokens < max_tokens:
            self._short_replies += 1
            ideal = _shortened(ideal, output_tokens, max_tokens)
        error = reply.error
        if error and self.target.api_key:
            error = error.replace(self.target.api_key, "…")  # some servers echo the key
        details = reply.usage.prompt_tokens_details
        return Record(
            session=session.id,
            turn=index,
            due_s=due_s,
            sent_s=sent_s,
            first_token_s=reply.first_token_s,
            end_s=self._now_s(),
            longest_stall_s=reply.longest_stall_s,
            input_tokens=reply.usage.prompt_tokens or turn.input_tokens,
            output_tokens=output_tokens,
            cached_tokens=details.cached_tokens if details else None,
            ideal_cached_tokens=ideal.cached_tokens,
            ideal_prefill_s=ideal.prefill_s,
            ideal_latency_s=ideal.latency_s,
            worker=reply.headers.get("worker"),
            prefill_worker=reply.headers.get("prefill-worker"),
            reason=reply.headers.get("reason"),
            error=error,
            retries=retries,
            refused=reply.status in _REFUSAL_STATUSES,
        )

    def _body(self, blocks: list[int], input_tokens: int, max_tokens: int, previous_reply_tokens: int) -> bytes:
        """Return the JSON of a streamed request whose reply must have exactly `max_tokens` tokens."""
        if self.target.chat:
            prompt = {"messages": msgspec.Raw(self._prompts.messages(blocks, input_tokens, previous_reply_tokens))}
        else:
            prompt = {"prompt": msgspec.Raw(self._prompts.token_ids(blocks, input_tokens))}
        return msgspec.json.encode(
            {
                "model": self.target.model,
                **prompt,
                "max_tokens": max_tokens,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
        )

    async def _send_with_retries(self, body: bytes, session: Session) -> tuple[StreamedReply, int]:
        """Send a request, and retry it after refusals. Return the last reply and the number of retries."""
        session_name = session.id if session.named else None
        timeout_s = None if self.until_s == math.inf else (self.until_s - self._now_s()) / self.speed
        reply = StreamedReply()
        retries = 0
        try:
            async with asyncio.timeout(timeout_s):
                while True:
                    await send(self.http, self._url, body, session_name, self._now_s, reply)
                    wait_s = self._retry_in_s(reply, retries)
                    if wait_s is None:
                        break
                    await self._sleep_until(self._now_s() + wait_s)
                    reply = StreamedReply()
                    retries += 1
        except TimeoutError:
            reply.error = reply.error or CUT_OFF
        return reply, retries

    def _retry_in_s(self, reply: StreamedReply, retries: int) -> float | None:
        """Return how long to wait before sending the request again, or None if this reply is the last."""
        if reply.status not in _REFUSAL_STATUSES:
            return None
        retry_after_s = None if reply.retry_after_s is None else reply.retry_after_s * self.speed
        return self.clients.retry_in_s(retries, retry_after_s, self._now_s(), self._retry_rng)

    def _add_notes(self) -> None:
        notes = self.writer.run.setup.notes
        if self._open_requests:
            notes.append(f"{self._open_requests:,} requests were still open, and are not counted.")
        if self._short_replies:
            notes.append(
                f"{self._short_replies:,} replies were shorter than the trace's: does the server support ignore_eos?"
            )


def _output_tokens(reply: StreamedReply, max_tokens: int) -> int:
    """Return a reply's length, from the best evidence that the server gave."""
    if reply.usage.completion_tokens is not None:
        return reply.usage.completion_tokens
    return max_tokens if reply.finish_reason == "length" else reply.token_chunks


def _shortened(ideal: Ideal, output_tokens: int, max_tokens: int) -> Ideal:
    """Return the ideal times of a reply that ended early."""
    full_decode_s = ideal.latency_s - ideal.prefill_s
    decode_s = full_decode_s * max(0, output_tokens - 1) / max(1, max_tokens - 1)
    return ideal._replace(latency_s=ideal.prefill_s + decode_s)
