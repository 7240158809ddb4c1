"""Sharing the cores among the stages of one machine."""

import os
import sys
import threading
from collections.abc import Callable

from voxmesh.runtime.stage_table import StageTable

BACKGROUND_NICENESS = 10
_this_thread = threading.local()


def rebalance_threads() -> None:
    """Divide the cores anew. A long step calls this between its slices, since other stages may start or stop."""
    if share := getattr(_this_thread, "share", None):
        share.divide()


def lower_priority() -> None:
    """Lower this thread's priority permanently, so that its background work does not slow any stage's steps."""
    if sys.platform == "linux":  # elsewhere the threads of a process have one priority
        os.nice(BACKGROUND_NICENESS)


def available_cores() -> int:
    """The physical cores, within the process's affinity and its container's CPU quota."""
    import joblib
    import psutil

    allowed = joblib.cpu_count()
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


class ThreadAllocator:
    """Gives a step its share of the cores: all of them when no other stage has work.

    More compute threads than cores is ten times slower, since OpenMP's waiting threads spin.
    """

    def __init__(self, cores: int, set_threads: Callable[[int], None], table: StageTable, slot: int = 0) -> None:
        self._cores = cores
        self._set_threads = set_threads
        self._slot = slot
        self._busy = table.busy
        self._threads = 0

    def claim(self, is_busy: bool = True) -> None:
        """Call this before each step. The stage stays marked as busy between steps, until `rest` is called."""
        self._busy[self._slot] = is_busy
        _this_thread.share = self
        self.divide()

    def divide(self) -> None:
        threads = max(1, self._cores // max(1, self._busy.tolist().count(1)))
        if threads != self._threads:
            self._threads = threads
            self._set_threads(threads)

    def rest(self) -> None:
        self._busy[self._slot] = 0
