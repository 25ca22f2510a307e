"""Puts the result of a capacity search into words. A verdict has one line for each paragraph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loadgen.formatting import counted, listed, rounded
from loadgen.search.candidates import is_measured, is_servable
from loadgen.search.comparison import Findings
from loadgen.search.configs import host_gb_per_gpu
from loadgen.search.obstacles import NO_CONFIG, NO_LOAD
from loadgen.search.present_load import Fit
from loadgen.search.sweep import HostMemoryUse, LoadSweep
from loadgen.search.traffic import AWAY_AFTER_S, SearchTraffic
from loadgen.simulate.hardware import GB
from loadgen.traces.workload.caveats import no_verdict
from router.scheduling import DEFAULT_POLICY

HOW_TO_RESUME = "Run the same command again to resume."
_NOISE_SHARE = 0.05  # capacities this close are neighbours on the grid, whose loads are rounded


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The verdict of a finished search."""

    findings: Findings
    sweeps: Sequence[LoadSweep]  # all that were tried
    traffic: SearchTraffic
    ram_gb: int | None = None
    rdma: bool = False
    load_name: str = ""  # the user's own load, as the subject of a sentence

    def text(self) -> str:
        choice = self.findings.choice
        if shortness := self.traffic.source.too_short_reason:
            return self._first_guess(shortness)
        if not choice.capacity:
            return self._no_capacity()
        paragraphs = [self._answer(), self._host_memory(), self._router(), self._recommendation(), self._units()]
        return "\n".join(filter(None, (" ".join(sentences) for sentences in paragraphs)))

    # The paragraphs. Each yields its sentences.

    def _answer(self) -> Iterator[str]:
        choice = self.findings.choice
        node = _describe_size(choice.deployment.workers, choice.tp)
        if self.ram_gb is not None:
            node += f" with {self.ram_gb:,} GB of RAM"
        yield f"About {self._agents(choice)} can work at once on {node}."
        if self.findings.fit:
            yield describe_fit(self.load_name, self.findings.fit, choice)
        elif is_servable(choice.policy):
            yield NO_LOAD

    def _host_memory(self) -> Iterator[str]:
        findings = self.findings
        layout = findings.with_host_memory
        if not layout:
            if self.ram_gb is not None:
                yield "Host memory adds nothing: this much RAM would hold less KV than the GPUs do."
            return
        yield f"Host memory {_gain(layout, findings.gpu_only)}: without it, {self._carried(findings.gpu_only)}."

        speed = "pool_bytes_per_s" if layout.host_memory is HostMemoryUse.POOLED else "host_bytes_per_s"
        if not is_measured(layout.deployment.router_profile or layout.deployment.profile, speed):
            gb_per_s = rounded(getattr(layout.deployment.profile, speed) / GB)
            yield f"Its speed has not been measured, so a worker loads from it at a pessimistic {gb_per_s} GB/s here."
        if pool := findings.fast_pool:
            yield (
                f"With a KV pool that loads at {rounded(pool.deployment.profile.pool_bytes_per_s / GB)} GB/s, "
                f"{self._carried(pool)}: measure yours with `loadgen calibrate`, and give that --profile."
            )
        elif not self.rdma and layout.deployment.workers > 1:
            yield "A shared KV pool was not tried, since it needs --rdma."

    def _router(self) -> Iterator[str]:
        main = self.findings.main
        rule = self.findings.best_rule
        if not rule:
            return
        subject = "The router" if main.policy == DEFAULT_POLICY else f"`{main.policy}`"
        others = list(dict.fromkeys(f"`{sweep.policy}`" for sweep in self.sweeps if sweep.policy != main.policy))
        which = f"the best of {len(others)} plain policies" if len(others) > 1 else "the plain policy"
        yield f"{subject} {_gain(main, rule)}:"
        yield f"with the same memory and {which}, `{rule.policy}`, {self._carried(rule)}."
        score = main.trial_at_capacity().score
        if main.capacity and score.refused:
            yield f"`{main.policy}` refuses {score.refused / score.requests:.1%} of requests at its capacity."
        if not is_servable(rule.policy) and _change(main, rule) < -_NOISE_SHARE:
            yield "`router serve` does not offer that rule: try its own router on this traffic with `loadgen replay`."

    def _recommendation(self) -> Iterator[str]:
        choice = self.findings.choice
        if not is_servable(choice.policy):
            yield f"That is under `{choice.policy}`, another router's rule. {NO_CONFIG}"
            return
        yield f"Recommended: {describe(choice)}."
        main = self.findings.with_host_memory or self.findings.main
        layouts = (sweep for sweep in self.sweeps if sweep.policy == main.policy)
        differences = list(dict.fromkeys(filter(None, (_difference(layout, main) for layout in layouts))))
        if differences:
            yield f"Also tried, and no better: {listed(differences)}."

    def _units(self) -> Iterator[str]:
        load = f"{rounded(self.findings.choice.capacity or 0)} {self.traffic.source.load_unit}"
        yield f"An agent is one conversation of the trace. It stops counting while idle for over {AWAY_AFTER_S:g} s."
        yield f"As a rate, the capacity is {load}."

    # Verdicts with no answer

    def _first_guess(self, shortness: str) -> str:
        choice = self.findings.choice
        return (
            f"{no_verdict(shortness)} As a first guess, made by repeating this trace, {self._carried(choice)} with "
            f"{describe(choice)}. Until you have a longer trace, `loadgen capacity agentic` sizes a fleet for "
            "synthetic agent traffic."
        )

    def _no_capacity(self) -> str:
        """Return why even the best deployment misses the SLO at the lowest load."""
        choice = self.findings.choice
        trial = choice.trial_at_capacity()
        sentences = [f"No load meets the SLO: even a nearly idle fleet misses it, with {describe(choice)}."]
        if trial.late_causes:
            cause, count = trial.late_causes.most_common(1)[0]
            sentences.append(f"There, {count / trial.score.requests:.0%} of requests {cause}.")
        elif trial.score.slowdown:
            sentences.append(
                f"Requests take {trial.score.slowdown:.1f}× their ideal time, mostly to recompute what was cached."
            )
        rule = self.findings.best_rule
        if rule and rule.capacity:
            sentences.append(f"Under `{rule.policy}`, another router's rule, {self._carried(rule)}.")
        return " ".join(sentences)

    def _agents(self, sweep: LoadSweep) -> str:
        agents = self.traffic.agents_at(sweep.capacity or 0)
        return "1 agent" if agents == 1 else f"{agents:,g} agents"

    def _carried(self, sweep: LoadSweep) -> str:
        return f"{self._agents(sweep)} can work" if sweep.capacity else "no load meets the SLO"


