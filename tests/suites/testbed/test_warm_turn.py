"""What slices are for, at full size and with the default settings. It restarts the servers, so it comes last."""

import pytest

from bench.testbed.fleet import PROFILE
from tests.conversations import new_text
from tests.rig import until
from tests.suites.testbed.support import TEMPLATE_TOKENS, request, served


@pytest.mark.parametrize("fleet", [(1, PROFILE)], indirect=True, ids=["whole profile"])
async def test_a_warm_turn_is_served_between_the_slices_of_a_long_cold_prefill(router, fleet):
    async with router(1) as r:
        opening = new_text(8000)
        await served(r, "chat", request("chat", opening), "warm")
        cold = r.begin("chat", request("chat", new_text(64_000), stream=True), "cold")
        await until(lambda: r.count("slices_total", result="done") >= 3)
        await until(lambda: r.router.registry.backends[fleet.urls[0]].legs)
        warm = await served(r, "chat", request("chat", opening, "Yes.", new_text(200), stream=True), "warm")
        slices_before = r.count("slices_total", result="done")
        assert not cold.done()
        assert (await cold).status == 200
        await r.settled()
    cold = r.records[-1]
    print(f"first tokens: warm {warm.ttft_s:.2f} s, cold {cold.ttft_s:.2f} s in {cold.slices} slices")
    assert warm.cached_tokens >= 7900
    assert cold.slices > slices_before
    assert cold.cached_tokens <= TEMPLATE_TOKENS
