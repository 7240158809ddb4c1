"""`make cluster`: builds the image, installs the chart on a real kubelet, disturbs it, and removes it again.

With KUBECONFIG and REGISTRY it uses that cluster, and otherwise a QEMU guest. docs/kubernetes.md has the rest.
"""

import os
import signal
import sys
from contextlib import ExitStack

import checks
import images
from node import Node, conda_program
from release import Release
from shell import CACHE, HERE, log

from cluster import program


def main():
    registry = os.environ.get("REGISTRY")
    if registry and not os.environ.get("KUBECONFIG"):
        sys.exit("REGISTRY is for a cluster of yours, so set KUBECONFIG too. Without both, a QEMU guest is used.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the guest and the namespace are removed
    CACHE.mkdir(parents=True, exist_ok=True)
    folders = [os.path.dirname(path) for path in (program("helm"), conda_program("kubectl"))]
    os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], *folders])
    image, old_image = images.build("new"), images.build("old")

    values_files, flags = os.environ.get("VALUES", "").split(), []
    with ExitStack() as stack:
        if not registry:
            node = stack.enter_context(Node())
            node.start()
            for name in ("models", "models", "voices"):  # each of the two releases claims the models
                node.add_volume(name)
            registry = node.registry
            os.environ.update(KUBECONFIG=str(node.kubeconfig), KUBECACHEDIR=str(node.folder / "kubectl"))
            values_files.insert(0, HERE / "guest-values.yaml")
            flags = ["--set=voices.create=true,voices.storageClassName=voices"]
        for tag in (image.tag, old_image.tag):
            images.push(f"voxmesh:{tag}", registry)
        with Release(registry, values_files) as release:
            checks.check_install(release, image, flags)
        with Release(registry, values_files) as release:
            checks.check_changes(release, old_image, image)
    log("All checks passed")


if __name__ == "__main__":
    main()
