"""A real Kubernetes API server with no nodes, and a stand-in for the kubelet that runs pods as processes."""

import base64
import http.client
import itertools
import json
import math
import os
import random
import secrets
import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from huggingface_hub.constants import HF_HOME

from helpers import ROOT, wait_for

PORTS = itertools.count(10_000 + os.getpid() % 40 * 500)  # a range for each test process


def program(name):
    path = shutil.which(name) or shutil.which(name, path=ROOT / ".tools/bin")
    assert path, f"{name} is missing: run tests/install_tools.sh"
    return path


def check_out(commit, folder):
    """Writes that commit's files to the folder."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"these tests need the commit {commit}: run `git fetch --unshallow`"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def free_port():
    """A port for a process that binds it later. The kernel hands other sockets only higher ones meanwhile."""
    while True:
        port = next(PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def certificate(folder, address):
    """Writes tls.crt, signed by itself, and tls.key."""
    command = f"req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:{address}"
    files = ["-out", folder / "tls.crt", "-keyout", folder / "tls.key"]
    subprocess.run([program("openssl"), *command.split(), *files], check=True, capture_output=True)
    return files[1::2]


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def call(host, port, path, context=None, method="GET", body=None, headers=None):
    """The status and the body. The status is 0 if nothing listens."""
    kind, options = (http.client.HTTPSConnection, {"context": context}) if context else (http.client.HTTPConnection, {})
    with closing(kind(host, port, timeout=60, **options)) as connection:
        try:
            connection.request(
                method, path, body and json.dumps(body), {"Content-Type": "application/json", **(headers or {})}
            )
        except ConnectionError:
            return 0, b""
        response = connection.getresponse()
        return response.status, response.read()


def selects(selector, labels):
    return selector.items() <= labels.items()


class Cluster(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.port, self.token = folder, free_port(), secrets.token_hex()

    def start(self, *apiserver_flags):
        folder = self.folder
        cert, key = certificate(folder, "127.0.0.1")
        self.context = ssl.create_default_context(cafile=cert)
        (folder / "tokens").write_text(f"{self.token},admin,1,system:masters\n")
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        flags = {
            "etcd": {
                "data-dir": folder / "etcd",
                "listen-client-urls": store,
                "advertise-client-urls": store,
                "listen-peer-urls": peer,
            },
            "kube-apiserver": {
                "etcd-servers": store,
                "bind-address": "127.0.0.1",
                "advertise-address": "127.0.0.1",
                "secure-port": self.port,
                "tls-cert-file": cert,
                "tls-private-key-file": key,
                "token-auth-file": folder / "tokens",
                "authorization-mode": "RBAC",
                "service-account-issuer": "test",
                "service-account-key-file": key,
                "service-account-signing-key-file": key,
                "service-cluster-ip-range": "10.0.0.0/24",
                "endpoint-reconciler-type": "none",
                "disable-admission-plugins": "ServiceAccount",  # no controller is there to make the accounts
            },
        }
        log = self.enter_context((folder / "log").open("w"))
        commands = {name: [program(name), *(f"--{k}={v}" for k, v in flags[name].items())] for name in flags}
        commands["kube-apiserver"] += apiserver_flags
        servers = [self.enter_context(running(command, stderr=log)) for command in commands.values()]

        def ready():
            assert all(server.poll() is None for server in servers), (folder / "log").read_text()[-3000:]
            return self.request("/readyz")[0] == 200

        wait_for(ready)
        server = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(cert)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "config").touch(0o600)
        (folder / "config").write_text(json.dumps(config))

    def request(self, path, body=None):
        headers = {"Authorization": f"Bearer {self.token}"}
        return call("127.0.0.1", self.port, path, self.context, "POST" if body else "GET", body, headers)

    def api(self, path, body=None):
        """Reads an object, or creates `body`."""
        status, answer = self.request(path, body)
        assert status in (200, 201), answer
        return json.loads(answer)

    def helm(self, *arguments):
        """Sees this cluster alone, whatever the user's own configuration is."""
        env = {"HOME": str(self.folder), "KUBECONFIG": str(self.folder / "config")}
        return subprocess.run([program("helm"), *arguments], env=env, capture_output=True, text=True)


