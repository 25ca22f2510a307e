"""The link to Valkey: a channel for news, and a capped stream of recent facts for replicas that missed the news.

No request waits for it. Any failure drops the link, and each new link starts by writing what this replica knows to
the history and reading what the others know. So a late start, an outage and a wiped store are all mended one way.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import msgspec
from valkey.asyncio import Valkey
from valkey.asyncio.client import Pipeline, PubSub

from router.cluster.news import VERSION, Fact, News, Turn
from router.cluster.settings import ValkeySettings
from router.core.worker import Load

TIMEOUT_S = 2.0
"""A slower store counts as down: its news would be too old to route by."""
RETRY_S = 1.0
HEARTBEAT_S = 0.5
GATHER_S = 0.005
"""Least time between two messages, which bounds their cost on a busy router."""
HISTORY_FACTS = 20_000
HISTORY_TTL_S = 3600
PAGE = 200

log = logging.getLogger(__name__)
_encode = msgspec.msgpack.encode
_NEWS, _FACT = msgspec.msgpack.Decoder(News), msgspec.msgpack.Decoder(Fact)


class Replica(Protocol):
    def loads(self) -> dict[str, Load]: ...
    def known(self) -> Sequence[Fact]: ...
    def hear(self, news: News) -> None: ...
    async def catch_up(self, history: Sequence[tuple[Fact, float]]) -> None:
        """Each fact comes with the seconds for which it has lain in the store."""

    def cut_off(self) -> None: ...


class Store:
    def __init__(self, settings: ValkeySettings, replica: Replica, load_interval_s: float) -> None:
        self.id = secrets.token_hex(8)
        self.up = False
        self.damaged = 0
        self._settings = settings
        self._replica = replica
        self._load_interval_s = load_interval_s
        self._channel, self._history, self._mark = (
            f"{settings.prefix}:v{VERSION}:{name}" for name in ("news", "history", f"replica:{self.id}")
        )
        self._outbox: list[Fact] = []
        self._has_news, self._behind = asyncio.Event(), asyncio.Event()
        self._must_retell = self._has_retold = False

    def tell(self, fact: Fact) -> None:
        if self.up:
            self._outbox.append(fact)
            self._has_news.set()

    async def run(self) -> None:
        warned = False
        while True:
            try:
                await self._link()
            except Exception as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    return  # an error in closing has taken the cancellation's place
                if not warned or self.up:
                    problem, warned = str(error) or f"no answer in {TIMEOUT_S:g} s", True
                    log.warning("Valkey cannot be used, so this replica routes alone: %s", problem)
            finally:
                self.up = False
                self._outbox.clear()
                self._replica.cut_off()
            await asyncio.sleep(RETRY_S)

    async def _link(self) -> None:
        url, password = self._settings.url.get_secret_value(), self._settings.password
        client = Valkey.from_url(
            url,
            password=password and password.get_secret_value().strip(),
            socket_timeout=None,  # see _in_time
            socket_connect_timeout=TIMEOUT_S,
            # By default the client takes any trusted certificate, whatever host it names.
            **({"ssl_check_hostname": True} if url.startswith(("valkeys:", "rediss:")) else {}),
        )
        async with client, client.pubsub() as channel:
            await _in_time(channel.subscribe(self._channel))
            await channel.get_message(timeout=TIMEOUT_S)  # from here on, no news is missed
            await self._publish(client)
            log.info("sharing sessions and load through Valkey")
            self.up = self._must_retell = True
            self._behind.set()
            tasks = list(map(asyncio.create_task, (self._listen(channel), self._speak(client), self._mend(client))))
            try:
                await asyncio.gather(*tasks)  # a TaskGroup can lose a cancellation that meets an error
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def _listen(self, channel: PubSub) -> None:
        """A replica hears its own heartbeats too, so silence means that the link is dead."""
        while message := await channel.get_message(timeout=TIMEOUT_S):
            if message["type"] == "message" and (news := self._decode(_NEWS, message["data"])):
                self._replica.hear(news)
                if news.retold and news.replica != self.id:
                    self._behind.set()
        raise TimeoutError

    async def _speak(self, client: Valkey) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._load_interval_s if self._replica.loads() else HEARTBEAT_S):
                    await self._has_news.wait()
            await self._publish(client)
            await asyncio.sleep(GATHER_S)

    async def _publish(self, client: Valkey) -> None:
        news = News(self.id, self._replica.loads(), self._outbox, self._has_retold)
        self._outbox, self._has_retold = [], False
        self._has_news.clear()
        batch = client.pipeline(transaction=False)
        batch.set(self._mark, 1, ex=HISTORY_TTL_S, get=True)
        batch.publish(self._channel, _encode(news))
        lasting = [fact for fact in news.facts if not (isinstance(fact, Turn) and fact.open)]
        was_marked, *_ = await self._record(batch, lasting)
        if not was_marked:  # the store has been wiped
            self._must_retell = True
            self._behind.set()

    async def _record(self, batch: Pipeline, facts: Sequence[Fact]) -> list[Any]:
        for fact in facts:
            batch.xadd(self._history, {"fact": _encode(fact)}, maxlen=HISTORY_FACTS)
        if facts:
            batch.expire(self._history, HISTORY_TTL_S)
        # The library's own error would quote the command, and so put a session's name in the log.
        replies: list[Any] = await _in_time(batch.execute(raise_on_error=False))
        if error := next((reply for reply in replies if isinstance(reply, Exception)), None):
            raise error
        return replies

    async def _mend(self, client: Valkey) -> None:
        while await self._behind.wait():
            self._behind.clear()
            if self._must_retell:
                self._must_retell, facts = False, self._replica.known()
                for start in range(0, len(facts), PAGE):
                    await self._record(client.pipeline(transaction=False), facts[start : start + PAGE])
                self._has_retold = bool(facts)
                self._has_news.set()
            await self._replica.catch_up(await self._read_history(client))

    async def _read_history(self, client: Valkey) -> list[tuple[Fact, float]]:
        """An entry's id holds the store's own time, so replicas need no common clock."""
        dated, before = [], "+"
        while page := await _in_time(client.xrevrange(self._history, before, count=PAGE)):
            for entry_id, fields in page:
                if fact := self._decode(_FACT, fields.get(b"fact", b"")):
                    dated.append((fact, int(entry_id.partition(b"-")[0]) / 1e3))
            before = f"({page[-1][0].decode()}"
        seconds, microseconds = await _in_time(client.time())
        return [(fact, max(0, seconds + microseconds / 1e6 - at)) for fact, at in reversed(dated)]

    def _decode(self, decoder: msgspec.msgpack.Decoder[Any], data: bytes) -> Any:
        try:
            return decoder.decode(data)
        except (msgspec.DecodeError, ValueError, RecursionError):
            self.damaged += 1
            return None


async def _in_time(call: Awaitable[Any]) -> Any:
    """The client's own `socket_timeout` uses `wait_for`, which can swallow a cancellation before Python 3.12."""
    async with asyncio.timeout(TIMEOUT_S):
        return await call
