"""Runs the manual's first steps with a simulated fleet as they are written, but on free ports and for less time."""

import json
import re
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.manual import code_blocks
from tests.ports import free_ports


def quick_start():
    """Return the lines of the example that starts a simulated fleet, and of the next one, which sends it traffic."""
    examples = [block.code for block in code_blocks("sh") if block.page.name == "try.md"]
    (first,) = [number for number, code in enumerate(examples) if code.startswith("loadgen fleet")]
    return (examples[first] + examples[first + 1]).splitlines()


def wait_for(url, process):
    while process.poll() is None:
        with suppress(OSError):
            urlopen(url).close()
            return
        time.sleep(0.1)
    raise AssertionError(f"{process.args} ended")


@pytest.mark.timeout(300)
def test_the_quick_start(tmp_path):
    first = free_ports(4)
    ports = {"8100": first, "8101": first + 1, "8102": first + 2, "8000": first + 3}
    router_url = f"http://127.0.0.1:{ports['8000']}"
    added_flags = {
        "fleet": ["--port", str(ports["8100"])],
        "serve": ["--port", str(ports["8000"])],
        "replay": ["--span", "40", "--max-turns", "2"],
        "status": ["--url", router_url],
    }
    ready_urls = {"fleet": f"http://127.0.0.1:{ports['8102']}/health", "serve": f"{router_url}/ready"}

    servers = []
    documents = {}
    with ExitStack() as stack:
        for line in quick_start():
            moved = re.sub(r"(?<=:)8\d\d\d\b", lambda port: str(ports[port[0]]), line)
            program, name, *arguments = shlex.split(re.sub("[>&].*", "", moved))
            command = [Path(sys.executable).with_name(program), name, *arguments, *added_flags.get(name, [])]
            if line.endswith("&"):
                server = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL))
                stack.callback(server.terminate)
                servers.append(server)
                wait_for(ready_urls[name], server)
            else:
                result = subprocess.run([*command, "--json"], cwd=tmp_path, capture_output=True, text=True)
                assert result.returncode == 0, (line, result.stdout, result.stderr)
                documents[name] = json.loads(result.stdout)

    assert [server.returncode for server in servers] == [0, 0]
    (run,) = documents["replay"]["runs"]
    assert run["score"]["requests"] > 3
    assert documents["status"]["traffic"]["requests"] == {"ok": run["score"]["requests"]}
