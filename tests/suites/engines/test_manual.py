"""The manual's first steps, with real vLLM: its command for an engine, its config, and `router check`."""

import shlex

import pytest
import yaml

from tests.manual import code_blocks
from tests.suites.engines.processes import MODEL
from tests.suites.engines.routed import router_check
from tests.suites.engines.vllm import launched

pytestmark = pytest.mark.timeout(3600)


def recommended_flags():
    (example,) = [example for example in code_blocks("sh") if example.code.startswith("vllm serve Qwen/")]
    _vllm, _serve, _model, *flags = shlex.split(example.code.replace("\\\n", " "))
    return flags


async def test_the_recommended_flags_pass_the_check_for_claude_code(tmp_path):
    with launched(tmp_path, 8500, *recommended_flags()) as engine:
        config = {"workers": [engine.once_up("/health")], "model_aliases": {"claude-*": MODEL}}
        (tmp_path / "router.yaml").write_text(yaml.safe_dump(config))
        status, findings = await router_check("--config", tmp_path / "router.yaml")

    assert status == 0
    assert findings["Claude Code"]["result"] == "ok"
    assert findings["slices"]["result"] == "ok"
