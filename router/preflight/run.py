"""The order of the checks. A worker that fails one is spared those that depend on it."""

import asyncio

from router.app import require_extras, worker_client
from router.config import Config
from router.console import stderr
from router.engines.client import EngineClient
from router.engines.endpoint import Endpoint
from router.preflight.cache import check_worker
from router.preflight.compare import check_alike, check_config
from router.preflight.handoff import check_handoff
from router.preflight.report import Finding, Report, Result
from router.preflight.subject import CHAT, Subject, Trouble, reach
from router.profiles import load_profile


async def check_fleet(config: Config) -> Report:
    """Raises InputError for a config that `serve` would refuse."""
    require_extras(config)
    load_profile(config.profile)
    config.tls.for_clients()
    async with worker_client(config) as client:
        return await _Preflight(config, client).run()


class _Preflight:
    def __init__(self, config: Config, client: EngineClient) -> None:
        self._config = config
        self._client = client
        self._findings: list[Finding] = []
        self._template_tokens: dict[str, int | None] = {}
        """Of each worker that generates."""

    async def run(self) -> Report:
        config, findings = self._config, self._findings
        stderr.print("Reaching the workers...")
        reached = await asyncio.gather(*map(self._reach, config.aggregators + config.workers))
        subjects = [subject for ranks in reached for subject in ranks]
        findings += check_config(config, subjects)

        stderr.print("Trying their caches...")
        await asyncio.gather(*map(self._try_alone, subjects))
        working = [subject for subject in subjects if subject.id in self._template_tokens]
        findings += check_alike(working, self._template_tokens)

        if aggregators := [subject for subject in working if subject.aggregator]:
            stderr.print("Handing KV over...")
            await asyncio.gather(*(self._try_handoffs(aggregators, home) for home in working if not home.aggregator))

        checks = list(dict.fromkeys(finding.check for finding in findings))
        findings.sort(key=lambda finding: (checks.index(finding.check), finding.subject))
        passed = all(finding.result is not Result.FAILED for finding in findings)
        return Report(passed, [subject.facts() for subject in subjects], findings)

    async def _reach(self, endpoint: Endpoint) -> list[Subject]:
        try:
            return await reach(self._client, self._config, endpoint, endpoint in self._config.aggregators)
        except Trouble as trouble:
            self._findings.append(Finding("answers", endpoint.id, Result.FAILED, trouble.detail, trouble.advice))
            return []

    async def _try_alone(self, subject: Subject) -> None:
        try:
            hello = await subject.ask(CHAT, {"messages": [{"role": "user", "content": "Hello"}]})
            found = [finding async for finding in check_worker(subject)]
        except Trouble as trouble:
            # A model that only embeds has no route for chat.
            result = Result.WARNING if trouble.status == 404 and not subject.aggregator else Result.FAILED
            self._findings.append(subject.found("answers", result, trouble.detail, trouble.advice))
        else:
            self._template_tokens[subject.id] = hello.usage.prompt_tokens
            self._findings += [subject.found("answers", Result.OK, "up and generating"), *found]

    async def _try_handoffs(self, aggregators: list[Subject], home: Subject) -> None:
        """One at a time, so that the home's counters tell them apart."""
        for aggregator in aggregators:
            # KV is never sent between unlike engines, and KV of another prompt could harm the home.
            if self._kind(aggregator) == self._kind(home):
                self._findings.append(await check_handoff(aggregator, home))
            elif aggregator.model == home.model:
                self._findings.append(Finding("handoff", f"{aggregator.id} → {home.id}", Result.SKIPPED, "they differ"))

    def _kind(self, subject: Subject) -> tuple[object, ...]:
        return subject.model, subject.engine, subject.identity.version, self._template_tokens[subject.id]
