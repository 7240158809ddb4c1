"""Tasks that do not die in silence."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from traceback import format_tb
from typing import Any

from voxmesh.errors import MeshError

log = logging.getLogger(__name__)


async def run_together(*coroutines: Coroutine[Any, Any, None]) -> None:
    """The first to fail cancels the rest, and its error is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        while isinstance(first, ExceptionGroup):  # from a group inside one of the tasks
            first = first.exceptions[0]
        raise first from first.__cause__


async def wait_until_set(event: asyncio.Event, timeout_seconds: float) -> None:
    """Returns at the timeout too, and clears the event.

    Never use `asyncio.wait_for`: in Python 3.11 it swallows a cancellation that comes just as its work ends.
    """
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            await event.wait()
    event.clear()


def internal_error(what: str, error: BaseException) -> MeshError:
    """Log a fault of ours. The exception's own text may quote a user's, so only the caller gets it."""
    log.error("%s failed: %s\n%s", what, type(error).__name__, "".join(format_tb(error.__traceback__)))
    return MeshError(f"{what} failed: {type(error).__name__}: {error}")
