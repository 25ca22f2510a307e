"""How `router deploy` reads its settings, and what it checks and runs."""

import shlex

import pytest

from tests.deploy.support import (
    HEALTHY_DOCKER,
    KEYS,
    OPEN_POOL,
    OTHER_MODEL,
    POOL,
    RDMA_POOL,
    compose_services,
    connectors,
    dry_run,
    flag,
    mounts,
    node_with,
    router_config,
    text_open_to_others,
    up,
)


def test_one_file_sets_the_layout_for_compose_and_systemd(tmp_path):
    settings = "GPUS=6\nGPUS_PER_WORKER=2\nAGGREGATORS=2\nTRANSPORT=tcp\n" + OTHER_MODEL
    stack = compose_services(tmp_path, "vllm-mooncake", settings)
    workers = [service for name, service in stack.items() if name.startswith("worker-")]
    assert [worker["environment"]["CUDA_VISIBLE_DEVICES"] for worker in workers] == ["0,1", "2,3", "4,5"]
    roles = [connectors(flag(worker, "--kv-transfer-config"))["MooncakeConnector"]["role"] for worker in workers]
    assert roles == ["kv_producer", "kv_producer", "kv_consumer"]
    assert {flag(worker, "serve") for worker in workers} == {"org/model"}
    assert {flag(worker, "--tensor-parallel-size") for worker in workers} == {"2"}
    router = router_config(tmp_path)
    assert router["workers"] == [{"url": "http://worker-2:8102"}]
    bootstrap_port = workers[1]["environment"]["VLLM_MOONCAKE_BOOTSTRAP_PORT"]
    assert router["aggregators"][1]["bootstrap_url"] == f"http://worker-1:{bootstrap_port}"

    out = dry_run(tmp_path, "vllm-mooncake", "--systemd", settings=settings)
    assert (out / "units/prefill.target").read_text().count("prefill-worker@") == 3
    on_loopback = [word.replace("0.0.0.0", "127.0.0.1") for word in workers[2]["command"]]
    assert shlex.split((out / "worker-2.sh").read_text()) == ["exec", *on_loopback]


def test_later_settings_files_win(tmp_path):
    (tmp_path / "mine").write_text("GPUS=4\nAGGREGATORS=1\nHOST_CACHE_GB=10\n" + POOL)
    services = compose_services(tmp_path, "vllm-nixl", "AGGREGATORS=0\nKV_POOL=", "--settings", tmp_path / "mine")
    assert len(router_config(tmp_path)["workers"]) == 4
    (tier,) = connectors(flag(services["worker-0"], "--kv-transfer-config")).values()
    assert tier["cpu_bytes_to_use"] == 10 * 10**9


def test_a_saved_sizings_default_handoff_does_not_overrule_the_stack(tmp_path):
    router = compose_services(tmp_path, "vllm-nixl", POOL + "ROUTER_HANDOFF=nixl")["router"]
    assert router["environment"]["ROUTER_HANDOFF"] == "store"


def test_workers_takes_only_the_gpus_that_it_needs(tmp_path):
    services = compose_services(tmp_path, "vllm-nixl", "WORKERS=3\nGPUS_PER_WORKER=2\nAGGREGATORS=1")
    assert [name for name in services if name.startswith("worker")] == ["worker-0", "worker-1", "worker-2"]
    assert len(router_config(tmp_path)["workers"]) == 2


@pytest.mark.parametrize("stack", ["vllm-mooncake", "sglang-store"])
@pytest.mark.parametrize(
    ("settings", "rdma", "aggregators"), [("", True, 1), ("", False, 0), ("TRANSPORT=tcp", True, 0)]
)
def test_mooncake_gets_an_aggregator_only_over_rdma(tmp_path, stack, settings, rdma, aggregators):
    dry_run(tmp_path, stack, settings=settings, rdma=rdma)
    assert len(router_config(tmp_path)["aggregators"]) == aggregators


@pytest.mark.parametrize(
    ("settings", "aggregators"),
    [
        ("", 1),
        ("GPUS_PER_WORKER=2", 1),
        ("GPUS_PER_WORKER=4", 0),
        ("GPUS=1", 0),
        (POOL, 0),
        (POOL + "AGGREGATORS=2", 2),
    ],
)
def test_an_aggregator_is_set_apart_only_among_four_workers_with_no_pool(tmp_path, settings, aggregators):
    dry_run(tmp_path, "vllm-nixl", settings=settings)
    assert len(router_config(tmp_path)["aggregators"]) == aggregators


