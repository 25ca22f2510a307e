"""Where one request's time went, beside what was predicted. The real parts add up to its latency."""

from collections import defaultdict

from router.core import Job, Phase, Usage, Wait, Worker
from router.telemetry import Record


class Timeline:
    def __init__(self, began: float) -> None:
        self._real: defaultdict[str, float] = defaultdict(float)
        self._predicted: defaultdict[str, float] = defaultdict(float)
        self._at = began
        self._prefill_s = self._load_s = 0.0  # predicted, of the current leg

    def lap(self, part: str, until: float) -> None:
        if until > self._at:
            self._real[part] += until - self._at
            self._at = until

    def waited(self, job: Job, now: float) -> None:
        self.lap("receive", job.arrived_at)
        self.lap("admission", job.admitted_at if job.admitted else now)
        self.lap("hold", now)

    def leg_sent(self, job: Job, now: float) -> None:
        self.waited(job, now if self._real.keys() & {"prefill", "failed"} else job.leg_started_at)
        if not job.request.generates:
            return
        prefill, load = _worker(job).prefills.get(job), job.leg_load
        self._prefill_s = prefill.seconds if prefill else 0.0
        self._load_s = load.nearer_s + load.tier.load_s(load.tokens) if load else 0.0
        if job.receives and job.phase is not Phase.AGGREGATING:
            self._load_s = job.predicted_prefill_s
        self._predicted["engine_queue"] += max(0.0, job.predicted_prefill_s - self._prefill_s - self._load_s)
        self._predicted["load"] += self._load_s
        self._predicted["prefill"] += self._prefill_s

    def prefilled(self, job: Job, now: float) -> None:
        """Before the scheduler hears of it. No engine says how long a load took, so it has what the prefill leaves."""
        worker = _worker(job)
        if next(iter(worker.prefills), None) is job:
            self.lap("engine_queue", worker.prefill_since)
        if self._load_s:
            self.lap("load", now - self._prefill_s)
        self.lap("prefill", now)

    def written(self, predicted_s: float, now: float) -> None:
        self._predicted["load"] += predicted_s
        self.lap("load", now)

    def replying(self, job: Job, now: float) -> None:
        """After the scheduler has heard of the first token."""
        self._predicted["stalls"] = _worker(job).backlog_s(now)

    def failed(self, now: float) -> None:
        self.lap("failed", now)
        self._predicted.clear()

    def ended(self, record: Record, job: Job, usage: Usage, now: float) -> None:
        if not job.plan:
            self.waited(job, now)
        elif job.first_token_at is None:
            self.lap("engine", now)
        else:
            self.lap("stalls", min(now, self._at + job.stalled_s(now)))
            self.lap("decode", now)
        if job.plan and usage.output_tokens:
            step_s = job.statistics.cost.step_s(job.decode_start.batch, job.decode_start.tokens)
            self._predicted["decode"] = (usage.output_tokens - 1) * step_s * job.plan.home.speed.slowness.decode
        record.time_s, record.predicted_s = _shown(self._real), _shown(self._predicted)
        holds = {wait: seconds for wait, seconds in job.waited_s.items() if wait is not Wait.ADMISSION}
        record.held_for = max(holds, key=holds.__getitem__, default=None)


def _worker(job: Job) -> Worker:
    assert job.plan
    return job.plan.aggregator if job.plan.aggregator and job.phase is Phase.AGGREGATING else job.plan.home


def _shown(parts: dict[str, float]) -> dict[str, float] | None:
    return {part: round(seconds, 3) for part, seconds in parts.items() if seconds >= 0.0005} or None
