"""Finds the name that a client gives its session. Request, trace, user and tenant ids never name one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from router.protocols.body import Body
from router.protocols.json_text import as_dict, try_loads

SESSION_HEADERS = (
    "x-session-id",
    # Coding agents send these.
    "x-claude-code-session-id",
    "thread-id",
    "session-id",
    "x-session-affinity",
    "x-opencode-session",
    # Other routers read these.
    "x-sgl-routing-key",
    "x-smg-routing-key",
)
"""The headers that name a session by default. The first one that a request has wins."""

AGENT_HEADER = "x-claude-code-agent-id"  # Claude Code's sub-agents share its session id, but not its conversation
PARENT_HEADERS = ("x-codex-parent-thread-id", "x-parent-session-id")  # sent by the sub-agents of Codex and OpenCode
LONGEST_USER_ID = 4096  # that string may hold JSON, which the limit on a body's values does not see


class SessionName(NamedTuple):
    """A session's name, as a hash that is short and safe to log."""

    name: str | None
    parent: str | None  # for a sub-agent, the name of its main session
    source: str  # `header` or `body`; or `prompt` if it has no name, and only its prompt can identify it
    client_session: str | None = None  # digests of the ids that the client gave, by which people look requests up
    client_parent: str | None = None


_UNNAMED = SessionName(None, None, "prompt")


def session_name(
    model: str, headers: Mapping[str, str], session_headers: Sequence[str], body: Body, key_name: str | None = None
) -> SessionName:
    """Return the name of a request's session. The same name means another session under another model or API key."""
    source = "header"
    name = _first_header(headers, session_headers)
    if not name:
        source = "body"
        name = body.text("session_id") or body.text("prompt_cache_key") or _name_in_metadata(body)
    if not name:
        return _UNNAMED

    agent = headers.get(AGENT_HEADER)
    parent = name if agent else _first_header(headers, PARENT_HEADERS)
    return SessionName(
        name=_hash_name(model, name, agent, key_name),
        parent=_hash_name(model, parent, None, key_name) if parent else None,
        source=source,
        client_session=session_digest(name),
        client_parent=session_digest(parent) if parent and not agent else None,
    )


def session_digest(client_id: str) -> str:
    """Return what the records keep of a client's own session id. The id itself is any text that the client likes."""
    return xxh3_64_hexdigest(client_id.encode(errors="replace"))


def header_session_digest(headers: Mapping[str, str], session_headers: Sequence[str]) -> str | None:
    """Return the digest of the client's own session id, if a header has it."""
    name = _first_header(headers, session_headers)
    return session_digest(name) if name else None


def _first_header(headers: Mapping[str, str], names: Sequence[str]) -> str | None:
    """Return the value of the first of these headers that is there and is not empty."""
    for name in names:
        if value := headers.get(name):
            return value
    return None


def _hash_name(model: str, name: str, agent: str | None, key_name: str | None) -> str:
    """Return the hash that names a session. State files hold these, so what is hashed must not change."""
    parts = (model, name, agent, key_name) if key_name else (model, name, agent)
    return xxh3_64_hexdigest(ascii(parts).encode())


def _name_in_metadata(body: Body) -> str | None:
    """Return the session id in Claude Code's `metadata.user_id`.

    That string holds either JSON with a `session_id`, or `user_…_account_…_session_<uuid>`.
    """
    user_id = as_dict(body.get("metadata")).get("user_id")
    if not isinstance(user_id, str) or len(user_id) > LONGEST_USER_ID:
        return None
    name = as_dict(try_loads(user_id.encode(errors="replace"))).get("session_id")
    if not name:
        _, _, name = user_id.partition("_session_")
    return name if isinstance(name, str) else None
