"""`router usage`."""

import asyncio
import csv
import json

import pytest

from tests.rig import METRICS_KEY, rig
from tests.router.commands import router
from tests.router.proxy.keys import key
from tests.router.usage.support import use, write_sheet


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "usage"
    write_sheet(folder, "2027-01-01", {"bob": 2, "ann": 1})
    write_sheet(folder, "2027-01-02", {"ann": 4})
    write_sheet(folder, "2027-01-02", {"ann": 8}, process="b" * 16)
    return folder


def test_the_table(folder):
    assert router("usage", "--dir", folder).out.splitlines() == [
        "day         key  requests  prompt tokens  of them cached  output tokens  GPU seconds",
        "2027-01-01  ann         1          1,000               0              0          0.5",
        "2027-01-01  bob         2          2,000               0              0          1.0",
        "2027-01-02  ann        12         12,000               0              0          6.0",
        "total                  15         15,000               0              0          7.5",
        "Days are in UTC. GPU seconds are estimates.",
    ]


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ("--by key", ["ann,13,13000,0,0,6.5", "bob,2,2000,0,0,1.0"]),
        ("--by day", ["2027-01-01,3,3000,0,0,1.5", "2027-01-02,12,12000,0,0,6.0"]),
        ("--since 2027-01-02", ["2027-01-02,ann,12,12000,0,0,6.0"]),
        ("--until 2027-01-01 --name ann", ["2027-01-01,ann,1,1000,0,0,0.5"]),
        ("--name cyd --by day", []),
    ],
)
def test_rows_are_chosen_and_added_up(folder, options, lines):
    heading, *rows = router("usage", "--dir", folder, "--csv", *options.split()).out.splitlines()
    assert heading.endswith(",requests,prompt_tokens,cached_tokens,output_tokens,gpu_seconds")
    assert rows == lines


def test_a_sheet_in_two_folders_counts_once(folder, tmp_path):
    write_sheet(tmp_path / "other", "2027-01-02", {"ann": 3})  # an earlier copy
    write_sheet(tmp_path / "other", "2027-01-02", {"ann": 100}, process="c" * 16)
    report = json.loads(router("usage", "--dir", folder, "--dir", tmp_path / "other", "--json").out)
    assert report["total"]["requests"] == 115


def test_names_stay_text(tmp_path):
    in_csv = {
        "=1+1": "'=1+1",
        " @a": "' @a",
        "a;-1": "a;'-1",
        'a,"b"': 'a,"b"',
        "\t\x1b[2J\n": r"\t\x1b[2J\n",
        "[red]": "[red]",
    }
    write_sheet(tmp_path, "2027-01-01", dict.fromkeys(in_csv, 1))
    rows = csv.DictReader(router("usage", "--dir", tmp_path, "--csv").out.splitlines())
    assert {row["key"] for row in rows} == set(in_csv.values())
    table = router("usage", "--dir", tmp_path).out
    assert r"\t\x1b[2J\n" in table
    assert "[red]" in table
    assert {row["key"] for row in json.loads(router("usage", "--dir", tmp_path, "--json").out)["rows"]} == in_csv.keys()


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ("--since monday", "`since` must be a date such as 2027-01-31"),
        ("--since 2027-01-01 --until 2027-02-30", "`until` must be a date"),
        ("--since 2027-01-02 --until 2027-01-01", "must not be after"),
        ("--by week", "key or day"),
        ("--csv --json", "either"),
        ("--dir no-such-folder", "not a folder"),
    ],
)
def test_a_mistake_says_what_to_change(folder, options, hint):
    ended = router("usage", "--dir", folder, *options.split())
    assert ended.status == 2
    assert hint in ended.err


def test_a_wrong_folder_is_not_reported_as_no_usage(folder, tmp_path):
    ended = router("usage", "--dir", folder.parent)
    assert ended.status == 2
    assert f"did you mean {folder}?" in ended.err
    (tmp_path / "idle").mkdir()
    assert router("usage", "--dir", tmp_path / "idle").status == 0


def test_a_name_with_no_usage_gets_a_warning(folder):
    assert "No key named 'anne'" in router("usage", "--dir", folder, "--name", "anne").err
    assert not router("usage", "--dir", folder, "--name", "ann").err


async def test_it_asks_a_running_router():
    async def usage(url, *options):
        return await asyncio.to_thread(router, "usage", "--url", url, *options)

    async with rig(1, api_keys=[key("a&b"), key("bob")]) as r:
        await use(r, "a&b")
        await use(r, "bob")
        ended = await usage(r.url, "--key", METRICS_KEY, "--name", "a&b", "--by", "key", "--csv")
        assert [row["key"] for row in csv.DictReader(ended.out.splitlines())] == ["a&b"]
        assert "no usage_dir" in ended.err
        assert "needs a key" in (await usage(r.url)).err
        assert "admin_key" in (await usage(r.url, "--key", "bob-secret", "--name", "a&b")).err
        assert "must be the address of a router" in (await usage(r.fleet.urls[0])).err
