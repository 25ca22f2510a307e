"""An error for the client, before it is put into the client's dialect."""

import re
from typing import Any

from router.dialects.json_text import try_loads

CONTEXT_EXCEEDED = "context_length_exceeded"

# How vLLM, SGLang and llama.cpp say it.
_TOO_LONG = re.compile(
    r"maximum context length|model's context length|exceeds the (maximum allowed length|available context size)"
    r"|longer than the maximum model length"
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
    if _TOO_LONG.search(message):
        return ApiError(400, CONTEXT_EXCEEDED, message)
    if status is None:
        code = details.get("code")
        refused = details.get("type") in ("invalid_request_error", "BadRequestError")
        status = code if isinstance(code, int) and 400 <= code < 600 else 400 if refused else 500
    return ApiError(status, "worker_error", message or f"The worker answered {status}.")
