"""Starting, restarting and stopping the processes of a mesh on one machine."""

import logging
import signal
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import Any, Self

from voxmesh.core.settings import STAGES, Settings, Stage
from voxmesh.errors import StartupError
from voxmesh.models import stages_of
from voxmesh.runtime.cores import BOARD_BYTES, SEATS
from voxmesh_services.host.rpc import join_address
from voxmesh_services.launch.child import Child

log = logging.getLogger(__name__)
LOOPBACK = "127.0.0.1"
TICK_SECONDS = 0.05
STOP_SECONDS = 3


class Launcher:
    """As a context manager: a mesh that is ready on entry, kept whole, and gone on exit.

    With a gateway, only that uses --host and the ports. Without one, the stages take consecutive ports.
    """

    def __init__(self, settings: Settings, stages: Sequence[Stage] = STAGES, gateway: bool = True) -> None:
        available = stages_of(settings)
        self._settings, self._gateway = settings, gateway
        self._together = [s for s in stages if s in available for _ in range(settings.replicas.get(s, 1))]
        if not self._together or (not gateway and set(stages) - set(available)):
            raise StartupError(f"{settings.model} has no {next(s for s in stages if s not in available)}")
        if len(self._together) >= SEATS:
            raise StartupError(f"--replicas asks for more than {SEATS - 1} processes")
        self.children: list[Child] = []
        self._stopping = threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)

    def __enter__(self) -> Self:
        self._board = tempfile.TemporaryFile()
        self._board.truncate(BOARD_BYTES)
        try:
            self._start_mesh() if self._gateway else self._start_stages()
            self._keeper.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start_stages(self) -> None:
        for index, stage in enumerate(self._together):
            ports = {name: getattr(self._settings, name) for name in ("grpc_port", "stream_port", "metrics_port")}
            self._spawn(stage, **{name: port and port + index for name, port in ports.items()})
        self._await("ready")

    def _start_mesh(self) -> None:
        for stage in self._together:
            self._spawn(stage, host=LOOPBACK, grpc_port=0, stream_port=0, metrics_port=None)
        self._await("grpc_port")
        addresses: dict[str, list[str]] = {stage: [] for stage in self._together}
        for child in self.children:
            addresses[child.name].append(join_address(LOOPBACK, child.news["grpc_port"]))
        gateway = self._spawn("gateway", stages=addresses)
        self._await("ready")
        host, scheme = self._settings.host, "https" if self._settings.tls_cert else "http"
        self.grpc_address = join_address(host, gateway.news["grpc_port"])
        self.http_url = f"{scheme}://{join_address(host, gateway.news['http_port'])}"

    def _spawn(self, name: str, **changes: Any) -> Child:
        settings = self._settings.model_copy(update=changes)
        self.children.append(Child(name, settings, self._together, self._board, len(self.children)))
        return self.children[-1]

    def _await(self, key: str) -> None:
        while not all(key in child.news for child in self.children):
            for child in self.children:
                if "exit" in child.news:
                    raise StartupError(f"the {child.name} failed to start: {child.fate}")
            time.sleep(TICK_SECONDS)

    def _keep(self) -> None:
        while not self._stopping.wait(TICK_SECONDS):
            for child in self.children:
                if "exit" in child.news:
                    if time.monotonic() >= child.restart_at:
                        log.warning("restarting the %s: %s", child.name, child.fate)
                        child.start()
                elif "ready" in child.news:
                    child.silent_seconds += TICK_SECONDS  # in ticks, since the whole machine may have slept
                    if child.silent_seconds > self._settings.step_seconds:
                        child.news["error"] = "it was frozen or stuck"
                        child.process.kill()

    def drain(self) -> None:
        self._stop(signal.SIGTERM, self._settings.drain_seconds + STOP_SECONDS)

    def _stop(self, how: signal.Signals, seconds: float) -> None:
        """Front first. While the gateway drains, its stages are not restarted."""
        self._stopping.set()
        if self._keeper.is_alive():
            self._keeper.join()
        gateways = [child for child in self.children if child.name == "gateway"]
        for group in (gateways, [child for child in self.children if child not in gateways]):
            for child in group:
                child.stop(how)
            for child in group:
                child.reap(seconds)

    def __exit__(self, *_: object) -> None:
        self._stop(signal.SIGINT, STOP_SECONDS)
        self._board.close()
