"""What `router status` flags. The thresholds are those of the alerts."""

from collections.abc import Iterator

from router.admin.scrape import Period, Scrape

LEAST_REQUESTS = 10  # for a share to mean anything


def problems(now: Scrape, period: Period) -> list[str]:
    return [*_of_workers(now), *_of_traffic(period), *_of_the_router(now, period)]


def _of_workers(now: Scrape) -> Iterator[str]:
    for sample in now.samples["worker_up"]:
        worker = sample.labels["worker"]
        if not sample.value:
            yield f"{worker} is down: the router's log says why."
        elif now.total("worker_slow", worker=worker):
            times = max(now.total(f"worker_{kind}_slowness", worker=worker) for kind in ("prefill", "decode"))
            yield f"{worker} is {times:.1f} times slower than its peers: look for throttling."
        if sample.value and now.total("worker_slices_paused", worker=worker):
            yield f"{worker} gets long prefills in one piece, since its slices missed the cache: run `router check`."
    for pair in (sample.labels for sample in now.samples["handoff_barred"] if sample.value):
        yield f"No handoffs from {pair['aggregator']} to {pair['worker']}: run `router check`."


def _of_traffic(period: Period) -> Iterator[str]:
    for model in period.by("model_requests_total", "model"):
        if (late := _share(period.by("model_first_tokens_total", "timing", model=model), "late")) > 0.1:
            yield f"{late:.0%} of {model}'s first tokens were late: `time_s` in the access log says where they waited."
    if (failed := _share(period.by("requests_total", "outcome"), "error", "cut")) > 0.02:
        yield f"{failed:.0%} of requests failed: the access log names their `error` and `worker`."
    if (refused := _share(period.by("admissions_total", "result"), "refused")) > 0.1:
        yield f"{refused:.0%} of new sessions were refused: add workers or host memory."
    if (lost := _share(period.by("transfers_total", "result"), "recomputed")) > 0.1:
        yield f"The KV of {lost:.0%} of handoffs did not arrive: run `router check`."
    later = period.by("later_turn_tokens_total", "cache")
    if (missed := _share(later, "miss")) > 0.5 and later["miss"] > 60_000:
        yield f"Later turns missed the cache for {missed:.0%} of their tokens: add host memory, or run `router check`."


def _of_the_router(now: Scrape, period: Period) -> Iterator[str]:
    if any(not sample.value for sample in now.samples["config_applied"]):
        yield "The last reload failed, or has keys that need a restart: the router's log names them."
    for code, count in period.by("limits_reached_total", "code").items():
        yield f"{count:,} requests met the limit `{code}`."
    for file, count in period.by("dropped_lines_total", "file").items():
        yield f"The {file} dropped {count:,} lines: look for a full disk or a stalled reader."
    for task, count in period.by("task_failures_total", "task").items():
        yield f"The {task} failed {count:,} times: the router's log has the cause."
    if (lag_s := period.total("lag_seconds_total")) > 6:
        yield f"The router was kept from running for {lag_s:.0f} s: give it a core of its own."


def _share(counts: dict[str, int], *kinds: str) -> float:
    total = sum(counts.values())
    return sum(counts.get(kind, 0) for kind in kinds) / total if total >= LEAST_REQUESTS else 0.0
