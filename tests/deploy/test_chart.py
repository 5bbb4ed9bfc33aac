"""The Helm chart, against a real API server. No pod runs."""

import json
import socket
import ssl
from contextlib import ExitStack

import pytest
import yaml
from tools import BINARY, DEFAULT_DRAIN, DEPLOY, addresses, background, check, get, run, until

CHART, EXAMPLE = DEPLOY / "helm/gpulb", DEPLOY / "helm/example-values.yaml"
ECHO = {"command": "{self} echo-worker"}
EVERYTHING = {
    "autoscaling": {"enabled": True},
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "service": {"type": "NodePort", "port": 80, "annotations": {"a": "b"}, "sessionAffinity": "ClientIP"},
    "resources": {"limits": {"memory": "512Gi"}, "requests": {"cpu": 32}},
    "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    "imagePullSecrets": [{"name": "pull"}],
    "nodeSelector": {"a": "b"},
    "podAnnotations": {"a": "b"},
    "podLabels": {"a": "b"},
    "podSecurityContext": {"runAsUser": 1000},
    "runtimeClassName": "nvidia",
    "priorityClassName": "serving",
    "serviceAccountName": "llm",
    "ipv6": True,
}


def helm(*arguments, values, **options):
    return run("helm", *arguments, CHART, "--values", "-", stdin=json.dumps(values), **options)


def render(values):
    documents = yaml.safe_load_all(helm("template", "llm", values={"image": "server:1"} | values))
    return {document["kind"]: document for document in documents}


