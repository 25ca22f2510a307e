"""Which served model a client's name for it means."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from router.dialects import ApiError
from router.workers.pool import Pool


class Models:
    def __init__(self, pool: Pool, aliases: Mapping[str, str], default: str | None) -> None:
        self.default = default
        self._pool = pool
        self._aliases = aliases
        # The longest wins, and not the first: tools that write YAML often sort its keys.
        self._patterns = sorted((alias for alias in aliases if "*" in alias), key=len, reverse=True)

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
            name = next((self._aliases[pattern] for pattern in self._patterns if fnmatchcase(name, pattern)), name)
        if listed := self._listed(name):
            return name, listed
        if not all(member.identity for member in self._pool.members.values()) and name in self._aliases.values():
            raise ApiError(503, "no_worker", "No worker that serves this model is up.")
        raise ApiError(404, "model_not_found", f"The model {name[:100]!r} does not exist. {self._choices()}")

    def listing(self) -> list[dict[str, Any]]:
        served = self._pool.models
        meant = {alias: self._listed(name) for alias, name in self._aliases.items()}
        aliased = {alias: served[listed] | {"id": alias} for alias, listed in meant.items() if listed}
        return list((served | aliased).values())

    def _listed(self, name: str) -> str | None:
        """Ollama lists `name:latest` for `name`, and SGLang takes `name:adapter` for a LoRA."""
        spellings = name, f"{name}:latest", name.partition(":")[0]
        return next((listed for listed in spellings if listed in self._pool.models), None)

    def _choices(self) -> str:
        return f"Served: {', '.join(entry['id'] for entry in self.listing())}."
