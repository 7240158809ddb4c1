"""The queue in which a listener waits, briefly, until the mesh has capacity for it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from voxmesh.core.metrics import REFUSED
from voxmesh.errors import Overloaded, TimedOut
from voxmesh_services.gateway.routing.capacity import CapacityEstimator, Playback

NEW_REQUEST_WAIT_SECONDS = 10.0  # only the last of a burst wait this long
TURN_WAIT_SECONDS = 20.0
BACKLOG_SECONDS = 1.0  # once someone has waited this long, a new request is refused at once
RECHECK_SECONDS = 0.02


@dataclass(eq=False)
class QueuedListener:
    queued_at: float
    awaits_text: Callable[[], bool]
    admitted: asyncio.Future[Playback]


class Admission:
    """A turn of an open conversation goes before any new request. Unless `enforced`, load is only measured."""

    def __init__(
        self,
        enforced: bool,
        count_requests: Callable[[], int],
        expected_listeners: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._enforced = enforced
        self._clock = clock
        self._turns: deque[QueuedListener] = deque()
        self._new_requests: deque[QueuedListener] = deque()
        self._recheck: asyncio.TimerHandle | None = None
        self.estimator = CapacityEstimator(clock(), lambda: count_requests() - self.num_waiting, expected_listeners)

    @property
    def num_waiting(self) -> int:
        return len(self._turns) + len(self._new_requests)

    def utilization(self) -> float:
        return self.estimator.utilization(self._clock(), self.num_waiting)

    def refuse_if_backlogged(self) -> None:
        now = self._clock()
        if any(queue and now - queue[0].queued_at > BACKLOG_SECONDS for queue in (self._turns, self._new_requests)):
            raise _refusal()

    async def admit(self, is_turn: bool, awaits_text: Callable[[], bool], expires_at: float | None = None) -> Playback:
        """Wait until a spoken reply may start. The caller must remove the listener from `estimator` at its end."""
        now = self._clock()
        if not self.num_waiting and (not self._enforced or self.estimator.can_admit(now)):
            return self.estimator.add(now, awaits_text)
        try:
            async with asyncio.timeout(expires_at and expires_at - now):
                return await self._wait(is_turn, awaits_text)
        except TimeoutError:
            raise TimedOut("the request's deadline passed while it waited to be admitted") from None

    async def _wait(self, is_turn: bool, awaits_text: Callable[[], bool]) -> Playback:
        if not is_turn:
            self.refuse_if_backlogged()
        queue = self._turns if is_turn else self._new_requests
        waiter = QueuedListener(self._clock(), awaits_text, asyncio.get_running_loop().create_future())
        queue.append(waiter)
        self._admit_waiters()
        try:
            return await asyncio.shield(waiter.admitted)
        except asyncio.CancelledError:
            if not waiter.admitted.done():
                queue.remove(waiter)
            elif not waiter.admitted.exception():
                self.estimator.remove(self._clock(), waiter.admitted.result(), keeps_playing=False)
            raise

    def _admit_waiters(self) -> None:
        now = self._clock()
        self.estimator.measure(now)
        for queue, wait_seconds in ((self._turns, TURN_WAIT_SECONDS), (self._new_requests, NEW_REQUEST_WAIT_SECONDS)):
            while queue and (not self._enforced or self.estimator.can_admit(now)):
                waiter = queue.popleft()
                waiter.admitted.set_result(self.estimator.add(now, waiter.awaits_text))
            while queue and now - queue[0].queued_at > wait_seconds:
                queue.popleft().admitted.set_exception(_refusal())
        if self._recheck:
            self._recheck.cancel()
        if self.num_waiting:
            self._recheck = asyncio.get_running_loop().call_later(RECHECK_SECONDS, self._admit_waiters)


def _refusal() -> Overloaded:
    REFUSED.labels("gateway", "no_slack").inc()
    return Overloaded("the mesh is speaking to as many listeners as it can without gaps; try again shortly")
