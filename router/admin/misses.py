"""Ranks the causes of cache misses for the status page and `router status`, and says what to do about each."""

from typing import NamedTuple

import msgspec

from router.admin.readings import Reading
from router.telemetry import MissCause

MISS_COUNTERS = ("cache_misses_total", "cache_miss_gpu_seconds_total")


class Explanation(NamedTuple):
    reason: str
    advice: str


EXPLANATIONS: dict[str, Explanation] = {
    MissCause.SYSTEM_CHANGED: Explanation(
        "the client changed the system prompt",
        "Keep times, ids and other changing text out of the system prompt. Put them in the newest message.",
    ),
    MissCause.TOOLS_CHANGED: Explanation(
        "the client changed the tools",
        "Send the same tools in the same order on every turn. Connect MCP servers before the session starts.",
    ),
    MissCause.MESSAGE_CHANGED: Explanation(
        "the client changed an earlier message",
        "Only append to a conversation. If old messages must be trimmed, trim many at once, and seldom.",
    ),
    MissCause.OPTIONS_CHANGED: Explanation(
        "the client changed an option that affects the prompt",
        "Keep `cache_salt`, the thinking and effort settings, and `chat_template_kwargs` the same in a session.",
    ),
    MissCause.TEMPLATE: Explanation(
        "the chat template rendered the same messages differently",
        "Give the engine a `--chat-template` that prints no time, keeps old reasoning, and moves no message.",
    ),
    MissCause.EVICTED: Explanation(
        "the worker had evicted the session",
        "Add host memory for KV, or add workers.",
    ),
    MissCause.MOVED: Explanation(
        "the turn was prefilled on another worker",
        "Look for a worker that was full, down or draining. With a KV pool, a session keeps its cache when it moves.",
    ),
    MissCause.RESTARTED: Explanation(
        "the worker had restarted, or emptied its cache",
        "If that was not planned, the engine's log says why.",
    ),
    MissCause.UNKNOWN: Explanation(
        "the router cannot tell why",
        "If this is common, run `router check`, and turn on `kv_events`.",
    ),
}


class MissGroup(msgspec.Struct):
    """The turns of one API key that missed their cache for one cause."""

    key: str
    cause: str
    turns: int
    lost_gpu_s: float
    reason: str
    advice: str


class CacheMisses(msgspec.Struct):
    period_s: float  # in router time
    groups: list[MissGroup]  # the key that lost most comes first, and so does each key's worst cause


def read_misses(period: Reading, period_s: float) -> CacheMisses:
    """Return the misses in a period, given the counters' rise in it."""
    lost_s = {
        (sample.labels["key"], sample.labels["cause"]): sample.value
        for sample in period.samples("cache_miss_gpu_seconds_total")
    }
    groups = []
    lost_s_by_key: dict[str, float] = {}
    for sample in period.samples("cache_misses_total"):
        key = sample.labels["key"]
        cause = sample.labels["cause"]
        if sample.value:
            reason, advice = EXPLANATIONS[cause]
            groups.append(MissGroup(key, cause, round(sample.value), round(lost_s[key, cause], 3), reason, advice))
            lost_s_by_key[key] = lost_s_by_key.get(key, 0) + lost_s[key, cause]
    groups.sort(key=lambda group: (-lost_s_by_key[group.key], group.key, -group.lost_gpu_s))
    return CacheMisses(round(period_s, 1), groups)
