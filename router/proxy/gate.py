"""Who may come in, with what priority, and how much all of them may hold at once."""

from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from ipaddress import IPv4Network, IPv6Network, ip_address

from aiohttp import web

from router.dialects.errors import ApiError
from router.proxy.settings import ApiKey, Limits, Priority

PRIORITY_HEADER = "x-router-priority"
BATCH_SHARE = 0.75
"""Batch requests are let in while the router is less full than this."""


def offered_keys(request: web.BaseRequest) -> list[str]:
    """Claude Code can send both headers, with a placeholder in one."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    offered = (token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    return [key for key in offered if key]


def fingerprint(key: str) -> bytes:
    """Keys are compared by digest, so the time that a comparison takes says nothing about them."""
    return sha256(key.encode(errors="surrogateescape")).digest()


class Gate:
    def __init__(self, keys: Sequence[ApiKey], gateways: Sequence[IPv4Network | IPv6Network], limits: Limits) -> None:
        self.limits = limits
        self.open_requests = 0
        self.open_by_key: Counter[str] = Counter()
        self.held_bytes = 0
        self.closed = False
        self._keys = {fingerprint(key.key.get_secret_value()): key for key in keys}
        self._gateways = gateways

    @property
    def fullness(self) -> float:
        return max(self.open_requests / self.limits.max_open_requests, self.held_bytes / self.limits.max_held_bytes)

    def identify(self, request: web.BaseRequest) -> ApiKey | None:
        if not self._keys:
            return None
        for offered in offered_keys(request):
            if key := self._keys.get(fingerprint(offered)):
                return key
        raise ApiError(401, "invalid_api_key", "Send one of the router's API keys, as a Bearer token or in x-api-key.")

    def priority(self, request: web.BaseRequest, key: ApiKey | None) -> Priority:
        asked = request.headers.get(PRIORITY_HEADER, "").lower()
        if not asked or not ((key and key.gateway) or self._is_gateway(request.remote)):
            return key.priority if key else "interactive"
        if asked not in ("interactive", "batch"):
            raise ApiError(400, "invalid_priority", f"{PRIORITY_HEADER} must be interactive or batch.")
        return "batch" if asked == "batch" else "interactive"

    def _is_gateway(self, remote: str | None) -> bool:
        return bool(remote) and any(ip_address(remote or "") in network for network in self._gateways)


class Ticket:
    """One request's share of the limits."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._entered_as: str | None = None
        self._bytes = 0

    def enter(self, key: ApiKey | None, priority: Priority) -> None:
        gate, limits, name = self._gate, self._gate.limits, key.name if key else ""
        if gate.closed:
            raise ApiError(503, "shutting_down", "The router is shutting down.")
        if gate.open_requests >= (most := limits.max_open_requests):
            raise ApiError(429, "too_many_requests", f"{most} requests are open (limits.max_open_requests).")
        if priority == "batch" and gate.fullness >= BATCH_SHARE:
            raise ApiError(429, "batch_yields", "The router keeps the rest of its room for interactive requests.")
        if key and key.max_concurrency and gate.open_by_key[name] >= key.max_concurrency:
            raise ApiError(429, "key_concurrency", f"This key may have {key.max_concurrency} requests open at once.")
        gate.open_requests += 1
        gate.open_by_key[name] += 1
        self._entered_as = name

    def leave(self) -> None:
        self.free_bytes()
        if self._entered_as is not None:
            self._gate.open_requests -= 1
            self._gate.open_by_key[self._entered_as] -= 1

    def check_room(self, count: int) -> None:
        if self._gate.held_bytes + count > (most := self._gate.limits.max_held_bytes):
            message = f"Request bodies fill the router's {most} bytes (limits.max_held_bytes)."
            raise ApiError(429, "memory_full", message)

    def hold_bytes(self, count: int) -> None:
        self.check_room(count)
        self._gate.held_bytes += count
        self._bytes += count

    def free_bytes(self) -> None:
        self._gate.held_bytes -= self._bytes
        self._bytes = 0
