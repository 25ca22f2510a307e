"""Replays a workload in virtual time, through the router's own scheduler and onto the engine model.

A request looks as it does in a live replay of chat text. A workload always gives the same records.
"""

import math
import random
from collections.abc import Callable, Iterator

from loadgen.fleet.timeline import Timeline
from loadgen.runs.results.records import Record
from loadgen.runs.results.score import IdealWorker
from loadgen.runs.simulated.deployment import Deployment
from loadgen.runs.simulated.proxy import MODEL, SimulatedProxy
from loadgen.traces.roles import Roles
from loadgen.traces.trace import Session, Trace
from router.core.request import Request


class Simulation:
    def __init__(self, workload: Trace, deployment: Deployment) -> None:
        self.timeline = Timeline()
        self.proxy = SimulatedProxy(deployment, self.timeline)
        self._block_size = size = deployment.profile.block_size
        self._ideal, self._roles = IdealWorker(deployment.profile, size), Roles(size)
        self._unstreamed, self._random = deployment.unstreamed, random.Random(0)
        self._ended: list[Record] = []
        for session in workload.sessions:
            self.start(workload, session, self._ended.append)

    def records(self) -> Iterator[Record]:
        """Runs the workload, giving each request's record as it ends."""
        while (next_s := self.timeline.next_s) < math.inf:
            self.timeline.run(next_s + 10)
            yield from self._ended
            self._ended.clear()

    def start(self, trace: Trace, session: Session, on_end: Callable[[Record], None], batch: bool = False) -> None:
        """Sends a session's turns, each when it is due."""

        def send(index: int) -> None:
            turn, now_s, size = session.turns[index], self.timeline.now_s, self._block_size
            tokens, output = turn.input_tokens, max(1, turn.output_tokens)
            blocks = trace.block_hashes(session, turn, size, partial=True)
            ideal = self._ideal.serve(blocks, tokens, output)
            record = Record(
                session=session.id,
                turn=index,
                due_s=now_s,
                sent_s=now_s,
                end_s=now_s,
                input_tokens=tokens,
                output_tokens=output,
                ideal_cached_tokens=ideal.cached_tokens,
                ideal_prefill_s=ideal.prefill_s,
                ideal_latency_s=ideal.latency_s,
            )
            request = Request(
                MODEL,
                blocks[: tokens // size],
                tokens,
                tokens / size,
                session_name=session.id if session.named else None,
                opening=not self._roles.replies(blocks, tokens, session.previous_reply_tokens(index)),
                streams=self._random.random() >= self._unstreamed,
                batch=batch,
            )
            self.proxy.serve(request, record, ended)

        def ended(record: Record) -> None:
            on_end(record)
            if (index := record.turn + 1) < len(session.turns):
                self.timeline.at(session.due_s(index, record.end_s), send, index)

        self.timeline.at(session.start_s, send, 0)


def simulate(workload: Trace, deployment: Deployment) -> list[Record]:
    return list(Simulation(workload, deployment).records())
