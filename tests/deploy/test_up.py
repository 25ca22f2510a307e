import json
import shlex

import pytest

from tests.deploy.support import up, written

KEYS = 'ROUTER_API_KEYS=[{"name": "team", "key": "secret"}]\n'


def services(folder, stack, settings=""):
    return json.loads((written(folder, stack, settings=settings) / "compose.yaml").read_text())["services"]


def flag(service, name):
    return service["entrypoint"][service["entrypoint"].index(name) + 1]


def node_with(folder, **scripts):
    """An environment whose only programs are these."""
    for name, script in scripts.items():
        program = folder / name.replace("_", "-")
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
    return {"PATH": str(folder)}


def test_one_file_sets_the_layout_for_compose_and_systemd(tmp_path):
    settings = "GPUS=6\nGPUS_PER_WORKER=2\nAGGREGATORS=2\nMODEL=org/model\n"
    stack = services(tmp_path, "vllm-mooncake", settings)
    workers = [service for name, service in stack.items() if name.startswith("worker-")]
    assert [worker["environment"]["CUDA_VISIBLE_DEVICES"] for worker in workers] == ["0,1", "2,3", "4,5"]
    roles = [json.loads(flag(worker, "--kv-transfer-config"))["kv_role"] for worker in workers]
    assert roles == ["kv_producer", "kv_producer", "kv_consumer"]
    assert {(flag(w, "serve"), flag(w, "--tensor-parallel-size")) for w in workers} == {("org/model", "2")}
    router = stack["router"]["environment"]
    assert json.loads(router["ROUTER_WORKERS"]) == [{"url": "http://worker-2:8102"}]
    bootstrap_port = workers[1]["environment"]["VLLM_MOONCAKE_BOOTSTRAP_PORT"]
    assert json.loads(router["ROUTER_AGGREGATORS"])[1]["bootstrap_url"] == f"http://worker-1:{bootstrap_port}"

    out = written(tmp_path, "vllm-mooncake", "--systemd", settings=settings)
    assert (out / "units/prefill.target").read_text().count("prefill-worker@") == 3
    on_loopback = [word.replace("0.0.0.0", "127.0.0.1") for word in workers[2]["entrypoint"]]
    assert shlex.split((out / "worker-2.sh").read_text()) == ["exec", *on_loopback]


@pytest.mark.parametrize("stack", ["vllm-nixl", "sglang-store"])
def test_without_aggregators_there_is_no_connector_and_no_store(tmp_path, stack):
    made = services(tmp_path, stack, "AGGREGATORS=0\nTRANSPORT=rdma")
    assert "store" not in made and "network_mode" not in made["worker-0"]
    assert not {"--kv-transfer-config", "--enable-hierarchical-cache"} & {*made["worker-0"]["entrypoint"]}


def test_following_kv_events_makes_each_engine_publish_on_ports_of_its_own(tmp_path):
    made = services(tmp_path, "sglang-store", "ROUTER_KV_EVENTS=True")
    configs = [json.loads(flag(made[f"worker-{number}"], "--kv-events-config")) for number in range(8)]
    assert len({config[key] for config in configs for key in ("endpoint", "replay_endpoint")}) == 16


def test_settings_as_people_type_them_mean_the_same(tmp_path):
    clean = services(tmp_path, "vllm-mooncake", "GPUS=4\nMODEL=org/model\nTRANSPORT=rdma\n")
    typed = "\ufeff# mine\r\n\r\n export gpus = 4  # half\r\nModel='org/model'\r\nTRANSPORT = \"RDMA\" \r\n"
    assert services(tmp_path, "vLLM-Mooncake", typed) == clean


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("GPU=4", "is it GPUS?"),
        ("GPUS=four", "GPUS must be a whole number"),
        ("GPUS_PER_WORKER=0", "above 0"),
        ("GPUS_PER_WORKER=3", "a multiple of GPUS_PER_WORKER"),
        ("GPUS=1", "AGGREGATORS must be at most 0"),
        ("GPUS=4\nGPUS=8", "line 2: GPUS is given twice"),
        ("GPUS: 4", "line 1: expected NAME=value"),
        ("MODEL=./weights", "absolute path"),
        ("ENGINE_ARGS=--chat-template 'x", "quote"),
        ("LISTEN=0.0.0.0", "set ROUTER_API_KEYS"),
        ("LISTEN=0.0.0.0\nROUTER_API_KEYS=[]", "set ROUTER_API_KEYS"),
        ("PORT=8103", "ports must all differ"),
        ("ROUTER_PORT=80", "set PORT"),
        ("ROUTER_PROFILE=mine.yaml", "absolute path"),
    ],
)
def test_bad_settings_are_named_and_nothing_is_written(tmp_path, settings, message):
    done = up(tmp_path, "vllm-nixl", "--dry-run", settings=settings)
    assert done.returncode == 2 and message in done.stderr
    assert not (tmp_path / "out").exists()


def test_grafana_has_its_own_lasting_password_and_secrets_are_private(tmp_path):
    (tmp_path / "other").mkdir()
    first, again, other = (
        services(folder, "simulated", KEYS + "LISTEN=0.0.0.0")["grafana"]["environment"]
        for folder in (tmp_path, tmp_path, tmp_path / "other")
    )
    assert first == again != other and first["GF_AUTH_ANONYMOUS_ENABLED"] == "false"
    out = written(tmp_path, "simulated", "--systemd", settings=KEYS)
    for file in filter(lambda path: path.is_file() and path.stat().st_mode & 0o044, out.rglob("*")):
        assert "secret" not in file.read_text() and first["GF_SECURITY_ADMIN_PASSWORD"] not in file.read_text()


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/compose.yaml").write_text("mine")
    assert up(tmp_path, "simulated", "--dry-run").returncode == 2
    assert (tmp_path / "out/compose.yaml").read_text() == "mine"


def test_it_starts_the_stack_then_checks_it_and_reports_a_failed_check(tmp_path):
    env = node_with(tmp_path, docker='echo "ran $4"; [ "$4" != "$FAIL" ]', nvidia_smi="echo GPU 0: a; echo GPU 1: b")
    done = up(tmp_path, "vllm-nixl", settings="GPUS=2", env=env)
    assert done.returncode == 0 and done.stdout.index("ran up") < done.stdout.index("ran exec")
    assert "http://127.0.0.1:3000" in done.stdout
    done = up(tmp_path, "vllm-nixl", settings="GPUS=2", env=env | {"FAIL": "exec"})
    assert done.returncode == 1 and "failed its check" in done.stderr
    done = up(tmp_path, "vllm-nixl", env=env)
    assert done.returncode == 2 and "GPUS is 8, but nvidia-smi lists 2" in done.stderr and not done.stdout


def test_missing_programs_are_named_before_anything_runs(tmp_path):
    done = up(tmp_path, "vllm-nixl", env=node_with(tmp_path))
    assert done.returncode == 2 and "no docker, nvidia-smi" in done.stderr
