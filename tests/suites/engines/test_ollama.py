"""`loadgen ctxsweep` and `router check` against real Ollama, with SmolLM2-135M-Instruct."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest

from tests.suites.engines.processes import TOOLS

OLLAMA = TOOLS / "ollama/bin/ollama"
TRAINED_CONTEXT = 8192

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def ollama_url(tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = os.environ | {"HOME": str(home), "OLLAMA_MODELS": str(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    # One thread: Ollama's spin as they wait for each other, and crawl on a busy machine.
    (home / "Modelfile").write_text(f'FROM "{TOOLS / "model"}"\nPARAMETER num_thread 1\n')
    with (
        (home / "log").open("w") as log,
        subprocess.Popen([OLLAMA, "serve"], env=env, stderr=log, stdout=log) as server,
    ):
        try:
            while subprocess.run([OLLAMA, "list"], env=env, capture_output=True).returncode:
                assert server.poll() is None, (home / "log").read_text()
                time.sleep(0.5)
            subprocess.run([OLLAMA, "create", "smol"], cwd=home, env=env, check=True, capture_output=True)
            yield f"http://{address}"
        finally:
            server.terminate()


def ctxsweep(*arguments):
    command = [sys.executable, "-m", "loadgen.cli", "ctxsweep", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_default_sweep_reloads_the_model_at_each_context(ollama_url, tmp_path):
    done = ctxsweep("--model", "smol", "--url", ollama_url, "--out", tmp_path)
    print(done.stdout)
    assert done.returncode == 0, done.stderr

    sweep = json.loads((tmp_path / "ctxsweep.json").read_text())
    in_force = {row["num_ctx"]: row["context"] for row in sweep["rows"]}
    assert in_force.pop(0) in (4096, TRAINED_CONTEXT)  # Ollama's own choice depends on the VRAM
    assert in_force == {asked: min(asked, TRAINED_CONTEXT) for asked in (131072, 32768, 16384, 8192, 4096)}
    assert sweep["recommended_context"] == TRAINED_CONTEXT
    for row in sweep["rows"]:
        assert row["output_tokens"] == 96
        assert 0 < row["load_s"] < row["total_s"]
        assert row["tokens_per_s"] > 96 / row["total_s"]
    sizes = {row["context"]: row["size_bytes"] for row in sweep["rows"]}
    assert sizes[4096] < sizes[TRAINED_CONTEXT]


def test_an_unknown_model_is_named(ollama_url, tmp_path):
    done = ctxsweep("--model", "absent", "--url", ollama_url, "--out", tmp_path)
    assert done.returncode == 2
    assert "'absent' not found" in done.stderr


def test_check_passes_it_as_a_plain_server(ollama_url):
    command = [sys.executable, "-m", "router.cli", "check", "--worker", ollama_url, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert [worker["engine"] for worker in json.loads(done.stdout)["workers"]] == ["plain"]
