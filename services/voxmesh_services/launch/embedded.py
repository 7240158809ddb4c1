"""The launcher behind `voxmesh.start_mesh`. As a program it takes the descriptor of a socket.

It reads a line of options, answers with a line of addresses or an error, and stops the mesh when the socket closes.
"""

import json
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from voxmesh.core.settings import load_settings
from voxmesh.errors import StartupError
from voxmesh_services.host.monitoring import set_up_logs
from voxmesh_services.launch.launcher import Launcher

WAKE_SECONDS = 0.2


def wait_for_interrupt() -> None:
    """Sleep in short steps, since Python handles a signal that comes just before a wait only when the wait ends."""
    while True:
        time.sleep(WAKE_SECONDS)


def main(channel: socket.socket) -> None:
    def answer(**fields: str) -> None:
        channel.sendall(json.dumps(fields).encode() + b"\n")

    def interrupt_when_closed(main_thread: int) -> None:
        with suppress(ConnectionError):
            channel.recv(1)
        signal.pthread_kill(main_thread, signal.SIGINT)

    options = json.loads(channel.makefile("rb").readline())
    config = options.pop("config", None)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_when_closed, args=[threading.get_ident()], daemon=True).start()
    try:
        settings = load_settings(Path(config) if config else None, **options).with_own_key()
        settings.log_level = settings.log_level or "warning"
        set_up_logs("launcher", settings)
        with Launcher(settings) as mesh:
            answer(
                grpc_address=mesh.grpc_address,
                http_url=mesh.http_url,
                api_key=settings.api_key,
                tls_cert=settings.tls_cert,
            )
            wait_for_interrupt()
    except (StartupError, OSError) as error:
        answer(error=str(error))
        wait_for_interrupt()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main(socket.socket(fileno=int(sys.argv[1])))
