"""The Helm chart: installed in a real API server, and its pods run as processes."""

import base64
import json
import os
import re
import signal
import ssl
import subprocess
import sys
import wave
from contextlib import ExitStack
from itertools import pairwise, product
from pathlib import Path
from unittest.mock import ANY, patch

import grpc
import numpy as np
import psutil
import pytest
from ruamel.yaml import YAML

from cluster import (
    Cluster,
    Pod,
    call,
    certificate,
    check_out,
    loopback_addresses,
    program,
    running,
    selects,
    write_secret_volume,
)
from helpers import ROOT, wait_for
from voxmesh.core.device_defaults import LARGE_CARD
from voxmesh.core.settings import STAGES, Settings, load_settings
from voxmesh.transport import LINK_VERSION
from voxmesh.v1.stages_pb2 import DescribeRequest
from voxmesh.v1.stages_pb2_grpc import ThinkerStub

CHART = ROOT / "deploy/helm/voxmesh"
PRESETS = {
    "plain": [],
    "cpu": ["cpu"],
    "omni": ["qwen3-omni"],
    "parallel": ["qwen3-omni", "tensor-parallel"],
    "one-gpu": ["one-gpu"],
    "int4": ["one-gpu", "int4"],
    "fp8": ["one-gpu", "fp8"],
}
GROUPS = {
    "deployments": "apis/apps/v1",
    "horizontalpodautoscalers": "apis/autoscaling/v2",
    "poddisruptionbudgets": "apis/policy/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "ingresses": "apis/networking.k8s.io/v1",
    "servicemonitors": "apis/monitoring.coreos.com/v1",
}
SERVICE_MONITORS = """
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {plural: servicemonitors, kind: ServiceMonitor}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""
EVERYTHING = """
drainSeconds: 100
defaults:
  nodeSelector: {pool: speech}
  options:
    speculate: off
    random_weights: true
    kv_cache_tokens: 2000000
    voice: [a, b]
    batch_rows: {talker: 8, vocoder: 2}
  disruptionBudget: {minAvailable: 50%}
gateway:
  image: {tag: small}
  preStopSeconds: 20
  probeTimeoutSeconds: 30
  disruptionBudget: {enabled: false}
stages:
  encoder:
    replicas: 3
    resources: {limits: {cpu: 3}}
  thinker:
    autoscaling: {enabled: true, cpuPercent: 0, slackUsedPercent: 70, activeRequests: 8, queuedRequests: 0.5}
  talker:
    options: {threads: 5}
    tolerations: [{key: gpu, operator: Exists}]
  vocoder: {runsWith: talker}
modelCache: {existingClaim: weights}
networkPolicy:
  clientsFrom: [{podSelector: {matchLabels: {role: client}}}]
  metricsFrom: [{podSelector: {matchLabels: {role: prometheus}}}]
ingress: {enabled: true, host: voice.example.com, tlsSecret: public}
serviceMonitor: {enabled: true, labels: {release: prometheus}}
"""
HOOKS = """
class Hooks:
    def before_thinker(self, messages):
        open("hooked", "w").close()
        return messages
