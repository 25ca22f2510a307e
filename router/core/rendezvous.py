"""A stable hash: every process picks the same name for a key, and removing a name moves only its own keys."""

from collections.abc import Iterable

from xxhash import xxh3_64_intdigest


def rendezvous(key: str, names: Iterable[str]) -> str:
    return max(names, key=lambda name: xxh3_64_intdigest(f"{key}\0{name}".encode(errors="replace")))
