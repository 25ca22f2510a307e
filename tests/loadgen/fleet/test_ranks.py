import aiohttp
import pytest

from loadgen.fleet import Fleet

HEADER = {"X-Data-Parallel-Rank": "1"}


@pytest.mark.parametrize(
    ("engine", "path", "body", "headers", "rank"),
    [
        ("vllm", "/v1/completions", {"prompt": "Hi"}, HEADER, 1),
        ("vllm", "/v1/responses", {"input": "Hi"}, HEADER, 1),
        ("sglang", "/v1/responses", {"input": "Hi"}, HEADER, 1),
        ("sglang", "/generate", {"text": "Hi"}, HEADER, 0),
        ("sglang", "/generate", {"text": "Hi", "routed_dp_rank": 1}, {}, 1),
    ],
)
async def test_a_rank_can_be_picked_only_where_the_real_engine_allows(engine, path, body, headers, rank):
    async with Fleet(1, engine=engine, ranks=2, speed=1000) as fleet, aiohttp.ClientSession() as http:
        async with http.post(fleet.urls[0] + path, json=body, headers=headers) as reply:
            assert reply.status == 200
        assert fleet.workers[0].ranks[rank].engine.counters.requests == 1
