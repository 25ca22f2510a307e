"""The order of the checks. A worker that fails one is spared those that depend on it."""

import asyncio
from dataclasses import dataclass, field

from router.app import require_extras, worker_client
from router.config import Config
from router.console import stderr
from router.engines import Endpoint, EngineClient
from router.preflight.cache import check_worker
from router.preflight.compare import check_alike, check_config
from router.preflight.handoff import check_handoff
from router.preflight.report import Finding, Report, Result
from router.preflight.target import CHAT, CheckError, CheckTarget, reach
from router.profiles import load_profile


async def check_fleet(config: Config) -> Report:
    """Raises InputError for a config that `serve` would refuse."""
    require_extras(config)
    load_profile(config.profile)
    config.tls.for_clients()
    async with worker_client(config) as client:
        return await _Preflight(config, client).run()


@dataclass
class _Preflight:
    _config: Config
    _client: EngineClient
    _findings: list[Finding] = field(default_factory=list)
    _template_tokens: dict[str, int | None] = field(default_factory=dict)  # of each worker that generates

    async def run(self) -> Report:
        config, findings = self._config, self._findings
        stderr.print("Reaching the workers...")
        reached = await asyncio.gather(*map(self._reach, config.aggregators + config.workers))
        targets = [target for ranks in reached for target in ranks]
        findings += check_config(config, targets)

        stderr.print("Trying their caches...")
        await asyncio.gather(*map(self._try_alone, targets))
        working = [target for target in targets if target.id in self._template_tokens]
        findings += check_alike(working, self._template_tokens)

        if aggregators := [target for target in working if target.aggregator]:
            stderr.print("Handing KV over...")
            await asyncio.gather(*(self._try_handoffs(aggregators, home) for home in working if not home.aggregator))

        checks = list(dict.fromkeys(finding.check for finding in findings))
        findings.sort(key=lambda finding: (checks.index(finding.check), finding.subject))
        passed = all(finding.result is not Result.FAILED for finding in findings)
        return Report(passed, [target.facts() for target in targets], findings)

    async def _reach(self, endpoint: Endpoint) -> list[CheckTarget]:
        try:
            return await reach(self._client, self._config, endpoint, endpoint in self._config.aggregators)
        except CheckError as error:
            self._findings.append(Finding("answers", endpoint.id, Result.FAILED, error.detail, error.advice))
            return []

    async def _try_alone(self, target: CheckTarget) -> None:
        try:
            hello, _ = await target.ask(CHAT, {"messages": [{"role": "user", "content": "Hello"}]})
            found = [finding async for finding in check_worker(target)]
        except CheckError as error:
            # A model that only embeds has no route for chat.
            result = Result.WARNING if error.status == 404 and not target.aggregator else Result.FAILED
            self._findings.append(target.found("answers", result, error.detail, error.advice))
        else:
            self._template_tokens[target.id] = hello.prompt_tokens
            self._findings += [target.found("answers", Result.OK, "up and generating"), *found]

    async def _try_handoffs(self, aggregators: list[CheckTarget], home: CheckTarget) -> None:
        """One at a time, so that the home's counters tell them apart."""
        for aggregator in aggregators:
            # KV is never sent between unlike engines, and KV of another prompt could harm the home.
            if aggregator.model == home.model:
                alike = self._kind(aggregator) == self._kind(home)
                found = await check_handoff(aggregator, home) if alike else (Result.SKIPPED, "they differ", None)
                self._findings.append(Finding("handoff", f"{aggregator.id} → {home.id}", *found))

    def _kind(self, target: CheckTarget) -> tuple[object, ...]:
        return target.engine, target.identity.version, self._template_tokens[target.id]
