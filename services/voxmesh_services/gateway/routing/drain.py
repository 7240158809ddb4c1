"""Graceful shutdown: the gateway admits nothing new, and lets its calls go on until they end or the time is up."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from voxmesh.errors import Reason, Unavailable

DRAIN_POLL_SECONDS = 0.1
GOODBYE_SECONDS = 1  # a connection is ended this long before the gateway would cut it, so that its client is told why


class Drain:
    def __init__(self) -> None:
        self._begun = asyncio.Event()
        self.deadline = math.inf
        self.last_turn_deadline = math.inf  # a call that is in a turn at the deadline may go on until then

    @property
    def has_begun(self) -> bool:
        return self._begun.is_set()

    def begin(self, seconds: float, last_turn_seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self.last_turn_deadline = self.deadline + last_turn_seconds
        self._begun.set()

    def hang_up_when_idle(self, is_busy: Callable[[], bool]) -> AbstractAsyncContextManager[None]:
        """Wrap the handler of a connection that loses nothing when it is closed between two requests."""
        return self._hang_up_unless(lambda now: is_busy() and now < self.deadline - GOODBYE_SECONDS)

    def hang_up_when_time_is_up(self, is_busy: Callable[[], bool]) -> AbstractAsyncContextManager[None]:
        """Wrap a call's handler. Once the time is up, the call is ended between two turns."""
        return self._hang_up_unless(
            lambda now: now < self.deadline or (is_busy() and now < self.last_turn_deadline - GOODBYE_SECONDS)
        )

    @asynccontextmanager
    async def _hang_up_unless(self, may_go_on: Callable[[float], bool]) -> AsyncIterator[None]:
        """During a drain, end the block with `Unavailable` as soon as it may not go on."""

        async def watch(timeout: asyncio.Timeout) -> None:
            await self._begun.wait()
            while may_go_on(time.monotonic()):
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
