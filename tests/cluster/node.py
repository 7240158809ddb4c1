"""A Kubernetes cluster of one node. The node is a QEMU guest that reaches three loopback ports here, and nothing else.

Those are the API server, a registry and a stand-in for the model hub. They run outside the guest, with the rest of the
control plane, because emulation is slow.
"""

import json
import os
import shutil
import subprocess

import hub
import images
from shell import CACHE, HERE, ROOT, debian, log, run, wait_for

from cluster import Cluster, call, free_port, program, running

GUEST_PACKAGES = [
    *("linux-image-cloud-amd64", "kmod", "iproute2", "iptables", "conntrack"),
    *("containerd", "runc", "containernetworking-plugins"),
    *("busybox-static", "docker-registry"),  # these two are run outside the guest
]
NODE_NAME = "localhost"  # so that the API server finds the kubelet at its forwarded port
NODE_ADDRESS = "10.0.2.15"
OUTSIDE_ADDRESS = "10.0.2.100"  # where the guest finds the three ports; guest-values.yaml has it too
API_PORT, REGISTRY_PORT, HUB_PORT = 6443, 5000, 8080
MEMORY_GIB = 8
# QEMU emulates `rep movsb` and five-level paging slowly, so the guest's CPU does not offer them.
CPU = "max,erms=off,la57=off,pku=off"


def conda_program(name):
    """kubectl and coredns are needed here alone, so tests/install_tools.sh does not fetch them."""
    prefix = CACHE / "tools"
    if not shutil.which(name) and not (prefix / "bin" / name).exists():
        packages = "coredns", "kubernetes-client"
        run("micromamba", "create", "--yes", "--prefix", prefix, "--override-channels", "-c", "conda-forge", *packages)
    return shutil.which(name) or prefix / "bin" / name


def _disk_for_images():
    """It is kept between runs, since the guest takes minutes to unpack an image."""
    disk = CACHE / "node-images"
    if not disk.exists():
        run("mke2fs", "-q", "-t", "ext4", disk, "30G")
    return disk