"""
yaml = YAML(typ="safe", pure=True)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start()
        cluster.api("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", yaml.load(SERVICE_MONITORS))
        yield cluster


class Release:
    """`voxmesh`, in a namespace of its own that enforces the restricted Pod Security Standard."""

    def __init__(self, cluster, namespace):
        self.cluster, self.namespace = cluster, namespace
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        cluster.api("/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})

    def helm(self, *arguments):
        result = self.cluster.helm(*arguments, "--namespace", self.namespace)
        assert result.returncode == 0 and "warning" not in result.stderr.lower(), result.stdout + result.stderr
        return result.stdout

    def deploy(self, verb, *arguments):
        """Installs or upgrades, and has the server admit each pod, as a controller would."""
        self.helm(verb, "voxmesh", CHART, *arguments)
        self.test_pod = yaml.load(self.helm("get", "hooks", "voxmesh"))
        self.pods = {name: deployment["spec"]["template"] for name, deployment in self.all("deployments").items()}
        for pod in [*self.pods.values(), self.test_pod]:
            self.api("pods?dryRun=All&fieldValidation=Strict", {**pod, "metadata": {**pod["metadata"], "name": "pod"}})
            assert container(pod)["securityContext"]["readOnlyRootFilesystem"]
            assert pod["spec"]["enableServiceLinks"] is False

    def api(self, path, body=None):
        return self.cluster.api(f"/{GROUPS.get(path, 'api/v1')}/namespaces/{self.namespace}/{path}", body)

    def all(self, kind):
        return {item["metadata"]["name"].removeprefix("voxmesh-"): item for item in self.api(kind)["items"]}

    def secret(self, name):
        return self.api(f"secrets/{name}")["data"]

    def selected(self, selector):
        (name,) = (name for name, pod in self.pods.items() if selects(selector, pod["metadata"]["labels"]))
        return name

    def endpoints(self):
        """For each Service's HOST:PORT: the port's name, and the pod and port that it leads to."""
        found = {}
        for service in self.all("services").values():
            spec, host = service["spec"], f"{service['metadata']['name']}.{self.namespace}.svc"
            pod = self.selected(spec["selector"])
            numbers = {port["name"]: port["containerPort"] for port in container(self.pods[pod])["ports"]}
            for port in spec["ports"]:
                target = numbers[port["targetPort"]]
                assert spec["clusterIP"] != "None" or port["port"] == target  # no proxy would translate it
                found[f"{host}:{port['port']}"] = port["targetPort"], pod, target
        return found

    def settings(self, name):
        """As the pod's process would read them, without those that only a kubelet can fill in."""
        env = {entry["name"]: entry["value"] for entry in container(self.pods[name])["env"] if "value" in entry}
        with patch.dict(os.environ, env, clear=True):
            return load_settings()


def container(pod):
    return pod["spec"]["containers"][0]


def source(pod, name):
    return next((variable.get("valueFrom") for variable in container(pod)["env"] if variable["name"] == name), None)


def volumes(pod):
    named = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    return {mount["mountPath"]: named[mount["name"]] for mount in container(pod)["volumeMounts"]}


