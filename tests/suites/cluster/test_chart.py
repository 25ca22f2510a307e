import asyncio
import base64
import json
import socket
import subprocess
import sys
from itertools import pairwise

import pytest
import yaml

from bench.processes import free_port
from loadgen.fleet import SimulatedFleet
from router import load_config
from tests.deploy.support import GB, compose_services, connectors, flag
from tests.suites.cluster.servers import CHART, ROOT

SECRET = {
    "apiKeys": ("api-keys", '[{"name": "team", "key": "client-secret"}]'),
    "adminKey": ("admin", "admin-secret\n"),
    "metricsKey": ("metrics", "metrics-secret"),
    "workerApiKey": ("worker", "worker-secret"),
    "valkeyPassword": ("valkey", "012345"),
}
NAMESPACE_LABEL = "kubernetes.io/metadata.name"
RDMA = {"resources": {"limits": {"rdma/ib": 1}}}
SECOND_NETWORK = {"podAnnotations": {"k8s.v1.cni.cncf.io/networks": "roce"}}
ENGINES = {"enabled": True, "image": "vllm/vllm-openai:v0.35.0"}
ANONYMOUS = {"allowAnonymous": True}
SCRAPED = {"serviceMonitor": True, "namespace": "monitoring"}
EVERYTHING = {
    "secrets": {value: {"name": "keys", "key": key} for value, (key, _) in SECRET.items()},
    "monitoring": SCRAPED | {"alertRules": True, "dashboards": True, "labels": {"release": "stack"}},
    "engines": ENGINES | RDMA | {"args": ["--max-model-len", 1048576]},
    "config": {"limits": {"max_held_bytes": 2**31}, "failures": {"shutdown_grace_s": 300.5}},
}
POOLED = EVERYTHING | {"engines": ENGINES | RDMA | {"kvPool": "mooncake"}}
AUTOSCALE = {"max": 6, "prometheus": "http://prometheus:9090"}
SCALED = {"engines": ENGINES | {"combined": 2, "autoscale": AUTOSCALE}, "monitoring": SCRAPED}
ALONE = {"replicaCount": 1, "discovery": {"enabled": False}, "config": {"workers": ["http://127.0.0.1:8100"]}}


def render(kube, values):
    done = kube.helm("template", "router", CHART, "--namespace", "llm", values=ANONYMOUS | values)
    assert done.returncode == 0, done.stderr
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(done.stdout) if item}


def pod_of(objects, name="router"):
    return objects["Deployment", name]["spec"]["template"]


def memory(limit=None, request=None, **limits):
    requests = {"requests": {"memory": request}} if request else {}
    return {"resources": {"limits": limits | ({"memory": limit} if limit else {}), **requests}}


def container_of(objects, name="router-combined"):
    return pod_of(objects, name)["spec"]["containers"][0]


def connectors_of(container):
    return connectors(dict(pairwise(container["args"])).get("--kv-transfer-config"))


def config_of(objects, tmp_path, monkeypatch):
    """As the router's container would load it."""
    for variable in pod_of(objects)["spec"]["containers"][0]["env"] or ():
        value = variable.get("value") or dict(SECRET.values())[variable["valueFrom"]["secretKeyRef"]["key"]]
        monkeypatch.setenv(variable["name"], value)
    (tmp_path / "config.yaml").write_text(objects["ConfigMap", "router"]["data"]["config.yaml"])
    return load_config(tmp_path / "config.yaml")


def dry_run(kube, namespace, document):
    version = document["apiVersion"]
    kind = document["kind"].lower()
    plural = kind.replace("policy", "policie") + "s"
    path = f"/{'apis' if '/' in version else 'api'}/{version}/namespaces/{namespace}/{plural}"
    document = {**document, "metadata": {**document["metadata"], "namespace": namespace}}
    return kube.must("POST", f"{path}?dryRun=All&fieldValidation=Strict", document)


