"""Checks that handoffs really move KV, and bars the pairs for which they do not.

A home that cannot load the KV recomputes it and answers as usual. Only its own counter of received tokens shows that.
"""

import logging
from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from router.engines.probe import Engine
from router.proxy.clock import Clock
from router.proxy.member import Member
from router.proxy.pool import Pool
from router.telemetry.metrics import Metrics

FAILURES_TO_BAR = 3
AUDIT_PROBES = 3
"""Readings of the home's counter after the first token, before a transfer is given up on. Engines count late."""

log = logging.getLogger(__name__)


@dataclass
class _Claim:
    sender: str
    tokens: int
    probes_left: int = AUDIT_PROBES


@dataclass
class _Account:
    """Of one home. Failures and bars are by aggregator."""

    counter: float | None = None
    unclaimed: float = 0
    claims: list[_Claim] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)
    barred_until: dict[str, float] = field(default_factory=dict)


class Transfers:
    def __init__(self, pool: Pool, engines: tuple[Engine, ...], bar_s: float, clock: Clock, metrics: Metrics) -> None:
        self._pool = pool
        self._engines = engines
        self._bar_s = bar_s
        self._clock = clock
        self._metrics = metrics
        self._accounts: WeakKeyDictionary[Member, _Account] = WeakKeyDictionary()

    def expect(self, aggregator: Member, home: Member, tokens: int) -> None:
        """A decode leg has begun its reply."""
        if home.metrics.received_tokens is not None:
            self._account(home).claims.append(_Claim(aggregator.endpoint.id, tokens))
        else:
            self.succeeded(aggregator.endpoint.id, home)

    def failed(self, sender: str, home: Member) -> None:
        account = self._account(home)
        account.failures[sender] += 1
        if account.failures[sender] >= FAILURES_TO_BAR:
            # When the bar lifts, the next handoff is a trial: one more failure brings it back.
            account.barred_until[sender] = self._clock.now() + self._bar_s
            self._update_bars(home)

    def succeeded(self, sender: str, home: Member) -> None:
        self._account(home).failures.pop(sender, None)

    def forgive(self, restarted: Member) -> None:
        self._accounts.pop(restarted, None)
        for account in self._accounts.values():
            account.failures.pop(restarted.endpoint.id, None)
            account.barred_until.pop(restarted.endpoint.id, None)

    def audit(self, member: Member) -> None:
        """After each reading of a worker's metrics."""
        if member.worker.aggregator:
            for home in self._pool.members.values():
                self._update_bars(home)
            return
        account, counter = self._account(member), member.metrics.received_tokens
        if counter is not None:
            account.unclaimed += max(0, counter - (counter if account.counter is None else account.counter))
            account.counter = counter
            account.claims = [claim for claim in account.claims if not self._settle(claim, account, member)]
        if not account.claims and not any(job.plan and job.plan.aggregator for job in member.worker.jobs):
            account.unclaimed = 0
        self._update_bars(member)

    def _settle(self, claim: _Claim, account: _Account, home: Member) -> bool:
        claim.probes_left -= 1
        # The claim is an estimate, and a store may lack the tail, so half is enough.
        if account.unclaimed >= claim.tokens / 2:
            account.unclaimed -= min(account.unclaimed, claim.tokens)
            self._metrics.transfers("arrived").inc()
            self.succeeded(claim.sender, home)
            return True
        if not claim.probes_left:
            self._metrics.transfers("recomputed").inc()
            self.failed(claim.sender, home)
        return not claim.probes_left

    def _update_bars(self, home: Member) -> None:
        if home.worker.aggregator or not home.identity:
            return
        senders = [member for member in self._pool.members.values() if member.worker.aggregator and member.identity]
        causes = {sender.endpoint.id: cause for sender in senders if (cause := self._why_barred(sender, home))}
        for sender in causes.keys() - home.worker.barred:
            log.warning("no handoffs from %s to %s: %s; run `router check`", sender, home.endpoint.id, causes[sender])
        home.worker.barred = set(causes)

    def _why_barred(self, sender: Member, home: Member) -> str | None:
        assert sender.identity and home.identity
        if (sender.engine, sender.identity.version) != (home.engine, home.identity.version):
            return "their engines or versions differ"
        if home.engine is Engine.SGLANG and home.engine not in self._engines:
            return "SGLang can only hand off through a shared store (handoff: store)"
        if self._clock.now() < self._account(home).barred_until.get(sender.endpoint.id, 0):
            return "their transfers keep failing"
        return None

    def _account(self, home: Member) -> _Account:
        return self._accounts.setdefault(home, _Account())
