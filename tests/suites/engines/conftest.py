import os
import sys

import pytest

from tests.suites.engines.vllm import Pair, started_pair

RUNNING = os.environ.get("VLLM_PAIR")
"""`AGGREGATOR_URL,HOME_URL` of NIXL engines that were started as in vllm.py, to spare their minutes of start-up."""


def pytest_configure():
    """Starts pytest again in a network with only loopback, since the engines listen on every interface."""
    if not RUNNING and not os.environ.get("ENGINES_ISOLATED"):
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, *sys.orig_argv[1:]]
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
        os.execvpe("unshare", [*unshare, *inside], os.environ | {"ENGINES_ISOLATED": "1"})


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    if RUNNING:
        yield Pair(*RUNNING.split(","))
    else:
        with started_pair(tmp_path_factory.mktemp("nixl"), 8100, "NixlConnector") as pair:
            yield pair
