"""Parses a body into what the scheduler needs (model, prompt blocks, session) and the edits that workers need."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
from aiohttp import web

from router.backends import ModelResolver
from router.kvcache import chain_seed
from router.protocols import (
    REMOVE,
    ApiError,
    Body,
    Dialect,
    Edits,
    Form,
    Prompt,
    PromptReader,
    TooDeep,
    as_dict,
    encode_edits,
    header_session_digest,
    session_name,
)
from router.proxy.auth import isolation
from router.proxy.auth.callers import Caller
from router.proxy.limits import Permit
from router.proxy.parsing.body import receive_body
from router.proxy.parsing.lanes import Bounds, ParseLanes
from router.proxy.settings import Limits
from router.request import Request
from router.scheduling import Fleet, TokenEstimate, TokenEstimator

SAMPLE_STEP = 97  # a sample of a body's bytes chooses its lane: counting all its values would cost as much as a parse
MAX_FIELDS = 1000  # at the top of a body. Each is kept as an object for as long as the body is
_CACHE_FIELDS = ("extra_key", "lora_path", "chat_template")  # like the salt, each gives a prompt other cache blocks
_TEMPLATE_FIELDS = (  # a chat template may print these, though they are no part of the prompt's blocks
    "chat_template_kwargs",
    "documents",
    "output_config",
    "reasoning",
    "reasoning_effort",
    "response_format",
    "thinking",
    "tool_choice",
)
_TRANSFER_PREFIXES = ("kv_transfer_", "ec_transfer_", "bootstrap_")


@dataclass(slots=True)
class ParsedRequest:
    """A request as the scheduler sees it, and all else that the proxy has read from its body."""

    request: Request
    body: Body | None  # dropped once no retry can need it
    prompt: Prompt
    edits: Edits  # for every leg
    usage_edits: Edits  # for the leg to the home, if a stream's client did not ask for usage
    named_by: str = "prompt"  # what identifies its session
    client_session: str | None = None  # as in `SessionName`, and so is the next
    client_parent: str | None = None
    computes: bool = False  # whether it runs the model; a read of a stored response does not
    keeps_aborts: bool = False  # whether a reply that the engine aborted goes to the client unchanged
    has_rid: bool = False  # whether the client has named it, as /abort_request needs
    template_options: int = 0  # a hash of the `_TEMPLATE_FIELDS`

    # For the Responses API.
    previous_response: str | None = None  # the id of the stored response that it continues, reads or cancels
    stores: bool = False  # whether the worker may store its response
    background: bool = False  # whether the engine goes on generating after it has answered

    # For counting its tokens.
    estimate: TokenEstimate | None = None  # for a prompt that is text
    samples: int = 1  # replies that the engine generates side by side
    unplaced_tokens: int = 0  # estimated, of an input that is not read as a prompt, or of a stored history

    @property
    def input_tokens(self) -> int:
        return self.request.tokens + self.unplaced_tokens

    @classmethod
    def for_stored_response(cls, response_id: str, caller: Caller) -> "ParsedRequest":
        """Return a request that reads or cancels a stored response. It has no body."""
        request = Request(model="", blocks=(), tokens=0, length=0, may_hand_off=False, streams=False, generates=False)
        caller.apply_to(request)
        return cls(
            request=request,
            body=None,
            prompt=Prompt((), 0),
            edits={},
            usage_edits={},
            keeps_aborts=True,
            previous_response=response_id,
        )

    def teach(self, estimator: TokenEstimator, prompt_tokens: int) -> None:
        """Give the token estimator the engine's count for this prompt.

        A request that continues a stored response is left out, since the engine also counts that response's tokens.
        """
        prompt = self.prompt
        if prompt.features and self.estimate and not self.previous_response:
            estimator.learn(prompt.blocks, prompt.length, prompt.features, self.estimate.base, prompt_tokens)


class Parser:
    """Reads and parses request bodies, within the limits."""

    def __init__(
        self, models: ModelResolver, fleet: Fleet, limits: Limits, block_size: int, session_headers: Sequence[str]
    ) -> None:
        self._models = models
        self._fleet = fleet
        self._limits = limits
        self._block_size = block_size
        self.lanes = ParseLanes(limits)
        self.configure(session_headers)

    def configure(self, session_headers: Sequence[str]) -> None:
        """Apply the session headers and the current limits, at the start and after each reload."""
        self._session_headers = session_headers
        self._reader = PromptReader(self._block_size, self._limits.max_json_depth, self._limits.max_media_parts)
        self.lanes.set_limits(self._limits)

    def client_session_in_headers(self, http: web.BaseRequest) -> str | None:
        """Return the digest of the session id in a request's headers, if they have one."""
        return header_session_digest(http.headers, self._session_headers)

    async def receive(self, http: web.BaseRequest, permit: Permit) -> bytes:
        """Return a request's body, decompressed. Its bytes count against the permit."""
        return await receive_body(http, permit, self._limits, self.lanes)

    async def parse(
        self, data: bytes, dialect: Dialect, http: web.BaseRequest, caller: Caller, client: str = ""
    ) -> ParsedRequest:
        """Return the parsed request, or raise ApiError. The CPU time counts against `client`.

        If the model may be one that a worker has only just loaded, the workers are asked and the body is parsed again.
        """
        work = partial(self._parse_if_within, data, dialect, http, caller)
        try:
            parsed = await self.lanes.run(client, len(data), work)
        except ApiError as error:
            if error.code != "model_not_found" or not await self._models.refresh():
                raise
            parsed = await self.lanes.run(client, len(data), work)
        asked_model = parsed.body.text("model") if parsed and parsed.body else None
        if self._models.may_be_new(asked_model) and await self._models.refresh():
            parsed = await self.lanes.run(client, len(data), work)
        assert parsed  # the heavy lane takes any body that has been received

        request = parsed.request
        await self._models.look_for(request.model)
        if parsed.prompt.features:  # its tokens are not in the body, so they must be estimated
            estimator = self._fleet.statistics(request.model).tokens.for_key(request.key)
            parsed.estimate = estimator.estimate(request.blocks, parsed.prompt.features)
            request.tokens = parsed.estimate.tokens
            request.known = parsed.estimate.known
        return parsed

    # The methods below may run in a lane's thread.

    def _parse_if_within(
        self, data: bytes, dialect: Dialect, http: web.BaseRequest, caller: Caller, bounds: Bounds
    ) -> ParsedRequest | None:
        """Return the parsed request, or None if the body seems to have more values than `bounds` allow."""
        if len(data) > bounds.values and _count_values(data[::SAMPLE_STEP]) * SAMPLE_STEP > bounds.values:
            return None
        try:
            return self._parse(self._split(data, dialect, http), dialect, http, caller)
        except (TooDeep, RecursionError):
            code = "json_too_deep"
            message = f"The JSON is nested more than {self._limits.max_json_depth} deep (limits.max_json_depth)."
        except ValueError as error:
            code = "invalid_json"
            message = f"The body is not a valid JSON object: {error}"
        raise ApiError(400, code, message)  # outside `except`, so that the error keeps nothing of the parse alive

    def _split(self, data: bytes, dialect: Dialect, http: web.BaseRequest) -> Body:
        """Return the body's top-level fields, after checking its shape against the limits."""
        if dialect.takes_form and http.content_type == "multipart/form-data":
            return Form(data, http.headers["content-type"])
        max_values = self._limits.max_json_values
        if len(data) > max_values and _count_values(data) > max_values:
            raise ApiError(413, "too_many_values", f"The body has over {max_values} values (limits.max_json_values).")
        body = self._reader.split(data, dialect.prompt_fields)
        if len(body.fields) > MAX_FIELDS:
            raise ApiError(413, "too_many_fields", f"The body has over {MAX_FIELDS} top-level fields.")
        self._reader.check_depth(body, skip=dialect.prompt_fields)
        return body

    def _parse(self, body: Body, dialect: Dialect, http: web.BaseRequest, caller: Caller) -> ParsedRequest:
        # The model, and the edits for every leg.
        edits = _edits_removing_transfer_params(body)
        asked_model = body.text("model")
        model = self._models.resolve(asked_model)
        gets_default_model = self._models.default and dialect.names_model
        if model.sent != asked_model and (asked_model or gets_default_model):
            edits["model"] = model.sent
        isolated_key = caller.key if dialect.computes else None
        if isolated_key:
            edits |= isolation.isolating_edits(caller, isolated_key, dialect, body)

        # The prompt, as hashes of its blocks.
        salt = edits.get("cache_salt") or body.get("cache_salt")
        seed = chain_seed(model.cache_name, salt, *map(body.get, _CACHE_FIELDS))
        prompt = dialect.prompt(body, seed, self._reader)
        if isolated_key and (prompt.has_media_ids or not dialect.prompt_fields):
            edits |= isolation.media_id_edits(isolated_key, body)
        reads_cache = dialect.reads_cache(body)
        if not reads_cache:
            # With no blocks, no hit is expected, and its miss says nothing about any cache.
            prompt = msgspec.structs.replace(prompt, blocks=())

        # The session, and the request as the scheduler sees it.
        key_name = caller.key.name if caller.key else None
        session = session_name(model.cache_name, http.headers, self._session_headers, body, key_name)
        may_prefill_ahead = prompt.is_single and reads_cache
        request = Request(
            model=model.listed,
            blocks=prompt.blocks,
            tokens=prompt.tokens or 0,
            length=prompt.length,
            session_name=session.name if dialect.generates else None,
            opens_conversation=prompt.opens_conversation,
            may_hand_off=may_prefill_ahead and dialect.may_hand_off(body),
            may_slice=may_prefill_ahead and not prompt.has_media and dialect.may_slice(body),
            dialect=dialect.name,
            streams=dialect.generates and body.flag("stream"),
            generates=dialect.generates,
            parent_name=session.parent,
            max_reply_tokens=dialect.max_reply_tokens(body),
        )
        caller.apply_to(request)

        # What only the proxy needs.
        parsed = ParsedRequest(
            request=request,
            body=body,
            prompt=prompt,
            edits=encode_edits(edits),
            usage_edits=encode_edits(dialect.usage_request_edits(body)) if request.streams else {},
            named_by=session.source,
            client_session=session.client_session,
            client_parent=session.client_parent,
            computes=dialect.computes,
            has_rid=bool(body.get("rid")),
            template_options=_hash_template_options(body),
        )
        if dialect.stores:
            parsed.previous_response = body.text("previous_response_id")
            parsed.stores = body.get("store") is not False
            parsed.background = body.flag("background")
        parsed.keeps_aborts = dialect.keeps_aborts or caller.is_trainer or parsed.background
        if isolated_key:
            parsed.samples = prompt.prompt_count * dialect.samples(body)
            parsed.unplaced_tokens = dialect.input_tokens(body)
        return parsed


