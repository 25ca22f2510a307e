"""`router check` on whole fleets: the command, the config, and workers that are set up wrongly."""

import asyncio
import json
import socket
import sys

import pytest

from loadgen.fleet import DEFAULT_MODEL
from router.inputs import InputError
from router.profiles import load_profile
from tests.router.check.fleets import of_check, run_check, simulated_fleet, with_result


@pytest.mark.parametrize("settings", [{}, {"engine": "plain"}, {"context": 600}, {"context": 256}, {"api_key": "k"}])
async def test_a_fleet_with_no_aggregator_passes(settings):
    async with simulated_fleet(2, **settings) as fleet:
        report = await run_check(fleet, aggregators=0, worker_api_key=settings.get("api_key"))
    assert report.passed
    assert len(report.workers) == 2
    assert of_check(report, "handoff") == []


@pytest.mark.parametrize(
    ("fleet_settings", "wrong_settings", "handoff", "failed_check", "advice"),
    [
        ({}, {"prefix_caching": False}, "nixl", "prefix cache", "--enable-prefix-caching"),
        ({}, {"usage_details": False}, "nixl", "usage details", "--enable-prompt-tokens-details"),
        ({}, {"hoist_system": True}, "nixl", "Messages turn", "--chat-template"),
        ({}, {"version": "0.18.1"}, "nixl", "workers alike", "one version"),
        ({}, {"engine": "sglang"}, "nixl", "workers alike", "one engine"),
        ({}, {"context": 32_768}, "nixl", "workers alike", "--max-model-len"),
        ({}, {"api_key": "secret"}, "nixl", "answers", "key"),
        ({}, {"handoff": "none"}, "nixl", "handoff", "NixlConnector"),
        ({"handoff": "mooncake"}, {"handoff": "nixl"}, "mooncake", "handoff", "MooncakeConnector"),
        ({"engine": "sglang"}, {"handoff": "none"}, "store", "handoff", "--hicache-storage-backend"),
        ({"engine": "sglang"}, {"usage_details": False}, "store", "usage details", "--enable-cache-report"),
        ({"engine": "sglang"}, {"hoist_system": True}, "store", "Messages turn", "--chat-template"),
    ],
)
async def test_one_wrong_worker_is_named_with_what_to_change(
    fleet_settings, wrong_settings, handoff, failed_check, advice
):
    async with simulated_fleet(overrides={2: wrong_settings}, **fleet_settings) as fleet:
        report = await run_check(fleet, handoff=handoff)
        wrong_url = fleet.urls[2]
    (failure,) = with_result(report, "failed")
    assert not report.passed
    assert failure.subject.endswith(wrong_url)
    assert failure.check == failed_check
    assert advice in failure.advice


async def test_a_vllm_that_moves_late_system_messages_passes_since_the_router_keeps_them_in_place():
    async with simulated_fleet(system_first=True) as fleet:
        report = await run_check(fleet)
    assert {finding.result for finding in of_check(report, "Messages turn")} == {"ok"}


@pytest.mark.parametrize(("fault", "detail"), [("kill", "no connection"), ("freeze", "no answer"), ("sleep", "asleep")])
async def test_a_worker_that_does_not_answer_fails_and_the_others_are_still_checked(fault, detail):
    async with simulated_fleet() as fleet:
        getattr(fleet.workers[2], fault)()
        report = await run_check(fleet, failures={"hang_s": 3})
    (failure,) = with_result(report, "failed")
    (handoff,) = of_check(report, "handoff")
    assert detail in failure.detail
    assert handoff.result == "ok"


@pytest.mark.parametrize(
    ("engine", "result", "text"), [("vllm", "failed", "--reasoning-config"), ("sglang", "ok", "leaves that field out")]
)
async def test_claude_codes_thinking_is_tried_on_an_engine_with_no_reasoning_parser(engine, result, text):
    async with simulated_fleet(1, engine=engine, reasoning_parser=False) as fleet:
        report = await run_check(fleet, aggregators=0)
    (finding,) = of_check(report, "Messages thinking")
    assert finding.result == result
    assert text in f"{finding.detail} {finding.advice}"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_with_kv_events_on_each_worker_must_publish_them(engine):
    async with simulated_fleet(2, engine=engine, overrides={0: {"kv_events": "map"}}) as fleet:
        report = await run_check(fleet, aggregators=0, kv_events=True)
        silent_url = fleet.urls[1]
    (failure,) = with_result(report, "failed")
    assert failure.check == "KV events"
    assert failure.subject == silent_url


@pytest.mark.parametrize(
    ("engine", "key_settings", "results"),
    [
        ("vllm", {}, ["ok"]),
        ("sglang", {}, ["ok"]),
        ("plain", {}, ["failed"]),
        ("plain", {"cache_group": "team"}, []),
    ],
)
async def test_an_engine_must_keep_the_caches_of_keys_apart_unless_they_are_in_one_group(engine, key_settings, results):
    keys = [{"name": name, "key": name, **key_settings} for name in ("ann", "bob")]
    async with simulated_fleet(1, engine=engine) as fleet:
        report = await run_check(fleet, aggregators=0, api_keys=keys)
    assert [finding.result for finding in of_check(report, "key isolation")] == results