@pytest.mark.parametrize(
    ("preset", "gpus"),
    [
        ("plain", dict.fromkeys(STAGES, 0)),
        ("cpu", dict.fromkeys(STAGES, 0)),
        ("omni", dict.fromkeys(STAGES, 1)),
        ("parallel", dict.fromkeys(STAGES, 1) | {"thinker": 2}),
        ("one-gpu", {"thinker": 1}),
        ("int4", {"thinker": 1}),
        ("fp8", {"thinker": 1}),
    ],
)
def test_each_values_file_lints_and_installs(cluster, preset, gpus):
    files = [f"--values={CHART}/values-{name}.yaml" for name in PRESETS[preset]]
    release = Release(cluster, preset)
    release.helm("lint", "--strict", CHART, *files)
    release.deploy("install", *files)

    assert set(release.pods) == {"gateway", *gpus}
    claims = {claim["metadata"]["name"] for claim in release.all("persistentvolumeclaims").values()}
    for name, deployment in release.all("deployments").items():
        pod, settings, cards = release.pods[name], release.settings(name), gpus.get(name, 0)
        assert int(container(pod)["resources"].get("limits", {}).get("nvidia.com/gpu", 0)) == cards
        assert deployment["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == (0 if cards else 1)
        assert settings.tensor_parallel == max(cards, 1)
        assert not settings.model_fields_set & {*LARGE_CARD, "kv_cache_tokens"}  # these follow the pod's device
        assert ("/dev/shm" in volumes(pod)) == (cards > 1)
        assert not cards or volumes(pod)["/models"]["persistentVolumeClaim"]["claimName"] in claims

    endpoints, addresses = release.endpoints(), release.settings("gateway").stages
    for stage in STAGES:
        _, pod, port = endpoints[addresses[stage][0]]
        names = container(release.pods[pod])["command"][-1].split(",")
        assert port == release.settings(pod).grpc_port + names.index(stage)


@pytest.fixture(scope="module")
def upgraded(cluster):
    """The default values, upgraded to most of the options."""
    release, values = Release(cluster, "upgraded"), cluster.folder / "everything.yaml"
    values.write_text(EVERYTHING)
    release.deploy("install")
    release.first_secrets = release.secret("voxmesh-secrets")
    release.deploy("upgrade", "--values", values)
    return release


def test_an_upgrade_keeps_the_secrets_and_each_install_has_its_own(cluster, upgraded):
    secrets = upgraded.secret("voxmesh-secrets")
    assert secrets == upgraded.first_secrets and secrets["mesh-secret"] != secrets["api-key"]
    assert 'get secret voxmesh-secrets -o go-template=\'{{index .data "api-key"' in upgraded.helm(
        "get", "notes", "voxmesh"
    )
    other = cluster.helm("template", "voxmesh", CHART, "--show-only=templates/secret.yaml").stdout
    assert yaml.load(other)["data"]["mesh-secret"] != secrets["mesh-secret"]
    assert [name for name, pod in upgraded.pods.items() if source(pod, "VOXMESH_API_KEY")] == ["gateway"]


def test_values_reach_their_pods(upgraded):
    pods, settings = upgraded.pods, upgraded.settings("talker")
    assert set(pods) == {"gateway", "encoder", "thinker", "talker"}
    assert (settings.speculate, settings.random_weights, settings.kv_cache_tokens) == ("off", True, 2000000)
    assert (settings.voice, settings.batch_rows) == (["a", "b"], {"talker": 8, "vocoder": 2})
    assert settings.threads == 5 and not source(pods["talker"], "VOXMESH_THREADS")
    assert source(pods["encoder"], "VOXMESH_THREADS")["resourceFieldRef"]["resource"] == "limits.cpu"
    assert upgraded.all("deployments")["encoder"]["spec"]["replicas"] == 3
    assert volumes(pods["thinker"])["/models"]["persistentVolumeClaim"]["claimName"] == "weights"
    for name, pod in pods.items():
        assert pod["spec"]["nodeSelector"] == {"pool": "speech"}
        assert pod["spec"]["shareProcessNamespace"], "process 1 ignores SIGTERM until it has set a handler"
        assert ("tolerations" in pod["spec"]) == (name == "talker")
        assert (container(pod)["image"] == "voxmesh:small") == (name == "gateway")
        pause = int(container(pod)["lifecycle"]["preStop"]["exec"]["command"][1])
        assert pause == (20 if name == "gateway" else 5)
        timeouts = {container(pod)[f"{kind}Probe"]["timeoutSeconds"] for kind in ("startup", "readiness", "liveness")}
        assert timeouts == {30 if name == "gateway" else 5}
        assert upgraded.all("deployments")[name]["spec"]["minReadySeconds"] == 10
        [models] = [variable["value"] for variable in container(pod)["env"] if variable["name"] == "HF_HOME"]
        writable = [mount["mountPath"] for mount in container(pod)["volumeMounts"] if not mount.get("readOnly")]
        assert models.startswith(tuple(writable))
        settings = upgraded.settings(name)
        assert settings.drain_seconds == (1800 if name == "gateway" else 100)
        longest = settings.drain_seconds + (settings.last_turn_seconds if name == "gateway" else 0)
        assert pod["spec"]["terminationGracePeriodSeconds"] > pause + longest + 5


def test_autoscalers_budgets_ingress_and_monitor_find_their_targets(upgraded):
    (scaler,) = (item["spec"] for item in upgraded.all("horizontalpodautoscalers").values())
    assert "replicas" not in next(
        document["spec"]
        for document in yaml.load_all(upgraded.helm("get", "manifest", "voxmesh"))
        if (document["kind"], document["metadata"]["name"]) == ("Deployment", scaler["scaleTargetRef"]["name"])
    )
    slack, *by_pod = scaler["metrics"]
    selector = {"matchLabels": {"app_kubernetes_io_instance": "voxmesh"}}
    assert slack["external"]["metric"] == {"name": "voxmesh_slack_used_ratio", "selector": selector}
    assert slack["external"]["target"] == {"type": "Value", "value": "700m"}
    targets = {metric["pods"]["metric"]["name"]: metric["pods"]["target"]["averageValue"] for metric in by_pod}
    assert targets == {"voxmesh_active_requests": "8", "voxmesh_queued_requests": "500m"}

    budgets = [budget["spec"] for budget in upgraded.all("poddisruptionbudgets").values()]
    floors = {upgraded.selected(budget["selector"]["matchLabels"]): budget["minAvailable"] for budget in budgets}
    assert floors == dict.fromkeys(["encoder", "thinker", "talker"], "50%")

    def ports(service):
        return {port["name"]: port["targetPort"] for port in service["spec"]["ports"]}

    backend = upgraded.all("ingresses")["gateway"]["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]
    public = ports(upgraded.api(f"services/{backend['name']}"))
    assert public[backend["port"]["name"]] == "gateway-http" and "gateway-metrics" not in public.values()

    (monitor,) = upgraded.all("servicemonitors").values()
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    scraped = {
        ports(service).get(monitor["spec"]["endpoints"][0]["port"])
        for service in upgraded.all("services").values()
        if selects(monitor["spec"]["selector"]["matchLabels"], service["metadata"]["labels"])
    }
    assert scraped - {None} == {f"{name}-metrics" for name in ("gateway", *STAGES)}


def test_the_network_policies_allow_the_mesh_and_nothing_else(upgraded):
    callers = {name: pod["metadata"]["labels"] for name, pod in {**upgraded.pods, "test": upgraded.test_pod}.items()}
    callers |= {role: {"role": role} for role in ("client", "prometheus", "stranger")}
    rules = {
        upgraded.selected(policy["spec"]["podSelector"]["matchLabels"]): policy["spec"]["ingress"]
        for policy in upgraded.all("networkpolicies").values()
    }
    allowed = {
        (caller, port_name)
        for (port_name, pod, port), caller in product(upgraded.endpoints().values(), callers)
        for rule in rules[pod]
        if port in [allowed["port"] for allowed in rule["ports"]]
        and any(selects(peer["podSelector"]["matchLabels"], callers[caller]) for peer in rule["from"])
    }
    assert allowed == {
        *product(["client", "test"], ["gateway-http", "gateway-grpc"]),
        *(("gateway", f"{stage}-{kind}") for stage in STAGES for kind in ("grpc", "stream")),
        *((before, f"{stage}-stream") for before, stage in pairwise(STAGES)),
        *(("prometheus", f"{name}-metrics") for name in ("gateway", *STAGES)),
    }


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("stages.talker.replica=2", "replica"),
        ("stages.talker.gpus=-1", "gpus"),
        ("defaults.options.api_key=plain", "api_key"),
        ("gateway.options.allow_anonymous=true", "allow_anonymous"),
        ("defaults.options.thinker_key=plain", "thinker_key"),
        ("only={singing}", "only"),
        ("gateway.runsWith=talker", "runsWith"),
        ("stages.vocoder.runsWith=talker,stages.talker.runsWith=thinker", "the talker has no pods of its own"),
        ("stages.vocoder.runsWith=talker,stages.vocoder.gpus=1", "set gpus under stages.talker"),
        ("stages.thinker.gpus=1,stages.thinker.options.tensor_parallel=2", "stages.thinker.gpus is 1"),
        ("gateway.autoscaling.enabled=true,gateway.autoscaling.cpuPercent=0", "autoscaling needs"),
        ("ingress.enabled=true", "ingress.host"),
    ],
)
def test_bad_values_are_refused(cluster, values, message):
    result = cluster.helm("template", CHART, "--set", values)
    assert result.returncode and message in result.stderr


