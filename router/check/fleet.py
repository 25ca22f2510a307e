"""Runs all the checks in order. A worker that fails one is left out of those that depend on it."""

import asyncio
from dataclasses import dataclass, field

from router.app import require_extras, worker_client
from router.check.alike import check_alike
from router.check.claude_code import check_claude_code
from router.check.errors import CheckError
from router.check.findings import CheckReport, CheckResult, CheckVerdict, Finding
from router.check.handoff import WorkerPair
from router.check.pools import check_pools, workers_in
from router.check.prompts import HELLO
from router.check.settings import check_settings
from router.check.target import CheckTarget, reach
from router.check.transfer_speed import check_transfer_speed
from router.check.worker import check_worker
from router.config import Config
from router.console import stderr
from router.engines import HANDOFFS, Endpoint, EngineClient, StoreHandoff
from router.profiles import load_profile
from router.protocols import CHAT_PATH
from router.scheduling import KvPoolSettings, Profile


async def check_fleet(config: Config) -> CheckReport:
    """Check the config and every worker in it. Raises InputError for a config that `serve` would refuse."""
    require_extras(config)
    profile = load_profile(config.profile)
    config.tls.for_clients()  # only to see that the certificate loads
    async with worker_client(config) as client:
        return await _FleetCheck(config, profile, client).run()


@dataclass
class _FleetCheck:
    """One run of the checks, and what it has found so far."""

    config: Config
    profile: Profile
    client: EngineClient
    findings: list[Finding] = field(default_factory=list)
    hello_tokens: dict[str, int | None] = field(default_factory=dict)
    """For each worker that generates, by id, its count of the tokens in the same short chat."""

    async def run(self) -> CheckReport:
        config = self.config
        stderr.print("Reaching the workers...")
        targets_by_engine = await asyncio.gather(*map(self._reach, config.aggregators + config.workers))
        targets = [target for ranks in targets_by_engine for target in ranks]
        self.findings += check_settings(config, targets)

        stderr.print("Trying their caches...")
        await asyncio.gather(*map(self._check_worker, targets))
        working = [target for target in targets if target.id in self.hello_tokens]
        self.findings += check_claude_code(config, working, self.findings)
        self.findings += check_alike(working, self.hello_tokens)
        self.findings += await check_pools(config, self.profile, working)

        hands_off_through_pool = config.kv_pool and config.handoff == "store"
        if not hands_off_through_pool:  # if it does, the checks of the pools try it
            await self._check_handoffs(working)
        for pool in config.kv_pool:
            await self._check_pool_loads(pool, workers_in(pool, config, working))
        return self._report(targets)

    def _report(self, targets: list[CheckTarget]) -> CheckReport:
        """Return the findings by check, in the order in which the checks ran, and then by subject."""
        checks = list(dict.fromkeys(finding.check for finding in self.findings))
        return CheckReport(
            passed=all(finding.result is not CheckResult.FAILED for finding in self.findings),
            workers=[target.facts() for target in targets],
            findings=sorted(self.findings, key=lambda finding: (checks.index(finding.check), finding.subject)),
        )

    async def _reach(self, endpoint: Endpoint) -> list[CheckTarget]:
        """Return an engine's workers, or none if it does not answer."""
        try:
            return await reach(self.client, self.config, endpoint)
        except CheckError as error:
            self.findings.append(Finding("answers", endpoint.id, CheckResult.FAILED, error.detail, error.advice))
            return []

    async def _check_worker(self, target: CheckTarget) -> None:
        """Check that a worker generates, and then run its other checks."""
        try:
            hello = await target.generate(CHAT_PATH, {"messages": HELLO})
            findings = await check_worker(target)
        except CheckError as error:
            may_only_embed = error.status == 404 and not target.is_aggregator  # such a model has no route for chat
            result = CheckResult.WARNING if may_only_embed else CheckResult.FAILED
            self.findings.append(target.finding("answers", result, error.detail, error.advice))
            return
        self.hello_tokens[target.id] = hello.usage.prompt_tokens
        self.findings.append(target.finding("answers", CheckResult.OK, "up and generating"))
        self.findings += findings

    async def _check_handoffs(self, working: list[CheckTarget]) -> None:
        """Hand KV from each aggregator to each combined worker of its model, and time one pair of each aggregator."""
        handoff_type = HANDOFFS[self.config.handoff]
        aggregators = [target for target in working if target.is_aggregator]
        combined = [target for target in working if not target.is_aggregator]
        for aggregator in aggregators:
            stderr.print("Handing KV over...")
            decoders = [target for target in combined if target.model == aggregator.model]
            pairs = [WorkerPair(aggregator, decoder, handoff_type) for decoder in decoders]
            # These can run at once, since each is judged by the counters of a different decode worker.
            results = await asyncio.gather(*(self._check_pair("handoff", pair) for pair in pairs))
            good_pairs = [pair for pair, passed in zip(pairs, results, strict=True) if passed]
            if good_pairs:
                verdict = await check_transfer_speed(good_pairs[0], self.profile, through_pool=False)
                self.findings.append(verdict.about("transfer time", good_pairs[0].id))

    async def _check_pool_loads(self, pool: KvPoolSettings, workers: list[CheckTarget]) -> None:
        """Let each worker of a model write a prompt that the next one loads, and time one such pair."""
        if len(workers) == 1:
            self.findings.append(Finding("pool load", pool.name, CheckResult.SKIPPED, "trying one takes two workers"))
        good_pairs = []
        for model in dict.fromkeys(target.model for target in workers):
            ring = [target for target in workers if target.model == model]
            if len(ring) < 2:
                continue
            stderr.print("Loading KV from the pool...")
            for index, loader in enumerate(ring):
                pair = WorkerPair(ring[index - 1], loader, StoreHandoff)
                if await self._check_pair("pool load", pair):
                    good_pairs.append(pair)
        if good_pairs:
            verdict = await check_transfer_speed(good_pairs[0], self.profile, through_pool=True)
            self.findings.append(verdict.about("pool speed", pool.name))

    async def _check_pair(self, check: str, pair: WorkerPair) -> bool:
        """Try one handoff, record the finding, and return whether it passed."""
        # The router never sends KV between unlike engines, and the KV of a different prompt could harm the receiver.
        if self._signature(pair.prefiller) == self._signature(pair.decoder):
            verdict = await pair.check()
        else:
            verdict = CheckVerdict(CheckResult.SKIPPED, "they differ")
        self.findings.append(verdict.about(check, pair.id))
        return verdict.result is CheckResult.OK

    def _signature(self, target: CheckTarget) -> tuple[object, ...]:
        """Return what must be equal in two workers for one to use the other's KV."""
        return target.identity.engine, target.identity.version, self.hello_tokens[target.id]
