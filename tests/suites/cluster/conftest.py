import secrets

import pytest

from tests.suites.cluster.servers import Kubernetes, Valkey


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(480))  # a test may include the API server's start


@pytest.fixture
def valkey(tmp_path):
    server = Valkey(tmp_path)
    yield server
    server.kill()


@pytest.fixture(scope="session")
def kube(tmp_path_factory):
    cluster = Kubernetes(tmp_path_factory.mktemp("kubernetes"))
    yield cluster
    cluster.kill()


@pytest.fixture
def namespace(kube):
    name = f"test-{secrets.token_hex(4)}"
    kube.must("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
    return name
