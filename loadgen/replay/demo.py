"""The demo: the same traffic over HTTP under three policies, each with the real router and its own simulated fleet.

The policies run at the same time, in a process each. That gives each policy the whole minute, so its clock can run
slower. A slower clock is better, because a fast one multiplies this machine's own delays too.
"""

import asyncio
import gc
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import active_children
from pathlib import Path
from tempfile import TemporaryDirectory

from loadgen.fleet import SimulatedFleet
from loadgen.processes import end_with_parent
from loadgen.replay.client import Target
from loadgen.replay.replay import replay
from loadgen.runs.clients import SDK_RETRIES, Clients
from loadgen.runs.folder import RecordedRun, RunSetup, RunWriter, load_results
from loadgen.runs.progress import Progress
from loadgen.simulate.rival_policies import new_policy
from loadgen.traces.trace import Trace
from loadgen.traces.workload.cuts import Cuts
from router import Config, serve
from router.console import run_async
from router.profiles import load_profile
from router.scheduling import DEFAULT_POLICY

# The rivals are the best-known plain rule, and the one that carries the most of this traffic in the benchmarks.
POLICIES = (DEFAULT_POLICY, "cache-aware", "least-prefill")
WORKERS = 8
LOAD = 0.6  # sessions a second: about the most at which the best plain rule has 90% of these requests on time
SPAN_S = 270.0
CUTS = Cuts(max_turns=10, max_think_s=10, max_output=1_000)  # so that the last session ends soon after the span
DRAIN_S = 180  # the run ends at most this long after the span. An overloaded fleet would need many minutes
SPEED = 6.0
_STAGGER_S = 0.3  # between the policies' starts, or each request would be due in all three processes at once
# No worker fails here, and probing each one every simulated second would take more CPU than the traffic does.
_PROBE_INTERVAL_S = 60


@dataclass(frozen=True)
class Demo:
    """One use of the demo. Each policy's run is saved in a subfolder of `folder`."""

    workload: Trace
    folder: Path
    speed: float
    until_s: float
    settings: dict[str, str]  # to show in the report

    def run(self) -> list[RecordedRun]:
        """Run every policy. Ctrl-C ends the processes with their servers, and keeps the records written so far."""
        pool = ProcessPoolExecutor(len(POLICIES), initializer=end_with_parent)
        with suppress(KeyboardInterrupt), TemporaryDirectory() as scratch, pool, Progress() as progress:
            try:
                futures = []
                for policy in POLICIES:
                    url_file = Path(scratch, policy)  # holds its router's address for as long as that serves
                    progress.watch(partial(self._status, policy, url_file))
                    futures.append(pool.submit(self._run_in_this_process, policy, url_file))
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                for process in active_children():
                    process.terminate()
                raise
        return self._saved_runs()

    def _saved_runs(self) -> list[RecordedRun]:
        runs = []
        for policy in POLICIES:
            if (self.folder / policy / "run.json").exists():
                policy_runs, _ = load_results(self.folder / policy)
                runs += policy_runs
        return runs

    def _status(self, policy: str, url_file: Path) -> str:
        records = self.folder / policy / "records.jsonl"
        ended = records.read_bytes().count(b"\n") if records.exists() else 0
        url = url_file.read_text() if url_file.exists() else ""
        page = f"; watch it at {url}" if url else ""
        return f"{policy}: {ended:,} of {self.workload.requests:,} requests ended{page}"

    def _run_in_this_process(self, policy: str, url_file: Path) -> None:
        gc.freeze()  # a full collection would stall every stream
        run_async(self._serve_and_replay(policy, url_file))
        url_file.write_text("")

    async def _serve_and_replay(self, policy: str, url_file: Path) -> None:
        profile = load_profile()
        layout = {"workers": str(WORKERS), "clock": f"{self.speed:g}×"}
        setup = RunSetup(
            name=policy,
            source="simulated fleet",
            trace=self.workload.name,
            profile=profile,
            settings=self.settings | layout,
        )
        async with SimulatedFleet(WORKERS, profile=profile, speed=self.speed) as fleet:
            config = router_config(policy, fleet.urls, self.speed)
            async with serve(config, policy=new_policy(policy)) as router:
                url_file.write_text(router.url)
                await asyncio.sleep(POLICIES.index(policy) * _STAGGER_S)
                await replay(
                    self.workload,
                    Target(router.url, fleet.model),
                    RunWriter(self.folder / policy, setup),
                    speed=self.speed,
                    clients=Clients(SDK_RETRIES),
                    until_s=self.until_s,
                )


def router_config(policy: str, workers: list[str], speed: float) -> Config:
    """Return the router's config for one policy.

    Only the default policy gets admission control and sliced prefills. The others run with the settings of `sticky`.
    """
    return Config.model_validate(
        {
            "policy": policy if policy == DEFAULT_POLICY else "sticky",
            "workers": workers,
            "speed": speed,
            "port": 0,
            "access_log": False,
            "failures": {"probe_interval_s": _PROBE_INTERVAL_S},
        }
    )
