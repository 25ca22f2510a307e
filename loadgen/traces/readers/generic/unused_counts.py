"""Notices token counts that a file holds and the reader did not use, and works out the options that would read them."""

import shlex
from collections import Counter
from collections.abc import Iterable

from loadgen.formatting import listed
from loadgen.traces.columns import Columns, Layout, MappedRecord, key_leaf, normalize
from loadgen.traces.columns.counts import IN_LIST, Counted, token_counts, what_is_counted, words_of
from loadgen.traces.columns.names import KNOWN_FIELDS, REPLY_CONTAINERS, TOKEN_COUNT, spellings
from loadgen.traces.columns.option import IGNORE
from loadgen.traces.columns.values import looks_like_number

# Searching a record takes longer than reading it. So of the records with one layout, this many are searched, and
# after that one in this many.
SAMPLE_RECORDS = 100
MAX_NAMED_COUNTS = 8

Counts = dict[str, int]
"""One record's token counts, by their paths."""

_COUNT_NAMES = [name for name, field in KNOWN_FIELDS.items() if field.value_type is TOKEN_COUNT]
_NAME_BY_KIND = {Counted.INPUT: "input_length", Counted.OUTPUT: "output_length", Counted.CACHE_READ: "cached_tokens"}
_PARTS = (Counted.CACHE_READ, Counted.CACHE_WRITE, Counted.REASONING)  # of a prompt or a reply, or else beside it
# Counts under these words divide up another count: OpenAI's details, Anthropic's lifetimes and DeepSeek's misses.
_BREAKDOWN_WORDS = {"details", "ephemeral", "miss", "uncached"}
_RUNNING_WORDS = {"accumulated", "cumulative", "running"}
_SUM_WORDS = _RUNNING_WORDS | {"total", "totals", "final", "summary"}


class UnusedCounts:
    """Searches a sample of one file's records."""

    def __init__(self, columns: Columns) -> None:
        self.first_record: MappedRecord | None = None  # the first that had an unused count
        self._columns = columns
        self._seen: Counter[Layout] = Counter()
        self._samples: list[Counts] = []
        self._unused: dict[str, None] = {}  # paths, in the order in which they came
        self._known_kinds: dict[str, Counted] = {}  # for the paths that were read

    def search(self, record: MappedRecord) -> None:
        """Look for unused counts in a record whose values have not been filled in yet, if it is its turn."""
        seen = self._seen[record.layout]
        self._seen[record.layout] = seen + 1
        if seen >= SAMPLE_RECORDS and seen % SAMPLE_RECORDS:
            return
        counts = token_counts(record.fields)
        is_header = "block_size" in record.values and "input_length" not in record.values
        if not counts or is_header:
            return
        for kind, name in _NAME_BY_KIND.items():
            key = record.layout.keys.get(name)
            if key and looks_like_number(record.fields[key]):
                self._known_kinds[key] = kind
                counts.setdefault(key, TOKEN_COUNT.parse(record.fields[key]))
        self._samples.append(counts)
        for path, count in counts.items():
            # A 0 or a 1 changes no total, and may be a flag.
            if count > 1 and not self._is_accounted_for(path, counts, record):
                self._unused[path] = None
                self.first_record = self.first_record or record

    def explanation(self, more_options: Iterable[str]) -> list[str]:
        """Return the lines of an error that names the unused counts, and says how to read them."""
        paths = list(self._unused)
        lines = [f"it holds token counts that were not read: {listed(paths[:MAX_NAMED_COUNTS])}."]
        in_lists = [path for path in paths if IN_LIST in path]
        if in_lists and all(path in in_lists or words_of(path) & _SUM_WORDS for path in paths):
            items = in_lists[0].partition(IN_LIST)[0]
            extract = shlex.quote(f".{items}{IN_LIST}")
            lines.append(f"If each item of {items} is a request, write one to a line, with jq -c {extract}")
            lines.append(f"If they are not needed, give {_option(IGNORE, paths)}")
            return lines
        if all(words_of(path) & _RUNNING_WORDS for path in paths):
            lines.append("They are running totals. Export each request's own counts")
            lines.append(f"If they are not needed, give {_option(IGNORE, paths)}")
            return lines
        advice = _Advice(self._samples, self._known_kinds)
        if not advice.paths.issuperset(self._known_kinds):  # what was read so far would then be unused
            paths = list(dict.fromkeys(path for counts in self._samples for path in counts))
        leftovers = [path for path in paths if path not in advice.paths]
        options = [*more_options, *advice.options(), *([_option(IGNORE, leftovers)] if leftovers else [])]
        return [*lines, f"To read them, give: {' '.join(options)}", *advice.assumptions]

    def _is_accounted_for(self, path: str, counts: Counts, record: MappedRecord) -> bool:
        """Return whether a count was read, or is known to be a copy, a part or the sum of those that were."""
        values = record.values
        layout = record.layout
        if normalize(path) in self._columns.ignored or self._columns.is_given(path):
            return True
        if "input_length" not in values:
            return path == layout.keys.get("output_length")
        if IN_LIST in path:  # the events of a streamed reply repeat its usage, but any other list holds more requests
            is_in_reply = normalize(path.partition(IN_LIST)[0].partition(".")[0]) in REPLY_CONTAINERS
            return is_in_reply or "iterations" in words_of(path) or counts[path] in _lengths(values)
        for name in _COUNT_NAMES:
            if name in layout.keys and (path == layout.keys[name] or key_leaf(path) in spellings(name)):
                return not _is_cache_write_left_out(name, values)

        kind = what_is_counted(path)
        has_cached_tokens = "cached_tokens" in layout.keys or "cached_tokens" in self._columns.given
        if kind is Counted.CACHE_READ and not has_cached_tokens:
            return False
        if words_of(path) & _BREAKDOWN_WORDS:
            return True
        if "output_length" not in values:
            return path == layout.keys.get("total_tokens")
        request_tokens = values["input_length"] + values["output_length"]
        if kind is Counted.TOTAL:
            return bool(counts[path] <= request_tokens)
        totals = [count for other, count in counts.items() if what_is_counted(other) is Counted.TOTAL]
        return request_tokens in totals or counts[path] in _lengths(values)


