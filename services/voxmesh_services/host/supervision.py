"""A process's side of being started by the launcher, and running one service until it is told to stop."""

import asyncio
import importlib
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from voxmesh.core.settings import Settings, Stage
from voxmesh.errors import StartupError
from voxmesh.runtime.tracing import export_spans
from voxmesh_services.host.monitoring import serve_metrics, set_up_logs

log = logging.getLogger(__name__)


class Supervisor:
    """For a process that was started by hand or as a pod: news goes to the log."""

    board_fd = -1
    seat = 0
    together: Sequence[Stage] = ()  # the stage processes that were started with this one

    def listening(self, **ports: int) -> None:
        log.info("listening: %s", ", ".join(f"{name} {port}" for name, port in ports.items()))

    def ready(self) -> None:
        log.info("ready")

    def alive(self) -> None:
        """Called every so often while the process is not stuck."""

    def failed(self, reason: str) -> None:
        log.error("failed to start: %s", reason)


class Parent(Supervisor):
    """The launcher. It sends one line on stdin and keeps that pipe open for as long as it lives."""

    def __init__(self) -> None:
        orders = json.loads(sys.stdin.readline())
        self.settings = Settings(**orders["settings"])
        self.board_fd, self.seat, self.together = orders["board_fd"], orders["seat"], orders["together"]
        self._news = os.fdopen(orders["news_fd"], "w", buffering=1)
        threading.Thread(target=self._exit_with_launcher, daemon=True).start()

    def _exit_with_launcher(self) -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    def listening(self, **ports: int) -> None:
        print(json.dumps(ports), file=self._news)

    def ready(self) -> None:
        print(json.dumps({"ready": True}), file=self._news)

    def alive(self) -> None:
        print("{}", file=self._news)

    def failed(self, reason: str) -> None:
        print(json.dumps({"error": reason}), file=self._news)


def run_service(name: str, settings: Settings, supervisor: Supervisor) -> NoReturn:
    """SIGTERM drains the service, and SIGINT stops it at once."""
    set_up_logs(name, settings)
    flush_spans = export_spans(name)
    service = importlib.import_module(f"voxmesh_services.{name}").Service(settings, supervisor)

    async def main() -> NoReturn:
        task = asyncio.create_task(service.run())
        draining: list[asyncio.Task[None]] = []

        async def drain() -> None:
            with suppress(TimeoutError):
                await asyncio.wait_for(service.drain(), settings.drain_seconds)
            if not task.cancelling():
                task.cancel()

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, lambda: draining.append(asyncio.create_task(drain())))
        loop.add_signal_handler(signal.SIGINT, task.cancel)
        status = 1
        try:
            serve_metrics(settings)
            await task
        except asyncio.CancelledError:
            status = 0
        except StartupError as error:
            supervisor.failed(str(error))
        except Exception as error:
            log.exception("stopped by an error")
            supervisor.failed(f"{type(error).__name__}: {error}")
        finally:
            flush_spans()
            os._exit(status)  # a normal exit would wait for a compute thread that may be loading or stuck

    asyncio.run(main())