@pytest.mark.parametrize(
    "values", [{}, ALONE, EVERYTHING, POOLED, SCALED], ids=["default", "alone", "everything", "pooled", "scaled"]
)
def test_the_api_server_accepts_every_object_and_the_router_its_config(
    kube, namespace, operator, values, tmp_path, monkeypatch
):
    objects = render(kube, values)
    for document in objects.values():
        dry_run(kube, namespace, document)
    config = config_of(objects, tmp_path, monkeypatch)
    pod = pod_of(objects)["spec"]
    assert config.host == "0.0.0.0"
    assert config.port == pod["containers"][0]["ports"][0]["containerPort"]
    assert pod["terminationGracePeriodSeconds"] > config.failures.shutdown_delay_s + config.failures.shutdown_grace_s
    assert config.failures.shutdown_delay_s > 0
    assert pod["enableServiceLinks"] is False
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
    admit("router-canary")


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


@pytest.mark.parametrize(
    ("engines", "tier_gb", "requested"),
    [
        ({}, 48, "64G"),
        ({"hostCacheGB": 100}, 100, "116G"),
        ({"hostCacheGB": 0}, 0, None),
        (memory("96Gi"), 103 - 16, None),
        (memory(100 * GB), 84, None),
        (memory(request="0.1T"), 84, "0.1T"),
        (memory("200G", "50G", **{"nvidia.com/gpu": 2}), 2 * 84, "200G"),
        (memory("100G") | {"hostCacheGB": "20"}, 20, None),
        (memory("12Gi"), 0, None),
    ],
)
def test_the_host_tier_is_what_the_pods_memory_leaves(kube, engines, tier_gb, requested):
    engine = container_of(render(kube, {"engines": ENGINES | engines}))
    tier = {"role": "kv_both", "cpu_bytes_to_use": tier_gb * GB, "offload_prompt_only": False}
    assert connectors_of(engine) == ({"OffloadingConnector": tier} if tier_gb else {})
    assert engine["resources"].get("requests", {}).get("memory") == requested


@pytest.mark.parametrize(
    ("engines", "replicas", "note"),
    [
        ({}, (8, 0), "Handoffs are off"),
        ({"aggregators": 1}, (7, 1), "WARNING: KV moves between pods over TCP"),
        (RDMA, (7, 1), "set engines.kvPool=mooncake"),
        (RDMA | {"combined": 3, "aggregators": 0}, (3, 0), "set engines.kvPool=mooncake"),
        ({"kvPool": "mooncake", "transport": "tcp"}, (8, 0), "WARNING: KV moves between pods over TCP"),
        (RDMA | {"kvPool": "mooncake", "aggregators": 2}, (7, 2), "48 GB of host memory for KV, in one pool"),
    ],
)
def test_kv_goes_over_tcp_only_when_asked_and_with_a_warning(kube, engines, replicas, note):
    values = {"engines": ENGINES | engines}
    counts = {
        name: each["spec"]["replicas"] for (kind, name), each in render(kube, values).items() if kind == "Deployment"
    }
    assert (counts["router-combined"], counts.get("router-aggregator", 0)) == replicas
    notes = kube.helm("install", "router", CHART, "--dry-run=client", values=ANONYMOUS | values).stdout
    notes = notes.partition("NOTES:")[2]
    assert note in notes
    assert ("WARNING" in notes) == ("WARNING" in note)


