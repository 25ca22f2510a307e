"""Which served model a client's name for it means."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from router.dialects.errors import ApiError
from router.proxy.pool import Pool


class Models:
    def __init__(self, pool: Pool, aliases: Mapping[str, str], default: str | None) -> None:
        self.default = default
        self._pool = pool
        self._aliases = aliases

    def resolve(self, asked: str | None) -> tuple[str, str]:
        """The name to send, and the name under which workers list it."""
        served = self._pool.models
        if not served:
            raise ApiError(503, "no_worker", "No worker is up.")
        name = asked or self.default
        if not name:
            bases = [model for model, entry in served.items() if not entry.get("parent")]
            if len(bases) != 1:
                raise ApiError(400, "model_missing", f"Name a model, or set default_model. {self._choices()}")
            name = bases[0]
        if name in self._aliases:
            name = self._aliases[name]
        elif name not in served:
            name = next((model for pattern, model in self._aliases.items() if fnmatchcase(name, pattern)), name)
        # Ollama lists `name:latest` for `name`, and SGLang takes `name:adapter` for a LoRA.
        for listed in name, f"{name}:latest", name.partition(":")[0]:
            if listed in served:
                return name, listed
        if not all(member.identity for member in self._pool.members.values()) and name in self._aliases.values():
            raise ApiError(503, "no_worker", "No worker that serves this model is up.")
        raise ApiError(404, "model_not_found", f"The model {name[:100]!r} does not exist. {self._choices()}")

    def listing(self) -> list[dict[str, Any]]:
        served = self._pool.models
        aliased = {alias: served[name] | {"id": alias} for alias, name in self._aliases.items() if name in served}
        return list((served | aliased).values())

    def _choices(self) -> str:
        return f"Served: {', '.join(entry['id'] for entry in self.listing())}."
