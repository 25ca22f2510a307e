"""The engine model: continuous batching with chunked prefill, first come first served. No I/O and no clock.

Engines share a `Timeline`. A driver submits jobs, runs the timeline, and is called back at simulated times:

    timeline = Timeline()
    engine = Engine(profile, timeline)
    engine.submit(Job(prompt_tokens, output_tokens, blocks, on_first_token=..., on_end=...))
    timeline.run()

A handoff is two jobs. The prefill leg has a `lease_s`, and pins its blocks when it ends. The decode leg names it as
`source`, takes memory on its own engine, and pulls what it lacks in its turn on the sender's link.

Host memory and a pool get a prompt's blocks a moment after its prefill, and its reply's a moment after that ends. An
engine loads for one job at a time, which holds its memory meanwhile and stalls nobody.

Callbacks may submit and abort. Steps that only decode are advanced many at once, in closed form.
"""

import heapq
import math
from bisect import insort
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import Literal, NamedTuple

from loadgen.fleet.cache import BlockCache, Blocks, Tier
from loadgen.fleet.timeline import Timeline
from router.core.cost.profile import Profile

Outcome = Literal["finished", "aborted", "too_large", "transfer_failed"]
Medium = Literal["gpu", "host"]


class State(Enum):
    WAITING = auto()
    LOADING = auto()  # has its memory, and waits for KV from elsewhere
    PREFILLING = auto()
    DECODING = auto()
    PINNED = auto()  # an ended prefill leg whose lease runs
    CLAIMED = auto()  # its decode leg has arrived, and keeps the lease alive
    DONE = auto()


@dataclass(slots=True, eq=False)
class Job:
    prompt_tokens: int
    output_tokens: int
    blocks: Blocks  # chained hashes of the prompt's whole blocks, then of the reply's if a later turn may reuse them
    on_first_token: "Callable[[Job], None] | None" = None
    on_end: "Callable[[Job], None] | None" = None  # called once, whatever the outcome
    on_written: "Callable[[Job], None] | None" = None  # when the pool should have its prompt
    lease_s: float = 0
    source: "Job | None" = None
    cross_node: bool = False
    priority: float = 0  # the lower leaves the waiting queue first
    reads_cache: bool = True  # not for a prompt whose logprobs are wanted

    # Written by the engine.
    outcome: Outcome | None = field(default=None, init=False)
    first_token_s: float | None = field(default=None, init=False)
    cached_tokens: int = field(default=0, init=False)  # found on the GPU at admission
    reloaded_tokens: int = field(default=0, init=False)  # from host memory
    pulled_tokens: int = field(default=0, init=False)  # from a prefill leg or the pool
    lost_tokens: int = field(default=0, init=False)  # that were to be pulled, and were computed when that failed
    state: State = field(default=State.WAITING, init=False)
    engine: "Engine" = field(init=False, repr=False)
    _order: int = field(default=0, init=False)
    _computed: int = field(default=0, init=False)
    _generated: int = field(default=0, init=False)
    _last_step: int = field(default=0, init=False)
    _shared: int = field(default=0, init=False)
    _private: int = field(default=0, init=False)

    @property
    def generated_tokens(self) -> int:
        """As of the engine's last `Step`."""
        if self.state is State.DECODING:
            return self.output_tokens - (self._last_step - self.engine.steps)
        return self._generated

    @property
    def masked_tokens(self) -> int:
        """Lost ones that vLLM still reports as received. It counts again only for a job that is left with nothing."""
        return self.lost_tokens if self.cached_tokens or not self.source else 0


class Step(NamedTuple):
    """One step with prefill chunks in it, or a run of steps that only decode."""

    start_s: float
    end_s: float
    steps: int
    decoding: int
    chunks: list[tuple[Job, int]]


@dataclass(slots=True)
class Counters:
    requests: int = 0
    finished: int = 0
    aborted: int = 0
    prompt_tokens: int = 0  # counted at the first token, as the sum of the next four
    computed_tokens: int = 0  # like vLLM's, it leaves out a pulled prompt's last token, which is computed again
    cached_tokens: int = 0
    reloaded_tokens: int = 0
    pulled_tokens: int = 0
    lost_tokens: int = 0  # of the computed ones
    masked_tokens: int = 0  # of those
    pooled_tokens: int = 0  # of the pulled and the lost ones, those that were asked of the pool
    loaded_tokens: int = 0  # of those, the pulled ones
    written_tokens: int = 0  # that were new to the pool
    generated_tokens: int = 0
    transfers: int = 0
    failed_transfers: int = 0
    pool_loads: int = 0  # of the two above, those from the pool
    failed_pool_loads: int = 0
    expired_leases: int = 0
    prefill_s: float = 0
    stall_s: float = 0  # prefill time, times the requests that were decoding meanwhile


