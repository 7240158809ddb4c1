"""Graceful shutdown: the gateway admits nothing new, and ends each conversation at its next idle moment."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from voxmesh.errors import Reason, Unavailable

DRAIN_POLL_SECONDS = 0.1


class Drain:
    def __init__(self) -> None:
        self._begun = asyncio.Event()
        self._deadline = math.inf

    @property
    def has_begun(self) -> bool:
        return self._begun.is_set()

    def begin(self, grace_seconds: float) -> None:
        """A conversation that is still busy after `grace_seconds` is ended anyway."""
        self._deadline = time.monotonic() + grace_seconds
        self._begun.set()

    @asynccontextmanager
    async def hang_up_when_idle(self, is_busy: Callable[[], bool]) -> AsyncIterator[None]:
        """Wrap a conversation's handler, so that a drain ends it with `Unavailable`."""

        async def watch(timeout: asyncio.Timeout) -> None:
            await self._begun.wait()
            while is_busy() and time.monotonic() < self._deadline:
                await asyncio.sleep(DRAIN_POLL_SECONDS)
            timeout.reschedule(0)

        try:
            async with asyncio.timeout(None) as timeout:
                watcher = asyncio.create_task(watch(timeout))
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not timeout.expired():
                raise
            raise Unavailable("the gateway is shutting down; connect again", reason=Reason.DRAINING) from None
