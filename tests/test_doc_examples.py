"""Every example in the docs works: Python runs, configs load, and command lines parse."""

import asyncio
import itertools
import json
import re
import shlex
import tomllib

import aiohttp
import pytest
import typer
import yaml

from loadgen.cli import build_cli
from loadgen.fleet import SimulatedFleet
from loadgen.traces.workload import open_source
from router import load_config
from router.cli import cli
from router.inputs import InputError
from tests.manual import ROOT, code_blocks, inline_code
from tests.rig import PATHS, body, rig

DEFAULT_URL = "http://127.0.0.1:8000"
PROGRAMS = {"router": typer.main.get_command(cli), "loadgen": typer.main.get_command(build_cli())}
CHART_VALUES = yaml.safe_load((ROOT / "deploy/helm/prefill-router/values.yaml").read_text())


# Python


@pytest.mark.parametrize("example", code_blocks("python"), ids=str)
async def test_a_python_example_runs(example):
    async with rig(1) as r:
        code = example.code.replace(DEFAULT_URL, r.url)
        await asyncio.to_thread(exec, compile(code, str(example), "exec"), {})


async def test_the_example_of_a_custom_policy_keeps_a_prompt_where_it_is_cached():
    (example,) = [example for example in code_blocks("python") if "policy=" in example.code]
    names = {}
    exec(example.code, names)
    workers = []

    async def send_twice(url):
        async with aiohttp.ClientSession() as client:
            for _ in range(2):
                async with client.post(url + PATHS["chat"], json=body("chat", " word" * 2000)) as reply:
                    workers.append(reply.headers["x-router-worker"])

    async with SimulatedFleet(2, speed=100) as fleet:
        await names["run"](fleet.urls, send_twice)
        assert workers == [fleet.urls[0]] * 2


# Configs and data


def load_as_router_config(text, folder):
    """Load a piece of a config, once it has the workers and the keys that the docs leave out."""
    numbers = itertools.count()
    document = yaml.safe_load(re.sub("…", lambda _: f"secret-{next(numbers)}", text))
    if "kubernetes" not in document:
        document.setdefault("workers", ["http://127.0.0.1:8101"])
    (folder / "router.yaml").write_text(yaml.safe_dump(document))
    return load_config(folder / "router.yaml")


def unknown_chart_values(values, defaults):
    """Return the keys that the chart does not have. Those inside `resources` or an empty default are Kubernetes's."""
    unknown = []
    for key, value in values.items():
        if key not in defaults:
            unknown.append(key)
        elif isinstance(value, dict) and defaults[key] and key != "resources":
            unknown += unknown_chart_values(value, defaults[key])
    return unknown


@pytest.mark.parametrize("example", code_blocks("yaml"), ids=str)
def test_a_yaml_example_loads(example, tmp_path):
    document = yaml.safe_load(example.code)
    if "engines" in document:  # values for the Helm chart
        assert unknown_chart_values(document, CHART_VALUES) == []
    elif "model_list" not in document:  # that one is LiteLLM's, and only has to be YAML
        load_as_router_config(example.code, tmp_path)


def test_a_misspelt_key_would_be_noticed(tmp_path):
    assert unknown_chart_values({"engines": {"kvpool": "mooncake"}}, CHART_VALUES) == ["kvpool"]
    with pytest.raises(InputError, match="max_open_request"):
        load_as_router_config("limits: {max_open_request: 5}", tmp_path)


@pytest.mark.parametrize("example", code_blocks("json"), ids=str)
def test_a_json_example_loads(example, tmp_path):
    if "prefill-router-trace" in example.code:
        (tmp_path / "trace.jsonl").write_text(example.code)
        assert open_source(str(tmp_path / "trace.jsonl")).trace.sessions
    else:
        assert json.loads(example.code)


@pytest.mark.parametrize("example", code_blocks("toml"), ids=str)
def test_a_toml_example_loads(example):
    assert tomllib.loads(example.code)


# Command lines


def our_commands(script):
    """Return the words of each `router` and `loadgen` command in a shell script, or after a prompt in a transcript."""
    joined = script.replace("\\\n", " ")
    # A command starts a line or follows an operator, and ends at the next operator, redirection or comment.
    commands = re.findall(r"(?m)(?:^|^\$|&&|[|;]) *(?:\w+=\S+ )*((?:router|loadgen) [^\n&|;>#]+)", joined)
    return [shlex.split(command) for command in commands]


def find_command(program, *words):
    """Return the command that these words name, as in `keys add`, and the words that are left."""
    command = PROGRAMS[program]
    arguments = list(words)
    while arguments and hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    return command, arguments


def parse(*words):
    """Parse a command line as the program would, but do not run it. Raise if it is wrong."""
    command, arguments = find_command(*words)
    command.make_context(command.name, arguments)


COMMAND_LINES = [
    pytest.param(words, id=f"{example} {words[0]} {words[1]}")
    for example in code_blocks("sh", "console", "")
    for words in our_commands(example.code)
]


@pytest.mark.parametrize("words", COMMAND_LINES)
def test_a_command_line_parses(words):
    parse(*words)


def test_the_example_of_a_vllm_command_has_the_flags_that_our_stacks_use():
    vllm = yaml.safe_load((ROOT / "deploy/engines.yaml").read_text())["vllm"]
    flags = vllm["flags"] + vllm["flags_with_tool_parser"] + vllm["flags_without_reasoning_parser"]
    (example,) = [example for example in code_blocks("sh") if "--enable-scale-out" in example.code]
    assert set(flags) <= set(shlex.split(example.code))


def test_commands_are_found_in_a_script():
    script = "A=1 router check && router serve \\\n --port 1 > log &\nvllm serve\n$ loadgen demo  # now"
    assert our_commands(script) == [["router", "check"], ["router", "serve", "--port", "1"], ["loadgen", "demo"]]


@pytest.mark.parametrize(
    ("line", "error"), [("router serve --prot 1", "--prot"), ("router serve --port one", "integer")]
)
def test_a_wrong_command_line_would_be_noticed(line, error):
    with pytest.raises(Exception, match=error):
        parse(*line.split())


@pytest.mark.parametrize("mention", inline_code(r"(router|loadgen) [a-z].*"), ids=str)
def test_a_command_that_the_prose_names_exists_with_its_flags(mention):
    """Prose leaves out a command's required arguments, so it cannot be parsed whole."""
    command, arguments = find_command(*mention.code.split())
    flags = {"--help"} | {flag for option in command.params for flag in option.opts + option.secondary_opts}
    assert [word for word in arguments if word.startswith("--") and word not in flags] == []
