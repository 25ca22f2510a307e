"""`router keys`, and the file that it keeps."""

import errno
import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest

from router import load_config
from router.keys.file import editing_keys, new_key, read_keys
from router.proxy import ApiKey
from tests.router.commands import add_key, router

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys.yaml"


def listed(file):
    return json.loads(router("keys", "list", "--keys-file", file, "--json").out)["keys"]


def test_a_key_is_printed_once_and_only_its_hash_is_kept(file):
    added = router("keys", "add", "ann", "--keys-file", file)
    (secret,) = added.out.splitlines()
    assert sha256(secret.encode()).hexdigest() in file.read_text()
    assert secret not in file.read_text() + added.err + router("keys", "list", "--keys-file", file).out


def test_every_setting_of_a_key_has_an_option(file):
    options = "--priority batch --weight 2 --on-overload wait --max-concurrency 3 --model a,b --model c* "
    options += "--tokens-per-minute 4 --cache-group lab --gateway"
    add_key(file, "ann", *options.split())
    (key,) = read_keys(file)
    assert key.own_settings.keys() == ApiKey.model_fields.keys() - {"name"}
    assert key.models == ["a", "b", "c*"]
    assert "models: [a, b, c*], tokens_per_minute: 4" in router("keys", "list", "--keys-file", file).out


def test_a_key_is_rotated_with_its_settings_and_revoked_by_id_or_name(file):
    add_key(file, "ann", "--weight", 3)
    add_key(file, "ann", "--rotate")
    add_key(file, "bob")
    old, new, bob = listed(file)
    assert new["weight"] == 3
    assert router("keys", "revoke", old["id"], "--keys-file", file).status == 0
    assert listed(file) == [new, bob]
    add_key(file, "ann", "--rotate")
    assert router("keys", "revoke", "ann", "--keys-file", file).status == 0
    assert listed(file) == [bob]


def test_a_leaked_key_is_revoked_by_its_secret_which_is_never_printed(file):
    leaked = add_key(file, "ann")
    add_key(file, "ann", "--rotate")
    _, new = listed(file)
    revoked = router("keys", "revoke", leaked, "--keys-file", file)
    again = router("keys", "revoke", leaked, "--keys-file", file)
    assert listed(file) == [new]
    assert "Revoked 'ann'" in revoked.out
    assert again.status == 2
    assert leaked not in revoked.out + again.err


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["add", "ann"], "--rotate"),
        (["add", "Ann"], "'ann' has a key already"),
        (["add", "an", "--rotate"], "did you mean 'ann'"),
        (["add", "ann", "--rotate", "--weight", "2"], "edit the keys file"),
        (["add", ""], "NAME"),
        (["add", "a\x1b[2J"], "printable"),
        (["add", "bob", "--priority", "low"], "--priority"),
        (["add", "bob", "--weight", "nan"], "--weight"),
        (["add", "bob", "--max-concurrency", "0"], "--max-concurrency"),
        (["revoke", "an"], "did you mean 'ann'"),
        (["revoke", "bob"], "router keys list"),
    ],
)
def test_a_mistake_says_what_to_change_and_changes_nothing(file, arguments, hint):
    add_key(file, "ann")
    before = file.read_bytes()
    ended = router("keys", *arguments, "--keys-file", file)
    assert ended.status == 2
    assert hint in ended.err
    assert not ended.out
    assert file.read_bytes() == before


@pytest.mark.parametrize("text", ["keys: [", "version: 2\nkeys: []", "keys: []", "version: 2027-02-30"])
def test_a_damaged_file_is_not_overwritten(file, text):
    file.write_text(text)
    ended = router("keys", "add", "ann", "--keys-file", file)
    assert ended.status == 2
    assert str(file) in ended.err
    assert file.read_text() == text