def _hash_template_options(body: Body) -> int:
    fields = body.fields
    return hash(tuple([(name, bytes(fields[name])) for name in _TEMPLATE_FIELDS if name in fields]))


def _count_values(json: bytes) -> int:
    """Return an upper bound on the number of values in some JSON, without parsing it."""
    return json.count(b",") + json.count(b"[") + json.count(b"{")


def _edits_removing_transfer_params(body: Body) -> dict[str, object]:
    """Return the edits that remove a client's own KV transfer params, from each place where an engine reads them.

    Such params could crash an engine, or make it connect to any address. No worker has been chosen yet, so this covers
    the fields of every engine.
    """
    edits: dict[str, object] = {name: REMOVE for name in body.fields if name.startswith(_TRANSFER_PREFIXES)}

    extra_args = body.get("vllm_xargs")
    if extra_args and _drop_transfer_params(extra_args):
        edits["vllm_xargs"] = extra_args

    sampling_params = body.get("sampling_params")
    if sampling_params and _drop_transfer_params(as_dict(sampling_params).get("extra_args")):
        edits["sampling_params"] = sampling_params
    return edits


def _drop_transfer_params(extra_args: object) -> bool:
    """Delete the transfer params from an object of extra arguments, and return whether it had any."""
    arguments = as_dict(extra_args)
    names = [name for name in arguments if name.startswith(_TRANSFER_PREFIXES)]
    for name in names:
        del arguments[name]
    return bool(names)
