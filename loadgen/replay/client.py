"""Sends one streamed request to an OpenAI-compatible server, and reads its reply."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from router.inputs import InputError

_ROUTER_HEADER_PREFIX = "x-router-"
_ROUTER_HEADERS = ("worker", "prefill-worker", "reason")
_ROUTER_COMMENT_PREFIX = b": x-router-"
_MODELS_TIMEOUT_S = 30
_MAX_ERROR_CHARACTERS = 300


@dataclass(frozen=True)
class Target:
    """The server to send requests to."""

    url: str
    model: str | None = None  # None for the one that the server lists
    api_key: str | None = field(default=None, repr=False)
    chat: bool = True  # if False, prompts go to /v1/completions as token ids
    timeout_s: float | None = None  # for a whole request, on the wall clock

    @property
    def root(self) -> URL:
        """The URL before /v1. Users may give a host, the SDKs' base URL or a whole endpoint."""
        try:
            url = URL(self.url if "://" in self.url else f"http://{self.url}")
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise InputError("--url must look like http://127.0.0.1:8000")
        if url.user or url.password:
            raise InputError("--url holds a password, which would be saved with the run: use --api-key")
        path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        return url.with_path(path)


# The fields that we read from a chunk of a completions or chat stream.


class _ChunkDelta(msgspec.Struct):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _ChunkChoice(msgspec.Struct):
    text: str | None = None
    delta: _ChunkDelta | None = None
    finish_reason: str | None = None

    @property
    def has_token(self) -> bool:
        if self.text:
            return True
        return self.delta is not None and any(msgspec.structs.astuple(self.delta))


class _PromptTokensDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _ChunkUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptTokensDetails | None = None


class _StreamChunk(msgspec.Struct):
    choices: list[_ChunkChoice] | None = None
    usage: _ChunkUsage | None = None
    error: Any = None
    object: str | None = None  # "error" in SGLang's flat form of an error


_decode_chunk = msgspec.json.Decoder(_StreamChunk).decode


@dataclass
class StreamedReply:
    """What a streamed reply has shown so far."""

    headers: dict[str, str] = field(default_factory=dict)  # the router's own headers, without their prefix
    status: int | None = None
    retry_after_s: float | None = None
    first_token_s: float | None = None
    last_token_s: float | None = None
    longest_stall_s: float | None = None  # between two chunks that hold tokens
    token_chunks: int = 0
    finish_reason: str | None = None
    usage: _ChunkUsage = field(default_factory=_ChunkUsage)
    done: bool = False  # whether [DONE] has come
    error: str | None = None
    _unfinished_line: bytes = b""

    def feed(self, data: bytes, now_s: float) -> None:
        """Read the next bytes of the stream, which may be split anywhere."""
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and self.error is None:
                self._read_data(line.removeprefix(b"data:").strip(), now_s)
            elif line.startswith(_ROUTER_COMMENT_PREFIX):
                self._read_router_comment(line.removeprefix(_ROUTER_COMMENT_PREFIX))

    def end(self, now_s: float) -> None:
        """Note that the stream has ended. That is an error unless the reply had ended too."""
        if self._unfinished_line.endswith(b"[DONE]"):
            self.feed(b"\n", now_s)
        is_complete = self.finish_reason or (self.done and self.token_chunks)
        if self.error is None and not is_complete:
            self.error = "the stream ended before the reply did"

    def _read_router_comment(self, comment: bytes) -> None:
        """Read a header that came as an SSE comment, because the request was still queued at its first heartbeat."""
        name, _, value = comment.decode(errors="replace").partition(":")
        if value.strip():
            self.headers[name] = value.strip()
        else:
            self.headers.pop(name, None)

    def _read_data(self, data: bytes, now_s: float) -> None:
        if not data:
            return
        if data == b"[DONE]":
            self.done = True
            return
        try:
            chunk = _decode_chunk(data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            self.error = f"unreadable event: {error}"
            return
        if chunk.error or chunk.object == "error":
            self.error = f"error in the stream: {_error_message(data)}"
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices or ():
            self._read_choice(choice, now_s)

    def _read_choice(self, choice: _ChunkChoice, now_s: float) -> None:
        has_token = choice.has_token
        if has_token:
            self._note_tokens(now_s)
        self.finish_reason = choice.finish_reason or self.finish_reason
        if choice.finish_reason in ("abort", "error"):
            self.error = f"the engine ended the reply with {choice.finish_reason!r}"
        elif self.first_token_s is None and (has_token or choice.finish_reason):
            # The finish counts too, since a short reply can be all special tokens, which have no text.
            self.first_token_s = now_s

    def _note_tokens(self, now_s: float) -> None:
        self.token_chunks += 1
        if self.last_token_s is not None:
            self.longest_stall_s = max(self.longest_stall_s or 0, now_s - self.last_token_s)
        self.last_token_s = now_s


def connect(target: Target) -> aiohttp.ClientSession:
    """Return an HTTP client for the target, which opens a new connection for each request."""
    headers = {}
    if target.api_key:
        key = target.api_key.strip()
        if not (target.api_key.isascii() and key.isprintable()):
            raise InputError("--api-key has a character that cannot be sent in a header")
        headers["authorization"] = f"Bearer {key}"
    # A limit on connections would hide a queue in the client, and reusing them would race the server's idle timer.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=target.timeout_s),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers=headers,
    )


