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

FIRST_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 30
STEADY_SECONDS = 10  # after serving for this long, it is restarted at once

Starter = Callable[[str, int, int], Process]  # given the service's name, its channel and the stage table


@dataclass
class Status:
    """Of one run of the process."""

    ports: dict[str, dict[str, int]] = field(default_factory=dict)  # by service, like `silent_seconds`
    ready: set[str] = field(default_factory=set)
    ready_at: float | None = None  # once all its services are
    silent_seconds: dict[str, float] = field(default_factory=dict)
    error: str = ""
    exit_code: int | None = None

    @property
    def fate(self) -> str:
        code = self.exit_code or 0
        return self.error or (f"killed by signal {-code}" if code < 0 else f"exit status {code}")


class Child:
    """A process that exits when our end of its channel closes, however we die. `changed` is set as its status moves."""

    def __init__(
        self, slots: Mapping[str, int], starter: Starter, table_file: IO[bytes], changed: threading.Event
    ) -> None:
        """`slots` has each of its services' row in the `StageTable`."""
        self.slots = slots
        self.name = ",".join(slots)
        self.restart_at = 0.0
        self._starter = starter
        self._table_file = table_file
        self._changed = changed
        self._delay_seconds = 0.0
        self._start()

    def _start(self) -> None:
        channel, theirs = socket.socketpair()
        with theirs:
            try:
                self.process = self._starter(self.name, theirs.fileno(), self._table_file.fileno())
            except BaseException:
                channel.close()
                raise
        self._channel = channel
        self.status = Status()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def configure(self, settings: Mapping[str, Settings], together: Sequence[Stage]) -> None:
        """With each service's settings. Until this, the process only imports."""
        self._settings = settings
        self._together = together
        values = {name: settings[name].model_dump(exclude_unset=True) for name in self.slots}
        orders = {"settings": values, "slots": self.slots, "together": together}
        with suppress(OSError):  # it has died already
            self._channel.sendall(json.dumps(orders).encode() + b"\n")

    def restart(self) -> None:
        """On the ports that it had."""
        self._back_off()  # in case it cannot even start
        settings = {name: self._settings[name].model_copy(update=self.status.ports.get(name)) for name in self.slots}
        self._start()
        self.configure(settings, self._together)

    def _listen(self) -> None:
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
        for slot in self.slots.values():  # it may have died in a step
            os.pwrite(self._table_file.fileno(), bytes(SLOT_BYTES), slot * SLOT_BYTES)
        now = time.monotonic()
        if status.ready_at is not None and now - status.ready_at > STEADY_SECONDS:
            self._delay_seconds = 0
        self.restart_at = now + self._delay_seconds
        status.exit_code = exit_code
        self._changed.set()

    def _back_off(self) -> None:
        self._delay_seconds = min(max(2 * self._delay_seconds, FIRST_DELAY_SECONDS), MAX_DELAY_SECONDS)
        self.restart_at = time.monotonic() + self._delay_seconds

    def stop(self, how: signal.Signals) -> None:
        """One that is not ready holds no request, and may not yet handle signals."""
        self.process.send_signal(signal.SIGKILL if self.status.ready_at is None else how)

    def reap(self, seconds: float) -> None:
        self._listener.join(seconds)
        self.process.kill()
        self._listener.join()
