"""The config is read from flags, variables and a file, as people write them."""

import json
import socket

import pytest

from router import InputError, load_config
from router.config import misspelt_variables
from router.profiles import load_profile
from router.reload import change_in_place
from tests.rig import rig

WORKER = "workers: [http://127.0.0.1:8101]\n"


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **flags):
        (tmp_path / "router.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "router.yaml", **flags)

    return load


def test_flags_override_variables_which_override_the_file(load, monkeypatch):
    monkeypatch.setenv("ROUTER_PORT", "2")
    monkeypatch.setenv("ROUTER_HEAVY_THRESHOLD", "2")
    monkeypatch.setenv("ROUTER_LIMITS__BODY_READ_S", "2")
    text = WORKER + "port: 1\nheavy_threshold: 1\nblock_size: 1\nlimits: {body_read_s: 1, header_read_s: 1}"
    config = load(text, port=3, heavy_threshold=None)
    assert (config.port, config.heavy_threshold, config.block_size) == (3, 2, 1)
    assert (config.limits.body_read_s, config.limits.header_read_s) == (2, 1)


@pytest.mark.parametrize(
    "value", ["http://a:1,http://b:2", "http://a:1 http://b:2/", '["a:1", {"url": "HTTP://B:2/v1"}]']
)
def test_a_variable_lists_workers_as_people_type_them(value, monkeypatch):
    monkeypatch.setenv("ROUTER_WORKERS", value)
    assert [worker.url for worker in load_config().workers] == ["http://a:1", "http://b:2"]


@pytest.mark.parametrize("value", ["8000000", "8,000,000", "8_000_000", " 8 000 000", '[{"tokens": 8000000}]'])
def test_a_pools_size_is_read_as_people_type_it(value, monkeypatch):
    monkeypatch.setenv("ROUTER_KV_POOL", value)
    for config in load_config(workers=["a:1"]), load_config(workers=["a:1"], kv_pool=value):
        assert ([pool.tokens for pool in config.kv_pool], config.handoff) == ([8_000_000], "store")


def test_a_pool_may_be_an_address_and_leaves_a_chosen_handoff_alone(load):
    config = load(WORKER + "kv_pool: master:9003/metrics\nhandoff: nixl")
    assert (str(config.kv_pool[0].metrics_url), config.handoff) == ("http://master:9003/metrics", "nixl")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_gives_the_same_config(load, encoding):
    typed = (WORKER + "\npolicy: Round_Robin\naggregators:\nlimits:\n").replace("\n", "\r\n")
    assert load(typed, encoding).model_dump() == load(WORKER + "policy: round-robin").model_dump()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WORKER + "heavy_treshold: 1", "heavy_treshold: unknown key; did you mean 'heavy_threshold'?"),
        (WORKER + "limits: {max_body: 1}", "limits.max_body: unknown key; did you mean 'max_body_bytes'?"),
        ("workers: [{url: 'a:1', nodes: x}]", "workers.0.nodes: unknown key; did you mean 'node'?"),
        (WORKER + "policy: stiky", "did you mean 'sticky'?"),
        (WORKER + "handoff: rdma", "choose from mooncake, nixl, store"),
        (WORKER + "kv_pool: 800GB", "kv_pool.0: give the pool's size in tokens"),
        (WORKER + "kv_pool: true", "expected `key: value` pairs"),
        (WORKER + "kv_pool: 0", "greater than 0"),
        (WORKER + "kv_pool: {nodes: [a]}", "needs `tokens`, or a `metrics_url`"),
        (WORKER + "kv_pool: {token: 5}", "did you mean 'tokens'?"),
        (WORKER + "kv_pool: [5000, 6000]", "all pools but one must list their `nodes`"),
        (WORKER + "kv_pool: [{tokens: 5, nodes: [a, b]}, {tokens: 5, nodes: [b]}]", "node 'b' is in two pools"),
        (WORKER + "version: 2", "version"),
        (WORKER + "version: '2'", "version"),
        (WORKER + "host: [::1]", "put it in quotes"),
        (WORKER + "aggregators: ['127.0.0.1:8101']", "listed twice"),
        (WORKER + "workers: ['127.0.0.1:8102']", "line 2"),
        (WORKER + "tuner: {table: [[9, 8], [4, 2]]}", "tuner"),
        ("workers: ['ftp://a']", "expected an address"),
        (WORKER + "default_model: 2027-02-30", "check its dates"),
        (WORKER + "state_file: ~nobody-at-all/state.json", "state_file: no home folder"),
        ("", "no combined worker"),
        ("- a", "expected `key: value` lines"),
        ("port: 1\n\tx: [", "line 2"),
    ],
)
def test_a_mistake_is_named_with_what_to_change(load, text, message):
    with pytest.raises(InputError) as error:
        load(text)
    assert message in str(error.value)


@pytest.mark.parametrize("text", ["api_keys: [hunter2]", "api_keys: [{key: hunter2}]", 'admin_key: "hunter2\nx: ['])
def test_a_message_never_shows_a_key(load, text):
    with pytest.raises(InputError) as error:
        load(WORKER + text)
    assert "hunter2" not in str(error.value)


