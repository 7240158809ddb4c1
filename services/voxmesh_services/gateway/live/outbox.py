"""Events on their way to a live client."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Self, TypeVar

from voxmesh.errors import Cancelled, MeshError, TimedOut
from voxmesh_services.host.timeout import ReusableTimeout

T = TypeVar("T")
MAX_PENDING_EVENTS = 32


class Outbox(Generic[T]):
    """`put` never waits, so events keep the order of their causes. Producers await `drain`, which bounds the queue."""

    def __init__(self, write: Callable[[T], Awaitable[Any]], stall_seconds: float) -> None:
        self._write = write
        self._stall_seconds = stall_seconds
        self._events: deque[T] = deque()
        self._filled = asyncio.Event()
        self._written = asyncio.Event()
        self._error: MeshError | None = None

    async def __aenter__(self) -> Self:
        self._writer = asyncio.create_task(self._write_all())
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                await self.drain(0)
        finally:
            self._writer.cancel()

    def put(self, event: T) -> None:
        self._events.append(event)
        self._filled.set()

    async def drain(self, max_pending: int = MAX_PENDING_EVENTS) -> None:
        while self._error is None and len(self._events) > max_pending:
            self._written.clear()
            await self._written.wait()
        if self._error:
            raise self._error

    async def _write_all(self) -> None:
        limit = ReusableTimeout(self._stall_seconds, "the client read nothing")
        try:
            while await self._filled.wait():
                self._filled.clear()
                while self._events:
                    with limit:
                        await self._write(self._events[0])
                    self._events.popleft()
                    self._written.set()
        except TimedOut as error:
            self._error = error
        except Exception:
            self._error = Cancelled("the client hung up")
        finally:
            limit.close()
        self._written.set()
