"""Sharing the cores among the stages of one machine."""

import mmap
import os
from collections.abc import Callable

BOARD_BYTES = 256  # one per stage process


def available_cores() -> int:
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


class CoreShare:
    """Gives a step its share of the cores: all of them when no other stage has work.

    More compute threads than cores is ten times slower, since OpenMP's waiting threads spin. The stages
    mark themselves busy on a board, an unnamed file that they inherit from the launcher.
    """

    def __init__(
        self, cores: int, set_threads: Callable[[int], None], board_fd: int = -1, seat: int = 0
    ) -> None:
        self._cores, self._set_threads, self._seat = cores, set_threads, seat
        self._board = mmap.mmap(board_fd, BOARD_BYTES)
        self._threads = 0

    def claim(self) -> None:
        """Call before each step. The mark stays between steps, since that is just when the next stage starts."""
        self._board[self._seat] = 1
        threads = max(1, self._cores // self._board[:].count(1))
        if threads != self._threads:
            self._threads = threads
            self._set_threads(threads)

    def rest(self) -> None:
        self._board[self._seat] = 0
