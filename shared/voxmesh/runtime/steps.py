"""A stage's steps: schedule, launch, collect. On a GPU the next is launched just before the last one ends."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from voxmesh.core.metrics import BATCH_ROWS, QUEUED, STEP_SECONDS
from voxmesh.errors import MeshError
from voxmesh.runtime.executor import StepQueue
from voxmesh.runtime.job import LiveJob
from voxmesh.runtime.worker import Worker
from voxmesh.scheduling.deadline import Priority, priority_of, rank

Batch = list[tuple[LiveJob, Any]]
# A step is launched this long before the one in flight is expected to end. An earlier launch would miss late arrivals.
LAUNCH_AHEAD_SECONDS = 0.003
# A job that is due sooner than this has no time for two large steps and then the later stages' steps.
LATENCY_CRITICAL_SECONDS = 0.09
ESTIMATE_GROWTH = 1.25  # a slow step raises the estimate by at most this factor, since a late launch idles the GPU


class JobOwner(Protocol):
    def ready_jobs(self) -> list[LiveJob]: ...

    def apply(self, job: LiveJob, change: Callable[..., None], *arguments: Any) -> None: ...

    def fail(self, jobs: Iterable[LiveJob], error: Exception) -> None: ...


@dataclass(slots=True)
class Step:
    batch: Batch
    priority: Priority
    costs: list[float]
    started_at: float  # when it was launched, or when the step before it ended
    latency_critical: set[LiveJob]  # on a GPU, the jobs whose output the next stage needs at once

    @property
    def size_class(self) -> int:
        """Steps whose costs lie between the same powers of two are expected to take equally long."""
        return int(sum(self.costs)).bit_length()


class StepLoop:
    """Call `advance` whenever a job may have changed. Without `by_deadline`, it is first come, first served."""

    def __init__(
        self,
        stage: str,
        worker: Worker[Any, Any],
        queue: StepQueue,
        owner: JobOwner,
        wake: Callable[[], None],
        by_deadline: bool,
        clock: Callable[[], float],
    ) -> None:
        self._worker = worker
        self._queue = queue
        # On a CPU, the host's work beside a step would take a core from it.
        self._max_in_flight = worker.max_steps_in_flight if queue.is_accelerator else 1
        self._owner = owner
        self._wake = queue.wake = wake
        self._by_deadline = by_deadline
        self._clock = clock
        self.in_flight: deque[Step] = deque()
        self.largest_batch = 0
        self._expected_seconds: dict[int, float] = {}  # by size class
        self._launch_timer: asyncio.TimerHandle | None = None
        self._queued = QUEUED.labels(stage)
        self._batch_rows = BATCH_ROWS.labels(stage)
        self._step_seconds = STEP_SECONDS.labels(stage)

    def advance(self) -> None:
        if self._can_launch():
            self._launch_next()
        self._queue.publish(max((step.priority for step in self.in_flight), default=None))

    def _is_latency_critical(self, job: LiveJob) -> bool:
        is_due = self._by_deadline and job.due_in_seconds < LATENCY_CRITICAL_SECONDS
        return not job.is_last_stage and (job.deadline.awaits_first_audio or is_due)

    def _count_new_requests(self) -> int:
        return sum(job.deadline.awaits_first_audio for job in self._owner.ready_jobs())

    def _can_launch(self) -> bool:
        """Whether the next step may be launched now. If it is only too early, this sets a timer.

        No step is queued behind one with latency-critical jobs, since the next stage is about to need the device for
        them. The exception is when more than twice as many new requests are waiting here.
        """
        if not self.in_flight:
            return True
        step = self.in_flight[0]
        if len(self.in_flight) >= self._max_in_flight:
            return False
        launch_at = step.started_at + self._estimate(step.size_class) - LAUNCH_AHEAD_SECONDS
        if (seconds := launch_at - time.monotonic()) <= 0:
            return not step.latency_critical or self._count_new_requests() > 2 * len(step.latency_critical)
        if self._launch_timer is None:
            self._launch_timer = asyncio.get_running_loop().call_later(seconds, self._on_launch_timer)
        return False

    def _estimate(self, size_class: int) -> float:
        """A step of a size not yet seen is expected to take as long as the next smaller size."""
        known = max((smaller for smaller in self._expected_seconds if smaller <= size_class), default=None)
        return 0 if known is None else self._expected_seconds[known]

    def _on_launch_timer(self) -> None:
        self._launch_timer = None
        self._wake()

    def _launch_next(self) -> None:
        now = self._clock()
        ready = self._owner.ready_jobs()
        batch, priority = self._schedule(ready, now)
        self._count_queue_time(ready, batch, now)
        if not batch:
            return
        self.largest_batch = max(self.largest_batch, len(batch))
        rows = [row for _, row in batch]
        latency_critical = {job for job, _ in batch if self._queue.is_accelerator and self._is_latency_critical(job)}
        costs = list(map(self._worker.cost, rows))
        self.in_flight.append(Step(batch, priority, costs, time.monotonic(), latency_critical))
        self._queue.publish(max(step.priority for step in self.in_flight))
        self._queue.submit(partial(self._worker.launch, rows), self._collect)
        if self._can_launch():
            self._wake()

    def _schedule(self, ready: list[LiveJob], now: float) -> tuple[Batch, Priority]:
        """Make a step for the urgent jobs. If the worker holds them back for a longer chunk, try the later ones."""
        horizons = self._queue.horizons
        while ready:
            urgent = rank(ready, now, horizons) if self._by_deadline else ready
            priority = Priority.NEAR_UNDERRUN
            if self._by_deadline:
                priority = priority_of(urgent, horizons, self._worker.makes_speech)
            if not self._queue.may_launch(priority, now):
                return [], priority
            takes_all = self._worker.takes_all_jobs or priority == Priority.CAN_WAIT
            if (batch := self._choose(ready if takes_all else urgent)) or takes_all:
                return batch, priority
            ready = ready[len(urgent) :]
        self._queue.stop_yielding()
        return [], Priority.CAN_WAIT

    def _choose(self, jobs: list[LiveJob]) -> Batch:
        """If the worker fails, it may have changed any of the jobs that it was given, so they all end."""
        try:
            return self._worker.choose(jobs)  # type: ignore[return-value]
        except Exception as error:
            self._owner.fail(jobs, error)
            return []

    def _count_queue_time(self, ready: Sequence[LiveJob], batch: Batch, now: float) -> None:
        """Time does not count as queueing while the stage is idle and the worker holds a job back by choice."""
        queued_at = now if batch or self.in_flight or self._queue.is_yielding else None
        for job in ready:
            if job.queued_at is not None:
                job.queue_seconds += now - job.queued_at
            job.queued_at = queued_at
        chosen = {job for job, _ in batch}
        for job in chosen:
            job.queued_at = None
        self._queued.set(len(ready) - len(chosen) if batch else 0)

    def _collect(self, results: Sequence[Any] | Exception, ended_at: float) -> None:
        step = self.in_flight.popleft()
        if self._launch_timer:
            self._launch_timer.cancel()
            self._launch_timer = None
        if self.in_flight:
            self.in_flight[0].started_at = max(self.in_flight[0].started_at, ended_at)
        if not isinstance(results, Exception) and len(results) != len(step.batch):
            results = AssertionError(f"{len(results)} results for {len(step.batch)} rows")
        if isinstance(results, Exception):
            self._owner.fail([job for job, _ in step.batch], results)
        else:
            self._count_step_time(step, ended_at - step.started_at)
            self._record(step, results)
        self._wake()

    def _count_step_time(self, step: Step, seconds: float) -> None:
        expected = self._expected_seconds.get(step.size_class, seconds)
        self._expected_seconds[step.size_class] = min(seconds, ESTIMATE_GROWTH * expected)
        self._batch_rows.observe(len(step.batch))
        self._step_seconds.observe(seconds)
        now = self._clock()
        seconds_per_cost = seconds / sum(step.costs)
        for (job, _), cost in zip(step.batch, step.costs, strict=True):
            job.deadline.charge(now, cost * seconds_per_cost)
        for job in {job for job, _ in step.batch}:
            job.count_step(seconds, len(step.batch))

    def _record(self, step: Step, results: Sequence[Any]) -> None:
        apply = self._owner.apply
        record = self._worker.record
        for (job, row), result in zip(step.batch, results, strict=True):
            if job.released:
                continue
            if isinstance(result, MeshError):
                self._owner.fail([job], result)
            else:
                apply(job, record, job, row, result)
        if not all(job.deadline.awaits_first_audio for job in step.latency_critical):
            self._queue.hand_off()
