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


@pytest.fixture(scope="session")
def operator(kube):
    """Stand-ins for the Prometheus Operator's kinds, and KEDA's. They take any spec."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    monitoring = dict.fromkeys(("ServiceMonitor", "PodMonitor", "PrometheusRule"), ("monitoring.coreos.com", "v1"))
    for kind, (group, version) in (monitoring | {"ScaledObject": ("keda.sh", "v1alpha1")}).items():
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        }
        definition = {"metadata": {"name": f"{kind.lower()}s.{group}"}, "spec": spec}
        kube.must("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