@pytest.mark.parametrize(
    ("settings", "machine", "expected"),
    [
        ("", {}, []),
        ("GPUS_PER_WORKER=4\nAGGREGATORS=1", {}, ["1 of 2 workers only prefill"]),
        (OTHER_MODEL, {}, ["set ROUTER_PROFILE", "set REASONING_PARSER"]),
        ("MODEL=Qwen/Qwen3-Coder-480B-A35B-Instruct", {}, ["set ROUTER_PROFILE"]),
        (OTHER_MODEL + "ROUTER_PROFILE=h20-qwen3-coder-30b\nREASONING_PARSER=", {}, []),
        ("", {"rdma": True}, ["set KV_POOL=mooncake"]),
        (RDMA_POOL, {"rdma": True}, []),
        (POOL, {"rdma": True}, ["over TCP, as TRANSPORT says"]),
        ("", {"memory_gb": 64}, ["no room for KV"]),
        ("HOST_CACHE_GB=120", {"shm_gb": 1000}, ["under 8 GB for each GPU"]),
        ("ENGINE_ARGS=--kv_offloading_size=8", {}, ["replaces the handoff's connector"]),
    ],
)
def test_up_warns_of_just_what_is_likely_a_mistake(tmp_path, settings, machine, expected):
    result = up(tmp_path, "vllm-nixl", "--dry-run", settings=settings, **machine)
    warnings = [line for line in result.stderr.splitlines() if line.startswith("warning:")]
    assert result.returncode == 0
    assert len(warnings) == len(expected), warnings
    for words, warning in zip(expected, warnings, strict=True):
        assert words in warning


def test_settings_as_people_type_them_mean_the_same(tmp_path):
    clean = compose_services(tmp_path, "vllm-mooncake", "GPUS=4\nMODEL=org/qwq\nTRANSPORT=rdma\n", rdma=True)
    typed = "\ufeff# mine\r\n\r\n export gpus = 4  # half\r\nModel='org/qwq'\r\nTRANSPORT = \"RDMA\" \r\n"
    assert compose_services(tmp_path, "vLLM-Mooncake", typed + "IMAGE= # none", rdma=True) == clean


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("GPU=4", "is it GPUS?"),
        ("GPUS=four", "GPUS must be a whole number"),
        ("GPUS_PER_WORKER=0", "above 0"),
        ("GPUS_PER_WORKER=3", "a multiple of GPUS_PER_WORKER"),
        ("GPUS=1\nAGGREGATORS=1", "AGGREGATORS must be at most 0"),
        ("HOST_CACHE_GB=48GB", "HOST_CACHE_GB must be a whole number, or empty"),
        ("HOST_CACHE_GB=-1", "HOST_CACHE_GB must be a whole number, or empty"),
        ("KV_POOL=lmcache", "KV_POOL must be mooncake"),
        (POOL + "HOST_CACHE_GB=0", "leaves the pool no memory"),
        ("TRANSPORT=ib", "TRANSPORT must be tcp, rdma or empty"),
        (POOL + "NODE_ADDRESS=127.0.0.1", "such as 10.0.0.1/24"),
        (POOL + "NODE_ADDRESS=127.0.0.1/0", "such as 10.0.0.1/24"),
        ("NODE_ADDRESS=127.0.0.1/8", "set KV_POOL=mooncake"),
        (POOL + "NODE_ADDRESS=127.0.0.2/8", "set LISTEN=127.0.0.2"),
        (POOL + "JOIN=127.0.0.1/8", "the join.env that `router deploy` wrote"),
        ("GPUS=4\nGPUS=8", "line 2: GPUS is given twice"),
        ("GPUS: 4", "line 1: expected NAME=value"),
        ("MODEL=./weights", "absolute path"),
        ("ENGINE_ARGS=--chat-template 'x", "quote"),
        ("LISTEN=0.0.0.0", "set ROUTER_API_KEYS"),
        ("LISTEN=0.0.0.0\nROUTER_API_KEYS=[]", "set ROUTER_API_KEYS"),
        ("ROUTER_ALLOW_ANONYMOUS=true", "only with ROUTER_API_KEYS"),
        ("GRAFANA_LISTEN=everywhere", "GRAFANA_LISTEN must be an IPv4 address"),
        (OPEN_POOL, "set NODES to the other nodes' addresses"),
        (OPEN_POOL + "NODES=node-2", "NODES must list IPv4 addresses"),
        (OPEN_POOL + "NODES=10.0.0.2 }", "NODES must list IPv4 addresses"),
        (OPEN_POOL + "NODES=10.0.0.2/24", "has host bits set"),
        (OPEN_POOL + "NODES=0.0.0.0/0", "not inside the nodes' network"),
        ("PORT=8103", "ports must all differ"),
        ("ROUTER_PORT=80", "set PORT"),
        ("ROUTER_API_KEYS=[{name: team}]", "ROUTER_API_KEYS"),
        ("ROUTER_LIMITS=5\nROUTER_LIMITS__BODY_READ_S=5", "ROUTER_LIMITS"),
        ("ROUTER_PROFILE=mine.yaml", "absolute path"),
        ("ROUTER_PROFILE=h21", "no profile 'h21'"),
        ("ROUTER_BLOCK_SIZE=16k", "ROUTER_BLOCK_SIZE: block_size"),
        ("ROUTER_POLICY=stiky", "did you mean 'sticky'"),
        ("ROUTER_API_KEY=secret", "is it ROUTER_API_KEYS?"),
        ('ROUTER_MODELS={"a": {"profile": "/no/such.yaml"}}', "no profile '/no/such.yaml'"),
        ("ROUTER_CAPTURE=/srv/capture.jsonl", "ROUTER_CAPTURE must be a name in /var/lib/prefill-router"),
        ("ROUTER_STATE_FILE=../state.json", "ROUTER_STATE_FILE must be a name in"),
        ("WORKERS=9", "WORKERS=9 takes 9 GPUs, but GPUS is 8"),
        ("KV_DTYPE=int8", "KV_DTYPE must be bf16, fp8 or empty"),
        ("MODEL=org/other", "set TOOL_PARSER"),
    ],
)
def test_bad_settings_are_named_and_nothing_is_written(tmp_path, settings, message):
    result = up(tmp_path, "vllm-nixl", "--dry-run", settings=settings)
    assert result.returncode == 2
    assert message in result.stderr
    assert not (tmp_path / "out").exists()


