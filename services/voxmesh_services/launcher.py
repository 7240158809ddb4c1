"""Starting, watching and stopping the processes of a mesh on one machine."""

import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any, Self

from voxmesh.cores import BOARD_BYTES
from voxmesh.errors import StartupError
from voxmesh.models import stages_of
from voxmesh.settings import STAGES, Settings, Stage
from voxmesh_services.rpc import join_address

LOOPBACK = "127.0.0.1"
STOP_SECONDS = 3
ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # numpy and the tokenizer do small work; the cores are for torch
    "TOKENIZERS_PARALLELISM": "false",
    # Keep a step's buffers between steps: mapping them anew costs a page fault for every 4 KiB.
    "GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=16777216:glibc.malloc.trim_threshold=33554432",
    "GRPC_VERBOSITY": "NONE",
}


class Child:
    """A process that exits when our end of its stdin closes, however we die."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        together: Sequence[Stage],
        board: IO[bytes],
        seat: int,
        changed: "queue.Queue[Child]",
    ) -> None:
        self.name = name
        self.news: dict[str, Any] = {}
        reader, writer = os.pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "voxmesh_services", "stage", name, "--supervised"],
            stdin=subprocess.PIPE,
            pass_fds=[writer, board.fileno()],
            env=ENVIRONMENT | dict(os.environ),
            process_group=0,  # Ctrl-C reaches the launcher alone, which stops the mesh in order
        )
        os.close(writer)
        orders = {
            "settings": settings.model_dump(),
            "board_fd": board.fileno(),
            "seat": seat,
            "together": together,
            "news_fd": writer,
        }
        assert self.process.stdin is not None
        self.process.stdin.write(json.dumps(orders).encode() + b"\n")
        self.process.stdin.flush()

        def listen() -> None:
            with open(reader) as lines:
                for line in lines:
                    self.news |= json.loads(line)
                    changed.put(self)
            self.news["exit"] = self.process.wait()
            os.pwrite(board.fileno(), b"\0", seat)  # it may have died in a step
            changed.put(self)

        self._listener = threading.Thread(target=listen, daemon=True)
        self._listener.start()

    @property
    def fate(self) -> str:
        code = self.news["exit"]
        return self.news.get("error") or (f"killed by signal {-code}" if code < 0 else f"exit status {code}")

    def reap(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_SECONDS)
        self.process.kill()
        self._listener.join()
        assert self.process.stdin is not None
        self.process.stdin.close()


class Launcher:
    """As a context manager: a mesh that is ready on entry and gone on exit. Only its gateway uses --host."""

    def __init__(self, settings: Settings, stages: Sequence[Stage] = STAGES) -> None:
        self._settings, self._stages = settings, [stage for stage in stages_of(settings) if stage in stages]
        self._together = [stage for stage in self._stages for _ in range(settings.replicas.get(stage, 1))]
        if not self._stages:
            raise StartupError(f"{settings.model} has no {stages[0]}")
        self.children: list[Child] = []
        self._changed: queue.Queue[Child] = queue.Queue()

    def __enter__(self) -> Self:
        self._board = tempfile.TemporaryFile()
        self._board.truncate(BOARD_BYTES)
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start(self) -> None:
        for stage in self._together:
            self._spawn(stage, host=LOOPBACK, grpc_port=0, stream_port=0)
        self._await("grpc_port")
        addresses: dict[str, list[str]] = {stage: [] for stage in self._stages}
        for child in self.children:
            addresses[child.name].append(join_address(LOOPBACK, child.news["grpc_port"]))
        gateway = self._spawn("gateway", stages=addresses)
        self._await("ready")
        self.grpc_address = join_address(self._settings.host, gateway.news["grpc_port"])
        self.http_url = f"http://{join_address(self._settings.host, gateway.news['http_port'])}"

    def _spawn(self, name: str, **changes: Any) -> Child:
        settings = self._settings.model_copy(update=changes)
        self.children.append(
            Child(name, settings, self._together, self._board, len(self.children), self._changed)
        )
        return self.children[-1]

    def _await(self, key: str) -> None:
        while not all(key in child.news for child in self.children):
            if "exit" in (child := self._changed.get()).news:
                raise StartupError(f"the {child.name} failed to start: {child.fate}")

    def watch(self, on_exit: Callable[[Child], None]) -> None:
        """Report each process that ends. Returns when the gateway has."""
        while True:
            if "exit" in (child := self._changed.get()).news:
                on_exit(child)
                if child.name == "gateway":
                    return

    def __exit__(self, *_: object) -> None:
        gateways = [child for child in self.children if child.name == "gateway"]
        for group in (gateways, [child for child in self.children if child not in gateways]):
            for child in group:
                child.process.terminate()
            for child in group:
                child.reap()
        self._board.close()
