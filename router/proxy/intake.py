"""From a client's bytes to a typed request, within the limits."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from aiohttp import web
from aiohttp.http import HttpProcessingError

from router.core.blocks import chain_seed
from router.core.request import Request
from router.core.tokens import Estimate, TokenEstimator
from router.dialects.base import Dialect
from router.dialects.body import REMOVE, Body, Edits
from router.dialects.errors import ApiError
from router.dialects.json_text import TooDeep
from router.dialects.prompt import Prompt, PromptReader
from router.dialects.session_names import session_name
from router.proxy import compression
from router.proxy.gate import Ticket
from router.proxy.models import Models
from router.proxy.settings import Limits

THREAD_BYTES = 2**20
"""A larger body is parsed in a thread, which lets other streams run between the steps of the parse."""


@dataclass(slots=True)
class Call:
    request: Request
    body: Body | None
    """Dropped once no retry can need it."""
    edits: Edits
    """For every leg."""
    usage_edits: Edits
    """For the home, where the client did not ask for usage."""
    prompt: Prompt
    estimate: Estimate | None = None
    named_by: str = "prompt"
    session_id: str = ""
    previous_response: str | None = None
    stores: bool = False

    @classmethod
    def about(cls, response_id: str) -> "Call":
        """Reads or cancels a stored response."""
        request = Request("", (), 0, 0, may_hand_off=False, streams=False, generates=False)
        return cls(request, None, {}, {}, Prompt((), 0), previous_response=response_id)


class Intake:
    def __init__(self, models: Models, limits: Limits, block_size: int, session_headers: Sequence[str]) -> None:
        self.estimators: defaultdict[str, TokenEstimator] = defaultdict(TokenEstimator)
        self._models = models
        self._limits = limits
        self._session_headers = session_headers
        self._reader = PromptReader(block_size, limits.max_json_depth)
        self._large = ThreadPoolExecutor(1)  # one at a time: a parse takes several times the body's size in memory

    async def receive(self, http: web.BaseRequest, ticket: Ticket) -> bytes:
        """The body, decompressed. Its bytes are held on the ticket."""
        encoding = http.headers.get("content-encoding", "identity").lower()
        if encoding == "identity":
            return await self._read(http, ticket)
        if encoding not in compression.DECOMPRESSORS:
            message = f"Content-Encoding must be one of {', '.join(compression.DECOMPRESSORS)}, or absent."
            raise ApiError(415, "unknown_encoding", message)
        packed, most = await self._read(http, ticket), self._limits.max_body_bytes
        data = compression.inflate(packed, encoding, THREAD_BYTES)
        if len(data) > THREAD_BYTES:
            data = await asyncio.wrap_future(self._large.submit(compression.inflate, packed, encoding, most))
        self._check_size(len(data))
        ticket.free_bytes()
        ticket.hold_bytes(len(data))
        return data

    async def parse(self, data: bytes, dialect: Dialect, http: web.BaseRequest) -> Call:
        try:
            if len(data) < THREAD_BYTES:
                call = self._parse(data, dialect, http)
            else:
                call = await asyncio.wrap_future(self._large.submit(self._parse, data, dialect, http))
        except (TooDeep, RecursionError):
            message = f"The JSON is nested more than {self._limits.max_json_depth} deep (limits.max_json_depth)."
            raise ApiError(400, "json_too_deep", message) from None
        except ValueError as error:
            raise ApiError(400, "invalid_json", f"The body is not a valid JSON object: {error}") from None
        request = call.request
        if call.prompt.makeup:
            call.estimate = self.estimators[request.model].estimate(request.blocks, call.prompt.makeup)
            request.tokens, request.known = call.estimate.tokens, call.estimate.known
        return call

    def learn(self, call: Call, prompt_tokens: int) -> None:
        prompt = call.prompt
        # A stored response's tokens are counted by the engine, but are not in the body.
        if prompt.makeup and call.estimate and not call.previous_response:
            estimator = self.estimators[call.request.model]
            estimator.learn(prompt.blocks, prompt.length, prompt.makeup, call.estimate.base, prompt_tokens)

    async def _read(self, http: web.BaseRequest, ticket: Ticket) -> bytes:
        """Only bytes that have come are held, or a few headers could claim all the memory."""
        self._check_size(http.content_length or 0)
        ticket.check_room(http.content_length or 0)
        if http.headers.get("expect", "").lower() == "100-continue" and http.transport:
            http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks, size = [], 0
        try:
            async with asyncio.timeout(None if http.content.is_eof() else self._limits.body_read_s):
                while chunk := await http.content.readany():
                    size += len(chunk)
                    self._check_size(size)
                    ticket.hold_bytes(len(chunk))
                    chunks.append(chunk)
            return b"".join(chunks)
        except TimeoutError:
            raise ApiError(408, "body_timeout", "The body took too long to arrive (limits.body_read_s).") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "invalid_body", "The body is cut short, or its chunks are malformed.") from None

    def _check_size(self, size: int) -> None:
        if size > (most := self._limits.max_body_bytes):
            raise ApiError(413, "body_too_large", f"The body is over {most} bytes (limits.max_body_bytes).")

    def _parse(self, data: bytes, dialect: Dialect, http: web.BaseRequest) -> Call:
        if len(data) > (most := self._limits.max_json_values) and sum(map(data.count, b",[{")) > most:
            raise ApiError(413, "too_many_values", f"The body has over {most} values (limits.max_json_values).")
        body = self._reader.split(data, dialect.conversation)
        self._reader.check_depth(body, skip=dialect.conversation)
        edits = _without_transfer_fields(body)
        asked = body.text("model")
        model, listed = self._models.resolve(asked)
        if model != asked and (asked or (self._models.default and dialect.names_model)):
            edits["model"] = model

        seed = chain_seed(model, *map(body.get, ("cache_salt", "extra_key", "lora_path", "chat_template")))
        prompt = dialect.prompt(body, seed, self._reader)
        name, named_by = session_name(model, http.headers, self._session_headers, body)
        streams = dialect.generates and body.flag("stream")
        request = Request(
            model=listed,
            blocks=prompt.blocks,
            tokens=prompt.tokens or 0,
            length=prompt.length,
            session_name=name if dialect.generates else None,
            opening=prompt.opening,
            may_hand_off=prompt.single and dialect.may_hand_off(body),
            streams=streams,
            generates=dialect.generates,
        )
        call = Call(request, body, edits, dialect.ask_for_usage(body) if streams else {}, prompt)
        call.named_by = named_by
        if dialect.stores:
            call.previous_response, call.stores = body.text("previous_response_id"), body.get("store") is not False
        return call


def _without_transfer_fields(body: Body) -> dict[str, object]:
    """A client's own transfer params could crash an engine, or make it dial any address."""
    edits: dict[str, object] = {
        key: REMOVE for key in body.fields if key == "kv_transfer_params" or key.startswith("bootstrap_")
    }
    extras = body.get("vllm_xargs")
    if isinstance(extras, dict) and "kv_transfer_params" in extras:
        edits["vllm_xargs"] = {key: value for key, value in extras.items() if key != "kv_transfer_params"}
    return edits
