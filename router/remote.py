"""Reads the `--url` and `--key` of the commands that ask a running router: `status`, `requests` and `usage`."""

from pydantic import TypeAdapter

from router.engines import Endpoint, EngineClient
from router.inputs import InputError
from router.proxy import Secret


def router_url(typed_url: str, route: str) -> str:
    """Return a router's address, without `route` if the user has copied that too. Raises InputError."""
    try:
        return Endpoint(url=typed_url).url.removesuffix(route)
    except ValueError:
        raise InputError("--url must be the router's address, such as http://127.0.0.1:8000") from None


def client_with_key(typed_key: str | None) -> EngineClient:
    """Return a client that sends this key, read as the router reads its own keys. Raises InputError."""
    if not typed_key:
        return EngineClient()
    try:
        key = TypeAdapter(Secret).validate_python(typed_key)
    except ValueError:
        raise InputError("the key must be printable ASCII; check --key, or the variable that gives it") from None
    return EngineClient(key.get_secret_value())
