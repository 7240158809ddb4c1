"""The queue in which a listener waits, briefly, until the mesh has slack for it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from voxmesh.core.metrics import REFUSED
from voxmesh.errors import Overloaded, TimedOut
from voxmesh_services.gateway.routing.slack import Playback, Slack

NEWCOMER_WAIT_SECONDS = 10.0  # only the last of a burst wait this long
TURN_WAIT_SECONDS = 20.0
STANDING_SECONDS = 1.0  # once someone has waited this long, a newcomer is refused at once
RECHECK_SECONDS = 0.02


@dataclass(eq=False)
class Waiter:
    since: float
    awaits_text: Callable[[], bool]
    admitted: asyncio.Future[Playback]


class Admission:
    """A turn of an open conversation goes before any newcomer. If not `enforced`, it only measures."""

    def __init__(
        self,
        enforced: bool,
        count_requests: Callable[[], int],
        expected_listeners: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._enforced = enforced
        self._clock = clock
        self._turns: deque[Waiter] = deque()
        self._newcomers: deque[Waiter] = deque()
        self._recheck: asyncio.TimerHandle | None = None
        self.slack = Slack(clock(), lambda: count_requests() - self.num_waiting, expected_listeners)

    @property
    def num_waiting(self) -> int:
        return len(self._turns) + len(self._newcomers)

    def used_share(self) -> float:
        return self.slack.used_share(self._clock(), self.num_waiting)

    def check_open_to_newcomers(self) -> None:
        now = self._clock()
        if any(queue and now - queue[0].since > STANDING_SECONDS for queue in (self._turns, self._newcomers)):
            raise _refusal()

    async def admit(self, is_turn: bool, awaits_text: Callable[[], bool], expires_at: float | None = None) -> Playback:
        """Wait until a spoken reply may start. The caller must remove the listener from `slack` when it ends."""
        now = self._clock()
        if not self.num_waiting and (not self._enforced or self.slack.has_room(now)):
            return self.slack.add(now, awaits_text)
        try:
            async with asyncio.timeout(expires_at and expires_at - now):
                return await self._wait(is_turn, awaits_text)
        except TimeoutError:
            raise TimedOut("the request's deadline passed while it waited to be admitted") from None

    async def _wait(self, is_turn: bool, awaits_text: Callable[[], bool]) -> Playback:
        if not is_turn:
            self.check_open_to_newcomers()
        queue = self._turns if is_turn else self._newcomers
        waiter = Waiter(self._clock(), awaits_text, asyncio.get_running_loop().create_future())
        queue.append(waiter)
        self._serve_queues()
        try:
            return await asyncio.shield(waiter.admitted)
        except asyncio.CancelledError:
            if not waiter.admitted.done():
                queue.remove(waiter)
            elif not waiter.admitted.exception():
                self.slack.remove(self._clock(), waiter.admitted.result(), plays_on=False)
            raise

    def _serve_queues(self) -> None:
        now = self._clock()
        self.slack.measure(now)
        for queue, wait_seconds in ((self._turns, TURN_WAIT_SECONDS), (self._newcomers, NEWCOMER_WAIT_SECONDS)):
            while queue and (not self._enforced or self.slack.has_room(now)):
                waiter = queue.popleft()
                waiter.admitted.set_result(self.slack.add(now, waiter.awaits_text))
            while queue and now - queue[0].since > wait_seconds:
                queue.popleft().admitted.set_exception(_refusal())
        if self._recheck:
            self._recheck.cancel()
        if self.num_waiting:
            self._recheck = asyncio.get_running_loop().call_later(RECHECK_SECONDS, self._serve_queues)


def _refusal() -> Overloaded:
    REFUSED.labels("gateway", "no_slack").inc()
    return Overloaded("the mesh is speaking to as many listeners as it can without gaps; try again shortly")
