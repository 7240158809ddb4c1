"""Builds the chart's image with Buildah, for this tree and for the last release, and pushes both."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from shell import CACHE, ROOT, debian, log, run

LAST_RELEASE = "93bff1b"
BUILDAH = ["buildah", "--root", CACHE / "storage", "--runroot", CACHE / "storage-run", "--storage-driver", "overlay"]


class Image(NamedTuple):
    tag: str
    chart: Path


def source_of(version):
    """Returns the folder with the files of `new`, which is this tree, or of `old`."""
    if version == "new":
        return ROOT
    folder = CACHE / LAST_RELEASE
    if not folder.exists():
        run("git", "archive", "--output", CACHE / "release.tar", f"--prefix={LAST_RELEASE}/", LAST_RELEASE, cwd=ROOT)
        run("tar", "-xf", CACHE / "release.tar", "-C", CACHE)
    return folder


def import_folder(folder, name, *settings):
    """Makes an image of one layer from the folder, unless that image exists."""
    if subprocess.run([*BUILDAH, "inspect", "--type=image", name], capture_output=True).returncode:
        container = run(*BUILDAH, "from", "scratch").strip()
        run(*BUILDAH, "copy", container, folder, "/")
        run(*BUILDAH, "config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", *settings, container)
        run(*BUILDAH, "commit", "--rm", container, name)
    return name


def base_image():
    """Debian's own Python stands in for the Dockerfile's default, so that no public registry is needed."""
    packages = ["python3", "python3-venv", "python-is-python3", "ca-certificates"]
    return os.environ.get("BASE") or import_folder(debian("base", packages), "localhost/base")


def pip_flags():
    """The build gets this machine's index, certificates and folder of wheels."""
    flags = [
        f"--build-arg={name}={os.environ[name]}"
        for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL")
        if name in os.environ
    ]
    config = "[global]\n"
    for name in ("cert", "find-links"):
        if path := os.environ.get(f"PIP_{name.upper().replace('-', '_')}"):
            config += f"{name} = /mnt/{name}\n"
            flags.append(f"--volume={path}:/mnt/{name}:ro")
    (CACHE / "pip.conf").write_text(config)
    return [*flags, f"--volume={CACHE / 'pip.conf'}:/etc/pip.conf:ro"]


def build(version):
    """The tag has the image's id, so a node never runs the image of an earlier run in its place."""
    log(f"Building the {version} image")
    source, name = source_of(version), f"localhost/voxmesh:{version}"
    flags = ["--isolation=chroot", "--layers", f"--build-arg=BASE={base_image()}", *pip_flags()]
    run(*BUILDAH, "build", *flags, "--file", source / "deploy/Dockerfile", "--tag", name, source)
    tag = f"{version}-{run(*BUILDAH, 'images', '--quiet', name).strip()}"
    run(*BUILDAH, "tag", name, f"localhost/voxmesh:{tag}")
    return Image(tag, source / "deploy/helm/voxmesh")


def build_pause(busybox):
    """Every pod has a container that only holds its namespaces."""
    folder = CACHE / "pause"
    folder.mkdir(exist_ok=True)
    shutil.copy(busybox, folder / "busybox")
    import_folder(folder, "localhost/pause:1", '--entrypoint=["/busybox", "sleep", "inf"]', "--user=65535")


def push(name, registry):
    log(f"Pushing {registry}/{name}")
    is_local = registry.startswith(("localhost:", "127.0.0.1:"))
    flags = ["--tls-verify=false", "--compression-format=zstd"] if is_local else []  # an emulated CPU is slow at gzip
    run(*BUILDAH, "push", *flags, f"localhost/{name}", f"docker://{registry}/{name}")
