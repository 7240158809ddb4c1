"""The chart's release in a namespace of its own, and a pod that calls it."""

import json
import secrets
import subprocess
from contextlib import ExitStack

from shell import HERE, log, run, wait_for

from cluster import running

TIMEOUT_SECONDS = 3600


class Release(ExitStack):
    def __init__(self, registry, values_files):
        super().__init__()
        self.namespace = f"voxmesh-test-{secrets.token_hex(3)}"
        self._repository, self._values_files = f"{registry}/voxmesh", values_files

    def __enter__(self):
        self.kubectl("create", "namespace", self.namespace)
        self.callback(self.kubectl, "delete", "namespace", self.namespace, "--wait=false")
        self.kubectl("label", "namespace", self.namespace, "pod-security.kubernetes.io/enforce=restricted")
        return self

    def __exit__(self, kind, *rest):
        try:
            if kind:
                self._print_state()
        finally:
            super().__exit__(kind, *rest)

    def _print_state(self):
        print(self.kubectl("get", "pods,events"))
        for pod in self.pods():
            subprocess.run(["kubectl", f"--namespace={self.namespace}", "logs", "--prefix", "--tail=30", pod])

    def kubectl(self, *arguments):
        return run("kubectl", f"--namespace={self.namespace}", *arguments)

    def helm(self, *arguments):
        log(f"helm {arguments[0]}")
        return run("helm", f"--namespace={self.namespace}", f"--timeout={TIMEOUT_SECONDS}s", *arguments)

    def deploy(self, verb, image, *flags):
        values = [f"--values={file}" for file in self._values_files]
        settings = f"--set=image.repository={self._repository},image.tag={image.tag}"
        self.helm(verb, "voxmesh", image.chart, *values, settings, *flags)

    def pods(self, component=""):
        """Returns the mesh's pods by name, with those that are terminating."""
        selector = f"app.kubernetes.io/component={component}" if component else "pod-template-hash"
        items = json.loads(self.kubectl("get", "pods", "--selector", selector, "--output=json"))["items"]
        return {pod["metadata"]["name"]: pod for pod in items}

    def wait_for_rollout(self, component):
        self.kubectl("rollout", "status", f"deployment/voxmesh-{component}", f"--timeout={TIMEOUT_SECONDS}s")

    def wait_until_gone(self, names):
        wait_for(f"{', '.join(names)} to end", lambda: not self.pods().keys() & names, TIMEOUT_SECONDS)

    def start_client(self, image):
        """Returns a function that calls a method of client.py's `Client`."""
        security = {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        name = f"{self._repository}:{image.tag}"
        container = {"name": "client", "image": name, "command": ["sleep", "inf"], "securityContext": security}
        spec = {"containers": [container], "automountServiceAccountToken": False, "terminationGracePeriodSeconds": 1}
        self.kubectl("run", "client", f"--image={name}", f"--overrides={json.dumps({'spec': spec})}")
        self.kubectl("wait", "--for=condition=Ready", "pod/client", f"--timeout={TIMEOUT_SECONDS}s")
        source = (HERE / "client.py").read_text()
        command = [
            "kubectl",
            f"--namespace={self.namespace}",
            "exec",
            "--stdin",
            "client",
            "--",
            "python",
            "-c",
            source,
        ]
        process = self.enter_context(running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))

        def call(method, *arguments):
            print(json.dumps([method, arguments]), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer["result"]

        return call
