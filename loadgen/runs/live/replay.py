"""Sends a workload to a server on the trace's own schedule, and records every request."""

import asyncio
import time
from dataclasses import replace

import aiohttp
import msgspec

from loadgen.runs.live.client import Reply, Target, connect, find_model, send
from loadgen.runs.live.prompts import Prompts
from loadgen.runs.progress import Progress
from loadgen.runs.results.folder import Run, RunWriter
from loadgen.runs.results.records import Record
from loadgen.runs.results.score import IdealWorker
from loadgen.traces.trace import Session, Trace


async def replay(
    workload: Trace,
    target: Target,
    writer: RunWriter,
    speed: float = 1,
    salt: int = 0,
    progress: Progress | None = None,
) -> Run:
    """Closes `writer` however it ends. After a cancellation, `writer.run` holds every request that had ended."""
    try:
        target = replace(target, model=target.model or await find_model(target))
        async with connect(target) as http:
            player = _Player(workload, target, writer, http, speed, salt)
            if progress:
                progress.watch(player.status)
            await player.play()
    finally:
        writer.close(complete=len(writer.run.records) == workload.requests)
    return writer.run


class _Player:
    def __init__(
        self, workload: Trace, target: Target, writer: RunWriter, http: aiohttp.ClientSession, speed: float, salt: int
    ) -> None:
        self.workload, self.target, self.writer, self.http, self.speed = workload, target, writer, http, speed
        self.url = target.root / ("v1/chat/completions" if target.chat else "v1/completions")
        self.prompts = Prompts(workload.block_size, salt)
        self.ideal = IdealWorker(writer.run.setup.profile, workload.block_size)
        self.open = self.failed = self.short = 0
        self.total = workload.requests
        self.began = time.perf_counter()

    def now(self) -> float:
        return (time.perf_counter() - self.began) * self.speed

    async def until(self, due_s: float) -> None:
        while (left_s := due_s - self.now()) > 0:  # timers round to a millisecond, and may fire early
            await asyncio.sleep(max(left_s / self.speed, 1e-3))

    async def play(self) -> None:
        try:
            async with asyncio.TaskGroup() as sessions:
                for session in self.workload.sessions:
                    await self.until(session.start_s)
                    sessions.create_task(self.converse(session))
        except* OSError as failure:  # the disk: a network error is a request's failure
            raise failure.exceptions[0] from None
        finally:
            notes = self.writer.run.setup.notes
            if self.open:
                notes.append(f"{self.open:,} requests were still open, and are not counted.")
            if self.short:
                notes.append(f"{self.short:,} replies were shorter than the trace's: does the server take ignore_eos?")

    async def converse(self, session: Session) -> None:
        """A turn that fails does not end its session: the next one falls due as after any reply."""
        end_s = 0.0
        for index in range(len(session.turns)):
            due_s = session.due_s(index, end_s)
            await self.until(due_s)
            self.open += 1
            record = await self.request(session, index, due_s)
            self.open -= 1
            self.failed += record.error is not None
            self.writer.add(record)
            end_s = record.end_s

    async def request(self, session: Session, index: int, due_s: float) -> Record:
        turn = session.turns[index]
        asked = max(1, turn.output_tokens)
        blocks = self.workload.block_hashes(session, turn, self.workload.block_size, partial=True)
        ideal = self.ideal.serve(blocks, turn.input_tokens, asked)
        body = self.body(blocks, turn.input_tokens, asked, session.previous_reply_tokens(index))
        sent_s = self.now()
        reply = await send(self.http, self.url, body, session.id if session.named else None, self.now)
        produced = _output_tokens(reply, asked)
        if reply.error is None and produced < asked:
            self.short += 1
            decode_s = (ideal.latency_s - ideal.prefill_s) * max(0, produced - 1) / max(1, asked - 1)
            ideal = ideal._replace(latency_s=ideal.prefill_s + decode_s)
        details, key = reply.usage.prompt_tokens_details, self.target.api_key
        return Record(
            session=session.id,
            turn=index,
            due_s=due_s,
            sent_s=sent_s,
            first_token_s=reply.first_token_s,
            end_s=self.now(),
            input_tokens=reply.usage.prompt_tokens or turn.input_tokens,
            output_tokens=produced,
            cached_tokens=details.cached_tokens if details else None,
            ideal_cached_tokens=ideal.cached_tokens,
            ideal_prefill_s=ideal.prefill_s,
            ideal_latency_s=ideal.latency_s,
            worker=reply.headers.get("worker"),
            prefill_worker=reply.headers.get("prefill-worker"),
            reason=reply.headers.get("reason"),
            error=reply.error.replace(key, "…") if reply.error and key else reply.error,  # some servers echo it
        )

    def body(self, blocks: list[int], input_tokens: int, output_tokens: int, previous_reply_tokens: int) -> bytes:
        if self.target.chat:
            prompt = {"messages": msgspec.Raw(self.prompts.messages(blocks, input_tokens, previous_reply_tokens))}
        else:
            prompt = {"prompt": msgspec.Raw(self.prompts.token_ids(blocks, input_tokens))}
        length = {"max_tokens": output_tokens, "ignore_eos": True}
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        return msgspec.json.encode({"model": self.target.model, **prompt, **length, **stream})

    def status(self) -> str:
        run = self.writer.run
        ended = f"{len(run.records):,} of {self.total:,} requests ended"
        return f"{run.setup.name}: {ended}, {self.failed:,} failed, {self.open:,} open"


def _output_tokens(reply: Reply, asked: int) -> int:
    if reply.usage.completion_tokens is not None:
        return reply.usage.completion_tokens
    return asked if reply.finish_reason == "length" else reply.token_chunks
