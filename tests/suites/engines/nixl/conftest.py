import pytest

from tests.suites.engines.vllm import direct_pair


@pytest.fixture(scope="package")
def vllm(tmp_path_factory):
    with direct_pair(tmp_path_factory.mktemp("nixl"), 8100, "NixlConnector") as pair:
        yield pair
