from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from loadgen.fleet import DEFAULT_MODEL, Fleet
from router.engines.client import EngineClient
from router.engines.endpoint import Endpoint
from router.engines.probe import Engine, Unhealthy, check_health, generate_a_token, identify, scrape

WIRE = Path(__file__).parents[2] / "wire/vllm"


@asynccontextmanager
async def serving(pages):
    async def handle(request):
        page = pages.get(request.path, 404)
        return web.Response(status=page) if isinstance(page, int) else web.Response(text=page)

    async with RawTestServer(handle) as server, EngineClient() as client:
        yield client, Endpoint(url=str(server.make_url("")))


async def test_a_real_vllm_is_known_by_its_model_list():
    files = {"/v1/models": "models.reply.json", "/version": "version.reply.json"}
    async with serving({path: (WIRE / name).read_text() for path, name in files.items()}) as worker:
        found = await identify(*worker)
    assert (found.engine, found.version, list(found.models), found.context) == (Engine.VLLM, "0.32.0", ["smol"], 8192)


@pytest.mark.parametrize("listing", ["<html>", "[]", '{"data": null}', '{"data": [{"id": 1}]}'])
async def test_a_server_with_no_usable_model_list_is_unhealthy(listing):
    async with serving({"/v1/models": listing}) as worker:
        with pytest.raises(Unhealthy, match="model"):
            await identify(*worker)


async def test_sglang_without_metrics_still_gives_its_version_load_and_start_time():
    loads = """{"version": "1.0.1", "process_start_time": 5.5, "loads": [{"dp_rank": 0, "num_running_reqs": 1,
        "num_waiting_reqs": 2, "num_unreceived_reqs": 4, "num_used_tokens": 25, "max_total_num_tokens": 100}]}"""
    async with serving({"/v1/models": '{"data": [{"id": "m", "owned_by": "sglang"}]}', "/v1/loads": loads}) as worker:
        assert (await identify(*worker)).version == "1.0.1"
        found = await scrape(*worker, Engine.SGLANG)
    assert (found.started_at, found.requests, found.kv_usage, found.kv_tokens) == (5.5, 7, 0.25, 100)
    assert found.received_tokens is None


@pytest.mark.parametrize("pages", [{"/health": 503, "/v1/models": "{}"}, {"/v1/models": 500}])
async def test_a_plain_server_is_judged_by_its_health_route_or_else_its_model_list(pages):
    async with serving(pages) as worker:
        with pytest.raises(Unhealthy, match=next(iter(pages))):
            await check_health(*worker, Engine.PLAIN)
        pages[next(iter(pages))] = "{}"
        await check_health(*worker, Engine.PLAIN)


async def test_a_server_that_only_chats_must_generate_there():
    pages = {"/v1/chat/completions": 500}
    async with serving(pages) as worker:
        with pytest.raises(Unhealthy, match="500"):
            await generate_a_token(*worker, "m")
        pages["/v1/chat/completions"] = '{"choices": []}'
        await generate_a_token(*worker, "m")


@pytest.mark.parametrize("engine", Engine)
async def test_each_kind_of_engine_is_told_apart_and_needs_its_key(engine):
    async with Fleet(1, engine=engine.value, api_key="k") as fleet, EngineClient("k") as client, EngineClient() as bare:
        endpoint = Endpoint(url=fleet.urls[0])
        found = await identify(client, endpoint)
        assert (found.engine, list(found.models)) == (engine, [DEFAULT_MODEL])
        await check_health(client, endpoint, engine)
        with pytest.raises(Unhealthy, match="worker_api_key"):
            await identify(bare, endpoint)


@pytest.mark.parametrize("typed", ["gpu:8000", " http://GPU:8000/ ", "http://gpu:8000/v1", "http://gpu:8000/v1/"])
def test_an_address_as_people_type_it(typed):
    assert Endpoint(url=typed).url == "http://gpu:8000"


@pytest.mark.parametrize("typed", ["", "ftp://gpu", "http://user:secret@gpu", "http://gpu?key=1", "gpu:port"])
def test_an_address_that_cannot_be_used_is_refused(typed):
    with pytest.raises(ValueError):
        Endpoint(url=typed)
