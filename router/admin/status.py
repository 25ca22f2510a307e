"""`router status`: a running router's fleet and traffic, read from its `/metrics`."""

import asyncio
import time
from collections import Counter, defaultdict, deque

import msgspec
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample
from rich.console import Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from router.console import print_json, stdout
from router.engines import Endpoint, EngineClient, TransportError
from router.inputs import InputError

WINDOW_S = 60  # what the traffic figures of a live table cover


class WorkerStatus(msgspec.Struct):
    worker: str
    role: str
    state: str
    active_requests: int
    prefill_backlog_s: float
    kv_fill_ratio: float
    index_fill_ratio: float
    sessions: int


class PoolStatus(msgspec.Struct):
    pool: str
    state: str
    capacity_tokens: int
    used_tokens: int
    load_tokens_per_second: int


class Traffic(msgspec.Struct):
    requests: dict[str, int]  # by outcome, as are the handoffs
    handoffs: dict[str, int]
    transfers: dict[str, int]
    pool_loads: dict[str, int]
    mean_ttft_s: float | None
    hit_ratio: float | None
    predicted_hit_ratio: float | None
    admitted: dict[str, int]  # new sessions, by key
    refused: dict[str, int]


class Status(msgspec.Struct):
    healthy: bool
    workers: list[WorkerStatus]
    barred: list[tuple[str, str]]  # pairs of sender and home that get no handoffs
    queued_requests: int
    traffic: Traffic
    saturation: float | None  # of the fullest model
    waiting_sessions: dict[str, int]
    kv_pools: list[PoolStatus]


class Scrape:
    def __init__(self, text: str = "") -> None:
        self.samples: defaultdict[str, list[Sample]] = defaultdict(list)
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if sample.name.startswith("router_"):
                    self.samples[sample.name.removeprefix("router_")].append(sample)

    def total(self, name: str, **labels: str) -> float:
        return sum(sample.value for sample in self.samples[name] if labels.items() <= sample.labels.items())

    def by(self, name: str, label: str, **labels: str) -> Counter[str]:
        values = {sample.labels[label] for sample in self.samples[name]}
        return Counter({value: round(self.total(name, **labels, **{label: value})) for value in values})


async def show_status(url: str, as_json: bool) -> bool:
    """Returns whether the fleet is healthy."""
    async with EngineClient() as client:
        status = read_status(await _scrape(client, url), Scrape())
    print_json(status) if as_json else stdout.print(_draw(status, "Since the start"))
    return status.healthy


async def watch_status(url: str) -> None:
    """Outlives a restart of the router."""
    async with EngineClient() as client:
        history = deque([(time.monotonic(), await _scrape(client, url))], maxlen=WINDOW_S + 1)
        with Live(console=stdout, auto_refresh=False) as live:
            live.update(_draw(read_status(history[0][1], Scrape()), "Since the start"), refresh=True)
            while True:
                await asyncio.sleep(1)
                try:
                    now = await _scrape(client, url)
                except InputError as error:
                    live.update(Text(str(error), "bold red"), refresh=True)
                    continue
                if now.total("requests_total") < history[-1][1].total("requests_total"):
                    history = deque([(history[-1][0], Scrape())], maxlen=history.maxlen)
                history.append((time.monotonic(), now))
                title = f"In the last {history[-1][0] - history[0][0]:.0f} s"
                live.update(_draw(read_status(now, history[0][1]), title), refresh=True)


async def _scrape(client: EngineClient, url: str) -> Scrape:
    try:
        url = Endpoint(url=url).url.removesuffix("/metrics")
    except ValueError:
        raise InputError("--url must be the router's address, such as http://127.0.0.1:8000") from None
    try:
        async with asyncio.timeout(10):
            status, body = await client.call(url + "/metrics")
    except TransportError as error:
        cause = str(error) or "timed out"
        raise InputError(f"no router answers at {url}; start one, or give --url ({cause})") from None
    if status != 200 or b"\nrouter_sessions " not in body:
        raise InputError(f"{url} has none of the router's metrics; --url must be the router's address, not a worker's")
    return Scrape(body.decode())


def read_status(now: Scrape, before: Scrape) -> Status:
    """Traffic is what has ended since `before`."""

    def rise(name: str, label: str, **labels: str) -> dict[str, int]:
        return dict((now.by(name, label, **labels) - before.by(name, label, **labels)).most_common())

    def ratio(part: str, whole: str) -> float | None:
        total = now.total(whole) - before.total(whole)
        return (now.total(part) - before.total(part)) / total if total > 0 else None

    workers = sorted((_read_worker(now, up) for up in now.samples["worker_up"]), key=lambda w: (w.role, w.worker))
    barred = [(s.labels["aggregator"], s.labels["worker"]) for s in now.samples["handoff_barred"] if s.value]
    counts = rise("requests_total", "outcome"), rise("handoffs_total", "outcome"), rise("transfers_total", "result")
    traffic = Traffic(
        *counts,
        pool_loads=rise("kv_pool_loads_total", "result"),
        mean_ttft_s=ratio("ttft_seconds_sum", "ttft_seconds_count"),
        hit_ratio=ratio("reported_cached_tokens_total", "checked_prompt_tokens_total"),
        predicted_hit_ratio=ratio("predicted_cached_tokens_total", "checked_prompt_tokens_total"),
        admitted=rise("admissions_total", "key", result="admitted"),
        refused=rise("admissions_total", "key", result="refused"),
    )
    saturation = max((sample.value for sample in now.samples["saturation"]), default=None)
    waiting = dict(+now.by("waiting_sessions", "key"))
    serving = any(worker.role == "combined" for worker in workers)
    pools = [_read_pool(now, up) for up in now.samples["kv_pool_up"]]
    healthy = serving and not barred and "down" not in [w.state for w in workers] + [pool.state for pool in pools]
    return Status(healthy, workers, barred, round(now.total("queued_requests")), traffic, saturation, waiting, pools)


