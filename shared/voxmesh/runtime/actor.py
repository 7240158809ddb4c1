"""The actor: the one owner of a stage's jobs. `Mailbox` feeds it their frames, and `StepLoop` runs their steps."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from voxmesh.core.limits import check_options
from voxmesh.core.tasks import internal_error, run_together
from voxmesh.errors import MeshError, Overloaded, TimedOut, Unavailable
from voxmesh.runtime.cores import lower_priority
from voxmesh.runtime.executor import DeviceLost, StepQueue
from voxmesh.runtime.job import LiveJob
from voxmesh.runtime.mailbox import Mailbox
from voxmesh.runtime.output import TextFlusher
from voxmesh.runtime.steps import StepLoop
from voxmesh.runtime.worker import Worker
from voxmesh.transport.stage import StageTransport
from voxmesh.transport.stream import Outcome
from voxmesh.v1.types_pb2 import Finish

TICK_SECONDS = 0.05  # while there are jobs, timeouts and deadlines are checked this often


def _is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator raises a plain `RuntimeError`, which only its own name in the text identifies."""
    torch = sys.modules.get("torch")
    kinds = (MemoryError, torch.OutOfMemoryError) if torch else MemoryError
    return isinstance(error, kinds) or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))


class Actor:
    """Runs one worker, whose frames come through `transport` and whose steps run on `queue`.

    If the device is lost, `serve` raises, and the gateway resumes the jobs on another replica.
    """

    def __init__(
        self,
        stage: str,
        worker: Worker[Any, Any],
        queue: StepQueue,
        transport: StageTransport,
        max_jobs: int = 256,
        lease_seconds: float = 10.0,
        by_deadline: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.stage = stage
        self.worker = worker
        self.transport = transport
        self.horizons = queue.horizons
        self.clock = clock
        self._queue = queue
        self._max_jobs = max_jobs
        self.jobs: dict[tuple[str, int], LiveJob] = {}  # by request id and epoch
        self.steps = StepLoop(stage, worker, queue, self, self._wake, by_deadline, clock)
        self.text_flusher = TextFlusher()
        self.draining = False
        self._loop = asyncio.get_running_loop()
        self._fatal_error: asyncio.Future[None] = self._loop.create_future()
        self._wake_is_scheduled = False
        self._tick: asyncio.TimerHandle | None = None

        def enter_background_thread() -> None:
            queue.enter_thread()
            lower_priority()

        self.prepare_threads: Executor = ThreadPoolExecutor(4, "prepare", queue.enter_thread)
        self.background_threads: Executor = ThreadPoolExecutor(2, "background", enter_background_thread)
        self._mailbox = Mailbox(self, lease_seconds)

    @property
    def step_started_at(self) -> float | None:
        return self.steps.in_flight[0].started_at if self.steps.in_flight else None

    async def serve(self) -> None:
        async def raise_fatal_error() -> None:
            await self._fatal_error

        try:
            await run_together(raise_fatal_error(), self._mailbox.expire_leases())
        finally:
            self._fatal_error.cancel()
            for job in list(self.jobs.values()):
                self.end(job, Unavailable(f"the {self.stage} is shutting down"))
            self.transport.close()
            self._queue.close()
            self.prepare_threads.shutdown(wait=False, cancel_futures=True)
            self.background_threads.shutdown(wait=False, cancel_futures=True)
            await self.worker.close()

    def _stop(self, error: Exception) -> None:
        if not self._fatal_error.done():
            self._fatal_error.set_exception(error)

    def _wake(self) -> None:
        """Schedule the next step once this iteration of the event loop has made all its changes."""
        if not self._wake_is_scheduled:
            self._wake_is_scheduled = True
            self._loop.call_soon(self._advance)

    def _advance(self) -> None:
        self._wake_is_scheduled = False
        if self._fatal_error.done():
            return
        try:
            self.steps.advance()
        except Exception as error:
            self._stop(error)
        if self.jobs and self._tick is None:
            self._tick = self._loop.call_later(TICK_SECONDS, self._on_tick)

    def _on_tick(self) -> None:
        self._tick = None
        now = self.clock()
        for job in [job for job in self.jobs.values() if job.expires_at < now]:
            self.end(job, TimedOut(f"the request's deadline passed in the {self.stage}"))
        self._wake()

    def ready_jobs(self) -> list[LiveJob]:
        has_work = self.worker.has_work
        return [job for job in self.jobs.values() if job.runnable and has_work(job)]

    def add(self, job: LiveJob) -> None:
        self.jobs[job.key] = job
        self.apply(job, self._admit, job)

    def _admit(self, job: LiveJob) -> None:
        if self.draining:
            raise Unavailable(f"the {self.stage} is shutting down")
        if len(self.jobs) > self._max_jobs:
            raise Overloaded(f"the {self.stage} holds its limit of {self._max_jobs} requests")
        check_options(job.options)
        job.state = self.worker.open(job.options)
        job.confirm_open()

    def apply(self, job: LiveJob, change: Callable[..., None], *arguments: Any) -> None:
        """Make a change to a job, then give the worker the job's input that now fits. An error ends only this job."""
        try:
            change(*arguments)
            if job.inbox:
                self._feed_worker(job)
            if job.released:
                self._close_if_acknowledged(job)
        except Exception as error:
            self.end(job, self._to_mesh_error(error))
        self._wake()

    def _feed_worker(self, job: LiveJob) -> None:
        while job.inbox and not job.released:
            chunk = job.inbox[0]
            if isinstance(chunk, Finish):
                job.inbox.clear()
                job.input_ended = True
                self.worker.end_input(job)
            elif self.worker.has_room(job):
                if chunk.trail:
                    job.record_for_replay(chunk.trail)
                self.worker.accept(job, chunk)
                job.inbox.popleft()
                job.input.consumed()
            else:
                break
        if job.queued_at is None and not job.num_steps and self.steps.in_flight and not job.released:
            job.queued_at = self.clock()  # the job's first input has come during a step, so it starts to queue now

    def fail(self, jobs: Iterable[LiveJob], error: Exception) -> None:
        if isinstance(error, DeviceLost):
            return self._stop(error)
        failure = self._to_mesh_error(error)
        for job in jobs:
            if not job.released:
                self.end(job, failure)

    def _to_mesh_error(self, error: Exception) -> MeshError:
        if isinstance(error, MeshError):
            return error
        failure = internal_error(f"the {self.stage}", error)
        if _is_out_of_memory(error):
            failure = Overloaded(f"the {self.stage} ran out of memory in this request's step")
        failure.stage = self.stage
        return failure

    def end(self, job: LiveJob, outcome: Outcome) -> None:
        """Release a job. Finish, cancel and error all take this path."""
        job.outcome = outcome
        if not job.released:
            job.released = True
            job.report_timing()
            job.input.decline()
            job.cancel_pending_work()
            if job.state is not None:
                self.worker.release(job)
                job.state = None
        job.output.stream.end(outcome)
        self._close_if_acknowledged(job)
        self._wake()

    def _close_if_acknowledged(self, job: LiveJob) -> None:
        """Report a released job's outcome only after the next stage has acknowledged its output, and then forget it."""
        error = job.outcome if isinstance(job.outcome, MeshError) else None
        if job.outcome is not None and job.output.stream.closed and (job.next_stage_is_done or error):
            job.reports.stream.end(job.outcome)
            if job.reports.stream.closed and self.jobs.get(job.key) is job:
                del self.jobs[job.key]
                times = {"compute_seconds": job.compute_seconds, "queue_seconds": job.queue_seconds}
                job.trace.close(error, epoch=job.key.epoch, steps=job.num_steps, **times)
