"""Starting, restarting and stopping the processes of a mesh on one machine."""

import logging
import secrets
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from voxmesh.core.processes import process_groups
from voxmesh.core.settings import Settings, Stage
from voxmesh.errors import StartupError
from voxmesh.registry import plan_mesh
from voxmesh.runtime.stage_table import NUM_SLOTS, TABLE_BYTES
from voxmesh_services.host.addresses import check_port_is_free, check_ports_are_guarded, join_address
from voxmesh_services.host.supervision import heartbeat_seconds
from voxmesh_services.launch.child import Child, Starter
from voxmesh_services.launch.processes import ForkServerClient, can_fork, may_use_cuda, spawn

log = logging.getLogger(__name__)
LOOPBACK = "127.0.0.1"
STOP_SECONDS = 3
GATEWAY_PORTS = ("http_port", "grpc_port", "wyoming_port")
STAGE_PORTS = ("grpc_port", "stream_port", "metrics_port")


def _is_listening(child: Child) -> bool:
    return len(child.status.ports) == len(child.slots)


class Launcher:
    """A context manager for a mesh: it is ready on entry, has its dead processes restarted, and is stopped on exit.

    `stages` is by default what --only asks for. With a gateway, only that uses --host and the ports. Without one, the
    stages take consecutive ports.
    """

    def __init__(self, settings: Settings, stages: Sequence[Stage] | None = None, gateway: bool = True) -> None:
        check_ports_are_guarded(settings, gateway)
        if gateway and settings.has_api_key and not settings.mesh_secret:
            # Otherwise the stages' ports would be a way past the key. The children get it over their channels.
            settings = settings.model_copy(update={"mesh_secret": secrets.token_hex()})
        self._settings = settings
        self._has_gateway = gateway
        self._check_ports(stages or ())
        self._plan = plan_mesh(settings, stages)
        if not gateway and (missing := [stage for stage in stages or () if stage not in self._plan]):
            raise StartupError(f"{settings.model} has no {missing[0]}")
        order = self._plan if gateway or stages is None else stages
        self._launched_stages = [stage for stage in order for _ in range(settings.replicas.get(stage, 1))]
        if len(self._launched_stages) >= NUM_SLOTS:
            raise StartupError(f"--replicas asks for more than {NUM_SLOTS - 1} processes")
        self._groups = process_groups(settings, self._launched_stages, lambda stage: may_use_cuda(stage, settings))
        self.children: list[Child] = []
        self._fork_server = ForkServerClient(settings)
        self._spawn = partial(spawn, settings)
        self._changed = threading.Event()
        self._stopping = False
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)

    def _check_ports(self, stages: Sequence[Stage]) -> None:
        settings = self._settings
        if self._has_gateway:
            if settings.http_port and settings.http_port == settings.grpc_port:
                raise StartupError(f"--http-port and --grpc-port are both {settings.http_port}")
            ports_by_service = [{name: getattr(settings, name) for name in GATEWAY_PORTS}]
        else:
            ports_by_service = [self._stage_ports(index) for index in range(len(stages))]
        for ports in ports_by_service:
            for name, port in ports.items():
                check_port_is_free(settings.host, port, "--" + name.replace("_", "-"))

    def _stage_ports(self, index: int) -> dict[str, Any]:
        ports = {name: getattr(self._settings, name) for name in STAGE_PORTS}
        return {name: port + index if port else port for name, port in ports.items()}

    def __enter__(self) -> Self:
        self._table_file = tempfile.TemporaryFile()
        self._table_file.truncate(TABLE_BYTES)
        try:
            if self._has_gateway:
                self._start_mesh()
            else:
                self._start_stages()
            self._wait_for_all(lambda child: child.status.ready_at is not None, self.children)
            self._supervisor.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start_stages(self) -> list[Child]:
        """Start the last stage first: a voice needs the fewest imports, so it loads during the others' imports."""
        processes: dict[tuple[tuple[Stage, ...], int], dict[str, int]] = {}  # by group and replica: each stage's index
        for index, stage in enumerate(self._launched_stages):
            group = next(group for group in self._groups if stage in group)
            replica = self._launched_stages[:index].count(stage)
            processes.setdefault((group, replica), {})[stage] = index
        started = []
        for (group, _), indices in reversed(processes.items()):
            child = self._add_child(group, self._starter(group))
            child.configure(
                {stage: self._stage_settings(index) for stage, index in indices.items()}, self._launched_stages
            )
            started.append(child)
        return started

    def _stage_settings(self, index: int) -> Settings:
        if not self._has_gateway:
            return self._settings.model_copy(update=self._stage_ports(index))
        return self._settings.model_copy(
            update={"host": LOOPBACK, "grpc_port": 0, "stream_port": 0, "metrics_port": None}
        )

    def _start_mesh(self) -> None:
        # The gateway is forked first, so it shares the fork server's pages from before torch was imported.
        any_forked = any(self._is_forked(stage) for stage in self._plan)
        gateway = self._add_child(["gateway"], partial(self._fork_server.fork, []) if any_forked else self._spawn)
        stages = self._start_stages()
        self._wait_for_all(_is_listening, stages)
        addresses: dict[str, list[str]] = {stage: [] for stage in self._launched_stages}
        for child in stages:
            for stage, ports in child.status.ports.items():
                addresses[stage].append(join_address(LOOPBACK, ports["grpc_port"]))
        gateway.configure({"gateway": self._settings.model_copy(update={"stages": addresses})}, self._launched_stages)
        self._wait_for_all(_is_listening, [gateway])
        host = self._settings.host
        ports = gateway.status.ports["gateway"]
        scheme = "https" if self._settings.tls_cert else "http"
        self.grpc_address = join_address(host, ports["grpc_port"])
        self.http_url = f"{scheme}://{join_address(host, ports['http_port'])}"
        wyoming_port = ports.get("wyoming_port")
        self.wyoming_address = join_address(host, wyoming_port) if wyoming_port else ""

    def _is_forked(self, stage: Stage) -> bool:
        return self._plan[stage].spec.uses_torch and can_fork(stage, self._settings)

    def _starter(self, group: Sequence[Stage]) -> Starter:
        if not all(map(self._is_forked, group)):
            return self._spawn
        loader_modules = [self._plan[stage].spec.loader.partition(":")[0] for stage in group]
        return partial(self._fork_server.fork, ["torch", *loader_modules])

    def _add_child(self, names: Sequence[str], starter: Starter) -> Child:
        first_slot = sum(len(child.slots) for child in self.children)
        slots = {name: slot for slot, name in enumerate(names, first_slot)}
        child = Child(slots, starter, self._table_file, self._changed)
        self.children.append(child)
        return child

    def _wait_for_all(self, condition: Callable[[Child], bool], children: Sequence[Child]) -> None:
        while True:
            self._changed.clear()
            for child in self.children:
                if child.status.exit_code is not None:
                    raise StartupError(f"the {child.name} failed to start: {child.status.exit_reason}")
            if all(condition(child) for child in children):
                return
            self._changed.wait()

    def _supervise(self) -> None:
        timeout_seconds = 0.0
        while True:
            timed_out = not self._changed.wait(timeout_seconds)
            self._changed.clear()
            if self._stopping:
                return
            for child in self.children:
                if child.status.exit_code is not None:
                    self._restart_if_due(child)
                elif timed_out and child.status.ready_at is not None:
                    self._kill_if_silent(child, timeout_seconds)
            waits = [
                child.restart_at - time.monotonic() for child in self.children if child.status.exit_code is not None
            ]
            timeout_seconds = max(0, min([heartbeat_seconds(self._settings), *waits]))

    def _restart_if_due(self, child: Child) -> None:
        if time.monotonic() >= child.restart_at:
            log.warning("restarting the %s: %s", child.name, child.status.exit_reason)
            try:
                child.restart()
            except OSError as error:
                log.error("cannot restart the %s, and will try again: %s", child.name, error)

    def _kill_if_silent(self, child: Child, tick_seconds: float) -> None:
        silent_seconds = child.status.silent_seconds
        for name in child.slots:
            silent_seconds[name] += tick_seconds  # not by the clock, since the whole machine may have slept
        if max(silent_seconds.values()) > self._settings.step_seconds:
            child.status.error = "it was frozen or stuck"
            child.process.kill()

    def drain(self) -> None:
        self._stop(signal.SIGTERM, self._settings.drain_seconds + self._settings.last_turn_seconds + STOP_SECONDS)

    def _stop(self, stop_signal: signal.Signals, seconds: float) -> None:
        """Stop the gateway, and then the stages. While the gateway drains, no stage is restarted."""
        self._stopping = True
        self._changed.set()
        if self._supervisor.is_alive():
            self._supervisor.join()
        gateways = [child for child in self.children if child.name == "gateway"]
        for group in (gateways, [child for child in self.children if child not in gateways]):
            for child in group:
                child.stop(stop_signal)
            for child in group:
                child.reap(seconds)

    def __exit__(self, *_: object) -> None:
        self._stop(signal.SIGINT, STOP_SECONDS)
        self._fork_server.close()
        self._table_file.close()
