"""An error for the client, before it is put into the client's dialect."""

import re
from typing import Any

from router.dialects.json_text import try_loads

CONTEXT_EXCEEDED = "context_length_exceeded"

# How vLLM, SGLang and llama.cpp say it, each with the limit after it.
_TOO_LONG = re.compile(
    r"(?:maximum context length|model's context length|longer than the maximum model length"
    r"|exceeds the (?:max_model_len|maximum allowed length|available context size))(?:\D{1,5}(\d{1,12}))?"
)


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message


def engine_error(status: int | None, body: bytes) -> ApiError:
    """Reads an error in any engine's shape, from a reply with this status or (None) from a stream event."""
    error: Any = try_loads(body)
    for wrapper in ("response", "error"):
        if isinstance(error, dict) and error.get(wrapper):
            error = error[wrapper]
    details = error if isinstance(error, dict) else {"message": error}
    message = str(details.get("message") or details.get("detail") or body[:500].decode(errors="replace"))
    # A validation error quotes the request, which may hold any words.
    if _TOO_LONG.search(message[:300].partition("validation error")[0]):
        return ApiError(400, CONTEXT_EXCEEDED, message)
    if status is None:
        code = details.get("code")
        refused = details.get("type") in ("invalid_request_error", "BadRequestError")
        status = code if isinstance(code, int) and 400 <= code < 600 else 400 if refused else 500
    return ApiError(status, "worker_error", message or f"The worker answered {status}.")


def context_limit(engine_text: str) -> int | None:
    found = _TOO_LONG.search(engine_text)
    return int(found[1]) if found and found[1] else None
