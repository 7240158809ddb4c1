"""A conversation's background tasks."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from voxmesh.core.tasks import internal_error
from voxmesh.errors import MeshError

T = TypeVar("T")
Spawn = Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]


class BackgroundTasks:
    """An unexpected exception goes to `report`. A `MeshError` is reported by whoever awaits the task."""

    def __init__(self, report: Callable[[MeshError], None]) -> None:
        self._report = report
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def is_empty(self) -> bool:
        return not self._tasks

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, MeshError):
            self._report(internal_error("the conversation's task", error))

    async def wait(self) -> None:
        """Wait for every task, including those that are spawned meanwhile."""
        while tasks := [task for task in self._tasks if not task.done()]:
            await asyncio.wait(tasks)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
