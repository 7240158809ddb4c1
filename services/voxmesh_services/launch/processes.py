"""The two ways to start a service's process: as a new interpreter, or forked from one that has imported torch."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from voxmesh.core.settings import Settings, Stage
from voxmesh.runtime.isa import isa_environment

ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # numpy and the tokenizer do small work; the cores are for torch
    "TOKENIZERS_PARALLELISM": "false",
    # Keep a step's buffers between steps: mapping them anew costs a page fault for every 4 KiB.
    "GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=16777216:glibc.malloc.trim_threshold=33554432",
    # A compute thread stays awake from one decode to the next. The default also spins through other stages' steps.
    "GOMP_SPINCOUNT": "150000",
    "GRPC_VERBOSITY": "NONE",
    "SPT_NOENV": "1",  # setproctitle leaves the environment as it is
}
ORPHAN_POLL_SECONDS = 0.5
GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's


def may_use_cuda(stage: Stage, settings: Settings) -> bool:
    """Guess the device without torch, which the launcher does not import."""
    device = settings.device_of(stage)
    return device.startswith("cuda") or (device == "auto" and any(Path(driver).exists() for driver in GPU_DRIVERS))


def can_fork(stage: Stage, settings: Settings) -> bool:
    """Only CPU stages on Linux are forked. macOS's libraries and GPU drivers do not survive a fork."""
    on_cpu = settings.device_of(stage) in ("cpu", "auto") and not may_use_cuda(stage, settings)
    return sys.platform == "linux" and on_cpu


def tuned_environment(settings: Settings) -> dict[str, str]:
    return ENVIRONMENT | dict(os.environ) | isa_environment(settings.cpu_isa)


def _run_module(module: str, *arguments: object, fds: Sequence[int], settings: Settings) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.{module}", *map(str, [*arguments, *fds])],
        stdin=subprocess.DEVNULL,
        pass_fds=fds,
        env=tuned_environment(settings),
        process_group=0,  # Ctrl-C reaches the launcher alone, which stops the mesh in order
    )


def spawn(settings: Settings, name: str, channel_fd: int, table_fd: int) -> "subprocess.Popen[bytes]":
    return _run_module("entry", name, fds=[channel_fd, table_fd], settings=settings)


class ForkedProcess:
    """The fork server's child, with the part of `subprocess.Popen`'s interface that supervision needs."""

    def __init__(self, status_fd: int) -> None:
        self._status = open(status_fd, "rb")  # noqa: SIM115
        line = self._status.readline()
        if not line:
            self._status.close()
            raise ChildProcessError("the fork server ended")
        self.pid = int(line)
        self.returncode = 1  # this stays if the fork server dies before it reports one
        self._process: psutil.Process | None = None  # psutil guards against a reused pid
        with suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(self.pid)
        self._ended = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        with self._status:
            line = self._status.readline()
        if line:
            self.returncode = int(line)
        else:
            while self._is_running():
                time.sleep(ORPHAN_POLL_SECONDS)
        self._ended.set()

    def _is_running(self) -> bool:
        try:
            return bool(self._process and self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return False

    def wait(self, timeout: float | None = None) -> int:
        if not self._ended.wait(timeout):
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout or 0)
        return self.returncode

    def send_signal(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            if self._process:
                self._process.send_signal(number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


Process = subprocess.Popen[bytes] | ForkedProcess


class ForkServerClient:
    """The launcher's end of the fork server, which is started on first use and again if it has died."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._server: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._server is None or self._server.poll() is not None:
            self.close()
            self._control, child_end = socket.socketpair()
            with child_end:
                self._server = _run_module("fork_server", fds=[child_end.fileno()], settings=self._settings)

    def fork(self, modules: Sequence[str], name: str, channel_fd: int, table_fd: int) -> ForkedProcess:
        """Fork a service's process. This blocks while the server imports `modules`."""
        self.start()
        reader, writer = os.pipe()
        try:
            request = json.dumps({"name": name, "modules": modules}).encode()
            socket.send_fds(self._control, [request], [channel_fd, table_fd, writer])
        except OSError:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        return ForkedProcess(reader)

    def close(self) -> None:
        if self._server:
            self._control.close()
            self._server.kill()
            self._server.wait()
            self._server = None