def test_with_rdma_nixl_comes_before_the_host_tier(kube):
    objects = render(kube, {"engines": ENGINES | RDMA})
    for name, role in ("router-aggregator", "kv_producer"), ("router-combined", "kv_consumer"):
        engine = container_of(objects, name)
        assert list(connectors_of(engine)) == ["NixlConnector", "OffloadingConnector"]
        assert connectors_of(engine)["NixlConnector"] == {"role": role, "mamba_checkpoint_backoff": True}
        env = {variable["name"]: variable.get("value") for variable in engine["env"]}
        assert env["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] == "on"
        assert env["VLLM_SSM_CONV_STATE_LAYOUT"] == "DS"
        assert engine["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]


def test_the_pool_takes_the_tiers_memory_and_all_find_its_master(kube, tmp_path, monkeypatch):
    objects = render(kube, {"engines": ENGINES | memory("100G", "90G", **{"rdma/ib": 1}) | {"kvPool": "Mooncake"}})
    engine = container_of(objects)
    client = container_of(objects, "router-pool")
    assert list(connectors_of(engine)) == ["MooncakeStoreConnector"]
    assert engine["resources"]["limits"]["memory"] == engine["resources"]["requests"]["memory"] == "16000M"
    assert objects["Deployment", "router-pool"]["spec"]["replicas"] == 8
    assert client["resources"] == {"requests": {"cpu": "1", "memory": "85G"}, "limits": {"rdma/ib": 1}}
    master = "router-store.llm:50051"
    flags = {f"--global_segment_size={84 * GB}", "--protocol=rdma", f"--master_server_address={master}"}
    assert flags <= set(client["command"])
    file = json.loads(objects["ConfigMap", "router-pool"]["data"]["mooncake.json"])
    assert file["master_server_address"] == master
    assert file["protocol"] == "rdma"
    assert file["global_segment_size"] == 0
    config = config_of(objects, tmp_path, monkeypatch)
    assert config.handoff == "store"
    assert str(config.kv_pool[0].metrics_url) == "http://router-store.llm:9003/metrics"
    assert [port["port"] for port in objects["Service", "router-store"]["spec"]["ports"]] == [50051, 9003]
    for name in "router-store", "router-pool":
        labels = pod_of(objects, name)["metadata"]["labels"]
        assert objects["NetworkPolicy", name]["spec"]["podSelector"]["matchLabels"] == labels
        assert "prefill-router/fleet" not in labels  # or the router would take it for an engine


def test_engines_get_the_flags_that_the_values_leave_out(kube):
    def flags(*args):
        given = container_of(render(kube, {"engines": ENGINES | {"args": list(args)}}))["args"]
        return dict(word.split("=", 1) for word in given if word.startswith("--") and "=" in word)

    usual = flags()
    own = flags("--max_model_len", 4096, "--reasoning-parser", "qwen3")
    assert usual["--max-model-len"] == "auto"
    assert usual["--scheduling-policy"] == "priority"
    assert "--enable-scale-out" in container_of(render(kube, {"engines": ENGINES}))["args"]
    assert json.loads(usual["--reasoning-config"])["reasoning_end_str"] == "</think>"
    assert 0 < int(usual["--shutdown-timeout"]) < 30
    assert usual.keys() - own.keys() == {"--max-model-len", "--reasoning-config"}


@pytest.mark.parametrize("model", ["Qwen/Qwen3-Coder-30B-A3B-Instruct", "Qwen/Qwen3-32B", "moonshotai/Kimi-K3"])
def test_a_pod_and_a_node_start_the_same_engine(kube, tmp_path, monkeypatch, model):
    profile = (ROOT / "router/profiles/h20-qwen3-coder-30b.yaml").read_text()
    engines = ENGINES | {"model": model, "hostCacheGB": 20} | memory(**{"nvidia.com/gpu": 2, "rdma/ib": 1})
    objects = render(kube, {"engines": engines, "profile": profile})
    pod = {"command": container_of(objects)["args"]}
    worker = compose_services(tmp_path, "vllm-nixl", f"MODEL={model}\nGPUS_PER_WORKER=2\nHOST_CACHE_GB=20")["worker-1"]

    def names(service):
        return {word.partition("=")[0] for word in service["command"] if word.startswith("--")}

    assert names(pod) == names(worker) - {"--host", "--served-model-name"}
    for name in "--tensor-parallel-size", "--tool-call-parser", "--reasoning-parser", "--reasoning-config":
        assert flag(pod, name) == flag(worker, name)
    assert connectors(flag(pod, "--kv-transfer-config")) == connectors(flag(worker, "--kv-transfer-config"))
    config = config_of(objects, tmp_path, monkeypatch)
    assert config.model_aliases == {"claude-*": model}
    assert objects["ConfigMap", "router"]["data"][config.profile.removeprefix("/etc/router/")] == profile


@pytest.mark.parametrize("args", [["--served-model-name", "mine", "--seed", 1], ["--served_model_name=mine"]])
def test_claude_codes_models_mean_the_name_that_the_engines_serve(kube, tmp_path, monkeypatch, args):
    objects = render(kube, {"engines": ENGINES | {"args": args}})
    assert config_of(objects, tmp_path, monkeypatch).model_aliases == {"claude-*": "mine"}


def test_mooncake_is_told_how_to_use_the_chosen_transport(kube):
    over_tcp = render(kube, {"engines": ENGINES | {"kvPool": "mooncake", "transport": "tcp"}})
    for name in "router-combined", "router-pool":
        assert {"name": "MC_FORCE_TCP", "value": "1"} in container_of(over_tcp, name)["env"]

    shell, option, script, name = container_of(render(kube, POOLED))["command"]
    script = script.replace("/sys/module", "/no/such/folder").replace("exec vllm serve", "printenv")
    assert subprocess.check_output([shell, option, script, name, "WITH_NVIDIA_PEERMEM"]) == b"0\n"


async def test_the_liveness_probe_passes_an_old_vllm_too_and_fails_a_dead_one(kube):
    _, *script, _ = container_of(render(kube, {"engines": ENGINES}))["livenessProbe"]["exec"]["command"]

    async def probe(url):
        process = await asyncio.create_subprocess_exec(sys.executable, "-S", *script, url.rpartition(":")[2])
        return await process.wait()

    async with SimulatedFleet(2, speed=100, version="0.35.0", overrides={1: {"version": "0.32.0"}}) as fleet:
        assert [await probe(url) for url in fleet.urls] == [0, 0]
        fleet.workers[0].kill()
        assert await probe(fleet.urls[0]) == 1


@pytest.mark.parametrize(
    ("engines", "source"),
    [
        ({}, "emptyDir"),
        ({"modelCache": {"persistentVolumeClaim": {"claimName": "models"}}}, "persistentVolumeClaim"),
        (
            {
                "extraVolumes": [{"name": "mine", "hostPath": {"path": "/models"}}],
                "extraVolumeMounts": [{"name": "mine", "mountPath": "/root/.cache/huggingface/"}],
            },
            "hostPath",
        ),
    ],
)
def test_one_volume_keeps_the_weights(kube, engines, source):
    pod = pod_of(render(kube, {"engines": ENGINES | engines}), "router-combined")["spec"]
    (mount,) = (item for item in pod["containers"][0]["volumeMounts"] if "huggingface" in item["mountPath"])
    (volume,) = (item for item in pod["volumes"] if item["name"] == mount["name"])
    assert volume.keys() == {"name", source}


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
        ({"config": {"metrics_key": "word"}}, "put it in a Secret"),
        ({"allowAnonymous": None}, "name a Secret in secrets.apiKeys, or set allowAnonymous=true"),
        ({"allowAnonymous": "false"}, "set allowAnonymous=true"),
        ({"config": {"allow_anonymous": True}}, "use the value `allowAnonymous`"),
        ({"engines": ENGINES, "monitoring": {"serviceMonitor": True}}, "set monitoring.namespace"),
        ({"engines": ENGINES | SECOND_NETWORK}, "set engines.privateSecondNetwork=true"),
        ({"config": {"port": 9000}}, "service.port"),
        ({"valkey": {"url": "valkey://:word@host"}}, "secrets.valkeyPassword"),
        ({"secrets": {"adminKey": {"name": "keys"}}}, "needs a name and a key"),
        ({"secrets": {"apiKey": {"name": "keys", "key": "api"}}}, "secrets.apiKey is unknown"),
        ({"discovery": {"enabled": False}}, "list config.workers"),
        ({"engines": {"enabled": True}}, "set engines.image"),
        ({"engines": {"kvPool": "mooncake"}}, "needs engines.enabled"),
        ({"engines": ENGINES | {"kvPool": "mooncake"}}, "set engines.transport=tcp"),
        ({"engines": ENGINES | {"model": "org/other"}}, "set engines.toolParser"),
        ({"engines": ENGINES | RDMA | {"model": "Qwen/Qwen3-32B"}}, "--set-file profile=FILE"),
        ({"engines": ENGINES | {"kvPool": "lmcache"}}, "must be mooncake"),
        ({"engines": ENGINES | RDMA | {"kvPool": "mooncake", "hostCacheGB": 0}}, "engines.kvPool has no memory"),
        ({"engines": ENGINES | RDMA | {"kvPool": "mooncake"}, "config": {"handoff": "nixl"}}, "config.handoff: store"),
        ({"engines": ENGINES | {"hostCacheGB": "48Gi"}}, "engines.hostCacheGB must be a whole number"),
        ({"engines": ENGINES | memory("64G") | {"hostCacheGB": 50}}, "has room for 48"),
        ({"engines": ENGINES, "config": {"kv_pool": 10**7}}, "set engines.kvPool"),
        ({"engines": ENGINES | memory("64GB")}, "write it as in 96Gi"),
        ({"engines": {"autoscale": AUTOSCALE}}, "autoscale needs engines.enabled"),
        (SCALED | {"monitoring": {}}, "needs monitoring.serviceMonitor"),
        (SCALED | {"engines": ENGINES | {"autoscale": AUTOSCALE}}, "that is 8 now"),
        (SCALED | {"engines": ENGINES | {"autoscale": {"max": "many"}}}, "autoscale.max must be a whole number"),
        (SCALED | {"engines": ENGINES | {"autoscale": {"max": 9}}}, "set engines.autoscale.prometheus"),
        (SCALED | {"engines": ENGINES | {"autoscale": {"max": 9, "saturation": "80%"}}}, "such as 0.8"),
    ],
)
def test_bad_values_say_what_to_change(kube, values, advice):
    done = kube.helm("template", "router", CHART, values=ANONYMOUS | values)
    assert done.returncode
    assert advice in done.stderr


