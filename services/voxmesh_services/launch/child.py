"""One of the launcher's processes, across its restarts."""

import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO

from voxmesh.core.settings import Settings, Stage
from voxmesh.runtime.stage_table import SLOT_BYTES
from voxmesh_services.launch.processes import Process

MIN_RESTART_DELAY_SECONDS = 0.5
MAX_RESTART_DELAY_SECONDS = 30
STABLE_SECONDS = 10  # a process that has served for this long is restarted without delay

Starter = Callable[[str, int, int], Process]  # given the service's name, its channel and the stage table


@dataclass
class ChildStatus:
    """The state of one run of the process."""

    ports: dict[str, dict[str, int]] = field(default_factory=dict)  # by service, like `silent_seconds`
    ready: set[str] = field(default_factory=set)
    ready_at: float | None = None  # when the last of its services became ready
    silent_seconds: dict[str, float] = field(default_factory=dict)
    error: str = ""
    exit_code: int | None = None

    @property
    def exit_reason(self) -> str:
        code = self.exit_code or 0
        return self.error or (f"killed by signal {-code}" if code < 0 else f"exit status {code}")


class Child:
    """A process that exits when the launcher's end of its channel closes. `changed` is set when its status changes."""

    def __init__(
        self, slots: Mapping[str, int], starter: Starter, table_file: IO[bytes], changed: threading.Event
    ) -> None:
        """`slots` maps each of the process's services to its row in the `StageTable`."""
        self.slots = slots
        self.name = ",".join(slots)
        self.restart_at = 0.0
        self._starter = starter
        self._table_file = table_file
        self._changed = changed
        self._delay_seconds = 0.0
        self._start()

    def _start(self) -> None:
        channel, child_end = socket.socketpair()
        with child_end:
            try:
                self.process = self._starter(self.name, child_end.fileno(), self._table_file.fileno())
            except BaseException:
                channel.close()
                raise
        self._channel = channel
        self.status = ChildStatus()
        self._report_reader = threading.Thread(target=self._read_reports, daemon=True)
        self._report_reader.start()

    def configure(self, settings: Mapping[str, Settings], launched_stages: Sequence[Stage]) -> None:
        """Send each service's settings. Until they come, the process only imports its modules."""
        self._settings = settings
        self._launched_stages = launched_stages
        values = {name: settings[name].model_dump(exclude_unset=True) for name in self.slots}
        config = {"settings": values, "slots": self.slots, "launched_stages": launched_stages}
        with suppress(OSError):  # the process has died already
            self._channel.sendall(json.dumps(config).encode() + b"\n")

    def restart(self) -> None:
        """Start the process again, on the ports that it had."""
        self._back_off()  # first, since `_start` may raise
        settings = {name: self._settings[name].model_copy(update=self.status.ports.get(name)) for name in self.slots}
        self._start()
        self.configure(settings, self._launched_stages)

    def _read_reports(self) -> None:
        status = self.status
        with suppress(ConnectionError), self._channel.makefile("rb") as lines:
            for line in lines:
                report = json.loads(line)
                name = report.pop("name")
                status.silent_seconds[name] = 0
                if "ports" in report:
                    status.ports[name] = report["ports"]
                if "ready" in report:
                    status.ready.add(name)
                    status.ready_at = time.monotonic() if status.ready == self.slots.keys() else None
                status.error = report.get("error", status.error)
                if report:
                    self._changed.set()
        exit_code = self.process.wait()
        self._channel.close()
        for slot in self.slots.values():  # the process may have died in a step, so its rows are cleared
            os.pwrite(self._table_file.fileno(), bytes(SLOT_BYTES), slot * SLOT_BYTES)
        now = time.monotonic()
        if status.ready_at is not None and now - status.ready_at > STABLE_SECONDS:
            self._delay_seconds = 0
        self.restart_at = now + self._delay_seconds
        status.exit_code = exit_code
        self._changed.set()

    def _back_off(self) -> None:
        self._delay_seconds = min(max(2 * self._delay_seconds, MIN_RESTART_DELAY_SECONDS), MAX_RESTART_DELAY_SECONDS)
        self.restart_at = time.monotonic() + self._delay_seconds

    def stop(self, stop_signal: signal.Signals) -> None:
        """Signal the process. One that is not ready is killed: it holds no request, and may not handle signals yet."""
        self.process.send_signal(signal.SIGKILL if self.status.ready_at is None else stop_signal)

    def reap(self, seconds: float) -> None:
        self._report_reader.join(seconds)
        self.process.kill()
        self._report_reader.join()