@pytest.mark.parametrize("text", ["", "# The team's keys\n"])
def test_an_empty_file_that_was_made_for_its_mode_gets_the_first_key(file, text):
    file.touch(0o600)
    file.write_text(text)
    assert "is empty" in router("keys", "list", "--keys-file", file).err
    add_key(file, "ann")
    assert len(listed(file)) == 1
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_a_mistake_in_the_file_names_its_key(file):
    add_key(file, "ann")
    add_key(file, "bob")
    file.write_text(file.read_text() + "  max_concurency: 4\n")
    message = router("keys", "list", "--keys-file", file).err
    assert "in the key 'bob'" in message
    assert "did you mean 'max_concurrency'" in message


def test_a_read_only_disk_is_reported_with_the_files_name(file, monkeypatch):
    def refuse(dir, prefix):
        raise OSError(errno.EROFS, "Read-only file system", f"{dir}/{prefix}draft")

    monkeypatch.setattr("tempfile.mkstemp", refuse)
    ended = router("keys", "add", "ann", "--keys-file", file)
    assert ended.err == f"error: {file}: read-only file system\n"
    assert not ended.out


def test_the_file_is_found_as_the_router_finds_it(tmp_path, monkeypatch):
    assert "--keys-file" in router("keys", "add", "ann").err
    config = tmp_path / "router.yaml"
    config.write_text("keys_file: keys.yaml\nworkers: [http://127.0.0.1:1]")
    assert router("keys", "add", "ann", "--config", config).status == 0
    assert load_config(config).keys_file == tmp_path / "keys.yaml"
    monkeypatch.setenv("ROUTER_KEYS_FILE", str(tmp_path / "keys.yaml"))
    assert "ann" in router("keys", "list").out


def test_revoking_a_name_that_the_config_still_lets_in_is_an_error(tmp_path, file):
    config = tmp_path / "router.yaml"
    config.write_text("keys_file: keys.yaml\napi_keys: [{name: ann, key: old-secret, weight: 5}]")
    assert router("keys", "add", "ann", "--rotate", "--config", config).status == 0
    assert listed(file)[0]["weight"] == 5
    assert "old-secret" not in file.read_text()
    revoked = router("keys", "revoke", "ann", "--config", config)
    assert revoked.status == 2
    assert "api_keys" in revoked.err
    assert listed(file) == []
    by_secret = router("keys", "revoke", "old-secret", "--config", config)
    assert "'ann' still has a key in the config" in by_secret.err


def test_names_stay_text(file):
    names = ["no", "007", "2027-01-02", "[bold]a: b # c", "名前", "\x1b[2Jred\n"]
    with editing_keys(file) as keys:
        keys += [new_key(ApiKey(name=name))[1] for name in names]
    assert [key["name"] for key in listed(file)] == names
    assert "名前" in file.read_text()
    table = router("keys", "list", "--keys-file", file).out
    assert "[bold]a: b # c" in table
    assert r"\x1b[2Jred\n" in table


def test_edits_at_once_lose_nothing(file):
    def add(number):
        with editing_keys(file) as keys:
            keys.append(new_key(ApiKey(name=f"user-{number}"))[1])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(add, range(16)))
    assert len(read_keys(file)) == 16
    assert list(file.parent.iterdir()) == [file]


def test_a_new_file_can_be_read_by_the_service_and_an_edit_keeps_mode_and_link(file):
    usual_umask = os.umask(0o077)
    try:
        add_key(file, "ann")
    finally:
        os.umask(usual_umask)
    assert stat.S_IMODE(file.stat().st_mode) == 0o644
    file.chmod(0o640)
    link = file.with_name("link.yaml")
    link.symlink_to(file)
    add_key(link, "bob")
    assert link.is_symlink()
    assert stat.S_IMODE(file.stat().st_mode) == 0o640
    assert len(read_keys(file)) == 2


@as_root
def test_root_gives_a_new_file_its_folders_owner_and_then_keeps_the_owner(file):
    os.chown(file.parent, 1234, 1234)
    add_key(file, "ann")
    assert file.stat().st_uid == 1234
    os.chown(file, 4321, 5678)
    add_key(file, "bob")
    assert (file.stat().st_uid, file.stat().st_gid) == (4321, 5678)