def test_with_default_values_the_chart_asks_for_keys(kube):
    assert "secrets.apiKeys" in kube.helm("template", "router", CHART).stderr


@pytest.mark.parametrize(
    "values",
    [
        {"secrets": {"apiKeys": {"name": "keys", "key": "api-keys"}}},
        {"extraEnv": [{"name": "ROUTER_API_KEYS", "value": SECRET["apiKeys"][1]}]},
    ],
    ids=["secret", "variable"],
)
def test_a_router_with_keys_may_not_fall_back_to_none(kube, values, tmp_path, monkeypatch):
    config = config_of(render(kube, values | {"allowAnonymous": False}), tmp_path, monkeypatch)
    assert config.api_keys
    assert not config.allow_anonymous


def test_prometheus_and_the_routers_share_a_metrics_key_that_lasts_through_upgrades(kube, namespace, operator):
    values = {"secrets": {"apiKeys": {"name": "keys", "key": "api-keys"}}, "monitoring": SCRAPED}

    def installed():
        done = kube.helm("upgrade", "--install", "router", CHART, "--namespace", namespace, values=values)
        assert done.returncode == 0, done.stderr
        monitor = kube.must("GET", f"/apis/monitoring.coreos.com/v1/namespaces/{namespace}/servicemonitors/router")
        sent = monitor["spec"]["endpoints"][0]["authorization"]["credentials"]
        pod = kube.must("GET", f"/apis/apps/v1/namespaces/{namespace}/deployments/router")["spec"]["template"]
        env = {variable["name"]: variable for variable in pod["spec"]["containers"][0]["env"]}
        assert env["ROUTER_METRICS_KEY"]["valueFrom"]["secretKeyRef"] == sent
        secret = kube.must("GET", f"/api/v1/namespaces/{namespace}/secrets/{sent['name']}")
        return secret["data"][sent["key"]], pod

    key, pod = installed()
    assert len(base64.b64decode(key)) == 32
    assert installed() == (key, pod)


