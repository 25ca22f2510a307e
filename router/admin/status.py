"""`router status`: shows a running router's fleet and traffic in the terminal."""

import asyncio
import sys
from collections.abc import Collection

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from router.admin.causes import format_duration
from router.admin.client import RouterClient
from router.admin.misses import CacheMisses
from router.admin.snapshot import PoolStatus, Speeds, Status, TrafficSummary, WorkerStatus
from router.console import print_json, printable, stdout
from router.inputs import InputError
from router.telemetry import HIDDEN_KEY, NO_VALUE

REFRESH_S = 1
KEYS_SHOWN = 5  # in each list of keys, which has the largest first
MISS_GROUPS_SHOWN = 10
UNNAMED_KEYS = {NO_VALUE, HIDDEN_KEY}  # in place of a key's name: the router has no keys, or hides them from us
STATE_STYLES = {"up": "green", "draining": "yellow", "down": "bold red"}


async def show_status(url: str, as_json: bool, key: str | None = None) -> bool:
    """Print the status once, with all traffic since the router started. Return whether the fleet is healthy."""
    async with RouterClient(url, key) as router:
        status = await router.status()
    if as_json:
        print_json(status)
    else:
        stdout.print(_draw(status, "Since the start"), crop=False)
        if status.problems:
            stdout.print(Group("", *_problem_lines(status)))
    return status.healthy


async def watch_status(url: str, key: str | None = None) -> None:
    """Keep redrawing the status, with the last minute's traffic. The table outlives a restart of the router."""
    async with RouterClient(url, key) as router:
        frame: RenderableType = await _draw_recent(router)
        with Live(console=stdout, auto_refresh=False) as live:
            while True:
                live.update(frame, refresh=True)
                await asyncio.sleep(REFRESH_S)
                try:
                    frame = await _draw_recent(router)
                except InputError as error:
                    frame = Text(str(error), "bold red")


async def _draw_recent(router: RouterClient) -> Group:
    status = await router.status(recent=True)
    figures = _draw(status, f"In the last {status.period_s:.0f} s")
    return Group(*_problem_lines(status), figures)  # a live table loses the lines that do not fit on the screen


def _problem_lines(status: Status) -> list[Text]:
    return [Text(f"! {printable(problem)}", "bold red") for problem in status.problems]


def _draw(status: Status, traffic_title: str) -> Group:
    parts: list[RenderableType] = [_worker_table(status.workers)]
    parts += [_pool_line(pool) for pool in status.kv_pools]
    parts += ["", f"Queued in the router: {status.queued_requests}"]
    if status.saturation is not None:
        parts.append(_saturation_line(status.saturation, status.waiting_sessions))
    parts += ["", Text(traffic_title, "bold"), _traffic_table(status.traffic)]
    if status.cache_misses.groups:
        parts += ["", *_miss_lines(status.cache_misses)]
    return Group(*parts)


def _worker_table(workers: list[WorkerStatus]) -> Table:
    has_several_models = len({worker.model for worker in workers if worker.model}) > 1
    table = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False)
    table.add_column("worker")
    table.add_column("role")
    table.add_column("state")
    for heading in "active", "backlog", "KV use", "cache fill", "sessions":
        table.add_column(heading, justify="right")
    if has_several_models:
        table.add_column("model")
    for worker in workers:
        cells: list[RenderableType | None] = [
            worker.worker,
            worker.role,
            Text(worker.state, STATE_STYLES[worker.state]),
            str(worker.active_requests),
            f"{worker.prefill_backlog_s:.1f} s",
            f"{worker.kv_fill_ratio:.0%}",
            f"{worker.index_fill_ratio:.0%}",
            str(worker.sessions),
        ]
        if has_several_models:
            cells.append(printable(worker.model or ""))
        table.add_row(*cells)
    return _at_full_width(table)


def _at_full_width(table: Table) -> Table:
    """Return the table as wide as its cells need, so that no address or name is split to fit the terminal."""
    table.width = stdout.measure(table, options=stdout.options.update_width(sys.maxsize)).maximum
    return table


def _miss_lines(misses: CacheMisses) -> list[RenderableType]:
    """Return a table of the worst keys' cache misses, and below it the advice for each cause in the table."""
    groups = misses.groups[:MISS_GROUPS_SHOWN]
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False)
    table.add_column("key")
    table.add_column("cause")
    for heading in "turns", "GPU time lost":
        table.add_column(heading, justify="right")
    for group in groups:
        key = "-" if group.key in UNNAMED_KEYS else group.key
        table.add_row(printable(key), group.cause, f"{group.turns:,}", format_duration(group.lost_gpu_s))
    advice = {group.cause: Text(f"{group.cause}: {group.reason}. {group.advice}", "dim") for group in groups}
    title = "Cache misses"
    if misses.period_s >= 60:
        title += f" in the last {misses.period_s / 60:,.0f} min"
    return [Text(title, "bold"), _at_full_width(table), *advice.values()]


