"""The dashboards, the alerts and their page agree with the router."""

import re
import socket
import subprocess
import sys

import yaml

from tests.deploy.support import DEPLOY, ROOT, alert_rules, panels
from tests.rig import HEAVY, body, rig, words

PAGE = (ROOT / "docs/metrics.md").read_text()
LISTED = {
    name: (kind, set(re.findall(r"`(\w+)`", labels)))
    for name, kind, labels in re.findall(r"(?m)^\| `(router_\w+)` \| (\w+) \|([^|]*)\|", PAGE)
}


def test_committed_dashboards_are_what_the_generator_writes(tmp_path):
    subprocess.run([sys.executable, DEPLOY / "grafana/generate.py", tmp_path], check=True)
    committed = {path.name: path.read_text() for path in DEPLOY.glob("grafana/dashboards/*")}
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == committed, "run deploy/grafana/generate.py"


def test_every_panel_has_a_unit_and_a_description():
    for panel in panels():
        assert panel["fieldConfig"]["defaults"]["unit"] and panel["description"].endswith("."), panel["title"]


def test_queries_use_only_metrics_on_the_page():
    queries = [target["expr"] for panel in panels() for target in panel["targets"]]
    queries += [rule["expr"] for rule in alert_rules().values()]
    assert set(re.findall(r"(router_\w+?)(?:_bucket|_count)?\b", " ".join(queries))) <= LISTED.keys()


def test_the_page_has_every_alert():
    assert re.findall(r"(?m)^\| `(Router\w+)`", PAGE) == list(alert_rules())


async def test_the_page_lists_exactly_the_metrics_of_a_router_with_every_option_on(tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}"
        kubeconfig = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": f"http://{address}"}}],
            "users": [{"name": "test", "user": {"token": "test"}}],
        }
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(kubeconfig))
        kubernetes = {"selector": "app=engine", "namespace": "test", "kubeconfig": tmp_path / "kubeconfig"}
        options = {"valkey": {"url": address}, "kubernetes": kubernetes, "capture": tmp_path / "trace.jsonl"}
        async with rig(1, 1, fleet={"kv_events": "map"}, kv_events=True, **options) as made:
            for tokens in HEAVY * 2, 10:
                await made.ask("chat", body("chat", words(tokens), stream=True))
            await made.settled()
            families = [each for each in made.router.metrics.registry.collect() if each.name.startswith("router_")]
    found = {family.name + "_total" * (family.type == "counter"): family for family in families}
    assert found.keys() == LISTED.keys()
    for name, family in found.items():
        kind, labels = LISTED[name]
        assert family.type == kind and all(sample.labels.keys() - {"le"} == labels for sample in family.samples), name