def test_a_metrics_key_of_ones_own_replaces_the_charts(kube):
    objects = render(kube, EVERYTHING)
    (endpoint,) = objects["ServiceMonitor", "router"]["spec"]["endpoints"]
    assert endpoint["authorization"]["credentials"] == EVERYTHING["secrets"]["metricsKey"]
    assert "Secret" not in {kind for kind, _ in objects}


def test_vllm_reports_no_usage_statistics(kube):
    objects = render(kube, EVERYTHING)
    for name in "router-combined", "router-aggregator":
        assert {"name": "VLLM_NO_USAGE_STATS", "value": "1"} in container_of(objects, name)["env"]


def reachable(objects, namespace, labels, port):
    """Return the Deployments whose pods such a pod may call, by Kubernetes' rules for NetworkPolicy."""

    def matches(selector, labels):
        return selector.get("matchLabels", {}).items() <= labels.items()

    def is_peer(peer, own_namespace):
        namespaces = peer.get("namespaceSelector", {"matchLabels": {NAMESPACE_LABEL: own_namespace}})
        return matches(namespaces, {NAMESPACE_LABEL: namespace}) and matches(peer.get("podSelector", {}), labels)

    def allows(rule, own_namespace):
        is_open_port = "ports" not in rule or {"port": port} in rule["ports"]
        return is_open_port and (not rule.get("from") or any(is_peer(peer, own_namespace) for peer in rule["from"]))

    def lets_in(deployment):
        own_namespace = deployment["metadata"]["namespace"]
        policies = [
            each["spec"]
            for (kind, _), each in objects.items()
            if kind == "NetworkPolicy"
            and each["metadata"]["namespace"] == own_namespace
            and matches(each["spec"]["podSelector"], deployment["spec"]["template"]["metadata"]["labels"])
        ]
        return not policies or any(allows(rule, own_namespace) for policy in policies for rule in policy["ingress"])

    return {name for (kind, name), each in objects.items() if kind == "Deployment" and lets_in(each)}