def test_grafana_has_its_own_lasting_password_and_secrets_are_private(tmp_path):
    first, again, other = (
        compose_services(folder, "simulated", KEYS + "LISTEN=0.0.0.0")["grafana"]["environment"]
        for folder in (tmp_path, tmp_path, tmp_path / "other")
    )
    assert again == first
    assert other != first
    assert first["GF_AUTH_ANONYMOUS_ENABLED"] == "false"
    out = dry_run(tmp_path, "simulated", "--systemd", settings=KEYS)
    assert "secret" not in text_open_to_others(out)
    assert first["GF_SECURITY_ADMIN_PASSWORD"] not in text_open_to_others(out)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/compose.yaml").write_text("mine")
    assert up(tmp_path, "simulated", "--dry-run").returncode == 2
    assert (tmp_path / "out/compose.yaml").read_text() == "mine"


def test_up_starts_the_stack_then_checks_it_and_reports_a_failed_check(tmp_path):
    env = node_with(tmp_path, docker=HEALTHY_DOCKER + '[ "$8" != "${FAIL:-nothing}" ]')
    result = up(tmp_path, "vllm-nixl", settings="GPUS=2", env=env)
    assert result.returncode == 0, result.stderr
    assert result.stdout.index("ran up") < result.stdout.index("ran exec")
    assert "http://127.0.0.1:3000" in result.stdout
    result = up(tmp_path, "vllm-nixl", settings="GPUS=2", env=env | {"FAIL": "check"})
    assert result.returncode == 1
    assert "failed its check" in result.stderr


def test_a_failed_build_shows_its_own_error_and_stops_nothing(tmp_path):
    env = node_with(tmp_path, docker='echo "ran $4"; echo "no space left" >&2; exit 1')
    result = up(tmp_path, "simulated", env=env, compose_file=tmp_path / "older.yaml")
    assert result.returncode == 1
    assert result.stdout.endswith("ran build\n")
    assert "no space left" in result.stderr
    assert "No service was stopped" in result.stderr