def interrupted_verdict(trials_done: int) -> str:
    return f"No verdict yet: the search was stopped after {counted(trials_done, 'trial(s)')}. {HOW_TO_RESUME}"


def describe_fit(load_name: str, fit: Fit, choice: LoadSweep) -> str:
    """Return whether the user's load fits, with its headroom, and how large a fleet it needs."""
    size = fit.size
    needed = _describe_size(size.workers, choice.tp)
    growth = size.headroom + 1
    slower = f"{fit.slowdown - 1:.0%} slower than the unmeasured profile"
    if size.headroom < 0:
        margin = f", allowing for GPUs that are {slower}" if fit.slowdown > 1 else ""
        excess = max(0.01, 1 / growth - 1)
        return f"{load_name} does not fit: it is {excess:,.0%} too much. It needs about {needed}{margin}."

    headroom = f"{size.headroom:.0%} headroom" if growth < 3 else f"headroom for {rounded(growth, 2)} times as much"
    if fit.slowdown == 1:
        return f"{load_name} fits, with {headroom}. It needs {needed}."
    if fit.is_shown:
        return f"{load_name} fits, with {headroom}. It needs {needed}, even with GPUs that are {slower}."
    return (
        f"{load_name} may not fit. It has {headroom}, but misses the SLO if the GPUs are {slower}. "
        "Measure a worker with `loadgen calibrate` to be sure, or add GPUs."
    )


def describe(sweep: LoadSweep) -> str:
    """Return a deployment in words, as in "3 combined workers, no aggregator, no host memory, policy `aggregate`"."""
    deployment = sweep.deployment
    parts = [counted(deployment.workers - sweep.aggregators, "combined worker(s)"), _describe_aggregators(sweep)]
    if sweep.tp and (sweep.tp > 1 or deployment.profile.estimated):
        parts.append(f"TP {sweep.tp}")
    host_memory = f"{host_gb_per_gpu(deployment, sweep.tp or 1):,} GB for each {'GPU' if sweep.tp else 'worker'}"
    if sweep.host_memory is HostMemoryUse.UNUSED:
        parts.append("no host memory")
    elif sweep.host_memory is HostMemoryUse.PRIVATE:
        parts.append(f"private host memory of {host_memory}")
    else:
        parts.append(f"a KV pool of {host_memory}")
    parts.append(f"policy `{sweep.policy}`")
    return ", ".join(parts)


def _change(sweep: LoadSweep, baseline: LoadSweep) -> float:
    """Return the share by which a capacity is above the baseline's, or 0 if the baseline has none."""
    return (sweep.capacity or 0) / baseline.capacity - 1 if baseline.capacity else 0


def _gain(sweep: LoadSweep, baseline: LoadSweep) -> str:
    """Return what sets a sweep apart from its baseline, as in "adds 20%"."""
    if not baseline.capacity:
        return "is needed" if sweep.capacity else "adds nothing"
    change = _change(sweep, baseline)
    if abs(change) <= _NOISE_SHARE:
        return "makes no clear difference"
    return f"adds {change:.0%}" if change > 0 else f"loses {-change:.0%}"


def _difference(layout: LoadSweep, best: LoadSweep) -> str | None:
    """Return the main way in which a layout differs from the best. Other paragraphs cover the remaining ones."""
    if layout.tp != best.tp:
        return f"TP {layout.tp}"
    if layout.aggregators != best.aggregators:
        return _describe_aggregators(layout)
    if layout.host_memory is best.host_memory:
        return None
    if layout.host_memory is HostMemoryUse.POOLED:
        return f"a KV pool at {rounded(layout.deployment.profile.pool_bytes_per_s / GB)} GB/s"
    return "private host memory" if layout.host_memory is HostMemoryUse.PRIVATE else None


def _describe_aggregators(sweep: LoadSweep) -> str:
    return counted(sweep.aggregators, "aggregator(s)") if sweep.aggregators else "no aggregator"


def _describe_size(workers: int, tp: int | None) -> str:
    """Return a fleet's size in GPUs if that is known, or else in workers."""
    return counted(workers * tp, "GPU(s)") if tp else counted(workers, "worker(s)")