async def test_a_combined_worker_with_a_second_model_is_only_a_warning():
    async with simulated_fleet(overrides={0: {"model": "other"}}) as fleet:
        report = await run_check(fleet, aggregators=0)
    assert report.passed
    assert "other" in with_result(report, "warning")[0].detail


async def test_an_aggregator_fails_if_no_combined_worker_has_its_model():
    async with simulated_fleet(overrides={0: {"model": "other"}}) as fleet:
        report = await run_check(fleet, aggregators=1)
    assert "--served-model-name" in with_result(report, "failed")[0].advice


@pytest.mark.parametrize(
    ("config", "result", "setting"),
    [
        ({"model_aliases": {"claude-*": "Qwen3"}}, "failed", "model_aliases.claude-*"),
        ({"default_model": "Qwen3"}, "failed", "default_model"),
        ({"policy": "sticky"}, "warning", "policy"),
        ({"heavy_threshold": 200_000}, "warning", "heavy_threshold"),
    ],
)
async def test_a_setting_that_does_not_suit_the_fleet_is_named(config, result, setting):
    async with simulated_fleet(2) as fleet:
        report = await run_check(fleet, **config)
    assert [finding.subject for finding in with_result(report, result)] == [setting]


@pytest.mark.parametrize(
    ("aliases", "result"),
    [
        ([], "warning"),
        (["gpt-*"], "warning"),
        (["claude-sonnet-*"], "failed"),
        (["claude-sonnet-4-5"], "failed"),
        (["claude-opus-4-5", "claude-sonnet-4-5", "claude-haiku-4-5"], "warning"),
        (["claude-opus-*", "claude-sonnet-*", "claude-haiku-*"], "ok"),
        (["claude-*"], "ok"),
        (["*"], "ok"),
    ],
)
async def test_claude_code_is_not_called_ok_where_its_models_get_404(aliases, result):
    async with simulated_fleet(1) as fleet:
        report = await run_check(fleet, aggregators=0, model_aliases=dict.fromkeys(aliases, DEFAULT_MODEL))
    (finding,) = (finding for finding in report.findings if "Claude Code" in finding.check)
    assert finding.result == result
    assert report.passed == (result != "failed")


@pytest.mark.parametrize("fault", [{"hoist_system": True}, {"reasoning_parser": False}])
@pytest.mark.parametrize(("aliases", "passes"), [([], True), (["*"], True), (["claude-*"], False)])
async def test_what_trips_claude_code_fails_only_a_fleet_that_is_meant_for_it(fault, aliases, passes):
    async with simulated_fleet(1, **fault) as fleet:
        report = await run_check(fleet, aggregators=0, model_aliases=dict.fromkeys(aliases, DEFAULT_MODEL))
    (finding,) = of_check(report, "Claude Code")
    assert finding.result != "ok"
    assert report.passed == passes


async def test_an_alias_for_claude_code_fails_on_a_server_with_no_messages_api():
    async with simulated_fleet(1, engine="plain") as fleet:
        report = await run_check(fleet, aggregators=0, model_aliases={"claude-*": DEFAULT_MODEL})
    (failure,) = with_result(report, "failed")
    assert "no /v1/messages" in failure.detail


async def test_a_worker_of_another_model_need_not_serve_claude_code():
    async with simulated_fleet(2, overrides={0: {"model": "other", "hoist_system": True}}) as fleet:
        report = await run_check(fleet, aggregators=0)
    (finding,) = of_check(report, "Claude Code")
    assert finding.result == "ok"
    assert report.passed


@pytest.mark.parametrize(("version", "warnings"), [("0.32.0", {"ranks", "host tier"}), ("0.35.0", set())])
async def test_an_old_vllms_ignored_ranks_and_unsized_host_tier_are_named(version, warnings):
    profile = load_profile().model_copy(update={"host_kv_tokens": 8192})
    async with simulated_fleet(1, version=version, ranks=2, profile=profile) as fleet:
        report = await run_check(fleet, aggregators=0)
    assert {finding.check for finding in with_result(report, "warning")} & {"ranks", "host tier"} == warnings


async def test_a_config_that_serve_would_refuse_is_refused():
    async with simulated_fleet(1) as fleet:
        with pytest.raises(InputError, match="h21"):
            await run_check(fleet, aggregators=0, profile="h21")


async def run_command(*arguments):
    """Run `router check`, and return its exit status and its output."""
    command = [sys.executable, "-m", "router.cli", "check", *arguments]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    return process.returncode, output.decode()


async def test_the_command_exits_with_0_when_the_fleet_is_ready():
    async with simulated_fleet(1) as fleet:
        status, output = await run_command("--worker", fleet.urls[0], "--json")
    assert status == 0
    assert json.loads(output)["passed"] is True


async def test_the_command_exits_with_1_on_a_failure():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        _, port = not_listening.getsockname()
        status, output = await run_command("--worker", f"127.0.0.1:{port}")
    assert status == 1
    assert "Not ready: 1 to fix" in output
    assert "suit the fleet" not in output


async def test_config_only_loads_the_files_and_calls_no_worker(tmp_path):
    keys_file = tmp_path / "keys.yaml"
    arguments = "--config-only", "--worker", "http://127.0.0.1:1", "--keys-file", str(keys_file)
    status, _ = await run_command(*arguments)
    assert status == 2

    keys_file.write_text("version: 1\nkeys: []\n")
    status, output = await run_command(*arguments)
    assert status == 0
    assert "no worker was tried" in output
