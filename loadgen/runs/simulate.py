"""Replays a workload in virtual time: the router's own scheduler in front of the engine model.

The scheduler is told what a proxy would see and no more: prompts, first tokens, usage at the end, and each worker's
KV capacity. Nothing here is random, so a workload always gives the same records.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from loadgen.fleet import engine
from loadgen.fleet.timeline import Timeline
from loadgen.runs.peers import new_policy
from loadgen.runs.records import Record
from loadgen.runs.score import IdealWorker
from loadgen.traces.trace import Session, Trace
from router.core.job import Job, Plan
from router.core.profile import Profile
from router.core.request import Request, Usage
from router.core.scheduler import Scheduler
from router.core.settings import SchedulerSettings
from router.core.worker import Observation

MODEL = "simulated"
LEASE_S = 30.0


@dataclass(frozen=True)
class Deployment:
    """A fleet, and the router in front of it."""

    policy: str
    profile: Profile
    workers: int = 8
    aggregators: int = 0  # among the workers
    settings: SchedulerSettings = field(default_factory=SchedulerSettings)
    router_profile: Profile | None = None  # what the router is told, where that is not the truth
    node_size: int | None = None  # workers on each node; the aggregators are spread over the nodes
    node_labels: bool = True  # whether the router knows each worker's node


@dataclass(slots=True)
class _Call:
    """A request on its way."""

    record: Record
    blocks: list[int]
    on_end: Callable[[Record], None]


class Simulation:
    def __init__(self, workload: Trace, deployment: Deployment) -> None:
        profile = self._profile = deployment.profile
        settings = deployment.settings.model_copy(update={"block_size": profile.block_size})
        self.scheduler = Scheduler(settings, deployment.router_profile or profile, new_policy(deployment.policy))
        self.timeline = Timeline()
        self.engines: dict[str, engine.Engine] = {}
        self._nodes: dict[str, int] = {}
        self._ideal = IdealWorker(profile, profile.block_size)
        self._calls: dict[Job, _Call] = {}
        self._ended: list[Record] = []
        self._wake_s = math.inf

        nodes = math.ceil(deployment.workers / (deployment.node_size or deployment.workers))
        seen = Observation(frozenset([MODEL]), profile.context, profile.kv_tokens, profile.host_kv_tokens)
        for number in range(deployment.workers):
            aggregator = number < deployment.aggregators
            name = f"{'aggregator' if aggregator else 'worker'}-{number}"
            self.engines[name], self._nodes[name] = engine.Engine(profile, self.timeline), number % nodes
            label = f"node-{number % nodes}" if nodes > 1 and deployment.node_labels else None
            worker = self.scheduler.fleet.add_worker(name, aggregator, label)
            worker.observe(seen)
            worker.up = True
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
            turn, now_s = session.turns[index], self.timeline.now_s
            tokens, output, size = turn.input_tokens, max(1, turn.output_tokens), self._profile.block_size
            blocks = trace.block_hashes(session, turn, size)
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
            name = session.id if session.named else None
            request = Request(MODEL, blocks, tokens, tokens / size, session_name=name, batch=batch)
            job = self.scheduler.arrive(request, now_s)
            self._calls[job] = _Call(record, blocks, ended)
            if job.plan or job.refusal:
                self._follow(job)
            self._poll()

        def ended(record: Record) -> None:
            on_end(record)
            if (index := record.turn + 1) < len(session.turns):
                self.timeline.at(session.due_s(index, record.end_s), send, index)

        self.timeline.at(session.start_s, send, 0)

    def _poll(self) -> None:
        for job in self.scheduler.poll(self.timeline.now_s):
            self._follow(job)
        wake_s = self.scheduler.next_wake
        if wake_s is not None and wake_s < self._wake_s:
            self._wake_s = wake_s
            self.timeline.at(wake_s, self._wake)

    def _wake(self) -> None:
        if self.timeline.now_s >= self._wake_s:
            self._wake_s = math.inf
            self._poll()

    def _follow(self, job: Job) -> None:
        call = self._calls[job]
        if job.refusal:
            self._finish(job, None, f"refused: {job.refusal.name.lower().replace('_', ' ')}")
        elif call.record.input_tokens + call.record.output_tokens > self._profile.context:
            self._finish(job, None, "longer than the profile's context")
        elif job.plan and job.plan.aggregator:
            call.record.prefill_worker = job.plan.aggregator.id
            on_end = partial(self._prefilled, job)
            leg = engine.Job(call.record.input_tokens, 1, call.blocks, on_end=on_end, lease_s=LEASE_S)
            self.engines[job.plan.aggregator.id].submit(leg)
        else:
            self._send_home(job, None)

    def _prefilled(self, job: Job, leg: engine.Job) -> None:
        if leg.outcome == "finished":
            self.scheduler.prefilled(job, self.timeline.now_s, _usage(leg))
            self._send_home(job, leg)
        else:
            self.scheduler.fall_back(job, self.timeline.now_s)
            self._send_home(job, None)
        self._poll()

    def _send_home(self, job: Job, source: engine.Job | None) -> None:
        assert isinstance(job.plan, Plan)
        call, home = self._calls[job], job.plan.home.id
        record = call.record
        record.worker, record.reason = home, job.plan.reason.value
        leg = engine.Job(record.input_tokens, record.output_tokens, call.blocks, source=source)
        leg.on_first_token, leg.on_end = partial(self._first_token, job), partial(self._ended_at_home, job)
        leg.cross_node = self._nodes[record.prefill_worker or home] != self._nodes[home]
        self.engines[home].submit(leg)

    def _first_token(self, job: Job, _: engine.Job) -> None:
        self._calls[job].record.first_token_s = self.timeline.now_s
        self.scheduler.first_token(job, self.timeline.now_s)
        self._poll()

    def _ended_at_home(self, job: Job, leg: engine.Job) -> None:
        if leg.outcome == "finished":
            self._calls[job].record.cached_tokens = _usage(leg.source or leg).cached_tokens
            self._finish(job, _usage(leg), None)
        else:
            self._finish(job, None, "larger than a worker's KV capacity")
        self._poll()

    def _finish(self, job: Job, usage: Usage | None, error: str | None) -> None:
        call = self._calls.pop(job)
        call.record.end_s, call.record.error = self.timeline.now_s, error
        self.scheduler.finish(job, self.timeline.now_s, usage)
        call.on_end(call.record)


def _usage(leg: engine.Job) -> Usage:
    return Usage(leg.prompt_tokens, leg.output_tokens, leg.cached_tokens + leg.reloaded_tokens + leg.pulled_tokens)


def simulate(workload: Trace, deployment: Deployment) -> list[Record]:
    return list(Simulation(workload, deployment).records())