async def find_model(target: Target) -> str:
    """Return the target's model, or else the only one that the server lists.

    In either case this checks, before a run starts, that the server answers and accepts the key.
    """
    url = target.root / "v1/models"
    status, cards = await _model_cards(target)
    if target.model:
        return target.model

    models = [str(card["id"]) for card in cards if "alias_of" not in card]  # the router marks its aliases
    if not models:
        raise InputError(f"{url} answered {status} and lists no model: name one with --model")
    if len(models) > 1:
        raise InputError(f"{url} lists {', '.join(models)}: name one with --model")
    return models[0]


async def find_context(target: Target) -> int | None:
    """Return the context that the server lists for the target's model, or None if it lists none."""
    _, cards = await _model_cards(target)
    context = next((card.get("max_model_len") for card in cards if card["id"] == target.model), None)
    return context if isinstance(context, int) and context > 0 else None


async def _model_cards(target: Target) -> tuple[int, list[dict[str, Any]]]:
    """Return the status of /v1/models, and the entries that it lists."""
    url = target.root / "v1/models"
    timeout = aiohttp.ClientTimeout(total=_MODELS_TIMEOUT_S)
    try:
        async with connect(target) as http, http.get(url, timeout=timeout) as response:
            status = response.status
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise InputError(f"no answer from {url}: {_describe(error)}. Is the server up, and is --url right?") from None
    if status in (401, 403):
        raise InputError(f"{url} answered {status}: give a valid --api-key")
    try:
        return status, [card for card in msgspec.json.decode(body)["data"] if isinstance(card, dict) and "id" in card]
    except (ValueError, LookupError, TypeError):
        return status, []


async def send(
    http: aiohttp.ClientSession,
    url: URL,
    body: bytes,
    session: str | None,
    now: Callable[[], float],
    reply: StreamedReply | None = None,
) -> StreamedReply:
    """Send a request, and read its reply to the end. A failure of the server or the network becomes its `error`.

    A caller that may cancel the request passes its own `reply`, and so keeps what had arrived.
    """
    reply = reply or StreamedReply()
    headers = {"content-type": "application/json", "accept-encoding": "identity"}
    if session is not None:
        headers["x-session-id"] = quote(session, safe="/:@")
    try:
        async with http.post(url, data=body, headers=headers, allow_redirects=False) as response:
            await _read_response(response, reply, now)
    except (aiohttp.ClientError, OSError) as error:
        reply.error = reply.error or _describe(error)
    return reply


async def _read_response(response: aiohttp.ClientResponse, reply: StreamedReply, now: Callable[[], float]) -> None:
    reply.status = response.status
    for name in _ROUTER_HEADERS:
        if value := response.headers.get(_ROUTER_HEADER_PREFIX + name):
            reply.headers[name] = value.encode(errors="replace").decode()  # invalid UTF-8 could not be saved

    if response.status != 200:
        reply.retry_after_s = _retry_after_s(response.headers)
        reply.error = f"HTTP {response.status}: {_error_message(await response.read())}"
    elif response.content_type == "application/json":
        reply.error = f"HTTP 200 without a stream: {_error_message(await response.read())}"
    else:
        async for data in response.content.iter_any():
            reply.feed(data, now())
        reply.end(now())


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    """Return the wait that a refusal asks for. Like the SDKs, prefer the header in milliseconds."""
    for name, unit_s in ("retry-after-ms", 1e-3), ("retry-after", 1):
        with suppress(KeyError, ValueError):
            return float(headers[name]) * unit_s
    return None


def _describe(error: Exception) -> str:
    """Return a network error in words."""
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the connection was cut in mid-reply"
    if isinstance(error, TimeoutError):
        return "timed out"
    return str(error) or type(error).__name__


def _error_message(body: bytes) -> str:
    """Return, on one short line, the message of an error in vLLM's nested form or SGLang's flat one, or the body."""
    try:
        document = msgspec.json.decode(body)
        text = str(document.get("error", document)["message"])
    except (ValueError, LookupError, TypeError, AttributeError):
        text = body.decode(errors="replace")
    one_line = " ".join(text[:_MAX_ERROR_CHARACTERS].split())
    return "".join(filter(str.isprintable, one_line))
