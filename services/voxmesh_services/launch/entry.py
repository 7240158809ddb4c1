"""The entry points of a service's process. The launcher runs this module with NAMES CHANNEL_FD TABLE_FD."""

import importlib
import json
import os
import socket
import sys
import threading
from functools import partial
from typing import Any, NoReturn

from setproctitle import setproctitle

from voxmesh.core.settings import Settings
from voxmesh_services.host.addresses import check_ports_are_guarded
from voxmesh_services.host.supervision import Supervisor, run_service
from voxmesh_services.launch.processes import tuned_environment


class LauncherChannel:
    """The launcher sends one line of JSON, and keeps the socket open for as long as it lives."""

    def __init__(self, channel_fd: int) -> None:
        self._channel = socket.socket(fileno=channel_fd)
        self._channel.set_inheritable(False)
        line = self._channel.makefile("rb").readline()
        if not line:
            os._exit(1)
        self.config = json.loads(line)
        threading.Thread(target=self._exit_with_launcher, daemon=True).start()

    def _exit_with_launcher(self) -> None:
        try:
            self._channel.recv(1)
        finally:
            os._exit(1)

    def send(self, **status: Any) -> None:
        self._channel.sendall(json.dumps(status).encode() + b"\n")


class LauncherSupervisor(Supervisor):
    """Sends one service's reports to the launcher."""

    def __init__(self, name: str, channel: LauncherChannel, table_fd: int) -> None:
        self._send = partial(channel.send, name=name)
        self.settings = Settings(**channel.config["settings"][name])
        self.table_fd = table_fd
        self.slot = channel.config["slots"][name]
        self.launched_stages = channel.config["launched_stages"]

    def listening(self, **ports: int) -> None:
        self._send(ports=ports)

    def ready(self) -> None:
        self._send(ready=True)

    def alive(self) -> None:
        self._send()

    def failed(self, reason: str) -> None:
        self._send(error=reason)


def _import_service(name: str) -> Any:
    module = "gateway.service" if name == "gateway" else name
    return importlib.import_module(f"voxmesh_services.{module}").Service


def run_alone(name: str, settings: Settings) -> NoReturn:
    """Run a service with no launcher. C libraries read their tuning variables at startup, so this may exec itself."""
    check_ports_are_guarded(settings, is_gateway=name == "gateway")
    if (environment := tuned_environment(settings)) != os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    supervisor = Supervisor()
    service = _import_service(name)(settings, supervisor)
    run_service(name, service, settings, supervisor)


def run_supervised(name: str, channel_fd: int, table_fd: int) -> NoReturn:
    """Run a launcher's service. For stages that share the process, `name` is their names, joined by commas."""
    setproctitle(f"voxmesh stage {name}")
    classes = {part: _import_service(part) for part in name.split(",")}  # imported while the config is on its way
    channel = LauncherChannel(channel_fd)
    supervisors = {part: LauncherSupervisor(part, channel, table_fd) for part in classes}
    first = next(iter(supervisors.values()))
    if len(classes) == 1:
        run_service(name, classes[name](first.settings, first), first.settings, first)
    from voxmesh_services.host.process import StageProcess
    from voxmesh_services.host.stage import StageGroup

    process = StageProcess([service.stage for service in classes.values()])
    group = StageGroup(
        [classes[part](supervisor.settings, supervisor, process) for part, supervisor in supervisors.items()]
    )
    run_service(name, group, first.settings.model_copy(update={"metrics_port": None}), first)


if __name__ == "__main__":
    run_supervised(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