class Node(Cluster):
    def __init__(self):
        folder = CACHE / "node"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o700, parents=True)
        super().__init__(folder)
        self.kubeconfig = folder / "config"
        self._registry_port, self._kubelet_port = free_port(), free_port()
        self.registry = f"127.0.0.1:{self._registry_port}"
        self._root = debian("guest", GUEST_PACKAGES)
        self._processes = {}

    def start(self):
        self._start_control_plane()
        self._start_registry()
        images.build_pause(self._root / "bin/busybox")
        images.push("pause:1", self.registry)
        hub_port = self.enter_context(hub.serving())
        self._boot({API_PORT: self.port, REGISTRY_PORT: self._registry_port, HUB_PORT: hub_port})
        wait_for("the node", self._is_ready, 900)
        log("The node is ready")

    def add_volume(self, name):
        """Offers a folder of the guest to one claim. Unlike a hostPath, a local volume gets the pod's fsGroup."""
        on_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE_NAME]}
        spec = {
            "capacity": {"storage": "10Gi"},
            "accessModes": ["ReadWriteMany"],
            "storageClassName": name,
            "local": {"path": f"/volumes/{name}"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
        }
        self.api("/api/v1/persistentvolumes", {"metadata": {"generateName": f"{name}-"}, "spec": spec})

    def _spawn(self, name, *command):
        output = self.enter_context((self.folder / f"{name}.log").open("w"))
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        self._processes[name] = self.enter_context(running(command, **options))

    def _start_control_plane(self):
        super().start(
            "--kubelet-preferred-address-types=Hostname",
            f"--kubelet-client-certificate={self.folder / 'tls.crt'}",
            f"--kubelet-client-key={self.folder / 'tls.key'}",
        )
        flags = f"--kubeconfig={self.kubeconfig}", "--secure-port=0", "--leader-elect=false"
        self._spawn("scheduler", program("kube-scheduler"), *flags)
        patience = "--node-monitor-grace-period=10m"
        plugins = f"--flex-volume-plugin-dir={self.folder}/plugins"  # it would make a folder in /usr
        self._spawn("controllers", program("kube-controller-manager"), *flags, patience, plugins)

    def _start_registry(self):
        storage = {"filesystem": {"rootdirectory": str(CACHE / "registry")}}
        config = {"version": "0.1", "storage": storage, "http": {"addr": self.registry}}
        (self.folder / "registry.json").write_text(json.dumps(config))
        self._spawn("registry", self._root / "usr/bin/docker-registry", "serve", self.folder / "registry.json")
        wait_for("the registry", lambda: call("127.0.0.1", self._registry_port, "/v2/")[0] == 200, 60)

    def _guest_files(self):
        kubeconfig = json.loads(self.kubeconfig.read_text())
        kubeconfig["clusters"][0]["cluster"] = {
            "server": f"https://{OUTSIDE_ADDRESS}:{API_PORT}",
            "tls-server-name": "127.0.0.1",
            "certificate-authority": "/etc/node/tls.crt",
        }
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "port": self._kubelet_port,
            "authentication": {"x509": {"clientCAFile": "/etc/node/tls.crt"}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [NODE_ADDRESS],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "runtimeRequestTimeout": "30m",
        }
        addresses = {"type": "host-local", "subnet": "10.244.0.0/24"}
        bridge = {"type": "bridge", "isDefaultGateway": True, "hairpinMode": True, "ipam": addresses}
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
        return {
            "etc/hosts": "127.0.0.1 localhost\n",
            "etc/resolv.conf": "",
            "etc/node/tls.crt": (self.folder / "tls.crt").read_text(),
            "etc/node/kubeconfig": json.dumps(kubeconfig),
            "etc/node/kubelet.json": json.dumps(kubelet),
            "etc/cni/net.d/pods.conflist": json.dumps(network),
            "etc/node/Corefile": """
                . {
                    errors
                    kubernetes cluster.local {
                        kubeconfig /etc/node/kubeconfig test
                        ttl 30
                    }
                    cache 30
                }
            """,
            "etc/containerd/config.toml": f"""
                version = 2
                [plugins."io.containerd.grpc.v1.cri"]
                sandbox_image = "{self.registry}/pause:1"
                cni.bin_dir = "/usr/lib/cni"
                registry.mirrors."{self.registry}".endpoint = ["http://{OUTSIDE_ADDRESS}:{REGISTRY_PORT}"]
            """,
        }

    def _make_disk(self):
        for name, text in self._guest_files().items():
            (self._root / name).parent.mkdir(parents=True, exist_ok=True)
            (self._root / name).write_text(text)
        for path in (HERE / "init.sh", program("kubelet"), program("kube-proxy"), conda_program("coredns")):
            shutil.copy(path, self._root / "usr/local/bin")
        disk = self.folder / "disk"
        self.callback(disk.unlink, missing_ok=True)
        run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", self._root, disk, "30G")
        return disk

    def _boot(self, outside_ports):
        """`outside_ports` maps each port of OUTSIDE_ADDRESS to the loopback port that it leads to."""
        disks = self._make_disk(), _disk_for_images()
        network = ["user", "restrict=on", "ipv6=off", "model=virtio-net-pci"]
        network.append(f"hostfwd=tcp:127.0.0.1:{self._kubelet_port}-{NODE_ADDRESS}:{self._kubelet_port}")
        for guest_port, port in outside_ports.items():
            network.append(
                f"guestfwd=tcp:{OUTSIDE_ADDRESS}:{guest_port}-cmd:{self._root}/bin/busybox nc 127.0.0.1 {port}"
            )
        kernel_flags = "console=ttyS0 quiet panic=-1 net.ifnames=0 root=/dev/vda rw"
        kernel_flags += " tsc=reliable mitigations=off init_on_alloc=0"  # each saves much emulated work
        flags = {
            "-accel": "tcg,tb-size=1024",
            "-cpu": CPU,
            "-smp": str(min(8, len(os.sched_getaffinity(0)))),
            "-m": f"{MEMORY_GIB}G",
            "-kernel": self._root / "vmlinuz",
            "-initrd": self._root / "initrd.img",
            "-append": f"{kernel_flags} init=/usr/local/bin/init.sh",
            "-nic": ",".join(network),
            "-display": "none",
            "-serial": "stdio",
        }
        log(f"Booting the node, whose logs are in {os.path.relpath(self.folder, ROOT)}")
        words = [word for pair in flags.items() for word in pair]
        for disk in disks:
            words += ["-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"]
        self._spawn("guest", "qemu-system-x86_64", "-nodefaults", "-no-reboot", *words)

    def _is_ready(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self.folder / f"{name}.log").read_text(errors="replace")[-4000:]
        nodes = self.api("/api/v1/nodes")["items"]
        conditions = [condition for node in nodes for condition in node["status"]["conditions"]]
        return any((condition["type"], condition["status"]) == ("Ready", "True") for condition in conditions)
