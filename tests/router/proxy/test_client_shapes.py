"""Conversations in the shapes that real clients sent (see tests/client_shapes.py)."""

import pytest

from loadgen.fleet import DEFAULT_MODEL
from tests import client_shapes
from tests.rig import rig
from tests.router.proxy.keys import records_of

# For each request, the conversation that it belongs to: main, title or sub-agent.
CONVERSATIONS = {
    "claude-code": "mmmm",
    "codex": "mmmm",
    "opencode": "tmmmm",
    "codex-sub-agent": "mms",
    "opencode-sub-agent": "tmsm",
    "anthropic-sdk-as-claude-code": "mmmm",
    "litellm-chat": "mmmm",
    "litellm-claude-code": "mmmm",
}


@pytest.mark.parametrize("client", CONVERSATIONS)
async def test_every_later_turn_lands_at_home_and_hits_the_cache(client):
    async with rig(3, 1, fleet_speed=1000, policy="threshold", model_aliases={"claude-*": DEFAULT_MODEL}) as r:
        records = records_of(r)
        last = {}  # the latest record of each conversation
        for sent in client_shapes.load(client):
            assert (await r.ask(sent["path"], sent["body"], headers=sent["headers"])).status == 200
            await r.settled()
        for conversation, turn in zip(CONVERSATIONS[client], records, strict=True):
            if before := last.get(conversation):
                assert (turn.worker, turn.reason) == (before.worker, "home")
                assert min(turn.cached_tokens, turn.predicted_cached_tokens) >= before.prompt_tokens - 600
            else:
                assert turn.reason in ("new", "heavy")
            last[conversation] = turn
        if "s" in last:
            assert last["s"].session != last["m"].session
