"""The trial of a new config, and the way back from one that fails. tests/suites/stacks has both on real services."""

import re
import shlex

import pytest

from tests.deploy.support import HEALTHY_DOCKER, KEYS, dry_run, node_with, up


@pytest.mark.parametrize("dry", [[], ["--dry-run"]], ids=["real", "dry"])
@pytest.mark.parametrize(("step", "status", "expected_status"), [("build", 2, 1), ("run", 2, 2), ("run", 125, 1)])
def test_a_failed_trial_shows_its_reason_cleans_up_and_changes_nothing(tmp_path, dry, step, status, expected_status):
    docker = f'echo "$4" >> "$0.steps"; [ "$4" != {step} ] || {{ echo "the reason"; exit {status}; }}'
    result = up(tmp_path, "simulated", *dry, env=node_with(tmp_path, docker=docker), tries_config=True)
    steps = (tmp_path / "docker.steps").read_text().split()
    assert result.returncode == expected_status
    assert "the reason" in result.stderr
    assert "Nothing was changed" in result.stderr
    assert steps[-2:] == [step, "down"]
    assert [path.name for path in tmp_path.glob("out/*")] == (["dry-run"] if dry else [])


def test_under_systemd_a_refused_trial_installs_nothing(tmp_path):
    installed = tmp_path / "etc/prefill-router"
    installed.parent.mkdir()
    dry_run(tmp_path, "simulated", "--systemd").rename(installed)
    (tmp_path / "opt/prefill-router/router").mkdir(parents=True)
    env = node_with(tmp_path, systemd_run='echo "ran with $*"; exit 2')
    result = up(tmp_path, "simulated", "--systemd", settings=KEYS, env=env, tries_config=True)
    assert result.returncode == 2
    assert re.search("ran with .*DynamicUser=yes .*/opt/prefill-router/router/bin/router check", result.stderr)
    assert [path.name for path in tmp_path.glob("opt/*")] == ["prefill-router"]
    assert not (tmp_path / "out").exists()


def test_a_change_that_fails_prints_the_command_that_undoes_it(tmp_path):
    def deploy(stack, settings, docker, *arguments):
        return up(tmp_path, stack, *arguments, settings=settings, env=node_with(tmp_path, docker=docker))

    failing_docker = HEALTHY_DOCKER.replace("running healthy", "exited none")
    good_settings = KEYS + "GPUS=2\nENGINE_ARGS=--a 'b c' --d \"e\""
    assert "Go back" not in deploy("vllm-nixl", good_settings, failing_docker).stderr
    assert deploy("vllm-nixl", good_settings, HEALTHY_DOCKER).returncode == 0
    good_stack = (tmp_path / "out/compose.yaml").read_text()

    failure = deploy("simulated", "GPUS=1", failing_docker)
    _, _, stack, *arguments = shlex.split(re.search(r"(?m)^Go back: +(.+)$", failure.stderr)[1])

    assert deploy(stack, "", HEALTHY_DOCKER, *arguments).returncode == 0
    assert (tmp_path / "out/compose.yaml").read_text() == good_stack
