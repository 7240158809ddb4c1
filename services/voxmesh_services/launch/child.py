"""One of the launcher's processes, across its restarts."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

from voxmesh.core.settings import Settings, Stage
from voxmesh.runtime.cores import SEAT_BYTES

FIRST_DELAY_SECONDS, LAST_DELAY_SECONDS = 0.5, 30
STEADY_SECONDS = 10  # after serving for this long, it is restarted at once
ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # numpy and the tokenizer do small work; the cores are for torch
    "TOKENIZERS_PARALLELISM": "false",
    # Keep a step's buffers between steps: mapping them anew costs a page fault for every 4 KiB.
    "GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=16777216:glibc.malloc.trim_threshold=33554432",
    "GOMP_SPINCOUNT": "20000",  # long enough for a barrier; the default also spins through other stages' turns
    "GRPC_VERBOSITY": "NONE",
}


class Child:
    """A process that exits when our end of its stdin closes, however we die."""

    def __init__(self, name: str, settings: Settings, together: Sequence[Stage], board: IO[bytes], seat: int) -> None:
        self.name, self._settings, self._together, self._board, self._seat = (name, settings, together, board, seat)
        self._delay_seconds = 0.0
        self.start()

    def start(self) -> None:
        self.news: dict[str, Any] = {}
        self.silent_seconds, self.restart_at, self._ready_at = 0.0, 0.0, 0.0
        reader, writer = os.pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "voxmesh_services", "stage", self.name, "--supervised"],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[writer, self._board.fileno()],
            env=ENVIRONMENT | dict(os.environ),
            process_group=0,  # Ctrl-C reaches the launcher alone, which stops the mesh in order
        )
        os.close(writer)
        orders = {
            "settings": self._settings.model_dump(),
            "board_fd": self._board.fileno(),
            "seat": self._seat,
            "together": self._together,
            "news_fd": writer,
        }
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(orders).encode() + b"\n")
        self._listener = threading.Thread(target=self._listen, args=[reader], daemon=True)
        self._listener.start()

    def _listen(self, reader: int) -> None:
        with open(reader) as lines:
            for line in lines:
                self.news |= (news := json.loads(line))
                self.silent_seconds = 0
                if "grpc_port" in news:  # a restart keeps the ports that were picked
                    self._settings = self._settings.model_copy(update=news)
                if "ready" in news:
                    self._ready_at = time.monotonic()
        code, now = self.process.wait(), time.monotonic()
        assert self.process.stdin is not None
        self.process.stdin.close()
        os.pwrite(self._board.fileno(), bytes(SEAT_BYTES), self._seat * SEAT_BYTES)  # it may have died in a step
        steady = self._ready_at and now - self._ready_at > STEADY_SECONDS
        longer = min(max(2 * self._delay_seconds, FIRST_DELAY_SECONDS), LAST_DELAY_SECONDS)
        self._delay_seconds = 0 if steady else longer
        self.restart_at = now + self._delay_seconds
        self.news["exit"] = code

    @property
    def fate(self) -> str:
        code = self.news["exit"]
        return self.news.get("error") or (f"killed by signal {-code}" if code < 0 else f"exit status {code}")

    def stop(self, how: signal.Signals) -> None:
        """One that is not ready holds no request, and may not yet handle signals."""
        self.process.send_signal(how if "ready" in self.news else signal.SIGKILL)

    def reap(self, seconds: float) -> None:
        self._listener.join(seconds)
        self.process.kill()
        self._listener.join()
