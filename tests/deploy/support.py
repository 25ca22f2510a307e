import json
import subprocess
import sys
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
STACKS = "vllm-nixl", "vllm-mooncake", "sglang-store", "simulated"


def up(folder, *arguments, settings="", **options):
    """Runs up.py with nothing but the standard library, as on a bare node. It writes to `folder / "out"`."""
    (folder / "settings").write_text(settings, encoding="utf-8")
    command = [sys.executable, "-S", DEPLOY / "up.py", "--settings", folder / "settings", "--out", folder / "out"]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, **options)


def written(folder, *arguments, settings=""):
    done = up(folder, "--dry-run", *arguments, settings=settings)
    assert done.returncode == 0, done.stderr
    return folder / "out"


def alert_rules():
    (group,) = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"]
    return {rule["alert"]: rule for rule in group["rules"]}


def panels():
    boards = [json.loads(path.read_text()) for path in DEPLOY.glob("grafana/dashboards/*.json")]
    assert len(boards) == 3
    return [panel for board in boards for panel in board["panels"] if panel["type"] != "row"]
