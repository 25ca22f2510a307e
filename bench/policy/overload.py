"""Past capacity: surges, crowds, recovery and fair shares. Rates cover the last two thirds of a workload's span."""

import itertools
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from bench.policy.bench import PROFILE, SEEDS, Bench, print_columns, print_table
from bench.policy.capacity import scaled, without_admission
from bench.policy.host_memory import HOST_KV_TOKENS, pooled, with_pool
from bench.policy.yardsticks import YARDSTICKS
from bench.replicas import Replicas
from loadgen.report.text import number, percent
from loadgen.runs.clients import SDK_RETRIES, Clients, Crowd
from loadgen.runs.concur import Tuning
from loadgen.runs.results.records import Record
from loadgen.runs.results.score import Limits, per_second
from loadgen.runs.simulated.deployment import Deployment
from loadgen.runs.simulated.simulation import Simulation
from loadgen.traces.workload import Surge
from router.core.settings import SchedulerSettings

CROWDS = {"agentic": (32, 64, 256), "claude-code": (24, 48, 192), "claude-code-whole": (24, 48, 192)}
"""The first is about what fits."""
POOL_CROWDS = {"agentic": (40, 80, 320), "claude-code": (60, 120, 480), "claude-code-whole": (72, 144, 576)}
BIG_TOKENS = 48_000
BACKGROUND, SURGE, SURGE_S, RECOVERY_S, AFTER_S = 0.8, 6, 200, 120, 600
DRAIN_S = 300  # after the span, for the requests that fell due in it; any that is still open then counts as late
OURS = Deployment("aggregate", PROFILE)
OFF = replace(OURS, settings=SchedulerSettings(admission=False))
CONCUR = Deployment("concur", PROFILE)
on_time = Limits().on_time


@dataclass(frozen=True)
class Case:
    workload: str
    load: float = 0
    deployment: Deployment = OURS
    crowd: int = 0
    surge: bool = False
    retries: int = 0
    named: bool = True
    replicas: int = 1
    small_key: float = 0  # the share of conversations that have a second key
    batch: bool = False
    tuning: Tuning | None = None


def run(traces: Path, case: Case, seed: int) -> Counter[str]:
    yardstick = YARDSTICKS[case.workload]
    source, span_s = yardstick.open(traces), yardstick.span_s
    since_s, until_s = span_s / 3, span_s
    if case.surge:
        trace = source.surging(BACKGROUND * case.load, seed, span_s, Surge(SURGE / BACKGROUND, since_s, SURGE_S))
        since_s += SURGE_S + RECOVERY_S
        until_s = since_s + AFTER_S
    else:
        trace = source.workload(case.load or None, seed, span_s)
    deployment, crowd = yardstick.fit(case.deployment), Crowd(case.crowd, span_s, source.endless(seed))
    simulation = Simulation(msgspec.structs.replace(trace, sessions=()), deployment, Clients(case.retries))
    if case.tuning:
        next(iter(simulation.proxy.scheduler.admissions.values())).tuning = case.tuning
    if case.replicas > 1:
        simulation.proxy.scheduler = Replicas(simulation, deployment, case.replicas, sharing=True)
    records: list[Record] = []
    keys, dice = {}, random.Random(seed)
    if case.crowd:
        simulation.start_crowd(trace, crowd, records.append, batch=case.batch)
    for group in () if case.crowd else trace.conversations():
        key = "small" if dice.random() < case.small_key else "large"
        for session in group:
            keys[session.id] = key
            simulation.start(trace, msgspec.structs.replace(session, named=case.named), records.append, key=key)
    simulation.timeline.run(until_s + DRAIN_S)
    counts = _count([*records, *simulation.proxy.open_records()], since_s, until_s, keys)
    return counts + Counter(runs=1, turns=per_second((each for each in records if not each.error), span_s))