def test_the_pods_speak_when_run_as_processes(cluster, tmp_path):
    """With the mesh secret, API keys, TLS and hooks, and with two stages in one pod."""
    release = Release(cluster, "processes")
    addresses = loopback_addresses(["gateway", "encoder", "thinker", "talker", "test"])
    files = {file.name: file.read_bytes() for file in certificate(tmp_path, addresses["gateway"])}
    files |= {"key": b"sesame", "api-keys.yaml": b"kiosk: the-kiosks-first-key"}
    data = {name: base64.b64encode(content).decode() for name, content in files.items()}
    release.api("secrets", {"metadata": {"name": "mine"}, "data": data})
    values = "tls.existingSecret=mine,apiKey.existingSecret=mine,apiKey.key=key,service.grpcPort=443"
    values += ",stages.vocoder.runsWith=talker,gateway.options.hooks=mine:Hooks,apiKeys.existingSecret=mine"
    (tmp_path / "mine.py").write_text(HOOKS)
    release.deploy("install", "--set", values, f"--set-file=files.mine\\.py={tmp_path / 'mine.py'}")
    files = release.api("configmaps/voxmesh-files")["data"]
    endpoints = release.endpoints()
    routes = {service: f"{addresses[pod]}:{port}" for service, (_, pod, port) in endpoints.items()}
    ports = {name: (addresses[pod], port) for name, pod, port in endpoints.values()}
    pods = {
        name: Pod(pod["spec"], addresses[name], tmp_path / name, release.secret, routes, files)
        for name, pod in {**release.pods, "test": release.test_pod}.items()
    }
    test_pod, gateway, shared = pods.pop("test"), pods["gateway"], pods["talker"]
    trust = ssl.create_default_context(cafile=tmp_path / "tls.crt")

    with ExitStack() as stack:
        processes = {}

        def start(*names):
            for name in names:
                processes[name] = stack.enter_context(running(pods[name].container["command"], **pods[name].options))

        def wait_until(pod, probe):
            def passes():
                assert {
                    name: process.returncode for name, process in processes.items() if process.poll() is not None
                } == {}
                return pod.passes(probe)

            wait_for(passes, 240)

        start("gateway", "encoder", "thinker")
        wait_until(gateway, "livenessProbe")
        assert not gateway.passes("startupProbe")  # two stages are missing,
        assert gateway.passes("readinessProbe")  # which does not take a started gateway out of its Service
        start("talker")
        wait_until(gateway, "startupProbe")
        for pod, probe in product(pods.values(), ["startupProbe", "readinessProbe", "livenessProbe"]):
            wait_until(pod, probe)

        assert "GLIBC_TUNABLES" in psutil.Process(processes["thinker"].pid).environ()
        test = subprocess.run(test_pod.container["command"], stderr=subprocess.PIPE, text=True, **test_pod.options)
        assert Path(gateway.options["cwd"], "hooked").exists()
        assert test.returncode == 0, test.stderr
        assert "heard: please tell me the capital of france" in test.stderr.lower(), test.stderr
        with wave.open(f"{test_pod.options['cwd']}/reply.wav") as reply:
            samples = np.frombuffer(reply.readframes(-1), "<i2")
        assert len(samples) > 12000 and samples.max() > 3000

        def status_with(key):
            return call(*ports["gateway-http"], "/v1/status", trust, headers={"Authorization": f"Bearer {key}"})[0]

        assert call(*ports["gateway-http"], "/v1/status", trust)[0] == 401
        assert status_with("the-kiosks-first-key") == 200
        write_secret_volume(tmp_path / "gateway/api-keys", {"keys.yaml": b"kiosk: the-kiosks-other-key"})
        wait_for(lambda: status_with("the-kiosks-other-key") == 200)
        assert status_with("the-kiosks-first-key") == 401
        with (
            grpc.insecure_channel("{}:{}".format(*ports["thinker-grpc"])) as channel,
            pytest.raises(grpc.RpcError) as refusal,
        ):
            ThinkerStub(channel).Describe(DescribeRequest())
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        for name in ("gateway", *STAGES):
            assert (
                f'voxmesh_active_requests{{stage="{name}"}}' in call(*ports[f"{name}-metrics"], "/metrics")[1].decode()
            )

        vocoder = next(
            child
            for child in psutil.Process(processes["talker"].pid).children(recursive=True)
            if ports["vocoder-grpc"][1] in [connection.laddr.port for connection in child.net_connections()]
        )
        vocoder.suspend()
        stuck = not shared.passes("livenessProbe")
        vocoder.resume()
        assert stuck  # though it is not the first stage of its pod

        for process in processes.values():
            process.send_signal(signal.SIGTERM)
        for name, process in processes.items():
            assert process.wait(release.pods[name]["spec"]["terminationGracePeriodSeconds"]) == 0


