"""A worker under test: how the checks reach it, send it a request, and see what that did to its counters."""

import asyncio
import time
from dataclasses import dataclass
from typing import NamedTuple

from router.backends import CounterRises
from router.check.errors import CheckError, expect_answer, refusal
from router.check.findings import CheckResult, Finding, WorkerFacts
from router.config import Config
from router.engines import (
    ADAPTERS,
    Endpoint,
    EngineAdapter,
    EngineClient,
    EngineMetrics,
    Fields,
    Identity,
    ServerFlags,
    identify,
)
from router.protocols import DIALECTS, MESSAGES_PATH, Body, Edits, as_dict, dumps, try_loads
from router.request import Usage

SPARE_TOKENS = 320  # room in the context for a template, a tool and a second turn

# What is assumed of a worker that does not say.
_DEFAULT_BLOCK_SIZE = 64
_DEFAULT_CONTEXT = 2048

_WANTED_BLOCKS = 4  # in a prompt: enough to show a cache hit, and few enough for a slow engine
_LEAST_BLOCKS = 3

# An engine's counters can show a request a few seconds after its reply.
_COUNTER_POLLS = 30
_COUNTER_POLL_S = 0.1

_PROBES_TO_REACH = 3  # the model list, the health route and the metrics


class OneTokenReply(NamedTuple):
    usage: Usage
    document: Fields


class MeasuredReply(NamedTuple):
    """A reply's usage, how long the reply took, and how the worker's counters rose meanwhile."""

    usage: Usage
    seconds: float
    rises: CounterRises

    @property
    def cached_tokens(self) -> int | None:
        """The tokens that the request found cached: by its usage, or else by the counters. None if neither says."""
        if self.usage.cached_tokens is not None:
            return self.usage.cached_tokens
        return None if self.rises.hit_tokens is None else round(self.rises.hit_tokens)


@dataclass(frozen=True)
class CheckTarget:
    """A worker that has answered its probes. Each method that calls it raises CheckError if that fails."""

    client: EngineClient
    config: Config
    endpoint: Endpoint
    is_aggregator: bool
    identity: Identity
    metrics: EngineMetrics  # as they were before the checks

    @property
    def id(self) -> str:
        return self.endpoint.id

    @property
    def adapter(self) -> EngineAdapter:
        return ADAPTERS[self.identity.engine]

    @property
    def model(self) -> str:
        """The model to try: the default model, or else the first. Engines list the base model before its LoRAs."""
        default = self.config.default_model
        if default and default in self.identity.models:
            return default
        return next(iter(self.identity.models))

    @property
    def prompt_words(self) -> int:
        """The length of the prompts with which the worker's cache is tried."""
        wanted = max(self.adapter.least_trial_tokens, _WANTED_BLOCKS * self._block_size)
        room = (self.identity.context or _DEFAULT_CONTEXT) - SPARE_TOKENS
        return min(wanted, room)

    @property
    def context_is_too_short(self) -> bool:
        """Whether no prompt that fits is long enough to show a cache hit."""
        return self.prompt_words < _LEAST_BLOCKS * self._block_size

    @property
    def _block_size(self) -> int:
        return self.metrics.block_size or _DEFAULT_BLOCK_SIZE

    def facts(self) -> WorkerFacts:
        return WorkerFacts(
            worker=self.id,
            role="aggregator" if self.is_aggregator else "combined",
            engine=self.identity.engine,
            version=self.identity.version,
            models=list(self.identity.models),
            context=self.identity.context,
            kv_tokens=self.metrics.kv_tokens,
        )

    def finding(self, check: str, result: CheckResult, detail: str, advice: str | None = None) -> Finding:
        """Return a finding about this worker."""
        return Finding(check, self.id, result, detail, advice)

    async def post(self, path: str, body: bytes) -> tuple[int, bytes]:
        """Send a body as it is, and return the reply's status and body."""
        async with expect_answer(self.config.failures.hang_s):
            return await self.client.call(self.endpoint.url + path, body, self.endpoint.headers)

    async def generate(self, path: str, fields: Fields, edits: Edits | None = None) -> OneTokenReply:
        """Ask for one token. The body gets the edits that the router would make for this engine, and then `edits`."""
        dialect = DIALECTS[path]
        body = Body(dumps({"model": self.model, "max_tokens": 1, **fields}))
        flags_matter = path == MESSAGES_PATH and self.adapter.flags_change_prompts
        flags = await self.read_flags() if flags_matter else ServerFlags()
        engine_edits = self.adapter.request_edits(dialect, body, self.endpoint, flags)
        status, reply = await self.post(path, body.edited({**engine_edits, **(edits or {})}))
        if status != 200:
            raise refusal(path, status, reply)
        document = as_dict(try_loads(reply))
        return OneTokenReply(dialect.usage(document), document)

    async def measure(self, path: str, fields: Fields, edits: Edits | None = None) -> MeasuredReply:
        """Ask for one token as `generate` does, time the reply, and wait until the worker's counters show it."""
        before = await self.read_metrics()
        sent_at = time.perf_counter()
        reply = await self.generate(path, fields, edits)
        seconds = time.perf_counter() - sent_at
        for _ in range(_COUNTER_POLLS):
            after = await self.read_metrics()
            if after.progress is None or after.progress != before.progress:
                break
            await asyncio.sleep(_COUNTER_POLL_S)
        return MeasuredReply(reply.usage, seconds, CounterRises.between(before, after))

    async def require_accepted(self, path: str, fields: Fields) -> None:
        """Send a request for a stream, and hang up as soon as the engine has accepted it."""
        headers = {"Content-Type": "application/json", **self.client.auth, **self.endpoint.headers}
        body = dumps({"model": self.model, "stream": True, **fields})
        async with expect_answer(self.config.failures.hang_s):
            reply = await self.client.send("POST", self.endpoint.url + path, headers, body, fresh=True)
            async with reply:
                if reply.status != 200:
                    raise refusal(path, reply.status, await reply.read())

    async def read_metrics(self) -> EngineMetrics:
        async with expect_answer(self.config.failures.hang_s):
            return await self.adapter.read_metrics(self.client, self.endpoint)

    async def read_flags(self) -> ServerFlags:
        async with expect_answer(self.config.failures.hang_s):
            return await self.adapter.read_flags(self.client, self.endpoint, self.model)


async def reach(client: EngineClient, config: Config, endpoint: Endpoint) -> list[CheckTarget]:
    """Probe an engine of the config, and return a target for each of its data-parallel ranks. Raises CheckError."""
    is_aggregator = endpoint in config.aggregators
    async with expect_answer(_PROBES_TO_REACH * config.failures.probe_timeout_s):
        identity = await identify(client, endpoint)
        adapter = ADAPTERS[identity.engine]
        await adapter.check_health(client, endpoint)
        metrics = await adapter.read_metrics(client, endpoint)
        ranks = metrics.ranks
        if endpoint.rank is not None and ranks and endpoint.rank not in ranks:
            raise CheckError(f"its ranks are {', '.join(map(str, ranks))}", "Correct its rank, or leave that out.")
        if metrics.asleep:
            raise CheckError("it is asleep", "Wake it with a POST to its /wake_up.")
        if endpoint.rank is not None or len(ranks) < 2:
            return [CheckTarget(client, config, endpoint, is_aggregator, identity, metrics)]

        targets = []
        for rank in ranks:
            rank_endpoint = endpoint.model_copy(update={"rank": rank})
            rank_metrics = await adapter.read_metrics(client, rank_endpoint)
            targets.append(CheckTarget(client, config, rank_endpoint, is_aggregator, identity, rank_metrics))
        return targets
