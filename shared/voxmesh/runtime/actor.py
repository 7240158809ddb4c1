"""The actor: the one owner of a stage's requests. It takes their frames, and `StepLoop` runs their steps."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from google.protobuf.message import DecodeError
from zmq import ZMQError

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import check_options
from voxmesh.core.tasks import internal_error, run_together
from voxmesh.errors import Cancelled, MeshError, Overloaded, Reason, TimedOut, Unavailable
from voxmesh.runtime.cores import lower_priority
from voxmesh.runtime.executor import DeviceLost, StepQueue
from voxmesh.runtime.job import LiveJob
from voxmesh.runtime.steps import StepLoop
from voxmesh.runtime.worker import Worker
from voxmesh.transport.stage import Handlers, StageTransport
from voxmesh.transport.stream import Key, Outcome, Payload
from voxmesh.v1.stream_pb2 import Frame, Open
from voxmesh.v1.types_pb2 import Finish, Signal

OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # as torch says it of a GPU, and of a CPU
TICK_SECONDS = 0.05  # while there are jobs, what falls due with time alone is looked at this often


class Actor:
    """Runs one worker. Its mailbox is `transport`, and its steps run on `queue`.

    A job whose caller has been silent for `lease_seconds` is cancelled. If the device is lost, `serve` raises, and the
    jobs resume elsewhere.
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
        self._lease_seconds = lease_seconds
        self.jobs: dict[tuple[str, int], LiveJob] = {}  # by `Key`
        self.steps = StepLoop(stage, worker, queue, self, self._wake, by_deadline, clock)
        self.draining = False
        self._loop = asyncio.get_running_loop()
        self._fatal_error: asyncio.Future[None] = self._loop.create_future()
        self._heard_from: dict[bytes, float] = {}
        self._holding_text: dict[float, dict[LiveJob, None]] = {}  # by how long they hold it
        self._is_waking = False
        self._tick: asyncio.TimerHandle | None = None

        def enter_background_thread() -> None:
            queue.enter_thread()
            lower_priority()

        self.helpers: Executor = ThreadPoolExecutor(4, "prepare", queue.enter_thread)
        self.background: Executor = ThreadPoolExecutor(2, "background", enter_background_thread)
        transport.start(Handlers(self._receive, self._receive_from_next, self._lose_next))

    @property
    def step_started_at(self) -> float | None:
        return self.steps.in_flight[0].started_at if self.steps.in_flight else None

    async def serve(self) -> None:
        async def raise_fatal_error() -> None:
            await self._fatal_error

        try:
            await run_together(raise_fatal_error(), self._expire_leases())
        finally:
            self._fatal_error.cancel()
            for job in list(self.jobs.values()):
                self.end(job, Unavailable(f"the {self.stage} is shutting down"))
            self.transport.close()
            self._queue.close()
            self.helpers.shutdown(wait=False, cancel_futures=True)
            self.background.shutdown(wait=False, cancel_futures=True)
            await self.worker.close()

    def _stop(self, error: Exception) -> None:
        if not self._fatal_error.done():
            self._fatal_error.set_exception(error)

    def _wake(self) -> None:
        """Look for a step once this turn of the event loop has made all its changes."""
        if not self._is_waking:
            self._is_waking = True
            self._loop.call_soon(self._advance)

    def _advance(self) -> None:
        self._is_waking = False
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

    def send_text_soon(self, job: LiveJob) -> None:
        """The held text of all the jobs leaves together."""
        seconds = job.text_hold_seconds
        if seconds not in self._holding_text:
            self._holding_text[seconds] = {}
            self._loop.call_later(seconds, self._send_held_text, seconds)
        self._holding_text[seconds][job] = None

    def _send_held_text(self, seconds: float) -> None:
        for job in self._holding_text.pop(seconds):
            job.send_held_text()

    def ready_jobs(self) -> list[LiveJob]:
        has_work = self.worker.has_work
        return [job for job in self.jobs.values() if job.runnable and has_work(job)]

    def fail(self, jobs: Iterable[LiveJob], error: Exception) -> None:
        if isinstance(error, DeviceLost):
            return self._stop(error)
        failure = error if isinstance(error, MeshError) else self._internal(error)
        for job in jobs:
            if not job.released:
                self.end(job, failure)

    def _internal(self, error: Exception) -> MeshError:
        failure = internal_error(f"the {self.stage}", error)
        if isinstance(error, MemoryError) or any(words in str(error) for words in OUT_OF_MEMORY):
            failure = Overloaded(f"the {self.stage} ran out of memory in this request's step")
        failure.stage = self.stage
        return failure

    def attend(self, job: LiveJob, change: Callable[..., None], *arguments: Any) -> None:
        """Every change to a job goes through here: it then takes the input that fits, and an error ends it alone."""
        try:
            change(*arguments)
            if job.inbox:
                self._take_input(job)
            if job.released:
                self._settle(job)
        except MeshError as error:
            self.end(job, error)
        except Exception as error:
            self.end(job, self._internal(error))
        self._wake()

    def _take_input(self, job: LiveJob) -> None:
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
                job.inlet.consumed()
            else:
                break
        if job.queued_at is None and not job.steps and self.steps.in_flight and not job.released:
            job.queued_at = self.clock()  # its first work came during a step

    def end(self, job: LiveJob, outcome: Outcome) -> None:
        """The one release path."""
        job.outcome = outcome
        if not job.released:
            job.released = True
            job.report_timing()
            job.inlet.decline()
            job.cancel_pending_work()
            if job.state is not None:
                self.worker.release(job)
                job.state = None
        job.output.end(outcome)
        self._settle(job)
        self._wake()

    def _settle(self, job: LiveJob) -> None:
        """Report a released job's outcome only after the next stage has acknowledged its output, and then forget it."""
        error = job.outcome if isinstance(job.outcome, MeshError) else None
        if job.outcome is not None and job.output.closed and (job.answered or error):
            job.reports.end(job.outcome)
            if job.reports.closed and self.jobs.get(job.key) is job:
                del self.jobs[job.key]
                times = {"compute_seconds": job.compute_seconds, "queue_seconds": job.queue_seconds}
                job.record.close(error, epoch=job.key.epoch, steps=job.steps, **times)

    def _receive(self, peer: bytes, frame: Frame, payload: Payload) -> None:
        body = frame.WhichOneof("body")
        job = self.jobs.get((frame.request_id, frame.epoch))
        if body in ("open", "ping"):
            self._heard_from[peer] = time.monotonic()
        elif body == "end":
            self.transport.to_peer(peer)(Key.of(frame).frame(decline=Signal()), ())
        if job is None:
            if body == "open":
                self._open(Key.of(frame), peer, frame.open)
        elif body in ("data", "end"):
            self.attend(job, self._receive_input, job, peer, frame, payload)
        elif body == "credit":
            self.attend(job, job.reports.receive, frame)
        elif body == "cancel":
            self.end(job, Cancelled("the request was cancelled"))

    def _receive_input(self, job: LiveJob, peer: bytes, frame: Frame, payload: Payload) -> None:
        event = job.inlet.receive(frame, payload, self.transport.to_peer(peer))
        if isinstance(event, Chunk):
            self.worker.inputs.validate(event.kind, event.tensors)
        if event is not None:
            job.inbox.append(event)

    def _open(self, key: Key, owner: bytes, opening: Open) -> None:
        try:
            if not (opening.window and math.isfinite(opening.slack_seconds + opening.replayed_seconds)):
                raise DecodeError
            job = self.jobs[key] = LiveJob(self, key, owner, opening)
        except ZMQError:  # its next endpoint is no address
            raise DecodeError from None
        self.attend(job, self._admit, job)

    def _admit(self, job: LiveJob) -> None:
        if self.draining:
            raise Unavailable(f"the {self.stage} is shutting down")
        if len(self.jobs) > self._max_jobs:
            raise Overloaded(f"the {self.stage} holds its limit of {self._max_jobs} requests")
        check_options(job.options)
        job.state = self.worker.open(job.options)
        self.transport.to_peer(job.owner)(job.key.frame(opened=Signal()), ())

    def _receive_from_next(self, _: str, frame: Frame, __: Payload) -> None:
        if (job := self.jobs.get((frame.request_id, frame.epoch))) is None:
            return
        if frame.HasField("slack_seconds"):
            self.attend(job, job.deadline.postpone, self.clock() + frame.slack_seconds)
        else:
            job.answered |= frame.HasField("decline")
            self.attend(job, job.output.receive, frame)

    def _lose_next(self, endpoint: str) -> None:
        for job in [job for job in self.jobs.values() if job.next_endpoint == endpoint and not job.answered]:
            message = f"the {self.stage} cannot reach {endpoint.removeprefix('tcp://')}, its next stage"
            self.end(job, Unavailable(message, reason=Reason.REPLICA_LOST, endpoint=endpoint))

    async def _expire_leases(self) -> None:
        while True:
            await asyncio.sleep(self._lease_seconds / 5)
            now = time.monotonic()
            self._heard_from = {peer: at for peer, at in self._heard_from.items() if now - at < self._lease_seconds}
            for job in list(self.jobs.values()):
                if job.owner not in self._heard_from:
                    self.end(job, Unavailable(f"the {self.stage} lost touch with the caller"))