def write_secret_volume(folder, files):
    """As the kubelet does, this writes a new folder and then swaps one link, through which every file leads."""
    version = folder / f"..{secrets.token_hex(4)}"
    version.mkdir()
    for name, content in files.items():
        (version / name).write_bytes(content)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").replace(folder / "..data")


class Pod:
    """What a kubelet would make of a pod's only container, with folders for mounts and `address` for its IP.

    `secret_of` reads a Secret by name, and `files` is the data of any ConfigMap.
    `routes` maps each Service's HOST:PORT to an address and port.
    """

    def __init__(self, spec, address, folder, secret_of, routes, files):
        (self.container,) = spec["containers"]
        self.address, self._secret_of, self._routes, self._files = address, secret_of, routes, files
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        self._mounts = {
            mount["mountPath"]: self._mount(volumes[mount["name"]], folder / mount["name"])
            for mount in self.container["volumeMounts"]
        }
        declared = {variable["name"]: self._value(variable) for variable in self.container["env"]}
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("VOXMESH_")}
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.env = {**inherited, "PATH": path, **declared}
        self.options = {"env": self.env, "cwd": self._path(self.container.get("workingDir", "/tmp"))}

    def _mount(self, volume, folder):
        if volume["name"] == "models":
            return Path(HF_HOME)
        folder.mkdir(parents=True)
        if source := volume.get("secret"):
            data = self._secret_of(source["secretName"])
            items = source.get("items") or [{"key": key, "path": key} for key in data]
            write_secret_volume(folder, {item["path"]: base64.b64decode(data[item["key"]]) for item in items})
        if "configMap" in volume:
            for name, text in self._files.items():
                (folder / name).write_text(text)
        return folder

    def _path(self, path):
        top = Path(*Path(path).parts[:2])
        assert str(top) in self._mounts, f"{path} is on no volume"
        return str(self._mounts[str(top)] / Path(path).relative_to(top))

    def _value(self, variable):
        match variable.get("valueFrom"):
            case {"secretKeyRef": {"name": name, "key": key}}:
                return base64.b64decode(self._secret_of(name)[key]).decode()
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                return self.address
            case {"resourceFieldRef": {"resource": resource}}:
                bound, name = resource.split(".")
                return str(math.ceil(float(self.container["resources"][bound][name].replace("m", "e-3"))))
        value = variable["value"]
        for service, target in self._routes.items():
            value = value.replace(service, target)
        return self._path(value) if value.startswith("/") else value.replace("0.0.0.0", self.address)

    def passes(self, probe):
        match self.container[probe]:
            case {"exec": {"command": command}}:
                return subprocess.run(command, capture_output=True, **self.options).returncode == 0
            case {"httpGet": {"scheme": scheme, "port": port, "path": path}}:
                context = ssl._create_unverified_context() if scheme == "HTTPS" else None  # as the kubelet does
                return call(self.address, port, path, context)[0] == 200
        target = self.container[probe]["grpc"]
        with grpc.insecure_channel(f"{self.address}:{target['port']}", [("grpc.enable_http_proxy", 0)]) as channel:
            try:
                health = HealthStub(channel).Check(HealthCheckRequest(service=target["service"]), timeout=5)
            except grpc.RpcError:
                return False
        return health.status == HealthCheckResponse.SERVING


def loopback_addresses(names):
    """One each, in a random subnet so that two test runs can share the chart's fixed ports."""
    subnet = random.SystemRandom().randrange(1, 255)
    return {name: f"127.0.{subnet}.{index}" for index, name in enumerate(names, 1)}