def _count(records: Iterable[Record], since_s: float, until_s: float, keys: dict[str, str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for record in records:
        if not record.turn:
            counts.update(["sessions"] + ["sessions refused"] * record.refused)
        if not since_s <= record.due_s < until_s:
            continue
        kinds = ["all"]
        if not record.unsent:
            kinds += ["later"] if record.turn else ["first"] + ["big"] * (record.input_tokens > BIG_TOKENS)
        counts.update(kinds + [f"{kind} in" for kind in kinds if not record.refused])
        counts.update(f"{kind} on time" for kind in kinds if on_time(record))
        counts["goodput"] += on_time(record) / (until_s - since_s)
        counts[keys.get(record.session, "")] += 0 if record.error else record.ideal_latency_s
    return counts


def _summed(bench: Bench, cases: Sequence[Case], seeds: Sequence[int] = SEEDS) -> list[Counter[str]]:
    for case in cases:
        bench.source(case.workload)
    with ProcessPoolExecutor(bench.processes) as pool:
        runs = [pool.map(partial(run, bench.traces, case), seeds) for case in cases]
        return [sum(each, Counter()) for each in runs]


def _capacities(bench: Bench) -> dict[str, float]:
    """Without admission, so that the loads do not move with what is being judged."""
    return {name: without_admission(bench, name).capacity or 0 for name in bench.workloads if name in CROWDS}


def _share(counts: Counter[str], part: str, whole: str) -> str:
    return percent(counts[part] / counts[whole] if counts[whole] else None)


def _rate(counts: Counter[str], name: str = "goodput") -> float:
    return counts[name] / counts["runs"]


def _beside(counts: Counter[str], base: Counter[str], name: str = "goodput") -> str:
    return f"{_rate(counts, name):.2f} ({_rate(counts, name) / _rate(base, name):.2f}×)"


def surges(bench: Bench) -> None:
    rows = []
    for workload, capacity in _capacities(bench).items():
        loads = (1, 1.5, 3, 10)
        ours = _summed(bench, [Case(workload, times * capacity) for times in loads])
        concur = _summed(bench, [Case(workload, times * capacity, CONCUR) for times in loads], SEEDS[:1])
        off = _summed(bench, [Case(workload, times * capacity, OFF) for times in loads[:3]], SEEDS[:1])
        for times, own, theirs, plain in itertools.zip_longest(loads, ours, concur, off):
            shares = (
                _share(own, f"{kind} {how}", kind)
                for kind, how in (("later", "on time"), ("first", "in"), ("big", "in"))
            )
            others = (
                f"{_rate(theirs):.2f}, {_share(theirs, 'later on time', 'later')}",
                number(plain and _rate(plain), "{:.2f}"),
            )
            rows.append([workload, f"{times}×", _beside(own, ours[0]), *shares, *others])
    header = ["Workload", "Load", "Goodput", "Later turns on time", "Sessions admitted", "Of those over 48,000 tokens"]
    print_table("Surges, with no retries", [*header, "`concur`: goodput, later turns", "No admission: goodput"], rows)


def crowds(bench: Bench) -> None:
    """The best rate may be that of a crowd that fits and is all let in."""
    rows = []
    for workload in (name for name in bench.workloads if name in CROWDS):
        sizes = CROWDS[workload]
        ours = _summed(bench, [Case(workload, crowd=size, retries=10**9) for size in sizes])
        best = max(
            *ours, *_summed(bench, [Case(workload, deployment=OFF, crowd=sizes[0])]), key=lambda counts: counts["turns"]
        )
        for size, own in zip(sizes, ours, strict=True):
            plain = Case(workload, crowd=size, retries=10**9)
            others = [replace(plain, batch=True), replace(plain, deployment=CONCUR), replace(plain, deployment=OFF)]
            rates = (f"{_rate(each, 'turns'):.2f}" for each in _summed(bench, others, SEEDS[:1]))
            rows.append([workload, size, _beside(own, best, "turns"), *rates])
    print_table(
        "Turns a second in a crowd", ["Workload", "Agents", "Ours", "As batch work", "`concur`", "No admission"], rows
    )


def recovery(bench: Bench) -> None:
    rows = []
    for workload, capacity in _capacities(bench).items():
        surge = Case(workload, capacity, surge=True)
        cases = (
            surge,
            replace(surge, retries=SDK_RETRIES),
            replace(surge, deployment=CONCUR),
            replace(surge, deployment=OFF),
        )
        calm, *after = _summed(bench, [Case(workload, BACKGROUND * capacity), *cases])
        shares = [_share(each, "all on time", "all") for each in (calm, *after)]
        rows.append([workload, _share(calm, "sessions refused", "sessions"), *shares])
    header = [
        "Workload",
        "Refused at 0.8×",
        "On time at 0.8×",
        "After the surge",
        "With retries",
        "`concur`",
        "No admission",
    ]
    print_table(f"On time from {RECOVERY_S} s after {SURGE_S} s at {SURGE}× capacity, for {AFTER_S} s", header, rows)


def fairness(bench: Bench) -> None:
    """The small key asks for 0.9 of the capacity, or for a tenth of it."""
    rows = []
    for workload, capacity in _capacities(bench).items():
        both, lent = _summed(
            bench, [Case(workload, (9 + small) * capacity, small_key=small / (9 + small)) for small in (0.9, 0.1)]
        )
        rows.append([workload, *(percent(each["small"] / (each["small"] + each["large"])) for each in (both, lent))])
    print_table(
        "The small key's share of GPU time, beside a key that asks for 9×",
        ["Workload", "Asking for 0.9×", "Asking for 0.1×"],
        rows,
    )


def conditions(bench: Bench) -> None:
    """At three times the capacity that GPU memory alone gives."""
    host = replace(OURS, profile=PROFILE.model_copy(update={"host_kv_tokens": HOST_KV_TOKENS}))
    changes = {
        "As above": {},
        "Clients retry as the SDKs do": {"retries": SDK_RETRIES},
        "No session names": {"named": False},
        "One aggregator": {"deployment": replace(OURS, aggregators=1)},
        "Host memory on each worker": {"deployment": host},
        "Engines 3× slower than the profile": {"deployment": replace(OURS, router_profile=scaled(1 / 3))},
        "Engines 3× faster than the profile": {"deployment": replace(OURS, router_profile=scaled(3))},
        "Three replicas": {"replicas": 3},
        "`sticky`, with `admission: true`": {
            "deployment": Deployment("sticky", PROFILE, settings=SchedulerSettings(admission=True))
        },
    }
    capacities, columns = {name: load for name, load in _capacities(bench).items() if "whole" not in name}, []
    for workload, capacity in capacities.items():
        results = _summed(bench, [Case(workload, 3 * capacity, **change) for change in changes.values()], SEEDS[:1])
        columns.append([f"{_rate(each):.2f}, {_share(each, 'later on time', 'later')}" for each in results])
    print_table("Goodput and later turns on time at 3×", ["", *capacities], list(zip(changes, *columns, strict=True)))


def pool_overload(bench: Bench) -> None:
    """The same situations on one seed, scaled to the capacity with a pool."""
    columns, workloads = [], [name for name in bench.workloads if name in CROWDS]
    for workload in workloads:
        with bench.on(workload) as runner:
            capacity = with_pool(runner, workload).capacity or 0
        case, sizes = Case(workload, capacity, pooled()), POOL_CROWDS[workload]
        summed = partial(_summed, bench, seeds=SEEDS[:1])
        full, *surges = summed([replace(case, load=times * capacity) for times in (1, 1.5, 3, 10)])
        crowds = summed([replace(case, load=0, crowd=size, retries=10**9) for size in sizes])
        others = [
            replace(case, load=BACKGROUND * capacity),
            replace(case, surge=True),
            replace(case, surge=True, retries=SDK_RETRIES),
            replace(case, load=9.9 * capacity, small_key=0.9 / 9.9),
        ]
        calm, after, retried, keys = summed(others)
        big = min(each["big in"] / each["big"] / (each["first in"] / each["first"]) for each in surges)
        best = max(_rate(each, "turns") for each in crowds)
        column = {
            "Goodput at 1.5, 3 and 10×, over that at capacity": ", ".join(
                f"{_rate(s) / _rate(full):.2f}" for s in surges
            ),
            "Later turns on time there": ", ".join(_share(each, "later on time", "later") for each in surges),
            "Prompts over 48,000 admitted, against all; worst": f"{big:.2f}",
            "Turns a second in three crowds, over the best": ", ".join(
                f"{_rate(c, 'turns') / best:.2f}" for c in crowds
            ),
            "On time after a surge": _share(after, "all on time", "all"),
            "The same, with SDK retries": _share(retried, "all on time", "all"),
            "Sessions refused at 0.8×": _share(calm, "sessions refused", "sessions"),
            "The small key's share": percent(keys["small"] / (keys["small"] + keys["large"])),
        }
        columns.append(column)
    print_columns("Overload with a pool", workloads, columns)


def concur_tuning(bench: Bench) -> None:
    """Changes one number at a time for as long as goodput gains, on a seed that is not published."""
    choices = {
        "low_usage": (0.025, 0.05, 0.1, 0.15, 0.2, 0.3),
        "high_usage": (0.2, 0.3, 0.5, 0.7),
        "least_hits": (0.1, 0.2, 0.6, 0.9),
        "growth": (0.125, 0.25, 0.5, 2),
        "shrink": (0.5, 0.8, 0.95),
        "idle_s": (15, 30, 65, 150),
    }
    loads = {
        "agentic": (1.65, 2.0),
        "claude-code": (0.096, 0.7),
        "claude-code-whole": (0.015, 0.3),
    }  # and a usual goodput
    tried: dict[Tuning, float] = {}
    best = Tuning()
    while True:
        before = best
        for name, values in choices.items():
            fresh = [tuning for value in values if (tuning := best._replace(**{name: value})) not in tried]
            cases = [
                Case(w, loads[w][0], CONCUR, tuning=tuning) for tuning in fresh for w in loads if w in bench.workloads
            ]
            for case, counts in zip(cases, _summed(bench, cases, [4]), strict=True):
                tried[case.tuning] = tried.get(case.tuning, 0) + _rate(counts) / loads[case.workload][1]
            best = max(tried, key=tried.__getitem__)
        if best == before:
            break
    print_table(
        "The best of those tried", [*Tuning._fields, "Tried", "Score"], [[*best, len(tried), f"{tried[best]:.2f}"]]
    )