class Engine:
    def __init__(self, profile: Profile, timeline: Timeline, pool: Tier | None = None) -> None:
        self.profile = profile
        self.timeline = timeline
        self.cache = BlockCache(profile.kv_tokens // profile.block_size)
        self.host = Tier(profile.host_kv_tokens // profile.block_size) if profile.host_kv_tokens else None
        self.pool = pool
        self.counters = Counters()
        self.steps = 0

        self.recompute_failed_transfers = True
        self.transfers_to_lose = 0
        self.longest_chunk = profile.step_budget  # vLLM's --long-prefill-token-threshold
        self.shortest_first = False  # SGLang's --schedule-policy shortest-prefill-first
        self.slowdown = 1.0
        self.longest_run_s = math.inf  # lower it to see tokens as they come
        self.on_step: Callable[[Step], None] | None = None
        self.on_stored: Callable[[Job, int, int, Medium], None] | None = None  # job.blocks[start:stop]
        self.on_removed: Callable[[list[Hashable], Medium], None] | None = None
        self.on_pooled: Callable[[Job, int, int, list[Hashable]], None] | None = None  # and what had to go for them
        self.cache.on_evicted = lambda blocks: self._removed(blocks, "gpu")

        self.waiting: deque[Job] = deque()
        self.loading: list[Job] = []
        self.pinned: list[Job] = []
        self._prefilling: list[Job] = []
        self._decoding: list[tuple[int, int, Job]] = []  # a heap, by last step
        self._held_at_step_zero = 0  # decoding jobs hold this + steps × their number, in tokens
        self._link_free_s = self._loads_free_s = 0.0
        self._busy = self._frozen = False
        self._step: Step | None = None
        self._pace = (0.0, 0.0)  # the first step's length, and how much longer each next one is

    @property
    def running(self) -> int:
        return len(self._prefilling) + len(self._decoding)

    @property
    def kv_usage(self) -> float:
        """Leaves out resting blocks, as the real gauges do."""
        return self.cache.in_use / self.cache.capacity

    def submit(self, job: Job) -> None:
        self.counters.requests += 1
        job.engine, job._order = self, self.counters.requests
        if job.source and job.source.state is State.PINNED:
            job.source.state = State.CLAIMED
        elif job.source:
            job.source = None  # not this job's to release
            if not self._survives_failed_transfer(job):
                return
        if self._blocks_needed(job) > self.cache.capacity:
            self._end(job, "too_large")
            return
        insort(self.waiting, job, key=attrgetter("priority"))
        self._wake()

    def abort(self, job: Job) -> None:
        """Stops a job wherever it is, or releases an ended prefill leg's pin."""
        if job.state in (State.PINNED, State.CLAIMED):
            self.pinned.remove(job)
            self._release(job)
        elif job.state is not State.DONE:
            if job.state is State.DECODING:
                job._generated = job.generated_tokens
                self._decoding.remove((job._last_step, job._order, job))
                heapq.heapify(self._decoding)
                self._held_at_step_zero -= job.prompt_tokens + job.output_tokens - job._last_step
            elif job.state is State.PREFILLING:
                self._prefilling.remove(job)
            else:
                (self.waiting if job.state is State.WAITING else self.loading).remove(job)
            self.counters.aborted += 1
            self._end(job, "aborted")
        self._wake()

    def abort_all(self) -> None:
        for job in [*self.waiting, *self.loading, *self._prefilling, *(d[2] for d in self._decoding), *self.pinned]:
            self.abort(job)

    def reset_cache(self) -> bool:
        """Forgets all cached blocks. Refused while any is in use, as in the real engines."""
        if self.cache.in_use:
            return False
        self.cache.resting.clear()
        if self.host:
            self.host.blocks.clear()
        return True

    def freeze(self, frozen: bool) -> None:
        self._frozen = frozen
        if not frozen and self._step and self._step.end_s <= self.timeline.now_s:
            self.timeline.at(self.timeline.now_s, self._end_step, self._step)

    def _wake(self) -> None:
        """Has the engine look at its queues at the next step boundary."""
        now_s, step = self.timeline.now_s, self._step
        if not self._busy:
            self._busy = True
            self.timeline.at(now_s, self._begin_step)
        elif step and step.steps > 1:
            count = self._steps_to_cover(now_s - step.start_s)
            if count < step.steps:
                self._schedule(Step(step.start_s, step.start_s + self._run_s(count), count, step.decoding, []))

    def _run_s(self, count: int) -> float:
        first_s, growth_s = self._pace
        return count * (first_s + growth_s * (count - 1) / 2)

    def _steps_to_cover(self, elapsed_s: float) -> int:
        """The inverse of `_run_s`, rounded up, and at least 1."""
        first_s, growth_s = self._pace
        linear = first_s - growth_s / 2
        return max(1, math.ceil(2 * elapsed_s / (linear + math.sqrt(linear**2 + 2 * growth_s * elapsed_s)) - 1e-9))

    def _schedule(self, step: Step) -> None:
        self._step = step
        self.timeline.at(step.end_s, self._end_step, step)

    def _begin_step(self) -> None:
        while self.waiting and self._admit(self.waiting[0]):
            pass
        profile, batch, now_s = self.profile, len(self._decoding), self.timeline.now_s
        if not batch and not self._prefilling:
            self._busy = False
            return
        budget, prefill_s, chunks = profile.step_budget - batch, 0.0, []
        if self.shortest_first:
            self._prefilling.sort(key=lambda job: job.prompt_tokens - job._computed)
        for job in self._prefilling:
            if budget <= 0:
                break
            tokens = min(budget, self.longest_chunk, job.prompt_tokens - job._computed)
            chunks.append((job, tokens))
            prefill_s += profile.prefill_s(tokens, job._computed)
            budget -= tokens
        if prefill_s and any(tokens > 1 for _, tokens in chunks):  # a lone token runs like one that decodes
            prefill_s += profile.prefill_step_s
        self.counters.prefill_s += prefill_s
        self.counters.stall_s += prefill_s * batch
        step_s = profile.step_s(batch, self._held_at_step_zero + batch * self.steps) + prefill_s
        self._pace = (step_s * self.slowdown, profile.step_token_s * batch * self.slowdown)
        count = 1 if chunks else self._decoding[0][0] - self.steps
        if self._run_s(count) > self.longest_run_s:
            count = self._steps_to_cover(self.longest_run_s)
        self._schedule(Step(now_s, now_s + self._run_s(count), count, batch, chunks))

    def _end_step(self, step: Step) -> None:
        if step is not self._step or self._frozen:
            return  # a shorter run took its place, or thawing will end it
        self._step = None
        self.steps += step.steps
        self.counters.generated_tokens += step.steps * len(self._decoding)
        for job, tokens in step.chunks:
            if job.state is State.PREFILLING:
                job._computed += tokens
                if job._computed == job.prompt_tokens:
                    self._start_decoding(job)
        while self._decoding and self._decoding[0][0] <= self.steps:
            job = heapq.heappop(self._decoding)[2]
            self._held_at_step_zero -= job.prompt_tokens + job.output_tokens - job._last_step
            job._generated = job.output_tokens
            self.counters.finished += 1
            self._end(job, "finished")
        if self.on_step:
            self.on_step(step)
        self._begin_step()

    def _blocks_needed(self, job: Job) -> int:
        return -(-(job.prompt_tokens + job.output_tokens) // self.profile.block_size)

    def _admit(self, job: Job) -> bool:
        size, needed = self.profile.block_size, self._blocks_needed(job)
        prefix = job.blocks[: (job.prompt_tokens - 1) // size]  # the last prompt token is always computed
        prefix = prefix if job.reads_cache else ()
        hits = self.cache.take(prefix, needed)
        if hits is None:
            return False
        self.waiting.popleft()
        job._shared, job._private, job.cached_tokens = hits, needed - hits, hits * size
        ready_s = now_s = self.timeline.now_s
        if self.host and (on_host := self.host.match(prefix, hits, len(prefix))) > hits:
            job.reloaded_tokens, hits = (on_host - hits) * size, on_host
            ready_s = self._load(self.profile.reload_s(job.reloaded_tokens))
        if job.source:
            if (lacking := job.prompt_tokens - hits * size) > 1 and job.reads_cache:
                job.pulled_tokens, link = lacking, job.source.engine
                link._link_free_s = max(now_s, link._link_free_s) + self.profile.transfer_s(lacking, job.cross_node)
                ready_s = max(ready_s, link._link_free_s)
        elif self.pool and (pooled := self.pool.match(prefix, hits, len(prefix))) > hits:
            job.pulled_tokens = (pooled - hits) * size
            ready_s = self._load(self.profile.pool_load_s(job.pulled_tokens))
        job.state = State.LOADING
        self.loading.append(job)
        if ready_s > now_s:
            self.timeline.at(ready_s, self._loaded, job)
        else:
            self._loaded(job)
        return True

    def _load(self, seconds: float) -> float:
        """Returns when it will be done."""
        self._loads_free_s = max(self.timeline.now_s, self._loads_free_s) + seconds
        return self._loads_free_s

    def _loaded(self, job: Job) -> None:
        if job.state is not State.LOADING:
            return
        self.loading.remove(job)
        self._wake()
        if job.pulled_tokens:
            if self._is_lost(job):
                self.counters.failed_pool_loads += not job.source
                job.lost_tokens, job.pulled_tokens = job.pulled_tokens, 0
                if not self._survives_failed_transfer(job):
                    return
            else:
                self.counters.transfers += 1
                self.counters.pool_loads += not job.source
        self._release_source(job)
        job._computed = min(job.prompt_tokens - 1, job.cached_tokens + job.reloaded_tokens + job.pulled_tokens)
        job.state = State.PREFILLING
        insort(self._prefilling, job, key=lambda queued: queued._order)

    def _is_lost(self, job: Job) -> bool:
        if self.transfers_to_lose:
            self.transfers_to_lose -= 1
            return True
        if job.source:
            return job.source.state is not State.CLAIMED
        assert self.pool
        if self.pool.loads_to_fail:
            self.pool.loads_to_fail -= 1
            return True
        return not self.pool.alive

    def _survives_failed_transfer(self, job: Job) -> bool:
        self.counters.failed_transfers += 1
        if not self.recompute_failed_transfers:
            self._end(job, "transfer_failed")
        return self.recompute_failed_transfers

    def _start_decoding(self, job: Job) -> None:
        self._prefilling.remove(job)
        self._share(job, job.prompt_tokens)
        self._write_through(job, job.on_written)
        job.state, job.first_token_s = State.DECODING, self.timeline.now_s
        job._last_step = self.steps + job.output_tokens - 1
        heapq.heappush(self._decoding, (job._last_step, job._order, job))
        self._held_at_step_zero += job.prompt_tokens + job.output_tokens - job._last_step
        counters = self.counters
        counters.prompt_tokens += job.prompt_tokens
        counters.cached_tokens += job.cached_tokens
        counters.reloaded_tokens += job.reloaded_tokens
        counters.pulled_tokens += job.pulled_tokens
        counters.lost_tokens += job.lost_tokens
        counters.masked_tokens += job.masked_tokens
        if not job.source:
            counters.pooled_tokens += job.pulled_tokens + job.lost_tokens
            counters.loaded_tokens += job.pulled_tokens
        counters.computed_tokens += job.prompt_tokens - job.cached_tokens - job.reloaded_tokens - job.pulled_tokens
        counters.generated_tokens += 1
        if job.on_first_token:
            job.on_first_token(job)

    def _share(self, job: Job, tokens: int) -> None:
        start, stop = job._shared, min(len(job.blocks), tokens // self.profile.block_size)
        if stop > start:
            first_new = start + self.cache.share(job.blocks[start:stop])
            job._shared, job._private = stop, job._private - (stop - start)
            if self.on_stored and first_new < stop:
                self.on_stored(job, first_new, stop, "gpu")

    def _end(self, job: Job, outcome: Outcome) -> None:
        job.outcome = outcome
        self._release_source(job)
        prompt_blocks = job._shared
        self._share(job, job._computed + job._generated)
        if job._shared > prompt_blocks:
            self._write_through(job, None)
        if outcome == "finished" and job.lease_s:
            job.state = State.PINNED
            self.pinned.append(job)
            self.timeline.at(self.timeline.now_s + job.lease_s, self._expire, job)
        else:
            self._release(job)
        if job.on_end:
            job.on_end(job)

    def _expire(self, job: Job) -> None:
        if job.state is State.PINNED:
            self.counters.expired_leases += 1
            self.abort(job)

    def _release_source(self, job: Job) -> None:
        if job.source and job.source.state is State.CLAIMED:
            job.source.engine.abort(job.source)

    def _release(self, job: Job) -> None:
        job.state = State.DONE
        self.cache.release(job.blocks[: job._shared], job._private)

    def _write_through(self, job: Job, done: Callable[[Job], None] | None) -> None:
        if self.host or self.pool:
            self.timeline.at(self.timeline.now_s + self.profile.write_s, self._written, job, job._shared, done)

    def _written(self, job: Job, count: int, done: Callable[[Job], None] | None) -> None:
        blocks = job.blocks[:count]
        if self.host:
            if self.on_stored and (held := self.host.match(blocks, 0, count)) < count:
                self.on_stored(job, held, count, "host")
            self._removed(self.host.write(blocks), "host")
        if self.pool and self.pool.alive:
            held = self.pool.match(blocks, 0, count)
            self.counters.written_tokens += (count - held) * self.profile.block_size
            evicted = self.pool.write(blocks)
            if self.on_pooled and held < count:
                self.on_pooled(job, held, count, evicted)
        if done:
            done(job)

    def _removed(self, blocks: list[Hashable], medium: Medium) -> None:
        if blocks and self.on_removed:
            self.on_removed(blocks, medium)
