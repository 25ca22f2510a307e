"""What the commands share."""

import asyncio
import resource

import pytest

from router.console import FILE_LIMIT_IF_UNLIMITED, run_async

UNLIMITED = resource.RLIM_INFINITY


@pytest.mark.parametrize(
    ("soft", "hard", "expected"),
    [(1024, 4096, 4096), (256, UNLIMITED, FILE_LIMIT_IF_UNLIMITED), (65_536, UNLIMITED, 65_536)],
)
def test_the_limit_on_open_files_is_raised_and_never_lowered(monkeypatch, soft, hard, expected):
    limits = {resource.RLIMIT_NOFILE: (soft, hard)}
    monkeypatch.setattr(resource, "getrlimit", limits.__getitem__)
    monkeypatch.setattr(resource, "setrlimit", limits.__setitem__)
    run_async(asyncio.sleep(0))
    assert limits[resource.RLIMIT_NOFILE] == (expected, hard)
