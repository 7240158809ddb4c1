"""A process that imports torch and the models' code once, and forks a stage from that for each request.

The stages then share those pages, and a restart imports nothing. It runs no model and starts no thread, since neither
OpenMP's threads nor any others survive a fork. As a program it takes the descriptor of its socket.
"""

import gc
import importlib
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from setproctitle import setproctitle

from voxmesh_services.launch.entry import run_supervised

MAX_REQUEST_BYTES = 2**16
ALWAYS_LOADED = ["voxmesh_services.host.stage", "huggingface_hub.file_download", "joblib"]


class ForkServer:
    """Forks for each request, which is JSON with three descriptors. The last gets the pid, and later the exit code."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._status_fds: dict[int, int] = {}  # by pid

    def serve(self) -> None:
        signal.signal(signal.SIGCHLD, self._reap)
        while True:
            message, fds, _, _ = socket.recv_fds(self._control, MAX_REQUEST_BYTES, 3)
            if not message:
                return
            request = json.loads(message)
            _preload([*ALWAYS_LOADED, *request["modules"]])
            self._fork(request["name"], *fds)

    def _fork(self, name: str, channel_fd: int, table_fd: int, status_fd: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # until the child is in `_status_fds`
        pid = os.fork()
        if pid == 0:
            os.close(status_fd)
            self._run_child(name, channel_fd, table_fd)
        self._status_fds[pid] = status_fd
        _write_line(status_fd, pid)
        os.close(channel_fd)
        os.close(table_fd)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def _run_child(self, name: str, channel_fd: int, table_fd: int) -> NoReturn:
        try:
            self._control.close()
            for fd in self._status_fds.values():
                os.close(fd)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
            gc.enable()
            run_supervised(name, channel_fd, table_fd)
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _reap(self, *_: object) -> None:
        for pid in list(self._status_fds):
            with suppress(ChildProcessError):  # a nested call of this handler has reaped it
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    status_fd = self._status_fds.pop(pid)
                    _write_line(status_fd, os.waitstatus_to_exitcode(status))
                    os.close(status_fd)


def _preload(modules: Sequence[str]) -> None:
    for module in modules:
        with suppress(Exception):  # the stage meets the same error, and reports it
            importlib.import_module(module)
        if module == "torch":
            sys.modules["torch"].set_num_threads(1)  # so that arithmetic in a later import starts no thread
    gc.freeze()  # a collection writes to every object that it visits, which would copy their pages


def _write_line(fd: int, number: int) -> None:
    with suppress(BrokenPipeError):
        os.write(fd, b"%d\n" % number)


if __name__ == "__main__":
    setproctitle("voxmesh fork server")
    gc.disable()
    ForkServer(socket.socket(fileno=int(sys.argv[1]))).serve()
    os._exit(0)
