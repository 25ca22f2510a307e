"""Finds the token counts in a record by the words in their keys, and tells what each one counts.

This is looser than `names.py`. It serves to notice counts that a reader would miss, and to suggest what they hold.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any

from loadgen.traces.columns.nesting import as_object
from loadgen.traces.columns.redact import may_be_prose
from loadgen.traces.columns.values import parse_token_count
from loadgen.traces.records import Fields

MAX_DEPTH = 8
IN_LIST = "[]"  # in a path, stands for each item of a list


class Counted(Enum):
    """What a token count is of."""

    INPUT = "input"
    OUTPUT = "output"
    CACHE_READ = "cache read"
    CACHE_WRITE = "cache write"
    REASONING = "reasoning"
    TOTAL = "total"
    OTHER = "other"


_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TOKEN_WORDS = {"token", "tokens", "tok", "toks", "usage"}
_CACHE_WORDS = {"cache", "cached"}
_CACHE_WRITE_WORDS = {"write", "writes", "written", "creation", "created", "create"}
_CACHE_READ_WORDS = {"read", "reads", "hit", "hits", "cached"}
_CACHE_MISS_WORDS = {"miss", "uncached", "non", "no"}
_KINDS_BY_WORDS = (
    ({"reasoning", "thinking", "thought", "thoughts"}, Counted.REASONING),
    ({"input", "inputs", "in", "prompt", "sent", "context", "prefill", "request"}, Counted.INPUT),
    ({"output", "outputs", "out", "completion", "received", "generated", "candidates", "response"}, Counted.OUTPUT),
    ({"total"}, Counted.TOTAL),
)
# Ollama's and llama.cpp's keys do not speak of tokens.
_KINDS_BY_KEY = {
    "prompt_eval_count": Counted.INPUT,
    "eval_count": Counted.OUTPUT,
    "prompt_n": Counted.INPUT,
    "cache_n": Counted.CACHE_READ,
    "predicted_n": Counted.OUTPUT,
}
_PRICE_WORDS = {"cost", "costs", "price", "prices"}
# A key with one of these words holds a setting, a price, a time, an id or a forecast, and not what a request used.
_NOT_A_COUNT = _PRICE_WORDS | set(
    "max min maximum minimum limit limits ratelimit remaining budget window size usd credits "
    "per rate ratio percent pct throughput avg time timestamp at ms s ns sec seconds latency duration ttl id ids index "
    "logprobs estimated predicted ideal spec draft prediction requests bytes cpu gpu memory".split()
)
# What is under these keys is not a request's usage, whatever it is called: text, a tool's schema or call, or settings.
_FREE_FORM_KEYS = set(
    "content tools tool_calls arguments args parameters properties logprobs headers kv_transfer_params".split()
)


def token_counts(fields: Fields) -> dict[str, int]:
    """Return a record's token counts by their paths, such as `messages[].usage.input`. A list gives its largest."""
    counts: dict[str, int] = {}
    for key, value in fields.items():
        for path, count in _counts_in(key, as_object(value) or value, MAX_DEPTH):
            counts[path] = max(count, counts.get(path, 0))
    return counts


def _counts_in(path: str, value: Any, depth: int) -> Iterator[tuple[str, int]]:
    key = path.rpartition(".")[2]
    if not depth or key in _FREE_FORM_KEYS or may_be_prose(key):
        return
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            yield from _counts_in(f"{path}.{inner_key}", inner, depth - 1)
    elif isinstance(value, list):
        if value and isinstance(value[0], dict):
            for item in value:
                yield from _counts_in(path + IN_LIST, item, depth - 1)
    elif what_is_counted(path):
        with suppress(ValueError, TypeError, OverflowError):
            yield path, parse_token_count(value)


@lru_cache(maxsize=4_096)
def what_is_counted(path: str) -> Counted | None:
    """Return what the number at this path counts, or None if it is not a count of tokens."""
    if known_kind := _KINDS_BY_KEY.get(path.rpartition(".")[2]):
        return known_kind
    parts = [words_of(part) for part in path.split(".")]
    # The count's own name starts at the first part that speaks of tokens, such as `usage` in `response.usage.input`.
    start = next((index for index, part in enumerate(parts) if part & (_TOKEN_WORDS | _CACHE_WORDS)), None)
    if start is None:
        return None
    words = set().union(*parts[start:])
    if words & _NOT_A_COUNT or (start and parts[start - 1] & _PRICE_WORDS):
        return None
    if words & _CACHE_WORDS:
        if words & _CACHE_WRITE_WORDS:
            return Counted.CACHE_WRITE
        if words & _CACHE_MISS_WORDS:
            return Counted.INPUT
        if words & (_CACHE_READ_WORDS | _TOKEN_WORDS):
            return Counted.CACHE_READ
        return None
    for kind_words, kind in _KINDS_BY_WORDS:
        if words & kind_words:
            return kind
    return Counted.OTHER if parts[-1] & _TOKEN_WORDS else None


def words_of(key: str) -> set[str]:
    """Return the words of a key in lower case, whether punctuation or capitals set them apart."""
    return {word.lower() for word in _WORD.findall(key)}
