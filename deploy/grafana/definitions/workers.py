"""The Workers and cache dashboard: which worker is down, overloaded or slow, and the tuner's advice."""

import colors
from layout import in_rows
from panels import chart
from promql import COMBINED, by_worker, per_minute, share

CHECKED = "router_checked_prompt_tokens_total"
SLOW = 1.8  # the slowness at which the router flags a worker


def engine_metric(vllm: str, sglang: str, template: str = "{}") -> str:
    """Return a figure of the engines' own for each worker, under vLLM's name or SGLang's, put into `template`.

    With priority scheduling, SGLang repeats its totals for each priority, so only the series with none is taken.
    """
    series = [f"vllm:{vllm}", f'sglang:{sglang}{{priority=""}}']
    either = " or ".join(f"sum by (instance) ({template.format(name)})" for name in series)
    return f'label_replace({either}, "worker", "$1", "instance", "(.*)")'


COLUMNS = in_rows(
    chart(
        "Workers down",
        unit="none",
        description="Each band is a worker that is down, ejected or asleep. The router's log says why.",
        queries=by_worker("(1 - router_worker_up) > 0"),
        stacked=True,
    ).no_value("None"),
    chart(
        "Active requests",
        unit="none",
        description="One combined worker far above the rest, for minutes, is bad.",
        queries=by_worker("router_worker_active_requests + router_worker_foreign_requests"),
    ),
    chart(
        "Prefill backlog",
        unit="s",
        description="Every reply on the worker is slowed meanwhile.",
        queries=by_worker("router_worker_prefill_backlog_seconds"),
    ),
    chart(
        "KV in open requests",
        unit="percentunit",
        description="Above the line, open requests evict the sessions that are between turns.",
        queries=by_worker("router_worker_kv_fill_ratio"),
        limit=0.8,
    ),
    chart(
        "Slowness",
        unit="none",
        description="Its prefill or step time, whichever is worse, divided by the usual worker's. "
        "Above the line, on GPUs of one kind, look for throttling.",
        queries=by_worker(
            "router_worker_prefill_slowness > router_worker_decode_slowness or router_worker_decode_slowness"
        ),
        limit=SLOW,
    ),
    chart(
        "Hits, predicted and real",
        unit="percentunit",
        description="A gap is bad: the engines do not evict, or render prompts, as the router believes.",
        queries={
            "predicted": share("router_predicted_cached_tokens_total", CHECKED),
            "real": share("router_reported_cached_tokens_total", CHECKED),
        },
        series_colors={"predicted": colors.NOTHING, "real": colors.NEUTRAL},
    ),
    chart(
        "Moves and retries a minute",
        unit="short",
        description="A moved session is prefilled again. Steady retries mean a sick worker.",
        queries={
            "moved": per_minute('router_requests_total{reason="moved"}'),
            "retried": per_minute("router_retries_total"),
        },
        series_colors={"moved": colors.NEUTRAL, "retried": colors.FAILED},
        stacked=True,
    ),
    chart(
        "Waiting in the engine",
        unit="none",
        description="From its own metrics. Staying above 0 is bad: it is out of KV or time.",
        queries={"{{worker}}": engine_metric("num_requests_waiting", "num_queue_reqs")},
    ),
    chart(
        "Preemptions a minute",
        unit="short",
        description="From the engine's own metrics. Any is bad: set max_active, or add KV.",
        queries={
            "{{worker}}": engine_metric(
                "num_preemptions_total", "num_retracted_requests_total", "60 * rate({}[$__rate_interval])"
            )
        },
    ),
) + in_rows(
    chart(
        "GPU time lost a minute, by cause",
        unit="s",
        description="To cache misses of later turns. `router status` names the API keys, and says what to do.",
        queries={"{{cause}}": f"{per_minute('router_cache_miss_gpu_seconds_total', by='cause')} > 0"},
        series_colors={"moved": colors.NEUTRAL},  # as in the other charts
        stacked=True,
    ).no_value("None"),
    chart(
        "Advised requests in a batch",
        unit="none",
        description="The tuner's advice for --max-num-seqs. More active requests than this will not fit.",
        queries=by_worker(f"router_tuner_batch_size{COMBINED}"),
    ),
    chart(
        "Advised tokens in a step",
        unit="short",
        description="The tuner's advice for --max-num-batched-tokens. A setting far below it is bad for TTFT.",
        queries=by_worker(f"router_tuner_token_budget{COMBINED}"),
    ),
)