def pod(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The environment in which helm and kubectl reach an API server of their own."""
    folder, (client, peer, port) = tmp_path_factory.mktemp("cluster"), free_ports(3)
    store, server, token = f"http://127.0.0.1:{client}", f"https://127.0.0.1:{port}", "token"
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "key")
    etcd = ["etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    etcd += [f"--listen-peer-urls=http://127.0.0.1:{peer}"]
    api = ["kube-apiserver", f"--etcd-servers={store}", f"--secure-port={port}", "--cert-dir=."]
    api += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    api += ["--token-auth-file=tokens", "--authorization-mode=RBAC", "--service-cluster-ip-range=10.0.0.0/24"]
    api += [f"--service-account-issuer={server}", "--service-account-key-file=key"]
    api += ["--service-account-signing-key-file=key"]
    with background(folder / "etcd.log", *etcd), background(folder / "api.log", *api):
        until("it has a certificate", (folder / "apiserver.key").exists)
        tls, headers = ssl.create_default_context(cafile=folder / "apiserver.crt"), {"authorization": f"Bearer {token}"}
        for path in ("readyz", "api/v1/namespaces/default"):
            until(f"{path} answers", lambda path=path: get(f"{server}/{path}", headers, tls)[0] == 200)
        env = {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}
        for arguments in (
            ["set-cluster", "test", f"--server={server}", f"--certificate-authority={folder}/apiserver.crt"],
            ["set-credentials", "test", f"--token={token}"],
            ["set-context", "test", "--cluster=test", "--user=test"],
            ["use-context", "test"],
        ):
            run("kubectl", "config", *arguments, env=env)
        yield env


def test_lint():
    helm("lint", "--strict", "--values", EXAMPLE, values=EVERYTHING)


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["example", "everything"])
def test_the_api_server_and_gpulb_accept_it(cluster, tmp_path, values):
    # The longest name that Helm allows.
    objects = list(yaml.safe_load_all(helm("template", "x" * 53, "--values", EXAMPLE, values=values)))
    built_in = yaml.safe_dump_all(each for each in objects if each["kind"] != "PodMonitor")
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    run("kubectl", "apply", *flags, "--filename", "-", stdin=built_in, env=cluster)

    (config,) = (each["data"]["config.yaml"] for each in objects if each["kind"] == "ConfigMap")
    (tmp_path / "config.yaml").write_text(config)
    plan = check(tmp_path / "config.yaml", {"MODEL": "org/model", "GPULB_API_KEY": "key"})
    host = "[::]" if values else "0.0.0.0"
    assert f"{host}:8000" in plan and f"{host}:8099" in plan


def test_an_upgrade_replaces_pods_only_if_gpulb_cannot_apply_it(cluster):
    def upgrade(config):
        helm("upgrade", "--install", "llm", "--values", EXAMPLE, values={"config": config}, env=cluster)
        return run("kubectl", "get", "deployment/llm-gpulb", "--output=jsonpath={.spec.template}", env=cluster)

    before = upgrade({})
    assert upgrade({"upstreams": {"llm": {"command": "vllm serve other", "concurrency": 8}}}) == before
    assert "vllm serve other" in run("kubectl", "get", "configmap/llm-gpulb", "--output=yaml", env=cluster)
    assert upgrade({"threads": 2}) != before


def test_gpulb_answers_the_probes_and_the_scrape(tmp_path):
    # Helm reads a bare {port} as a map, and writes it back in another form.
    upstream = {"command": ["{self}", "echo-worker", "--port", {"port": None}]}
    config = {"upstreams": {"echo": upstream}, "shutdown": {"delay": 0}, "admin": {"token": "token"}}
    objects = render({"config": config, "podMonitor": {"enabled": True}})
    config = yaml.safe_load(objects["ConfigMap"]["data"]["config.yaml"])
    assert list(config["upstreams"]) == ["echo"]
    (container,) = pod(objects)["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert (config["listen"], config["admin"]["listen"]) == tuple(f"0.0.0.0:{ports[n]}" for n in ("traffic", "admin"))

    config["listen"] = config["admin"]["listen"] = "127.0.0.1:0"
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    arguments = [argument.replace("/etc/gpulb", str(tmp_path)) for argument in container["args"]]
    with background(tmp_path / "log", BINARY, *arguments, "--simulate", "2"):
        urls = dict(zip(("traffic", "admin"), addresses(tmp_path / "log"), strict=True))
        probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
        for probe in probes + objects["PodMonitor"]["spec"]["podMetricsEndpoints"]:
            url = urls[probe["port"]] + probe["path"]
            until(f"{url} passes", lambda url=url: get(url, {"host": "pod.example"})[0] == 200)


@pytest.mark.parametrize(
    ("shutdown", "stops", "drain"),
    [
        (None, [None], DEFAULT_DRAIN),
        ({}, [None], 10 + DEFAULT_DRAIN),
        ({"delay": 0, "grace": 90}, ["1s", None], 100),
        ({"delay": "250ms", "grace": "1m 30s"}, ["2M", 1.5], 1 + 90 + 120),
        ({"delay": "0s", "grace": "1.5h"}, [0], 5400),
    ],
)
def test_the_grace_period_follows_the_config(shutdown, stops, drain):
    upstreams = {f"u{n}": ECHO | ({} if stop is None else {"stop_timeout": stop}) for n, stop in enumerate(stops)}
    objects = render({"config": {"shutdown": shutdown, "upstreams": upstreams}})
    assert pod(objects)["terminationGracePeriodSeconds"] == drain + 5


def test_the_grace_period_allows_for_a_stop_command():
    upstreams = {"slow": ECHO | {"stop_timeout": "20s", "stop_command": "true"}}
    objects = render({"config": {"shutdown": {"delay": 0, "grace": 0}, "upstreams": upstreams}})
    assert pod(objects)["terminationGracePeriodSeconds"] == 2 * 20 + 5


def test_the_grace_period_can_be_given():
    config = {"shutdown": {"grace": "${GRACE}"}, "upstreams": {"echo": ECHO}}
    assert pod(render({"config": config, "terminationGracePeriodSeconds": 77}))["terminationGracePeriodSeconds"] == 77


def test_a_load_may_take_as_long_as_the_startup_probe_allows():
    upstreams = {"a": ECHO, "b": ECHO | {"start_timeout": "1m"}, "c": {"servers": [{"url": "http://127.0.0.1:1"}]}}
    for seconds, timeout in ((3600, "3600s"), (60, "600s")):
        objects = render({"config": {"upstreams": upstreams}, "startupSeconds": seconds})
        rendered = yaml.safe_load(objects["ConfigMap"]["data"]["config.yaml"])["upstreams"]
        assert [upstream.get("start_timeout") for upstream in rendered.values()] == [timeout, "1m", None]


def test_the_cache_is_mounted_where_its_variable_points():
    source, own = {"persistentVolumeClaim": {"claimName": "models"}}, {"name": "A", "value": "b"}
    spec = pod(render({"config": {"upstreams": {"echo": ECHO}}, "cache": source, "env": [own]}))
    (container,) = spec["containers"]
    assert container["env"] == [*({"name": f"XDG_{kind}_HOME", "value": "/cache"} for kind in ("STATE", "CACHE")), own]
    (name,) = (mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == "/cache")
    assert source | {"name": name} in spec["volumes"]


def test_the_autoscaler_owns_the_number_of_pods():
    objects = render({"config": {"upstreams": {"echo": ECHO}}, "autoscaling": {"enabled": True}})
    assert "replicas" not in objects["Deployment"]["spec"]
    target = objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target["name"] == objects["Deployment"]["metadata"]["name"]


@pytest.mark.parametrize(
    ("values", "config", "message"),
    [
        ({"image": ""}, {}, "image is required"),
        ({}, {"upstreams": {}}, "config.upstreams is required"),
        ({}, {"listen": 80}, "set service.port"),
        ({}, {"admin": {"listen": 81}}, "set service.port"),
        ({}, {"shutdown": {"grace": "${GRACE}"}}, "set terminationGracePeriodSeconds"),
        (
            {"autoscaling": {"enabled": True}},
            {"upstreams": {"m": ECHO | {"concurrency": "unlimited"}}},
            "autoscaling needs concurrency",
        ),
    ],
)
def test_values_that_cannot_work_are_refused(values, config, message):
    values = {"image": "server:1", "config": {"upstreams": {"echo": ECHO}} | config} | values
    assert message in helm("template", "llm", values=values, fails=True)
