"""Events on their way to a live client."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Generic, Self, TypeVar

from voxmesh.errors import Cancelled, MeshError, TimedOut
from voxmesh.v1.live_pb2 import LiveEvent
from voxmesh_services.host.timeout import ReusableTimeout

T = TypeVar("T", str, LiveEvent)
MAX_PENDING_EVENTS = 32
MAX_PENDING_BYTES = 2**20


class Outbox(Generic[T]):
    """`put` never waits, so events keep the order of their causes. Producers await `drain`, which bounds the queue.

    Once the client has hung up or has stopped reading, the context's block is cancelled, and the context raises.
    """

    def __init__(self, write: Callable[[T], Awaitable[Any]], stall_seconds: float) -> None:
        self._write: Callable[[T], Awaitable[Any]] = write
        self._stall_seconds = stall_seconds
        self._events: deque[tuple[T, int]] = deque()  # each with its size
        self._num_bytes = 0
        self._filled = asyncio.Event()
        self._written = asyncio.Event()
        self._error: MeshError | None = None

    async def __aenter__(self) -> Self:
        self._context = self._writing()
        await self._context.__aenter__()
        return self

    async def __aexit__(self, *raised: Any) -> None:
        await self._context.__aexit__(*raised)

    @asynccontextmanager
    async def _writing(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as block:
                writer = asyncio.create_task(self._write_all(block))
                try:
                    yield
                    await self.drain(0)
                finally:
                    writer.cancel()
        except TimeoutError:
            if self._error is None:
                raise
            raise self._error from None

    def put(self, event: T) -> None:
        size = len(event) if isinstance(event, str) else event.ByteSize()
        self._events.append((event, size))
        self._num_bytes += size
        self._filled.set()

    async def drain(self, max_pending: int = MAX_PENDING_EVENTS) -> None:
        while len(self._events) > max_pending or self._num_bytes > MAX_PENDING_BYTES:
            self._written.clear()
            await self._written.wait()

    async def _write_all(self, block: asyncio.Timeout) -> None:
        limit = ReusableTimeout(self._stall_seconds, "the client read nothing")
        try:
            while await self._filled.wait():
                self._filled.clear()
                while self._events:
                    with limit:
                        await self._write(self._events[0][0])
                    self._num_bytes -= self._events.popleft()[1]
                    self._written.set()
        except TimedOut as error:
            self._error = error
        except Exception:
            self._error = Cancelled("the client hung up")
        finally:
            limit.close()
        block.reschedule(0)
