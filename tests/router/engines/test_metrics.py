from pathlib import Path

from router.engines.metrics import EngineMetrics, read_metrics

WIRE = Path(__file__).parents[2] / "wire"
RECORDED = (WIRE / "vllm/metrics.reply.txt").read_text()


def sglang(*lines):
    return "\n".join("sglang:" + line.replace("'", '"') for line in lines) + "\n"


def test_a_real_vllms_metrics():
    assert read_metrics(RECORDED) == EngineMetrics(
        ranks=(0,),
        started_at=1798196428.8,
        requests=0,
        kv_usage=0,
        kv_tokens=46_592,
        block_size=128,
        prefix_caching=True,
        progress=23_352 + 349 + 349,
        received_tokens=7198,
        computed_tokens=7706,
        hit_tokens=8448,
        host_hit_tokens=0,
        pool_hit_tokens=0,
        transferred_bytes=176_947_200,
        failed_transfers=0,
    )


def test_a_real_sglangs_tiers():
    metrics = read_metrics((WIRE / "sglang/metrics-home.reply.txt").read_text())
    assert (metrics.host_kv_tokens, metrics.pool_hit_tokens, metrics.written_tokens) == (16_448, 1280, 2560)


def test_a_real_vllm_counts_a_failed_pool_load_as_a_hit_and_only_its_connector_tells():
    metrics = read_metrics((WIRE / "pool/vllm-failed-load.metrics").read_text())
    assert (metrics.pool_hit_tokens, metrics.pool_loads, metrics.failed_pool_loads) == (1024, 0, 1)


def test_vllms_host_tier_has_a_size_and_its_hits_are_not_received_from_elsewhere():
    text = RECORDED.replace('source="host"} 0.0', 'source="host"} 198.0')
    metrics = read_metrics(text + 'vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="640",engine="0"} 1\n')
    assert (metrics.host_kv_tokens, metrics.host_hit_tokens, metrics.received_tokens) == (640, 198, 7000)


def test_what_an_engine_does_not_say_is_none():
    assert (
        read_metrics("# nothing\nother_metric 3\nvllm:kv_cache_usage_perc NaN\nsglang:page_size -5\n")
        == EngineMetrics()
    )


def test_an_older_vllm_gives_its_capacity_in_blocks_and_its_transfers_as_external_hits():
    text = (
        'vllm:cache_config_info{block_size="16",num_gpu_blocks="10",engine="0"} 1\n'
        'vllm:external_prefix_cache_hits_total{engine="0"} 32\n'
    )
    assert (read_metrics(text).kv_tokens, read_metrics(text).received_tokens) == (160, 32)


def test_each_data_parallel_rank_is_read_apart():
    text = RECORDED + RECORDED.replace('engine="0"', 'engine="1"').replace(" 7198.0", " 5.0")
    assert read_metrics(text).ranks == (0, 1)
    assert [read_metrics(text, rank).received_tokens for rank in (0, 1, None)] == [7198, 5, 7203]


def test_a_sleeping_engine_says_so():
    assert read_metrics(RECORDED.replace('"awake"} 1.0', '"awake"} 0.0')).asleep


def test_sglangs_tensor_parallel_ranks_are_not_added_up():
    names = {"num_running_reqs": 3, "num_queue_reqs": 1, "max_total_num_tokens": 900, "prefetched_tokens_total": 512}
    metrics = read_metrics(sglang(*(f"{name}{{tp_rank='{tp}'}} {n}" for name, n in names.items() for tp in (0, 1))))
    assert (metrics.requests, metrics.kv_tokens, metrics.received_tokens) == (4, 900, 512)


def test_sglangs_prefetches_count_for_every_rank_since_it_files_them_all_under_the_first():
    text = sglang("num_running_reqs{dp_rank='1',tp_rank='0'} 0", "prefetched_tokens_total{dp_rank='0',tp_rank='0'} 512")
    assert read_metrics(text, rank=1).received_tokens == 512


def test_figures_that_no_engine_could_have_are_left_out():
    text = "vllm:num_requests_running 1e308\nvllm:num_requests_waiting 1e308\nvllm:kv_cache_usage_perc -1\n"
    assert read_metrics(text + f'vllm:cache_config_info{{block_size="{10**400}"}} 1\n') == EngineMetrics()