@pytest.mark.parametrize(
    ("only", "stages"), [("speech", {"talker", "vocoder"}), ("text,transcription", {"encoder", "thinker"})]
)
def test_only_deploys_just_those_stages_and_the_thinker_alone_gets_its_key(cluster, only, stages):
    release = Release(cluster, only.replace(",", "-"))
    release.deploy("install", "--set", f"only={{{only}}},thinkerKey.existingSecret=mine")
    variables = {
        name: {variable["name"]: variable for variable in container(pod)["env"]} for name, pod in release.pods.items()
    }
    assert set(variables) == {"gateway", *stages}
    assert {pair.partition("=")[0] for pair in variables["gateway"]["VOXMESH_STAGES"]["value"].split(",")} == stages
    assert {name for name, env in variables.items() if "VOXMESH_THINKER_KEY" in env} == stages & {"thinker"}


def test_every_option_can_be_set_in_the_pods_options_or_by_a_value_of_its_own(cluster):
    release = Release(cluster, "options")
    values = "wyoming.enabled=true,apiKeys.existingSecret=mine,tls.existingSecret=mine,thinkerKey.existingSecret=mine"
    release.deploy("install", "--set", values)
    variables = {variable["name"] for pod in release.pods.values() for variable in container(pod)["env"]}
    others = {name for name in Settings.model_fields if f"VOXMESH_{name.upper()}" not in variables}
    others -= {"only", "replicas"}  # they decide which pods there are
    release.deploy("upgrade", "--set", ",".join(f"defaults.options.{name}=1" for name in others))
    variables = {variable["name"]: variable.get("value") for variable in container(release.pods["thinker"])["env"]}
    assert {variables[f"VOXMESH_{name.upper()}"] for name in others} == {"1"}


