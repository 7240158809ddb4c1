"""Helpers for asyncio tasks, which make sure that a task's error is raised or logged."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing, suppress
from traceback import format_tb
from typing import Any, TypeVar

from voxmesh.errors import MeshError

log = logging.getLogger(__name__)
T = TypeVar("T")


async def run_together(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run the coroutines concurrently. The first to fail cancels the rest, and its error is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        while isinstance(first, ExceptionGroup):  # from a group inside one of the tasks
            first = first.exceptions[0]
        raise first from first.__cause__


async def merge(*streams: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
    """Yield items as they come from any of the streams. The first error ends them all."""
    arrived: asyncio.Queue[T | Exception | None] = asyncio.Queue(1)

    async def pump(items: AsyncGenerator[T, None]) -> None:
        try:
            async with aclosing(items):
                async for item in items:
                    await arrived.put(item)
        except Exception as error:
            await arrived.put(error)
        else:
            await arrived.put(None)

    pumps = [asyncio.create_task(pump(items)) for items in streams]
    try:
        for _ in pumps:
            while (item := await arrived.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in pumps:
            task.cancel()


async def wait_until_set(event: asyncio.Event, timeout_seconds: float) -> None:
    """Wait until the event is set or the timeout passes, and then clear the event.

    Never use `asyncio.wait_for`: in Python 3.11 it swallows a cancellation that comes just as its work ends.
    """
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            await event.wait()
    event.clear()


def internal_error(what: str, error: BaseException) -> MeshError:
    """Log an unexpected exception without its message, which may quote a user's text. The caller gets the message."""
    log.error("%s failed: %s\n%s", what, type(error).__name__, "".join(format_tb(error.__traceback__)))
    return MeshError(f"{what} failed: {type(error).__name__}: {error}")
