"""Each handoff's fields, against replies that a real vLLM gave."""

import json
from pathlib import Path

import pytest

from loadgen.fleet import Fleet
from router.engines.client import EngineClient
from router.engines.endpoint import Endpoint
from router.engines.handoffs import HANDOFFS
from router.engines.handoffs.base import HandoffError, Sender
from tests.rig import until, words

WIRE = Path(__file__).parents[2] / "wire/vllm"
NOWHERE = Sender(Endpoint(url="http://127.0.0.1"))


def recorded(name):
    return json.loads((WIRE / f"{name}.reply.json").read_text())


@pytest.fixture
async def client():
    async with EngineClient() as made:
        yield made


@pytest.mark.parametrize("name", ["handoff-1-prefill", "handoff-messages-prefill"])
async def test_nixl_passes_the_aggregators_params_on_unchanged(client, name):
    reply = recorded(name)
    assert HANDOFFS["nixl"](client, NOWHERE).decode_fields(reply) == {"kv_transfer_params": reply["kv_transfer_params"]}


async def test_nixl_has_nothing_to_hand_over_from_a_plain_reply(client):
    with pytest.raises(HandoffError, match="NixlConnector"):
        HANDOFFS["nixl"](client, NOWHERE).decode_fields(recorded("chat"))


@pytest.mark.parametrize("name", ["handoff-1-prefill", "handoff-messages-prefill", "completions", "responses"])
async def test_mooncake_names_one_transfer_on_both_legs_and_only_after_an_end_by_length(client, name):
    async with Fleet(1, handoff="mooncake") as fleet:
        (worker,) = fleet.workers
        handoff = HANDOFFS["mooncake"](client, Sender(Endpoint(url=worker.url, bootstrap_url=worker.bootstrap_url)))
        sent = (await handoff.prefill_fields())["kv_transfer_params"]
        taken = handoff.decode_fields(recorded(name))["kv_transfer_params"]
        assert (taken["transfer_id"], taken["remote_bootstrap_addr"]) == (sent["transfer_id"], worker.bootstrap_url)
    stopped = json.dumps(recorded(name))
    for by_length, by_stop in ("length", "stop"), ("max_tokens", "end_turn"), ("incomplete", "completed"):
        stopped = stopped.replace(f'"{by_length}"', f'"{by_stop}"')
    with pytest.raises(HandoffError, match="by length"):
        handoff.decode_fields(json.loads(stopped))


async def test_mooncake_says_when_its_bootstrap_url_is_some_other_server(client):
    async with Fleet(1) as fleet:
        handoff = HANDOFFS["mooncake"](client, Sender(Endpoint(url=fleet.urls[0], bootstrap_url=fleet.urls[0])))
        with pytest.raises(HandoffError, match="bootstrap_url"):
            await handoff.prefill_fields()


@pytest.mark.parametrize("name", ["nixl", "mooncake"])
async def test_release_frees_the_pin_and_costs_the_home_nothing(client, name):
    async with Fleet(2, handoff=name, speed=1000, lease_s=1e9) as fleet:
        aggregator, home = fleet.workers
        handoff = HANDOFFS[name](client, Sender(Endpoint(url=aggregator.url, bootstrap_url=aggregator.bootstrap_url)))
        leg = {"prompt": words(300), "max_tokens": 1, "ignore_eos": True, **await handoff.prefill_fields()}
        _, reply = await client.call(aggregator.url + "/v1/completions", json.dumps(leg).encode())
        assert aggregator.pinned
        await handoff.release(Endpoint(url=home.url), handoff.decode_fields(json.loads(reply)))
        await until(lambda: not aggregator.pinned)
        assert not home.counters.prompt_tokens