def _read_worker(scrape: Scrape, up: Sample) -> WorkerStatus:
    def figure(name: str) -> float:
        return scrape.total(f"worker_{name}", worker=up.labels["worker"])

    return WorkerStatus(
        worker=up.labels["worker"],
        role=up.labels["role"],
        state="down" if not up.value else "draining" if figure("draining") else "up",
        active_requests=round(figure("active_requests") + figure("foreign_requests")),
        prefill_backlog_s=figure("prefill_backlog_seconds"),
        kv_fill_ratio=figure("kv_fill_ratio"),
        index_fill_ratio=figure("index_fill_ratio"),
        sessions=round(figure("sessions")),
    )


def _read_pool(scrape: Scrape, up: Sample) -> PoolStatus:
    name, figures = up.labels["pool"], ("capacity_tokens", "used_tokens", "load_tokens_per_second")
    state = "up" if up.value else "down"
    return PoolStatus(name, state, *(round(scrape.total(f"kv_pool_{figure}", pool=name)) for figure in figures))


def _draw(status: Status, period: str) -> Group:
    numbers = (Column(name, justify="right") for name in ("active", "backlog", "KV use", "cached", "sessions"))
    table = Table(Column("worker", overflow="fold"), "role", "state", *numbers, box=None, padding=(0, 1, 0, 0))
    for worker in status.workers:
        state = Text(worker.state, {"up": "green", "draining": "yellow", "down": "bold red"}[worker.state])
        load = str(worker.active_requests), f"{worker.prefill_backlog_s:.1f} s"
        memory = f"{worker.kv_fill_ratio:.0%}", f"{worker.index_fill_ratio:.0%}"
        table.add_row(worker.worker, worker.role, state, *load, *memory, str(worker.sessions))
    barred = [Text(f"No handoffs from {a} to {home}: run `router check`.", "bold red") for a, home in status.barred]
    held = f"Held in the router: {status.queued_requests}"
    full = [] if status.saturation is None else [_saturation(status.saturation, status.waiting_sessions)]
    return Group(
        table,
        *map(_pool_line, status.kv_pools),
        *barred,
        "",
        held,
        *full,
        "",
        Text(period, "bold"),
        _traffic_table(status.traffic),
    )


def _pool_line(pool: PoolStatus) -> Text:
    if pool.state == "down":
        return Text(f"KV pool {pool.pool}: down, or its loads keep failing; sessions stay at home.", "bold red")
    fill = f"{pool.used_tokens:,} of {pool.capacity_tokens:,} tokens"
    return Text(f"KV pool {pool.pool}: {fill}, loads {pool.load_tokens_per_second:,} tokens/s")


def _saturation(saturation: float, waiting: dict[str, int]) -> Text:
    line = f"Saturation: {saturation:.2f}{', so there is more demand than room' * (saturation > 1)}"
    return Text(line + (f"; waiting to start: {_by_key(waiting)}" if waiting else ""), "yellow" * (saturation > 1))


def _by_key(counts: dict[str, int]) -> str:
    keys = ", ".join(f"{key} {count:,}" for key, count in counts.items())
    return f"{sum(counts.values()):,}" + (f" ({keys})" if counts.keys() - {"none"} else "")


def _traffic_table(traffic: Traffic) -> Table:
    table = Table.grid(padding=(0, 2))
    rows = {"requests": traffic.requests, "handoffs": traffic.handoffs, "their KV": traffic.transfers}
    for name, counts in (rows | {"pool loads": traffic.pool_loads}).items():
        if counts or name == "requests":
            table.add_row(name, ", ".join(f"{n:,} {kind.replace('_', ' ')}" for kind, n in counts.items()) or "none")
    if traffic.admitted or traffic.refused:
        table.add_row("new sessions", f"admitted {_by_key(traffic.admitted)}, refused {_by_key(traffic.refused)}")
    if traffic.mean_ttft_s is not None:
        table.add_row("first token", f"{traffic.mean_ttft_s:.2f} s on average")
    if traffic.hit_ratio is not None:
        hits = f"{traffic.hit_ratio:.0%} of the tokens not handed off; {traffic.predicted_hit_ratio:.0%} predicted"
        table.add_row("cache hits", hits)
    return table
