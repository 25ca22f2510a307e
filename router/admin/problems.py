"""Finds the problems that `router status` and the status page flag, and says what to do about each."""

from collections.abc import Iterator, Mapping

from router.admin.readings import Reading

# The share of traffic above which each Prometheus alert fires. The rules in deploy/prometheus/alerts.yaml are a plain
# file that users copy and edit, so they repeat these figures, and a test holds the two equal.
ALERT_SHARES = {
    "RouterErrors": 0.02,
    "RouterFirstTokensLate": 0.1,
    "RouterRefusingSessions": 0.1,
    "RouterKvNotArriving": 0.1,
    "RouterCacheThrash": 0.5,
}
MIN_EVENTS = 10  # a share of fewer events means nothing
MIN_MISSED_TOKENS = 60_000  # a minute of the rate that RouterCacheThrash needs
MAX_LAG_S = 6
KEY_LIMITS = ("key_concurrency", "key_tokens")  # a key that reaches its own limit is no fault of the fleet


def find_problems(now: Reading, workers: Mapping[str, Reading], period: Reading) -> list[str]:
    """Return a sentence for each problem in the router's present state, or in the period's traffic."""
    return [*_fleet_problems(now, workers), *_traffic_problems(period), *_router_problems(now, period)]


def _fleet_problems(now: Reading, workers: Mapping[str, Reading]) -> Iterator[str]:
    if not now.samples("worker_up", role="combined"):
        yield "The fleet has no combined worker: add one."
    for worker, gauges in workers.items():
        if not gauges.total("worker_up"):
            yield f"{worker} is down: the router's log says why."
            continue
        if gauges.total("worker_slow"):
            yield f"{worker} is {slowness(gauges):.1f} times slower than its peers: look for throttling."
        if gauges.total("worker_slices_paused"):
            yield f"{worker} gets long prefills in one piece, since its slices missed the cache: run `router check`."
    for sender, home in barred_pairs(now):
        yield f"No handoffs from {sender} to {home}: run `router check`."


def slowness(gauges: Reading) -> float:
    """Return how many times as long as its peers a worker takes, at prefill or at decode, whichever is worse."""
    return max(gauges.total("worker_prefill_slowness"), gauges.total("worker_decode_slowness"))


def barred_pairs(now: Reading) -> list[tuple[str, str]]:
    """Return the pairs of sender and home that get no handoffs."""
    barred = [sample.labels for sample in now.samples("handoff_barred") if sample.value]
    return [(labels["aggregator"], labels["worker"]) for labels in barred]


def _traffic_problems(period: Reading) -> Iterator[str]:
    for model in period.by("requests_total", "model"):
        late = _share(period.by("first_tokens_total", "timing", model=model, priority="interactive"), "late")
        if late > ALERT_SHARES["RouterFirstTokensLate"]:
            yield f"{late:.0%} of {model}'s first tokens were late: `router requests --problems` says why."

    failed = _share(period.by("requests_total", "outcome"), "error", "cut")
    if failed > ALERT_SHARES["RouterErrors"]:
        yield f"{failed:.0%} of requests failed: `router requests --problems` says why."

    refused = _share(period.by("admissions_total", "result"), "refused")
    if refused > ALERT_SHARES["RouterRefusingSessions"]:
        yield f"{refused:.0%} of new sessions were refused: add workers or host memory."

    recomputed = _share(period.by("transfers_total", "result"), "recomputed")
    if recomputed > ALERT_SHARES["RouterKvNotArriving"]:
        yield f"The KV of {recomputed:.0%} of handoffs did not arrive: run `router check`."

    later_turn_tokens = period.by("later_turn_tokens_total", "cache")
    missed = _share(later_turn_tokens, "miss")
    if missed > ALERT_SHARES["RouterCacheThrash"] and later_turn_tokens["miss"] > MIN_MISSED_TOKENS:
        yield f"Later turns missed the cache for {missed:.0%} of their tokens: see the causes of cache misses."


def _router_problems(now: Reading, period: Reading) -> Iterator[str]:
    if any(not sample.value for sample in now.samples("config_applied")):
        yield "The config or the keys file, as last saved, is not fully in force: the router's log says why."
    for code, count in period.by("limits_reached_total", "code").items():
        if code not in KEY_LIMITS:
            yield f"{count:,} requests hit the limit `{code}`."
    for file, count in period.by("dropped_lines_total", "file").items():
        yield f"The {file} dropped {count:,} lines: look for a full disk or a stalled reader."
    for task, count in period.by("task_failures_total", "task").items():
        yield f"The {task} failed {count:,} times: the router's log has the cause."
    lag_s = period.total("lag_seconds_total")
    if lag_s > MAX_LAG_S:
        yield f"The router was kept from running for {lag_s:.0f} s: give it a core of its own."


def _share(counts: dict[str, int], *kinds: str) -> float:
    """Return the share of the counts that is of these kinds, or 0 if there are too few to tell."""
    total = sum(counts.values())
    if total < MIN_EVENTS:
        return 0.0
    return sum(counts.get(kind, 0) for kind in kinds) / total
