import json
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import pytest

from bench.testbed.fleet import start_fleet
from bench.testbed.isolation import is_isolated, run_isolated
from loadgen.runs.folder import save_profile
from tests.rig import routed
from tests.suites.testbed.support import PROFILE, SLOTS

THINKING_MARKS = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
FLAGS = [
    f"--max-num-seqs={SLOTS}",
    "--enable-auto-tool-choice",
    "--tool-call-parser=hermes",
    f"--reasoning-config={json.dumps(THINKING_MARKS)}",
]


def pytest_cmdline_main():
    """Runs pytest again in the testbed's namespaces."""
    return None if is_isolated() else run_isolated()


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(120, func_only=True))  # the servers' start has a limit of its own


class Servers(ExitStack):
    """The servers that are running. There is one set at a time, since the ports are fixed."""

    def start(self, folder, size, profile, *template_openings):
        """Start servers in place of any that run. The files `template_openings` go in front of the chat template."""
        self.close()
        self.restart = partial(self.start, folder, size, profile, *template_openings)
        template = folder / "template.jinja"
        parts = [Path(__file__).with_name(name).read_text() for name in (*template_openings, "template.jinja")]
        template.write_text("".join(parts))
        flags = [*FLAGS, f"--chat-template={template}"]
        started = self.enter_context(start_fleet(size, folder / "servers.log", profile, kv_events=True, flags=flags))
        save_profile(profile, started.scratch / "profile.yaml")
        return started


@pytest.fixture(scope="session")
def servers():
    return Servers()


@pytest.fixture(scope="session")
def fleet(servers, tmp_path_factory, request):
    """Two small servers. A test that gives other arguments of `Servers.start` has them replaced."""
    with servers:
        yield servers.start(tmp_path_factory.mktemp("testbed"), *getattr(request, "param", (2, PROFILE)))


@pytest.fixture
def restart(servers, fleet):
    """Restarts the servers. That deletes `fleet.scratch`, so only the last test with its fleet may do so."""
    return servers.restart


@pytest.fixture
def router(fleet):
    """Starts a router in front of the first `servers`. Its `records` are those of the requests that have ended."""

    @asynccontextmanager
    async def start(servers=2, **config):
        workers = [
            {"url": url, "event_port": port, "replay_port": port + 1}
            for url, port in zip(fleet.urls, fleet.event_ports, strict=True)
        ]
        profile = str(fleet.scratch / "profile.yaml")
        async with routed(workers=workers[:servers], profile=profile, failures={"probe_interval_s": 1}, **config) as r:
            r.records = []
            r.on_ended(lambda record, _: r.records.append(record))
            await r.all_up()
            yield r

    return start