def test_an_upgrade_to_another_link_version_keeps_old_stages_until_old_gateways_have_drained(cluster, tmp_path):
    release = Release(cluster, "link-version")
    release.helm("install", "voxmesh", check_out("93bff1b", tmp_path) / CHART.relative_to(ROOT))

    def upgrade(*flags):
        """Returns each Deployment's minReadySeconds and maxSurge."""
        release.deploy("upgrade", "--set=stages.thinker.startupSeconds=2000,stages.encoder.gpus=1", *flags)
        return {
            name: (item["spec"]["minReadySeconds"], item["spec"]["strategy"]["rollingUpdate"]["maxSurge"])
            for name, item in release.all("deployments").items()
        }

    seconds = 2000 + 10 + 5 + 1820  # the slowest start, then the gateway's minReadySeconds, preStopSeconds and drain
    overlap = dict.fromkeys(STAGES, (seconds, "100%")) | {"gateway": (10, "100%"), "encoder": (seconds, 0)}
    old_secrets = release.secret("voxmesh-secrets")
    assert upgrade() == overlap
    assert release.secret("voxmesh-secrets") == old_secrets | {"api-key": ANY}
    pods = release.pods
    assert upgrade() == dict.fromkeys(overlap, (10, 1)) | {"encoder": (10, 0)}
    assert release.pods == pods, "the second upgrade replaces no pod"
    assert upgrade("--set=overlapVersions=true") == overlap
    assert release.all("deployments")["gateway"]["metadata"]["annotations"]["voxmesh/link-version"] == str(LINK_VERSION)


def render(*arguments):
    """The chart's objects by kind and name, made without a cluster."""
    rendered = yaml.load_all(subprocess.check_output([program("helm"), "template", "voxmesh", CHART, *arguments]))
    return {(document["kind"], document["metadata"]["name"]): document for document in rendered}


@pytest.mark.parametrize(
    ("values", "has_key", "allows_anonymous"),
    [
        ("apiKey.enabled=false", True, False),
        ("apiKeys=null,allowAnonymous=null", True, False),  # as after an upgrade with --reuse-values
        ("wyoming.enabled=true", True, True),
        ("allowAnonymous=true", False, True),
        ("allowAnonymous=true,apiKeys.existingSecret=mine", True, True),
    ],
)
def test_only_allow_anonymous_turns_the_api_key_off(values, has_key, allows_anonymous):
    objects = render("--set", values)
    gateway = objects["Deployment", "voxmesh-gateway"]["spec"]["template"]
    assert ("api-key" in objects["Secret", "voxmesh-secrets"]["data"]) == has_key
    assert bool(source(gateway, "VOXMESH_API_KEY")) == has_key
    assert source(objects["Pod", "voxmesh-test"], "VOXMESH_API_KEY") == source(gateway, "VOXMESH_API_KEY")
    assert ({"name": "VOXMESH_ALLOW_ANONYMOUS", "value": "on"} in container(gateway)["env"]) == allows_anonymous
    assert not any("subPath" in mount for mount in container(gateway)["volumeMounts"])