def service_links(service):
    """Return the variables that Kubernetes sets in every pod for a Service with one named port."""
    prefix = service.upper().replace("-", "_")
    return {
        f"{prefix}_SERVICE_HOST": "10.0.0.7",
        f"{prefix}_SERVICE_PORT": "80",
        f"{prefix}_SERVICE_PORT_HTTP": "80",
        f"{prefix}_PORT": "tcp://10.0.0.7:80",
        f"{prefix}_PORT_80_TCP": "tcp://10.0.0.7:80",
        f"{prefix}_PORT_80_TCP_PROTO": "tcp",
        f"{prefix}_PORT_80_TCP_PORT": "80",
        f"{prefix}_PORT_80_TCP_ADDR": "10.0.0.7",
    }


@pytest.mark.parametrize("service", ["router", "router-valkey", "router-kubernetes", "router-aggregators"])
def test_a_services_variables_change_nothing_and_give_no_warning(load, monkeypatch, service):
    plain = load(WORKER + "port: 9000").model_dump()
    for name, value in (service_links(service) | {"ROUTER_VERSION": "0.2.0"}).items():
        monkeypatch.setenv(name, value)
    assert load(WORKER + "port: 9000").model_dump() == plain
    assert misspelt_variables() == {}


@pytest.mark.parametrize(
    ("text", "variables", "flags", "blamed"),
    [
        ("port: 1", {"ROUTER_PORT": "http"}, {}, "ROUTER_PORT: port: "),
        ("port: x", {"ROUTER_HOST": "::1"}, {}, "router.yaml: port: "),
        ("", {"ROUTER_PORT": "1"}, {"port": 99999}, "--port: port: "),
        ("", {}, {"workers": ["ftp://a"]}, "--worker: workers.0"),
        ("limits: {body_read_s: 1}", {"ROUTER_LIMITS__HEADER_READ_S": "x"}, {}, "ROUTER_LIMITS__HEADER_READ_S: "),
        ("limits: {body_read_s: x}", {"ROUTER_LIMITS__HEADER_READ_S": "1"}, {}, "router.yaml: limits.body_read_s"),
        ("", {"ROUTER_MODEL_ALIASES": "a=b"}, {}, "ROUTER_MODEL_ALIASES: "),
        ("", {"ROUTER_AGGREGATORS": "127.0.0.1:8101"}, {}, "config: "),
    ],
)
def test_an_error_names_the_source_of_the_wrong_value(load, monkeypatch, tmp_path, text, variables, flags, blamed):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError) as error:
        load(WORKER + text, **flags)
    assert str(error.value).removeprefix(f"{tmp_path}/").startswith(blamed)


def quoted(document):
    """Return a document as a template writes it, with every number and boolean in quotes."""
    if isinstance(document, dict):
        return {key: quoted(value) for key, value in document.items()}
    if isinstance(document, list):
        return list(map(quoted, document))
    return json.dumps(document) if isinstance(document, int | float) else document


def test_every_number_and_boolean_of_a_config_may_be_quoted(load):
    sections = {"kubernetes": {"selector": "a=b"}, "kv_pool": 9000, "max_active": 4, "models": {"m": {"max_active": 2}}}
    document = load(json.dumps({"workers": [{"url": "a:1", "rank": 1}], **sections})).model_dump(mode="json")
    assert load(json.dumps(quoted(document))).model_dump(mode="json") == document


def test_every_number_of_a_profile_may_be_quoted(tmp_path):
    (tmp_path / "profile.yaml").write_text(json.dumps(quoted(load_profile().model_dump())))
    assert load_profile(str(tmp_path / "profile.yaml")) == load_profile()


@pytest.mark.parametrize(("typed", "host"), [('"[::1]"', "::1"), ('"[::]"', "::"), ("[fd00::1]", "fd00::1")])
def test_an_ipv6_host_may_stand_in_brackets(load, typed, host):
    assert load(f"{WORKER}host: {typed}").host == host


async def test_a_bracketed_loopback_host_is_served_and_needs_no_key():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    async with rig(1, host="[::1]", allow_anonymous=False) as r:
        assert r.url.startswith("http://[::1]:")
        assert (await r.send("GET", "/ready")).status == 200


@pytest.mark.parametrize("setting", ["keys_file", "state_file", "usage_dir", "capture"])
def test_a_tilde_is_the_home_folder(load, monkeypatch, tmp_path, setting):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert getattr(load(f"{WORKER}{setting}: ~/mine"), setting) == tmp_path / "home" / "mine"


def test_a_file_to_read_is_found_in_the_home_folder(load, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    mine = tmp_path / "mine"
    mine.write_text(load_profile().model_copy(update={"name": "mine"}).model_dump_json())

    config = load("profile: ~/mine\ntls: {cert: ~/mine}\nkubernetes: {selector: app=vllm, kubeconfig: ~/mine}")

    assert config.tls.cert == mine
    assert config.kubernetes.kubeconfig == mine
    assert load_profile(config.profile).name == "mine"


def test_a_reload_keeps_the_keys_of_a_router_that_goes_on_listening_beyond_loopback(load):
    running = load(WORKER + "allow_anonymous: false\nhost: 0.0.0.0\napi_keys: [{name: ann, key: secret}]")
    wanted = load(WORKER + "allow_anonymous: false\nhost: 127.0.0.1")
    with pytest.raises(InputError, match="until it restarts"):
        change_in_place(running, wanted)
    assert [key.name for key in running.api_keys] == ["ann"]
