import pytest

from loadgen.traces.read import read_trace
from tests.loadgen.traces.samples import save


@pytest.fixture
def read(tmp_path):
    return lambda content, name="trace.jsonl", **options: read_trace(save(tmp_path, content, name), **options)