def _pool_line(pool: PoolStatus) -> Text:
    if pool.state == "down":
        return Text(f"KV pool {pool.pool}: down, or its loads keep failing; sessions stay at home.", "bold red")
    fill = f"{pool.used_tokens:,} of {pool.capacity_tokens:,} tokens"
    return Text(f"KV pool {pool.pool}: {fill}, loads {pool.load_tokens_per_second:,} tokens/s")


def _saturation_line(saturation: float, waiting_sessions: dict[str, int]) -> Text:
    line = Text(f"Saturation: {saturation:.2f}")
    if saturation > 1:
        line.append(", so there is more demand than room")
        line.style = "yellow"
    if waiting_sessions:
        line.append(f"; waiting to start: {_total_and_keys(waiting_sessions)}")
    return line


def _total_and_keys(counts_by_key: dict[str, int]) -> str:
    """Return a total, followed by the largest keys' parts of it if the keys have names."""
    total = f"{sum(counts_by_key.values()):,}"
    if counts_by_key.keys() <= UNNAMED_KEYS:
        return total
    parts = [f"{_key_label(key)} {count:,}" for key, count in counts_by_key.items()]
    if len(parts) > KEYS_SHOWN:
        parts[KEYS_SHOWN:] = ["…"]
    return f"{total} ({', '.join(parts)})"


def _key_label(key: str) -> str:
    return "other keys" if key == HIDDEN_KEY else printable(key)


def _traffic_table(traffic: TrafficSummary) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_row("requests", _counts_in_words(traffic.requests) or "none")
    optional_rows = {"handoffs": traffic.handoffs, "their KV": traffic.transfers, "pool loads": traffic.pool_loads}
    for heading, counts in optional_rows.items():
        if counts:
            table.add_row(heading, _counts_in_words(counts))
    if traffic.admitted or traffic.refused:
        admitted = _total_and_keys(traffic.admitted)
        refused = _total_and_keys(traffic.refused)
        table.add_row("new sessions", f"admitted {admitted}, refused {refused}")
    _add_speed_rows(table, traffic.overall)
    if len(traffic.models) > 1:
        for model, speeds in traffic.models.items():
            table.add_row(printable(model), f"{speeds.requests:,} requests")
            _add_speed_rows(table, speeds, indent="  ")
    _add_token_rows(table, traffic.tokens)
    if traffic.hit_ratio is not None:
        counted = "prompt tokens that were not handed off" if traffic.handoffs else "prompt tokens"
        hits = f"{traffic.hit_ratio:.0%} of the {counted}; {traffic.predicted_hit_ratio:.0%} predicted"
        table.add_row("cache hits", hits)
    return table


def _add_token_rows(table: Table, tokens_by_key: dict[str, dict[str, int]]) -> None:
    """Add the total, and below it the keys that used most."""
    if not tokens_by_key:
        return
    table.add_row("tokens", _tokens_in_words(tokens_by_key.values()))
    named_keys = [key for key in tokens_by_key if key not in UNNAMED_KEYS]
    for key in named_keys[:KEYS_SHOWN]:
        table.add_row(f"  {printable(key)}", _tokens_in_words([tokens_by_key[key]]))
    if len(named_keys) > KEYS_SHOWN:
        table.add_row(f"  {len(named_keys) - KEYS_SHOWN:,} more", "see `router usage`")


def _tokens_in_words(parts: Collection[dict[str, int]]) -> str:
    totals = {kind: sum(part.get(kind, 0) for part in parts) for kind in ("prompt", "cached", "output")}
    return _counts_in_words(totals)


def _counts_in_words(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in counts.items())


def _add_speed_rows(table: Table, speeds: Speeds, indent: str = "") -> None:
    if speeds.on_time_share is not None:
        percentiles = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in speeds.ttft_s.items())
        table.add_row(f"{indent}first token", f"{speeds.on_time_share:.0%} on time; {percentiles}")
    if speeds.tpot_s:
        percentiles = ", ".join(f"{name} {seconds * 1000:.0f} ms" for name, seconds in speeds.tpot_s.items())
        table.add_row(f"{indent}later tokens", percentiles)