@pytest.mark.parametrize("engine_namespace", ["llm", "gpus"])
def test_only_the_router_can_be_reached_from_outside_the_fleet(kube, engine_namespace):
    engines = POOLED["engines"] | SECOND_NETWORK | {"aggregators": 1, "privateSecondNetwork": True}
    objects = render(kube, POOLED | {"engines": engines, "discovery": {"namespace": engine_namespace}})
    labels = {name: pod_of(objects, name)["metadata"]["labels"] for kind, name in objects if kind == "Deployment"}
    prometheus = {"app.kubernetes.io/name": "prometheus"}
    router_and_engines = {"router", "router-combined", "router-aggregator"}
    random_port = 15321

    outsiders = [("llm", {}), (engine_namespace, {}), ("monitoring", {})]
    outsiders += [("elsewhere", borrowed) for borrowed in (prometheus, *labels.values())]
    for outsider in outsiders:
        for port in 6379, 8000, 8001, 9003, 50051, random_port:
            assert reachable(objects, *outsider, port) == {"router"}

    assert reachable(objects, "monitoring", prometheus, 8000) == router_and_engines
    assert reachable(objects, "monitoring", prometheus, 9003) == {"router", "router-store"}
    assert reachable(objects, "monitoring", prometheus, random_port) == {"router"}
    assert reachable(objects, "llm", labels["router"], random_port) == router_and_engines | {"router-valkey"}
    assert "router-store" in reachable(objects, "llm", labels["router"], 9003)
    for name in "router-combined", "router-aggregator", "router-pool", "router-store":
        caller = engine_namespace, labels[name]
        assert reachable(objects, *caller, random_port) == router_and_engines | {"router-pool", "router-store"}


def test_each_pod_that_only_a_policy_protects_checks_first_that_it_is_enforced(kube):
    objects = render(kube, POOLED)
    guarded = {name for kind, name in objects if kind == "Deployment"} - {"router", "router-canary"}
    assert len(guarded) == 4
    for name in guarded:
        pod = pod_of(objects, name)
        *_, action, host, allowed, denied = pod["spec"]["initContainers"][0]["command"]
        assert action == "check"
        assert [port["port"] for port in objects["Service", host]["spec"]["ports"]] == [int(allowed), int(denied)]
        assert "router-canary" in reachable(objects, "llm", pod["metadata"]["labels"], int(allowed))
        assert "router-canary" not in reachable(objects, "llm", pod["metadata"]["labels"], int(denied))

    assert pod_of(render(kube, POOLED | {"image": {"tag": "new"}}), "router-pool") == pod_of(objects, "router-pool")
    unchecked = str(render(kube, POOLED | {"skipNetworkCheck": True}))
    assert "initContainers" not in unchecked
    assert "canary" not in unchecked


def test_the_check_fails_if_the_denied_port_answers(kube):
    objects = render(kube, {})
    allowed = free_port()
    denied = free_port()

    def on_loopback(container, *ports):
        _, *script, _, _, _ = container["command"]
        return [sys.executable, "-S", *script, "127.0.0.1", *map(str, ports)]

    check = pod_of(objects, "router-valkey")["spec"]["initContainers"][0]
    serve = on_loopback(container_of(objects, "router-canary"), allowed, denied)
    with subprocess.Popen(serve) as canary, socket.create_server(("127.0.0.1", 0)) as silent:
        try:
            ignored = subprocess.run(on_loopback(check, allowed, denied), capture_output=True, text=True)
            enforced = subprocess.run(on_loopback(check, allowed, silent.getsockname()[1]))
        finally:
            canary.kill()
    assert ignored.returncode == 1
    assert "does not enforce the chart's NetworkPolicies" in ignored.stderr
    assert enforced.returncode == 0