def _lengths(values: Counts) -> list[int]:
    return [values[name] for name in _NAME_BY_KIND.values() if name in values]


def _is_cache_write_left_out(name: str, values: Counts) -> bool:
    """Return whether more tokens were written to the cache than the prompt has, so that it cannot include them."""
    return name == "cache_creation_input_tokens" and values.get(name, 0) > values["input_length"]


class _Advice:
    """Works out from the counts' names and values which of them add up to a prompt, and which to a reply."""

    def __init__(self, samples: list[Counts], known_kinds: dict[str, Counted]) -> None:
        self.assumptions: list[str] = []
        self._samples = samples
        frequencies = Counter(path for counts in samples for path in counts if IN_LIST not in path)

        def rank(path: str) -> tuple[bool, int, bool]:
            """Prefer a whole to its breakdown, a count of each request to a rare summary, and then what was read."""
            return bool(words_of(path) & _BREAKDOWN_WORDS), -frequencies[path], path not in known_kinds

        self._path_by_kind: dict[Counted, str] = {}
        for path in sorted(frequencies, key=rank):
            self._path_by_kind.setdefault(known_kinds.get(path) or what_is_counted(path) or Counted.OTHER, path)
        self._path_by_kind.pop(Counted.OTHER, None)

        cache_counts = self._paths(Counted.CACHE_READ, Counted.CACHE_WRITE)
        self._prompt = self._sum_for(Counted.INPUT, cache_counts)
        self._reply = self._sum_for(Counted.OUTPUT, self._paths(Counted.REASONING))
        self._cached = self._paths(Counted.CACHE_READ)
        self.paths = {*self._prompt, *self._reply, *self._cached}
        if self._total_with(self._prompt + self._reply):
            self.paths.update(self._paths(Counted.TOTAL))

    def options(self) -> list[str]:
        options = [
            _option("input_length", self._prompt or ["FIELD"]),
            _option("output_length", self._reply or ["FIELD"]),
        ]
        if self._cached:
            options.append(_option("cached_tokens", self._cached))
        return options

    def _paths(self, *kinds: Counted) -> list[str]:
        return [self._path_by_kind[kind] for kind in kinds if kind in self._path_by_kind]

    def _sum_for(self, kind: Counted, parts: list[str]) -> list[str]:
        """Return the paths to add up for a prompt or a reply: its own count, and the parts if that leaves them out."""
        own = self._paths(kind)
        if not own or not parts:
            return own
        if any(_sum(counts, parts) > _sum(counts, own) for counts in self._samples):
            return own + parts
        others = self._paths(Counted.INPUT, Counted.OUTPUT)
        other_parts = [path for path in self._paths(*_PARTS) if path not in parts]
        for rest in others, others + other_parts:
            if self._total_with(rest):
                return own
            if self._total_with(rest + parts):
                return own + parts
        self.assumptions.append(f"That takes {own[0]} to include {listed(parts)}. If not, use {'+'.join(own + parts)}.")
        return own

    def _total_with(self, paths: list[str]) -> bool:
        """Return whether the file has a total, and these counts always add up to it."""
        total = self._path_by_kind.get(Counted.TOTAL)
        if total is None:
            return False
        return all(_sum(counts, paths) == counts[total] for counts in self._samples if total in counts)


def _sum(counts: Counts, paths: list[str]) -> int:
    return sum(counts.get(path, 0) for path in paths)


def _option(name: str, paths: list[str]) -> str:
    """Return a `--column` option that can be pasted into a shell."""
    return "--column " + shlex.quote(f"{name}={'+'.join(path.strip() for path in paths)}")
