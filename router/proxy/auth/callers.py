"""Who has sent a request: its API key, how far the router trusts it, and which models it may use."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from hashlib import sha256
from ipaddress import IPv4Network, IPv6Network, ip_address
from pathlib import Path
from typing import NamedTuple, Protocol

from aiohttp import web
from pydantic import SecretStr

from router.backends import ModelResolver
from router.protocols import ApiError, Body
from router.proxy.settings import ApiKey, ConfiguredKey, Priority
from router.request import Request

PRIORITY_HEADER = "x-router-priority"

Networks = list[IPv4Network | IPv6Network]


class Caller(NamedTuple):
    """The sender of one request."""

    key: ApiKey | None = None  # None on a router that has no keys
    priority: Priority = "interactive"
    is_gateway: bool = False  # a gateway chooses its requests' priority
    is_trainer: bool = False  # an RL trainer names its requests, and aborts them by those names

    @property
    def may_set_priority(self) -> bool:
        """Whether the engine may be given the priority that the request asks for. Without keys, it always may."""
        return self.key is None or self.is_gateway or self.is_trainer

    def apply_to(self, request: Request) -> None:
        """Copy the caller's priority and its key's settings into the request that the scheduler sees."""
        request.batch = self.priority == "batch"
        if self.key:
            request.key = self.key.name
            request.weight = self.key.weight
            request.queue_on_overload = self.key.on_overload == "wait"


class AccessSettings(Protocol):
    """The keys of the config that `Callers` reads. A reload changes them in place."""

    api_keys: list[ConfiguredKey]
    keys_file: Path | None
    trusted_gateways: Networks
    trusted_trainers: Networks


class Callers:
    """Recognises API keys and trusted networks."""

    def __init__(self, settings: AccessSettings) -> None:
        self._settings = settings
        self.keys_by_name: dict[str, ApiKey] = {}
        self._keys_by_fingerprint: dict[bytes, ApiKey] = {}
        self.set_keys(from_file={})

    def set_keys(self, from_file: Mapping[bytes, ApiKey]) -> None:
        """Index the config's keys as they are now, together with the keys file's, which are given by fingerprint."""
        configured = {fingerprint(key.key.get_secret_value()): key for key in self._settings.api_keys}
        self._keys_by_fingerprint = {**from_file, **configured}
        self.keys_by_name = {key.name: key for key in self._keys_by_fingerprint.values()}

    @property
    def has_keys(self) -> bool:
        """Whether requests need a key. With a keys file they always do, even if it is empty or missing."""
        return bool(self._settings.api_keys or self._settings.keys_file)

    def identify(self, http: web.BaseRequest) -> ApiKey | None:
        """Return the request's API key, or None if the router needs none. Raises ApiError if the request lacks one."""
        if not self.has_keys:
            return None
        offered = offered_keys(http)
        for secret in offered:
            if key := self._keys_by_fingerprint.get(fingerprint(secret)):
                return key
        if offered:  # Claude Code replaces a message that names x-api-key with "Please run /login"
            raise ApiError(401, "invalid_api_key", "The router does not know this API key. It may have been revoked.")
        raise ApiError(401, "invalid_api_key", "Send one of the router's API keys, as a Bearer token or in x-api-key.")

    def caller(self, http: web.BaseRequest) -> Caller:
        """Return the request's caller. Raises ApiError if it lacks a key, or asks for an unknown priority."""
        key = self.identify(http)
        is_gateway = (key is not None and key.gateway) or _comes_from(http, self._settings.trusted_gateways)
        priority = key.priority if key else "interactive"
        if is_gateway:
            priority = _asked_priority(http) or priority
        return Caller(key, priority, is_gateway, self.is_trainer(http))

    def is_trainer(self, http: web.BaseRequest) -> bool:
        """Return whether the request comes from `trusted_trainers`.

        A browser's request never counts, since a browser inside the network would send it for any page that it shows.
        """
        return _comes_from(http, self._settings.trusted_trainers) and "origin" not in http.headers


def offered_keys(http: web.BaseRequest) -> list[str]:
    """Return the keys in a request. Claude Code can send both headers, with a placeholder in one."""
    scheme, _, token = http.headers.get("authorization", "").partition(" ")
    bearer_token = token.strip() if scheme.lower() == "bearer" else ""
    return [key for key in (bearer_token, http.headers.get("x-api-key", "")) if key]


def carries_any_key(http: web.BaseRequest, keys: Iterable[SecretStr]) -> bool:
    """Return whether the request carries one of these keys."""
    offered = set(map(fingerprint, offered_keys(http)))
    return any(fingerprint(key.get_secret_value()) in offered for key in keys)


def may_use(key: ApiKey | None, models: ModelResolver, listed_name: str) -> bool:
    """Return whether a key may use the model that workers list under this name. Any of the model's names can match."""
    if not (key and key.models):
        return True
    return any(fnmatchcase(name, pattern) for name in models.equivalents(listed_name) for pattern in key.models)


def check_model(key: ApiKey, models: ModelResolver, listed_name: str, body: Body) -> None:
    """Raise ApiError unless a key may use a request's model, and each adapter that its `lora_path` names.

    The model is checked under the name that workers list, so that no alias leads past the limit.
    """
    adapters = body.get("lora_path") or []
    if not isinstance(adapters, list):
        adapters = [adapters]
    for name in listed_name, *adapters:
        if name is not None and not may_use(key, models, str(name)):
            raise model_not_allowed(key)


def model_not_allowed(key: ApiKey) -> ApiError:
    return ApiError(403, "model_not_allowed", f"This key may use only these models: {', '.join(key.models)}.")


def fingerprint(key: str) -> bytes:
    """Return a key's digest. Keys are compared by digest, so the time that a comparison takes gives nothing away."""
    return sha256(key.encode(errors="surrogateescape")).digest()


def _comes_from(http: web.BaseRequest, networks: Networks) -> bool:
    if not networks or not http.remote:
        return False
    address = ip_address(http.remote)
    return any(address in network for network in networks)


def _asked_priority(http: web.BaseRequest) -> Priority | None:
    match http.headers.get(PRIORITY_HEADER, "").lower():
        case "":
            return None
        case "interactive":
            return "interactive"
        case "batch":
            return "batch"
    raise ApiError(400, "invalid_priority", f"{PRIORITY_HEADER} must be interactive or batch.")