@pytest.mark.parametrize("commit", ["074adab", "93bff1b"])
def test_an_earlier_releases_whole_values_file_renders_and_gets_an_api_key(commit, tmp_path):
    objects = render("--values", check_out(commit, tmp_path) / CHART.relative_to(ROOT) / "values.yaml")
    assert objects.keys() == render().keys()
    assert source(objects["Deployment", "voxmesh-gateway"]["spec"]["template"], "VOXMESH_API_KEY")


@pytest.mark.parametrize(
    ("preset", "others", "model", "voice", "voices_dir"),
    [
        ("qwen3-tts", set(), "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice", "en_US-ljspeech-medium", ""),
        ("qwen3-tts-voice", {"encoder", "thinker"}, "cascade", "Qwen/Qwen3-TTS-12Hz-0.6B-Base", "/voices"),
    ],
)
def test_qwen3_tts_speaks_from_one_pod_with_one_gpu(cluster, preset, others, model, voice, voices_dir):
    release, values = Release(cluster, preset), f"--values={CHART}/values-{preset}.yaml"
    release.helm("lint", "--strict", CHART, values)
    release.deploy("install", values)
    assert set(release.pods) == {"gateway", "talker", *others}
    for name, pod in release.pods.items():
        has_gpu = "nvidia.com/gpu" in container(pod)["resources"].get("limits", {})
        assert has_gpu == container(pod)["image"].endswith("-cuda") == (name == "talker")
    assert container(release.pods["talker"])["command"][-1] == "talker,vocoder"
    talker, gateway = release.settings("talker"), release.settings("gateway")
    assert (talker.model, talker.voice, talker.device) == (model, [voice], "cuda")
    assert (set(gateway.stages), gateway.voices_dir) == ({"talker", "vocoder", *others}, voices_dir)


def test_the_gateways_alone_mount_the_stored_voices_and_an_uninstall_keeps_them(cluster):
    def claims_of_voices():
        mounts = {name: volumes(pod).get("/voices") for name, pod in release.pods.items()}
        return {name: volume["persistentVolumeClaim"]["claimName"] for name, volume in mounts.items() if volume}

    release = Release(cluster, "voices")
    release.deploy("install", "--set=voices.create=true,modelCache.create=true")
    assert claims_of_voices() == {"gateway": "voxmesh-voices"}
    release.deploy("upgrade", "--set=voices.existingClaim=mine,modelCache.create=true")
    assert claims_of_voices() == {"gateway": "mine"} and release.settings("gateway").voices_dir == "/voices"
    release.helm("uninstall", "voxmesh")
    claims = release.all("persistentvolumeclaims")
    assert [name for name, claim in claims.items() if "deletionTimestamp" not in claim["metadata"]] == ["voices"]


def test_the_image_installs_every_extra_that_a_server_can_use():
    [extras] = re.findall(r"python requirements.py (.*) >", (ROOT / "deploy/Dockerfile").read_text())
    command = [sys.executable, "deploy/requirements.py", *extras.split()]
    names = set(re.findall(r"^[\w.-]+", subprocess.check_output(command, cwd=ROOT, text=True), re.MULTILINE))
    assert {"torch", "aiortc", "wyoming", "opentelemetry-sdk"} <= names and "pytest" not in names


def test_wyoming_has_a_service_and_a_rule_of_its_own():
    peers = [{"ipBlock": {"cidr": "192.0.2.7/32"}}]
    objects = render("--set=wyoming.enabled=true", f"--set-json=wyoming.from={json.dumps(peers)}")
    specs = {name: document.get("spec") for name, document in objects.items()}
    [gateway] = specs["Deployment", "voxmesh-gateway"]["template"]["spec"]["containers"]
    [port] = specs["Service", "voxmesh-wyoming"]["ports"]
    assert {"name": port["targetPort"], "containerPort": 10300} in gateway["ports"]
    assert {"name": "VOXMESH_WYOMING_PORT", "value": "10300"} in gateway["env"]
    assert {"ports": [{"port": 10300}], "from": peers} in specs["NetworkPolicy", "voxmesh-gateway"]["ingress"]
    assert [entry["name"] for entry in specs["Service", "voxmesh-gateway"]["ports"]] == ["http", "grpc"]
