"""Cache misses in the metrics, `router status` and `router requests`."""

import asyncio

import pytest

from router.admin import snapshot
from router.admin.client import RouterClient
from router.admin.misses import EXPLANATIONS
from router.telemetry import MissCause
from tests.conversations import date_the_system_prompt, edit_the_first_question, swap_the_tools
from tests.manual import ROOT
from tests.rig import ADMIN_KEY, until
from tests.router.commands import router
from tests.router.proxy.keys import as_key, key
from tests.router.proxy.test_misses import talk, watched

KEYS = [key("ann"), key("bob")]


async def miss_often(r):
    """Make ann miss once, and bob three times for two causes."""
    r.watch(leg_sent=lambda job: setattr(job, "is_timed", False))  # so that a token costs the same throughout
    changes = {"ann": [edit_the_first_question], "bob": [swap_the_tools, *[date_the_system_prompt] * 2]}
    for name in changes:
        conversation = talk(r, headers=as_key(name))
        conversation.system += " The code word is swordfish."
        await conversation.begin()
        for change in changes[name]:
            change(conversation)
            await conversation.turn()


async def groups_seen(r, secret, recent=False):
    async with RouterClient(r.url, secret) as client:
        status = await client.status(recent)
    return [(group.key, group.cause, group.turns) for group in status.cache_misses.groups]


async def test_the_worst_key_comes_first_and_each_cause_leads_to_its_requests():
    async with watched(api_keys=KEYS) as r:
        await miss_often(r)
        expected = [("bob", "system_changed", 2), ("bob", "tools_changed", 1), ("ann", "message_changed", 1)]
        assert await groups_seen(r, ADMIN_KEY) == expected
        assert {name for name, _, _ in await groups_seen(r, "ann-secret")} == {"ann", ""}
        assert await r.metric("cache_misses_total", key="bob", cause="system_changed") == 2
        lost_s = sum(record.lost_gpu_s or 0 for record in r.records)
        assert await r.metric("cache_miss_gpu_seconds_total") == pytest.approx(lost_s)

        options = "--url", r.url, "--key", ADMIN_KEY
        status = await asyncio.to_thread(router, "status", *options)
        by_cause = await asyncio.to_thread(router, "requests", "message_changed", *options)
        problems = await asyncio.to_thread(router, "requests", "--problems", *options)

    assert status.out.index("system_changed") < status.out.index("message_changed")
    assert "Keep times, ids" in " ".join(status.out.split())
    assert by_cause.out.count("Cache miss:") == 1
    assert "the client changed message 1." in by_cause.out
    assert "Only append" in by_cause.out
    assert problems.out.count("Cache miss:") == 4
    assert "swordfish" not in status.out + problems.out


async def test_old_misses_leave_the_recent_status(monkeypatch):
    monkeypatch.setattr(snapshot, "READING_INTERVAL_S", 1)
    monkeypatch.setattr(snapshot, "MISS_READING_INTERVAL_S", 1)
    monkeypatch.setattr(snapshot, "RECENT_MISSES_S", 1)
    async with watched(api_keys=KEYS) as r:
        await miss_often(r)
        reader = r.router.status_page.reader
        await until(lambda: not reader.read(snapshot.KeyView(sees_all=True), recent=True).cache_misses.groups)
        assert len(await groups_seen(r, ADMIN_KEY)) == 3


@pytest.mark.parametrize("cause", MissCause)
def test_every_cause_has_advice_and_is_in_the_manual(cause):
    assert EXPLANATIONS[cause].advice
    assert f"| `{cause}` |" in (ROOT / "docs/debugging.md").read_text()
