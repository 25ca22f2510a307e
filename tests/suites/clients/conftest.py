import socket

import pytest


@pytest.fixture(autouse=True)
def _only_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("The real clients run only where they have no network: use `make test-clients`.", 2)
