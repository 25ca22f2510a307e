import pytest

from router import InputError, load_config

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
        (WORKER + "aggregators: ['127.0.0.1:8101']", "listed twice"),
        (WORKER + "workers: ['127.0.0.1:8102']", "line 2"),
        (WORKER + "tuner: {table: [[9, 8], [4, 2]]}", "tuner"),
        ("workers: ['ftp://a']", "expected an address"),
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