@pytest.mark.parametrize("dry", [[], ["--dry-run"]], ids=["real", "dry"])
@pytest.mark.parametrize(
    ("arguments", "settings", "machine", "message"),
    [
        ("vllm-nixl", "", {"lacks": ("docker", "nvidia-smi")}, "no docker, nvidia-smi"),
        ("simulated --systemd", "", {"lacks": ("prometheus", "grafana")}, "no prometheus, grafana;"),
        ("vllm-nixl", "", {"gpu_drivers": (580, 580)}, "need 8 GPUs, but nvidia-smi lists 2"),
        ("vllm-nixl", "", {"gpu_drivers": (575,) * 8}, "driver 580 or later, and this node has 575"),
        ("vllm-nixl", RDMA_POOL, {}, "set TRANSPORT=tcp"),
        ("sglang-store", "AGGREGATORS=1", {}, "set TRANSPORT=tcp"),
        ("simulated", KEYS + "LISTEN=10.0.0.9", {"lacks": ("10.0.0.9",)}, "LISTEN is 10.0.0.9, which is not"),
        ("simulated", "", {"listeners": {("0.0.0.0", 3000)}}, "port 3000; stop it, or change GRAFANA_PORT"),
        ("simulated --systemd", "", {"listeners": {("127.0.0.1", 8107)}}, "change WORKER_PORT"),
        ("simulated --systemd", "", {"is_root_user": False}, "needs root"),
        ("simulated --systemd", "", {"python_folder": "/home/ann/conda"}, "cannot enter a home folder"),
        ("vllm-nixl --systemd", "ENGINE_ARGS=--chat-template /bin/sh", {"lacks": ("/bin/sh",)}, "cannot read /bin/sh"),
        ("vllm-nixl --systemd", "MODEL=/usr\nTOOL_PARSER=", {"lacks": ("/usr",)}, "cannot read /usr"),
    ],
)
def test_a_node_that_cannot_run_the_stack_is_refused_unchanged(tmp_path, dry, arguments, settings, machine, message):
    result = up(tmp_path, *arguments.split(), *dry, settings=settings, **machine)
    assert result.returncode == 2
    assert message in result.stderr
    assert [path.name for path in tmp_path.glob("out/*")] == (["dry-run"] if dry else [])


def test_an_image_of_ones_own_may_use_an_older_driver(tmp_path):
    dry_run(tmp_path, "vllm-nixl", settings="IMAGE=mine:cu129", gpu_drivers=(575,) * 8)


def test_the_running_stacks_own_ports_are_not_in_the_way(tmp_path):
    running = {"compose_file": dry_run(tmp_path, "simulated", docker_version=27) / "compose.yaml", "docker_version": 27}
    running["listeners"] = {("127.0.0.1", 8000), ("127.0.0.1", 8001), ("10.0.0.1", 8002), ("127.0.0.1", 8107)}
    for port, status in (8000, 0), (8001, 2), (8002, 0):
        assert up(tmp_path, "simulated", "--dry-run", settings=f"PORT={port}", **running).returncode == status


@pytest.mark.parametrize(
    ("settings", "aliases"),
    [
        ("", {"claude-*": "org/model"}),
        ("ENGINE_ARGS=--served-model-name mine", {"claude-*": "mine"}),
        ('ROUTER_MODEL_ALIASES={"gpt-*": "org/model"}', {"claude-*": "org/model", "gpt-*": "org/model"}),
        ('ROUTER_MODEL_ALIASES={"*": "adapter"}', {"*": "adapter"}),
    ],
)
def test_claude_codes_models_mean_the_stacks_unless_the_user_says_otherwise(tmp_path, settings, aliases):
    dry_run(tmp_path, "vllm-nixl", settings=OTHER_MODEL + settings)
    assert router_config(tmp_path)["model_aliases"] == aliases


def test_grafana_is_started_by_the_command_that_every_version_has(tmp_path):
    unit = dry_run(tmp_path, "simulated", "--systemd") / "units/prefill-grafana.service"
    assert "env grafana server " in unit.read_text()


def test_engines_that_take_no_tools_are_not_offered_to_claude_code(tmp_path):
    env = node_with(tmp_path, docker=HEALTHY_DOCKER)
    result = up(tmp_path, "vllm-nixl", settings="GPUS=2\nTOOL_PARSER=", env=env)
    assert result.returncode == 0, result.stderr
    assert "Claude Code" not in result.stdout
    assert "model_aliases" not in router_config(tmp_path)


@pytest.mark.parametrize("separator", [" ", "="])
def test_a_file_in_engine_args_is_there_in_the_container(tmp_path, separator):
    template = tmp_path / "chat.jinja"
    template.write_text("{{ messages }}")
    services = compose_services(tmp_path, "vllm-nixl", f"ENGINE_ARGS=--chat-template{separator}{template}")
    assert mounts(services["worker-0"]) == {str(template): str(template)}
