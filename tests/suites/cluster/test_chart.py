import json

import pytest
import yaml

from router import load_config
from tests.suites.cluster.servers import CHART, ROOT

SECRET = {
    "apiKeys": ("api-keys", '[{"name": "team", "key": "client-secret"}]'),
    "adminKey": ("admin", "admin-secret\n"),
    "workerApiKey": ("worker", "worker-secret"),
    "valkeyPassword": ("valkey", "012345"),
}
EVERYTHING = {
    "secrets": {value: {"name": "keys", "key": key} for value, (key, _) in SECRET.items()},
    "monitoring": {"serviceMonitor": True, "alertRules": True, "dashboards": True, "labels": {"release": "stack"}},
    "engines": {"enabled": True, "image": "vllm/vllm-openai:v0.32.0", "args": ["--max-model-len", 1048576]},
    "config": {"limits": {"max_held_bytes": 2**31}, "failures": {"shutdown_grace_s": 300.5}},
}
ALONE = {"replicaCount": 1, "discovery": {"enabled": False}, "config": {"workers": ["http://127.0.0.1:8100"]}}


def render(kube, values):
    done = kube.helm("template", "router", CHART, "--namespace", "llm", values=values)
    assert done.returncode == 0, done.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout) if each}


def pod_of(objects, name="router"):
    return objects["Deployment", name]["spec"]["template"]


def config_of(objects, tmp_path, monkeypatch):
    """As the router's container would load it."""
    for variable in pod_of(objects)["spec"]["containers"][0]["env"] or ():
        monkeypatch.setenv(variable["name"], dict(SECRET.values())[variable["valueFrom"]["secretKeyRef"]["key"]])
    (tmp_path / "config.yaml").write_text(objects["ConfigMap", "router"]["data"]["config.yaml"])
    return load_config(tmp_path / "config.yaml")


@pytest.fixture(scope="module")
def operator(kube):
    """Stand-ins for the Prometheus Operator's kinds. They take any spec."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in "ServiceMonitor", "PodMonitor", "PrometheusRule":
        spec = {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        definition = {"metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"}, "spec": spec}
        kube.must("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)


def dry_run(kube, namespace, document):
    version, kind = document["apiVersion"], document["kind"].lower()
    plural = kind.replace("policy", "policie") + "s"
    path = f"/{'apis' if '/' in version else 'api'}/{version}/namespaces/{namespace}/{plural}"
    document = {**document, "metadata": {**document["metadata"], "namespace": namespace}}
    return kube.must("POST", f"{path}?dryRun=All&fieldValidation=Strict", document)


@pytest.mark.parametrize("values", [{}, ALONE, EVERYTHING], ids=["default", "alone", "everything"])
def test_the_api_server_accepts_every_object_and_the_router_its_config(
    kube, namespace, operator, values, tmp_path, monkeypatch
):
    objects = render(kube, values)
    for document in objects.values():
        dry_run(kube, namespace, document)
    config, pod = config_of(objects, tmp_path, monkeypatch), pod_of(objects)["spec"]
    assert (config.host, config.port) == ("0.0.0.0", pod["containers"][0]["ports"][0]["containerPort"])
    assert pod["terminationGracePeriodSeconds"] > config.failures.shutdown_delay_s + config.failures.shutdown_grace_s
    assert config.failures.shutdown_delay_s > 0 and pod["enableServiceLinks"] is False
    assert bool(config.valkey) == (("Service", "router-valkey") in objects) == (values is not ALONE)
    assert bool(config.kubernetes) == (("Role", "llm-router") in objects) == pod["automountServiceAccountToken"]


def test_keys_come_from_secrets(kube, tmp_path, monkeypatch):
    config = config_of(render(kube, EVERYTHING), tmp_path, monkeypatch)
    keys = config.api_keys[0].key, config.admin_key, config.worker_api_key, config.valkey.password, config.valkey.url
    assert [key.get_secret_value() for key in keys] == [
        *("client-secret", "admin-secret", "worker-secret", "012345"),
        "valkey://router-valkey:6379",
    ]


def test_the_router_and_valkey_meet_the_restricted_pod_security_standard(kube, namespace):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    kube.must("PATCH", f"/api/v1/namespaces/{namespace}", {"metadata": {"labels": labels}})
    objects = render(kube, EVERYTHING)

    def admit(name):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": pod_of(objects, name)["spec"]}
        dry_run(kube, namespace, pod)

    with pytest.raises(AssertionError, match="violates PodSecurity"):
        admit("router-combined")  # vLLM's image runs as root, and shows that the standard is enforced
    admit("router")
    admit("router-valkey")


def test_each_selector_picks_only_its_own_pods(kube, tmp_path, monkeypatch):
    objects = render(kube, EVERYTHING)
    pods = {name: pod_of(objects, name)["metadata"]["labels"] for kind, name in objects if kind == "Deployment"}

    def picked(selector):
        return {name for name, labels in pods.items() if selector.items() <= labels.items()}

    assert picked(objects["Service", "router"]["spec"]["selector"]) == {"router"}
    assert picked(objects["PodDisruptionBudget", "router"]["spec"]["selector"]["matchLabels"]) == {"router"}
    assert picked(objects["Service", "router-valkey"]["spec"]["selector"]) == {"router-valkey"}
    discovery = config_of(objects, tmp_path, monkeypatch).kubernetes
    engines = picked(dict([discovery.selector.split("=")]))
    assert {pods[name][discovery.role_label] for name in engines} == {"aggregator", "combined"}
    assert pod_of(objects, "router-combined")["spec"]["containers"][0]["args"][-1] == "1048576"


def test_it_ships_the_projects_own_alerts_and_dashboards(kube):
    objects = render(kube, EVERYTHING)
    rules = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yaml").read_bytes())
    dashboards = {file.name: json.loads(file.read_bytes()) for file in ROOT.glob("deploy/grafana/dashboards/*.json")}
    shipped = objects["ConfigMap", "router-dashboards"]["data"]
    assert objects["PrometheusRule", "router"]["spec"] == rules
    assert {name: json.loads(text) for name, text in shipped.items()} == dashboards != {}


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"config": {"admin_key": "word"}}, "put it in a Secret"),
        ({"config": {"port": 9000}}, "service.port"),
        ({"valkey": {"url": "valkey://:word@host"}}, "secrets.valkeyPassword"),
        ({"secrets": {"adminKey": {"name": "keys"}}}, "needs a name and a key"),
        ({"secrets": {"apiKey": {"name": "keys", "key": "api"}}}, "secrets.apiKey is unknown"),
        ({"discovery": {"enabled": False}}, "list config.workers"),
        ({"engines": {"enabled": True}}, "set engines.image"),
    ],
)
def test_bad_values_say_what_to_change(kube, values, advice):
    done = kube.helm("template", "router", CHART, values=values)
    assert done.returncode and advice in done.stderr
