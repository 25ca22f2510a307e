"""Checks that handoffs really move KV, and bars the pairs for which they do not.

A home that cannot load the KV computes it again and answers as usual, which only its own counters show. One that
receives nothing may also have had the prompt already, as after a restart of the router, and that is no failure.
"""

import logging
from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from router.core import Job, Phase, Scheduler
from router.engines import Engine, EngineMetrics
from router.runtime import Clock
from router.telemetry import Metrics, Observer
from router.workers.member import Member
from router.workers.pool import Pool

FAILURES_TO_BAR = 3
AUDIT_PROBES = 3  # readings of the home's counters after the first token, since engines count late

log = logging.getLogger(__name__)


@dataclass
class _Transfer:
    job: Job
    sender: str
    tokens: int
    probes_left: int = AUDIT_PROBES


@dataclass
class _Account:
    """Of one home. Failures and bars are by aggregator."""

    received: float = 0  # tokens that no transfer has claimed
    computed: float = 0  # tokens beyond what its plain requests were expected to need
    expected: float = 0  # tokens of plain requests that the next reading may count
    transfers: list[_Transfer] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)
    barred_until: dict[str, float] = field(default_factory=dict)


@dataclass
class TransferAudit(Observer):
    scheduler: Scheduler
    pool: Pool
    engines: tuple[Engine, ...]  # that the handoff works on
    bar_s: float
    clock: Clock
    metrics: Metrics
    _accounts: WeakKeyDictionary[Member, _Account] = field(default_factory=WeakKeyDictionary)

    def leg_sent(self, job: Job) -> None:
        if job.plan and job.request.blocks and (prefill := job.plan.home.prefills.get(job)):
            account = self._account(self.pool.member_of[job.plan.home])
            account.computed, account.expected = account.computed - prefill.tokens, account.expected + prefill.tokens

    def replying(self, job: Job, stored_id: str | None) -> None:
        if job.plan and job.plan.aggregator:
            home, sender = self.pool.member_of[job.plan.home], job.plan.aggregator.id
            if home.metrics.received_tokens is None:
                self._account(home).failures.pop(sender, None)
            else:
                self._account(home).computed -= home.metrics.block_size or 0  # no cache holds a prompt's last block
                self._account(home).transfers.append(_Transfer(job, sender, job.request.tokens - job.predicted_cached))

    def record_failure(self, sender: str, home: Member) -> None:
        account = self._account(home)
        account.failures[sender] += 1
        if account.failures[sender] >= FAILURES_TO_BAR:
            # When the bar lifts, the next handoff is a trial: one more failure brings it back.
            account.barred_until[sender] = self.clock.now() + self.bar_s
            self._update_bars(home)

    def reset_breakers(self, restarted: Member) -> None:
        self._accounts.pop(restarted, None)
        for account in self._accounts.values():
            account.failures.pop(restarted.endpoint.id, None)
            account.barred_until.pop(restarted.endpoint.id, None)

    def audit(self, member: Member, before: EngineMetrics) -> None:
        """After each reading of a worker's metrics."""
        account, after, worker = self._account(member), member.metrics, member.worker
        account.received += _rise(before.received_tokens, after.received_tokens)
        account.computed += _rise(before.computed_tokens, after.computed_tokens)
        account.transfers = [each for each in account.transfers if not self._settle(each, account, member)]
        if not account.transfers and not any(isinstance(j, Job) and j.plan and j.plan.aggregator for j in worker.jobs):
            account.received, account.computed = (
                0,
                min(-worker.backlog_tokens, max(account.computed, -account.expected)),
            )
        account.expected = worker.backlog_tokens
        for home in self.pool.members.values() if worker.aggregator else [member]:
            self._update_bars(home)

    def _settle(self, transfer: _Transfer, account: _Account, home: Member) -> bool:
        transfer.probes_left -= 1
        half = transfer.tokens / 2  # the count is an estimate, and a store may lack the tail
        if account.received >= half:
            result, account.received = "arrived", max(0, account.received - transfer.tokens)
            account.failures.pop(transfer.sender, None)
        elif transfer.probes_left > 0:
            return False
        elif account.computed >= half or home.metrics.computed_tokens is None:
            result, account.computed = "recomputed", max(0, account.computed - transfer.tokens)
            self.record_failure(transfer.sender, home)
        elif transfer.job.phase is Phase.DONE and transfer.probes_left < 0:
            result = "not_needed"
        else:
            transfer.probes_left = int(transfer.job.phase is not Phase.DONE)  # SGLang counts a prompt as its reply ends
            return False
        self.metrics.transfers(result).inc()
        return True

    def _update_bars(self, home: Member) -> None:
        if home.worker.aggregator or not home.identity:
            return
        senders = [member for member in self.pool.members.values() if member.worker.aggregator and member.identity]
        causes = {sender.endpoint.id: cause for sender in senders if (cause := self._why_barred(sender, home))}
        for sender in causes.keys() - home.worker.barred:
            log.warning("no handoffs from %s to %s: %s; run `router check`", sender, home.endpoint.id, causes[sender])
        self.scheduler.set_barred(home.worker, set(causes))

    def _why_barred(self, sender: Member, home: Member) -> str | None:
        assert sender.identity and home.identity
        if (sender.engine, sender.identity.version) != (home.engine, home.identity.version):
            return "their engines or versions differ"
        if home.engine is Engine.SGLANG and home.engine not in self.engines:
            return "SGLang can only hand off through a shared store (handoff: store)"
        if self.clock.now() < self._account(home).barred_until.get(sender.endpoint.id, 0):
            return "their transfers keep failing"
        return None

    def _account(self, home: Member) -> _Account:
        return self._accounts.get(home) or self._accounts.setdefault(home, _Account())


def _rise(before: float | None, after: float | None) -> float:
    return 0 if before is None or after is None else max(0, after - before)
