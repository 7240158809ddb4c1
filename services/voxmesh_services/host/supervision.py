"""Running one service until it is told to stop, and reporting its state to whoever started it."""

import asyncio
import logging
import os
import signal
from collections.abc import Sequence
from typing import NoReturn, Protocol

from voxmesh.core.settings import Settings, Stage
from voxmesh.errors import StartupError
from voxmesh.runtime.tracing import export_spans
from voxmesh_services.host.event_loop import CoalescingEventLoop
from voxmesh_services.host.monitoring import serve_metrics, set_up_logs

log = logging.getLogger(__name__)


class Service(Protocol):
    async def run(self) -> None: ...

    async def drain(self) -> None:
        """Admit nothing more, and return once the work is done or --drain-seconds have passed."""


class Supervisor:
    """Takes a service's reports of its state. This base class, for a process started by hand or as a pod, logs them."""

    table_fd = -1  # the file of the `StageTable`, if there is one
    slot = 0  # the service's row in that table
    launched_stages: Sequence[Stage] = ()  # the stage processes that were started with this one

    def listening(self, **ports: int) -> None:
        log.info("listening: %s", ", ".join(f"{name} {port}" for name, port in ports.items()))

    def ready(self) -> None:
        log.info("ready")

    def alive(self) -> None:
        """Called every `heartbeat_seconds` while the process is not stuck."""

    def failed(self, reason: str) -> None:
        log.error("failed: %s", reason)


def heartbeat_seconds(settings: Settings) -> float:
    return min(5.0, settings.step_seconds / 4)


def run_service(name: str, service: Service, settings: Settings, supervisor: Supervisor) -> NoReturn:
    """SIGTERM drains the service, and SIGINT stops it at once."""
    set_up_logs(name, settings)
    flush_spans = export_spans(name)

    async def drain_on(terminated: asyncio.Event, running: asyncio.Task[None]) -> None:
        await terminated.wait()
        await service.drain()
        stop(running)

    def stop(running: asyncio.Task[None]) -> None:
        if not running.cancelling():
            running.cancel()

    async def main() -> NoReturn:
        loop = asyncio.get_running_loop()
        terminated = asyncio.Event()
        status = 1
        try:
            serve_metrics(settings)
            async with asyncio.TaskGroup() as tasks:
                running = tasks.create_task(service.run())
                draining = tasks.create_task(drain_on(terminated, running))
                running.add_done_callback(lambda _: draining.cancel())
                loop.add_signal_handler(signal.SIGTERM, terminated.set)
                loop.add_signal_handler(signal.SIGINT, stop, running)
            status = 0
        except* StartupError as errors:
            supervisor.failed(str(errors.exceptions[0]))
        except* Exception as errors:
            error = errors.exceptions[0]
            log.error("stopped by an error", exc_info=error)
            supervisor.failed(f"{type(error).__name__}: {error}")
        finally:
            flush_spans()
            os._exit(status)  # a normal exit would wait for a compute thread that may be loading or stuck

    with asyncio.Runner(loop_factory=CoalescingEventLoop) as runner:
        runner.run(main())
