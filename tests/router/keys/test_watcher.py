"""A running router follows its keys file, and no state of that file lets everyone in."""

import pytest

from router import InputError
from router.keys import watcher
from tests.rig import body, rig, until
from tests.router.commands import add_key, router
from tests.router.proxy.keys import key
from tests.router.usage.support import comes_to


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "POLL_INTERVAL_S", 0.01)
    return tmp_path / "keys.yaml"


async def status(r, secret=None):
    answer = await r.ask("chat", body("chat", "hi", max_tokens=1), headers={"x-api-key": secret} if secret else {})
    return answer.status


async def knows(r, *names):
    await until(lambda: r.router.callers.keys_by_name.keys() == set(names))


async def test_keys_come_and_go_without_a_restart_and_the_last_one_leaves_the_router_closed(file):
    async with rig(1, keys_file=file) as r:
        assert await status(r) == 401
        secret = add_key(file, "ann")
        await knows(r, "ann")
        assert await status(r, secret) == 200
        assert await r.metric("gpu_seconds_total", key="ann") > 0
        assert not any(secret in str(request.headers) for request in r.fleet.workers[0].requests)
        assert b"ann" not in (await r.send("GET", "/metrics")).data

        router("keys", "revoke", "ann", "--keys-file", file)
        await knows(r)
        assert await status(r, secret) == 401
        assert await status(r) == 401
        assert (await r.send("GET", "/v1/models")).status == 401
        assert b"ann" not in (await r.send("GET", "/metrics")).data


async def test_deleting_the_last_keys_lines_by_hand_revokes_it(file):
    secret = add_key(file, "ann")
    async with rig(1, keys_file=file) as r:
        before_the_key, _, _ = file.read_text().partition("- name: ann")
        file.write_text(before_the_key)
        await knows(r)
        assert await status(r, secret) == 401


async def test_a_stream_whose_key_is_revoked_finishes_and_is_counted(file):
    secret = add_key(file, "ann", "--max-concurrency", 1, "--tokens-per-minute", 1000)
    async with rig(1, keys_file=file) as r:
        (worker,) = r.fleet.workers
        worker.freeze()
        stream = r.begin("chat", body("chat", "hi", stream=True), headers={"x-api-key": secret})
        await until(lambda: worker.active)
        router("keys", "revoke", "ann", "--keys-file", file)
        await knows(r)
        worker.thaw()
        assert (await stream).text
        await comes_to(r, ann=1)


async def test_the_configs_keys_work_beside_the_files_which_have_their_settings(file):
    secret = add_key(file, "ann", "--model", "another")
    async with rig(1, keys_file=file, api_keys=[key("bob")]) as r:
        assert await status(r, secret) == 403
        assert await status(r, "bob-secret") == 200
        file.unlink()
        await knows(r, "bob")
        assert await status(r, secret) == 401
        assert await status(r, "bob-secret") == 200


@pytest.mark.parametrize("fault", ["empty", "cut", "unreadable"])
async def test_a_bad_file_keeps_the_last_keys_until_it_is_fixed_and_stops_a_start(file, fault, caplog):
    secret = add_key(file, "ann")
    text = file.read_text()
    async with rig(1, keys_file=file) as r:
        if fault == "unreadable":  # even for root
            file.unlink()
            file.mkdir()
        else:
            file.write_text(text[:-40] if fault == "cut" else "")
        await until(lambda: not r.count("config_applied"))
        assert str(file) in caplog.text
        assert await status(r, secret) == 200
        assert await status(r) == 401
        with pytest.raises(InputError, match="keys"):
            await r.router.reload()
        with pytest.raises((InputError, OSError), match="keys"):
            async with rig(1, keys_file=file):
                pass

        if fault == "unreadable":
            file.rmdir()
        file.write_text(text.replace("name: ann", "name: anna"))
        await knows(r, "anna")
        await r.router.reload()
        assert r.count("config_applied")


async def test_one_reload_moves_a_router_from_the_configs_keys_to_a_file(file):
    secret = add_key(file, "ann")
    async with rig(1, api_keys=[key("bob")]) as r:
        wanted = r.router.config.model_copy(update={"api_keys": [], "keys_file": file}, deep=True)
        r.router._read_config = lambda: wanted
        changes = await r.router.reload()
        assert changes.applied == ["api_keys", "keys_file"]
        assert await status(r, secret) == 200
        assert await status(r, "bob-secret") == 401
        assert await status(r) == 401
        add_key(file, "cyd")
        await knows(r, "ann", "cyd")
