"""Where a service's process begins. As a program: NAME CHANNEL_FD BOARD_FD, for one of the launcher's."""

import importlib
import json
import os
import socket
import sys
import threading
from typing import Any, NoReturn

from setproctitle import setproctitle

from voxmesh.core.settings import Settings
from voxmesh_services.host.supervision import Supervisor, run_service
from voxmesh_services.launch.processes import tuned_environment


class LauncherChannel(Supervisor):
    """The launcher sends one line of JSON, and keeps the socket open for as long as it lives."""

    def __init__(self, channel_fd: int, board_fd: int) -> None:
        self._channel = socket.socket(fileno=channel_fd)
        self._channel.set_inheritable(False)
        line = self._channel.makefile("rb").readline()
        if not line:
            os._exit(1)
        orders = json.loads(line)
        self.settings = Settings(**orders["settings"])
        self.board_fd = board_fd
        self.seat = orders["seat"]
        self.together = orders["together"]
        threading.Thread(target=self._exit_with_launcher, daemon=True).start()

    def _exit_with_launcher(self) -> None:
        try:
            self._channel.recv(1)
        finally:
            os._exit(1)

    def _send(self, **status: Any) -> None:
        self._channel.sendall(json.dumps(status).encode() + b"\n")

    def listening(self, **ports: int) -> None:
        self._send(ports=ports)

    def ready(self) -> None:
        self._send(ready=True)

    def alive(self) -> None:
        self._send()

    def failed(self, reason: str) -> None:
        self._send(error=reason)


def _import_service(name: str) -> Any:
    return importlib.import_module(f"voxmesh_services.{name}").Service


def run_alone(name: str, settings: Settings) -> NoReturn:
    """The C libraries read their tuning when a program starts, so without it this one starts again, under its pid."""
    if (environment := tuned_environment(settings)) != os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    supervisor = Supervisor()
    service = _import_service(name)(settings, supervisor)
    run_service(name, service, settings, supervisor)


def run_supervised(name: str, channel_fd: int, board_fd: int) -> NoReturn:
    setproctitle(f"voxmesh stage {name}")
    service_class = _import_service(name)  # before the wait for orders, which may come late
    launcher = LauncherChannel(channel_fd, board_fd)
    run_service(name, service_class(launcher.settings, launcher), launcher.settings, launcher)


if __name__ == "__main__":
    run_supervised(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
