import json

from typer.testing import CliRunner

from loadgen.cli import build_cli


def invoke(*arguments):
    """Runs a command in this process. Bad input is raised as `InputError`."""
    return CliRunner().invoke(build_cli(arguments[:1]), list(map(str, arguments)), catch_exceptions=False)


def document(*arguments):
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)
