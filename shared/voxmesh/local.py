"""A mesh that lives as long as a `with` block."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from voxmesh.client import Client
from voxmesh.errors import StartupError


class LocalMesh(Client):
    """A client of a mesh that this program started. Other clients can use its two addresses."""

    def __init__(self, grpc_address: str, http_url: str, api_key: str, tls_cert: str) -> None:
        super().__init__(grpc_address, api_key, tls_cert or False)
        self.grpc_address = grpc_address
        self.http_url = http_url


@contextmanager
def start_mesh(model: str | os.PathLike[str] | None = None, **options: Any) -> Iterator[LocalMesh]:
    """Start a mesh, wait until it is ready, and give a client for it. Raises `StartupError` if it cannot start.

    `options` are those of `voxmesh serve`, spelled as in its config file, and `config` names such a file. Both ports
    are free ones unless they are given here. The mesh runs in processes of its own, which end with the block or with
    this program.
    """
    request = json.dumps({"model": model, "http_port": 0, "grpc_port": 0, **options}, default=os.fspath)
    channel, launcher_end = socket.socketpair()
    with launcher_end:
        command = [sys.executable, "-P", "-m", "voxmesh_services.launch.embedded", str(launcher_end.fileno())]
        launcher = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[launcher_end.fileno()], process_group=0
        )
    try:
        channel.sendall(request.encode() + b"\n")
        with channel.makefile("rb") as lines:
            answer = json.loads(lines.readline() or b'{"error": "the launcher ended before the mesh was ready"}')
        if "error" in answer:
            raise StartupError(answer["error"])
        with LocalMesh(**answer) as mesh:
            yield mesh
    finally:
        with suppress(OSError):
            channel.shutdown(socket.SHUT_RDWR)  # a fork of this program may hold the socket too
        channel.close()
        launcher.wait()
