"""The soak's clients. They hold conversations in every dialect, and check each reply."""

import asyncio
import random
import re
from collections import Counter
from typing import Any

import aiohttp

from loadgen.fleet import UNREACHABLE_HOST, expected_reply
from router.proxy.upstream.failures import MAX_CRASHES
from tests.rig import PATHS, Answer, body, until, words

CLIENT_COUNT = 48
HANG_S = 60
"""A reply that takes longer than this counts as a violation."""
ADAPTER = "adapter"
"""A LoRA adapter that every worker serves."""
BLAMED_FOR_CRASHES = b"Workers keep crashing on this request"
"""The message of `request_kills_workers`. Anthropic's errors have no code."""
UNKNOWN_MODEL = "nobody"

FIRST_TURN_WORDS = {20: 59, 700: 30, 1600: 9, 7000: 2}
"""The lengths of first turns, and how many in 100 have each."""
MAX_TURNS = 6
STREAMED_SHARE = 0.7
LONG_REPLY_SHARE = 0.15
UNKNOWN_MODEL_SHARE = 0.01
ADAPTER_SHARE = 0.05
FAILS_EVERYWHERE_SHARE = 0.01
IMPATIENT_SHARE = 0.15
IMPATIENT_MEAN_WAIT_S = 1 / 30

LAST_EVENTS = {
    "chat": b"[DONE]",
    "completions": b"[DONE]",
    "responses": b"response.completed",
    "messages": b"message_stop",
}


class SoakClients:
    """Sends a fixed number of requests. Each has a prompt of its own, so a reply that is mixed up is noticed."""

    def __init__(self, client: aiohttp.ClientSession, total: int, seed: int, spared_url: str) -> None:
        self.total = total
        self.sent = 0
        self.outcomes: Counter[str] = Counter()
        self.violations: list[str] = []
        self.worker_deaths = 0  # so far, as the faults count them
        self._client = client
        self._seed = seed
        self._spared_url = spared_url
        self._sessions = 0

    async def wait_until_sent(self, requests: int) -> None:
        await until(lambda: self.sent >= requests, None)

    async def run_one(self) -> None:
        """Be one client, which holds a conversation after another until all the requests are sent."""
        while self.sent < self.total:
            self._sessions += 1
            await self._converse(name=f"{self._seed}-{self._sessions}")

    async def _converse(self, name: str) -> None:
        rng = random.Random(name)
        dialect = rng.choice(list(PATHS))
        session_header = rng.choice([{"x-session-id": name}, {}])
        (length,) = rng.choices(list(FIRST_TURN_WORDS), weights=list(FIRST_TURN_WORDS.values()))
        messages = [name + words(length, name)]
        for turn in range(rng.randint(1, MAX_TURNS)):
            if self.sent >= self.total:
                return
            self.sent += 1
            document = _draw_request(dialect, messages, rng)
            headers = session_header | {"x-request-id": f"{name}-{turn}"}
            is_impatient = rng.random() < IMPATIENT_SHARE
            timeout_s = rng.expovariate(1 / IMPATIENT_MEAN_WAIT_S) if is_impatient else HANG_S
            outcome = await self._send(dialect, document, headers, timeout_s)
            self.outcomes[outcome] += 1
            messages += [words(10, rng.random()), words(20, rng.random())]

    async def _send(self, dialect: str, document: dict[str, Any], headers: dict[str, str], timeout_s: float) -> str:
        """Send one request, and return its outcome. Anything that the router must not do is noted as a violation."""
        request_id = headers["x-request-id"]
        deaths_before = self.worker_deaths
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._client.post(PATHS[dialect], json=document, headers=headers) as reply,
            ):
                answer = Answer(reply.status, reply.headers, await reply.read())
            assert answer.headers["x-request-id"] == request_id, "the reply has another request's id"
            if BLAMED_FOR_CRASHES in answer.data and self.worker_deaths - deaths_before >= MAX_CRASHES:
                return "met two workers' deaths by chance"
            return self._check_answer(dialect, document, answer)
        except Exception as error:
            if isinstance(error, TimeoutError) and timeout_s < HANG_S:
                return "client left"
            self.violations.append(f"request {request_id} ({dialect}): {error!r}")
            return "violation"

    def _check_answer(self, dialect: str, document: dict[str, Any], answer: Answer) -> str:
        """Return the outcome of a request, or raise AssertionError if the router may not answer it so."""
        if document["model"] == UNKNOWN_MODEL:
            assert answer.status == 404, answer.data
            assert UNKNOWN_MODEL in answer.error["message"], answer.data
            return "refused as it should be"
        if "user" in document:
            assert answer.error["message"], answer.data
            return "failed on every worker, as it should"

        text = answer.text
        expected = expected_reply(PATHS[dialect], document)
        if re.search(rb'"error": ?\{', answer.data):
            assert text, f"it failed before its first token: {answer.error}"
            assert answer.error["message"], "its error has no message"
            assert expected.startswith(text), f"{text!r} is not the start of its reply"
            assert answer.headers.get("x-router-worker") != self._spared_url, f"cut without cause: {answer.error}"
            return "cut, with an error event"
        assert text == expected, f"{text!r} is not its reply"
        if document["stream"]:
            assert LAST_EVENTS[dialect] in answer.data, "the stream has no last event"
        return "correct reply"


def _draw_request(dialect: str, messages: list[str], rng: random.Random) -> dict[str, Any]:
    document: dict[str, Any] = body(dialect, *messages, stream=rng.random() < STREAMED_SHARE, store=False)
    if rng.random() < LONG_REPLY_SHARE:
        limit_field = "max_output_tokens" if dialect == "responses" else "max_tokens"
        document |= {"min_tokens": 300, limit_field: 400}
    if rng.random() < UNKNOWN_MODEL_SHARE:
        document["model"] = UNKNOWN_MODEL
    elif rng.random() < ADAPTER_SHARE:
        document["model"] = ADAPTER
    elif rng.random() < FAILS_EVERYWHERE_SHARE:
        document["user"] = f"http{UNREACHABLE_HOST}"  # a simulated worker fails any request that holds this text
    return document
