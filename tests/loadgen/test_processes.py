"""No process outlives a command."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.loadgen.test_memory import is_working, linux_only


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@linux_only
@pytest.mark.parametrize("command", [["demo"], ["capacity", "agentic"]], ids=lambda command: command[0])
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGTERM, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_command_that_is_stopped_leaves_no_process(tmp_path, monkeypatch, command, stop, status):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    process = psutil.Popen([sys.executable, "-m", "loadgen.cli", *command], cwd=tmp_path, stderr=subprocess.DEVNULL)
    while not any(map(is_working, process.children())):
        assert process.poll() is None
        time.sleep(0.02)
    children = process.children(recursive=True)
    process.send_signal(stop)
    assert process.wait() == status

    deadline = time.monotonic() + 20
    while (survivors := list(filter(is_alive, children))) and time.monotonic() < deadline:
        time.sleep(0.02)
    for survivor in survivors:
        survivor.kill()
    assert survivors == []
