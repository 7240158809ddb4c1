"""Time slicing for work that may be too long for one step of a stage."""

import time
from collections.abc import Generator, Iterable, Sequence
from typing import Generic, TypeVar

from voxmesh.errors import MeshError
from voxmesh.runtime.cores import rebalance_threads

T = TypeVar("T")
Sliceable = Generator[None, None, T]  # a computation that yields wherever it can be paused, and returns its result


class SlicedWork(Generic[T]):
    result: T  # set once `done` is true

    def __init__(self, parts: Sliceable[T]) -> None:
        self._parts = parts
        self.done = False

    def advance(self, seconds: float) -> None:
        """Run at least one part, and more until `seconds` have passed."""
        stop_at = time.monotonic() + seconds
        try:
            next(self._parts)
            while time.monotonic() < stop_at:
                rebalance_threads()
                next(self._parts)
        except StopIteration as stop:
            self.result = stop.value
            self.done = True


def advance_in_order(works: Iterable[SlicedWork[T]], seconds: float) -> None:
    """Run each computation to its end before starting the next, and stop once `seconds` have passed."""
    stop_at = time.monotonic() + seconds
    for work in works:
        work.advance(stop_at - time.monotonic())
        if time.monotonic() >= stop_at:
            break


def finish_together(works: Sequence[SlicedWork[T]]) -> dict[SlicedWork[T], MeshError]:
    """Run one part of each computation in turn, until all have ended. Return the error of each that failed."""
    errors = {}
    while works:
        for work in works:
            try:
                work.advance(0)
            except MeshError as error:
                errors[work] = error
        works = [work for work in works if not work.done and work not in errors]
    return errors


def run_to_end(parts: Sliceable[T]) -> T:
    work = SlicedWork(parts)
    work.advance(float("inf"))
    return work.result
