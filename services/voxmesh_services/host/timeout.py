"""A timeout for a wait that comes many times a second, such as each read or write of a stream."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from voxmesh.errors import ClientTimedOut


class ReusableTimeout:
    """A reusable timeout: each `with` block raises `TimedOut` after `seconds`. Call `close` after the last one.

    `asyncio.timeout` sets and cancels a timer for each wait, which costs as much as a short write. This keeps one timer
    for all of them. A wait is extended by another `seconds` whenever it would end while `is_extended`.
    """

    def __init__(self, seconds: float, what: str, is_extended: Callable[[], bool] = lambda: False) -> None:
        """`what` begins the error's message, as in "the client read nothing"."""
        self._seconds = seconds
        self._what = what
        self._is_extended = is_extended
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._waiting_task: asyncio.Task[Any] | None = None
        self._waiting_since = 0.0
        self._expired_task: asyncio.Task[Any] | None = None

    def __enter__(self) -> None:
        self._waiting_task = asyncio.current_task(self._loop)
        self._waiting_since = time.monotonic()
        if self._timer is None:
            self._timer = self._loop.call_later(self._seconds, self._check)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._waiting_task = None
        if task := self._expired_task:
            self._expired_task = None
            if task.uncancel() == 0 and kind is asyncio.CancelledError:  # otherwise someone else has cancelled it too
                raise ClientTimedOut(f"{self._what} for {self._seconds:g} s") from None

    def _check(self) -> None:
        self._timer = None
        if self._waiting_task is None:
            return
        waited_seconds = time.monotonic() - self._waiting_since
        if waited_seconds < self._seconds or self._is_extended():
            self._timer = self._loop.call_later(self._seconds - waited_seconds % self._seconds, self._check)
        else:
            self._expired_task = self._waiting_task
            self._expired_task.cancel()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
