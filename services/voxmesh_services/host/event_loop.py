"""An event loop that can wake less often, as a network card coalesces its interrupts.

Waking a process for one small message costs more than handling it: two context switches, and cold caches.
"""

import asyncio
import selectors
import time
from collections.abc import Callable
from typing import Any

COALESCE_SECONDS = 0.005


class _CoalescingSelector(selectors.DefaultSelector):
    def __init__(self) -> None:
        super().__init__()
        self.may_coalesce: Callable[[], bool] = lambda: False
        self._woke_at = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, Any]]:
        if timeout == 0 or not self.may_coalesce():
            return super().select(timeout)
        if ready := super().select(0):
            return ready
        pause_seconds = self._woke_at + COALESCE_SECONDS - time.monotonic()
        if pause_seconds > 0:
            time.sleep(pause_seconds if timeout is None else min(pause_seconds, timeout))
            timeout = timeout and max(0, timeout - pause_seconds)
        ready = super().select(timeout)
        self._woke_at = time.monotonic()
        return ready


class CoalescingEventLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._coalescing_selector = _CoalescingSelector()
        super().__init__(self._coalescing_selector)

    def coalesce_while(self, condition: Callable[[], bool]) -> None:
        """While `condition` holds, input wakes the loop at most once in `COALESCE_SECONDS`.

        The loop never sleeps while it has work, and timers are not delayed.
        """
        self._coalescing_selector.may_coalesce = condition
