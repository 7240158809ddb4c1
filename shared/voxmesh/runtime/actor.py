"""The actor: the one owner of a stage's requests. A step is choose, run, record."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from google.protobuf.message import DecodeError
from zmq import ZMQError

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import check_options
from voxmesh.core.metrics import BATCH_ROWS, QUEUED, STEP_SECONDS
from voxmesh.core.tasks import internal_error, run_together
from voxmesh.errors import Cancelled, MeshError, Overloaded, Reason, TimedOut, Unavailable
from voxmesh.runtime.cores import lower_priority
from voxmesh.runtime.deadline import FIRST_AUDIO_DUE, URGENT_SECONDS, Neighbours, StandAside
from voxmesh.runtime.job import LiveJob
from voxmesh.runtime.worker import Worker
from voxmesh.transport.socket import Links, Listener, Wire
from voxmesh.transport.stream import Key, Outcome
from voxmesh.v1.stream_pb2 import Frame, Open
from voxmesh.v1.types_pb2 import Finish, Signal, Work

OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # as torch says it of a GPU, and of a CPU
RECHECK_SECONDS = 0.05
ASIDE_RECHECK_SECONDS = 0.01
TEXT_SECONDS = 0.05  # between the sendings of held text
PLAN_AFTER_SECONDS = 0.001  # by then the step is inside its kernels, and no longer wants the GIL


class Actor:
    """Runs one worker behind one ZeroMQ socket, which is its mailbox.

    `compute` has one thread, and each step runs there inside `step_context`, which is given the moment at which the
    step is due. A job whose caller has been silent for `lease_seconds` is cancelled. Without `by_deadline`, jobs go
    by arrival.

    `neighbours` is given on a CPU, which the stages share and on which more rows make a step longer. There a step
    is for the urgent jobs, and may stand aside. Elsewhere the CPU is free during a step, and plans the next.

    `check_device` is called after a step has failed. If it raises, so does `serve`, and the jobs resume elsewhere.
    """

    def __init__(
        self,
        stage: str,
        worker: Worker[Any, Any],
        compute: Executor,
        host: str = "127.0.0.1",
        port: int = 0,
        max_jobs: int = 256,
        lease_seconds: float = 10.0,
        step_context: Callable[[float], AbstractContextManager[object]] = nullcontext,
        on_idle: Callable[[], None] = lambda: None,
        wire: Wire = Wire(),  # noqa: B008
        by_deadline: bool = True,
        neighbours: Neighbours | None = None,
        clock: Callable[[], float] = time.monotonic,
        check_device: Callable[[], None] = lambda: None,
    ) -> None:
        self.stage = stage
        self.worker = worker
        self._compute = compute
        self._max_jobs = max_jobs
        self._lease_seconds = lease_seconds
        self._step_context = step_context
        self._on_idle = on_idle
        self._check_device = check_device
        self._by_deadline = by_deadline
        self._stand_aside = StandAside(neighbours, worker.makes_speech) if neighbours else None
        self._runs_on_cpu = neighbours is not None
        self.clock = clock
        self._text_due_at = 0.0
        self.jobs: dict[Key, LiveJob] = {}
        self.listener = Listener(host, port, wire, self._receive)
        self.links = Links(wire, self._receive_from_next, self._lose_next)
        self.helpers = ThreadPoolExecutor(4, "prepare")
        self.background = ThreadPoolExecutor(2, "background", lower_priority)
        self.largest_batch = 0
        self.step_started_at: float | None = None
        self.draining = False
        self._heard_from: dict[bytes, float] = {}
        self._wake = asyncio.Event()
        self._queued = QUEUED.labels(stage)
        self._batch_rows = BATCH_ROWS.labels(stage)
        self._step_seconds = STEP_SECONDS.labels(stage)

    async def serve(self) -> None:
        try:
            await run_together(self._step_forever(), self._expire_leases())
        finally:
            for job in list(self.jobs.values()):
                self.end(job, Unavailable(f"the {self.stage} is shutting down"))
            self.listener.close()
            self.links.close()
            self.helpers.shutdown(wait=False, cancel_futures=True)
            self.background.shutdown(wait=False, cancel_futures=True)
            await self.worker.close()

    async def _step_forever(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            if not self._wake.is_set():
                # A worker may be holding back work that falls due with time alone.
                is_aside = self._stand_aside and self._stand_aside.is_waiting
                seconds = ASIDE_RECHECK_SECONDS if is_aside else RECHECK_SECONDS
                alarm = loop.call_later(seconds if self.jobs else 3600, self._wake.set)
                await self._wake.wait()
                alarm.cancel()
            self._wake.clear()
            await self._step()

    def _choose(self, jobs: list[LiveJob]) -> list[tuple[Any, Any]]:
        """If the worker fails, it may have changed any of the jobs that it was given, so they all end."""
        try:
            return self.worker.choose(jobs) if jobs else []
        except Exception as error:
            failure = self._internal(error)
            for job in jobs:
                self.end(job, failure)
            return []

    def _plan_ahead(self) -> None:
        try:
            self.worker.plan_ahead(self._ready(self.clock()))
        except Exception as error:
            self._internal(error)  # it is logged, and the next `choose` plans for itself

    def _ready(self, now: float) -> list[LiveJob]:
        """The jobs that may run, in order."""
        jobs = [job for job in self.jobs.values() if job.runnable and self.worker.has_work(job)]
        if self._by_deadline:
            for job in jobs:
                job.due_in_seconds = job.deadline.due(now) - now
            jobs.sort(key=lambda job: (job.due_in_seconds, job.deadline.served_at))
        return jobs

    def _next_batch(self, ready: list[LiveJob], now: float) -> list[tuple[Any, Any]]:
        aside = self._stand_aside
        if aside is None:
            return self._choose(ready)
        if urgent := [job for job in ready if job.due_in_seconds < URGENT_SECONDS]:
            if aside.should(now, urgent[0].due_in_seconds):
                return []
            if batch := self._choose(ready if self.worker.takes_all_jobs else urgent):
                return batch
        if len(urgent) == len(ready):
            aside.stop_waiting()
            return []
        return [] if aside.should(now, URGENT_SECONDS) else self._choose([job for job in ready if not job.released])

    async def _step(self) -> None:
        self._expire()
        now = self.clock()
        if now >= self._text_due_at:
            self._text_due_at = now + TEXT_SECONDS
            for job in self.jobs.values():
                job.send_held_text()
        ready = self._ready(now)
        batch = self._next_batch(ready, now)
        jobs: set[LiveJob] = {job for job, _ in batch}
        self._queued.set(len(ready) - len(jobs) if batch else 0)
        self._count_queue_time(ready, jobs, now)
        if not batch:
            return self._on_idle()
        self.largest_batch = max(self.largest_batch, len(batch))
        due = self._due(min(jobs, key=lambda job: job.due_in_seconds), now)
        results, seconds = await self._run_on_compute_thread([row for _, row in batch], due)
        self._batch_rows.observe(len(batch))
        self._step_seconds.observe(seconds)
        self._charge(batch, started_at=now)
        for job in jobs:
            job.steps += 1
            job.queued_at = None
            job.compute_seconds += seconds
            if job.compute_seconds % 1 < seconds:  # or the caller would take long, silent work for a stall
                job.report_timing()
            if job.options.timeline:
                job.report(Chunk("work", work=Work(stage=self.stage, seconds=seconds, batch_rows=len(batch))))
        for (job, row), result in zip(batch, results, strict=True):
            if not job.released:
                with self.attending(job):
                    if isinstance(result, MeshError):
                        raise result
                    self.worker.record(job, row, result)
        self._wake.set()

    def _count_queue_time(self, ready: Sequence[LiveJob], chosen: set[LiveJob], now: float) -> None:
        """A job that its worker holds back while nothing else runs, as for a longer chunk, is not queueing."""
        is_waiting = chosen or (self._stand_aside and self._stand_aside.is_waiting)
        for job in ready:
            if job.queued_at is not None:
                job.queue_seconds += now - job.queued_at
            job.queued_at = now if is_waiting and job not in chosen else None

    def _due(self, job: LiveJob, now: float) -> float:
        is_urgent = self._by_deadline and job.due_in_seconds < URGENT_SECONDS
        if is_urgent and self.worker.makes_speech and job.deadline.awaits_first_audio:
            return FIRST_AUDIO_DUE
        return now + job.due_in_seconds

    async def _run_on_compute_thread(self, rows: Sequence[Any], due: float) -> tuple[Sequence[Any], float]:
        """Meanwhile the event loop sends the last step's output."""
        loop = asyncio.get_running_loop()
        self.step_started_at = time.monotonic()
        planning = None if self._runs_on_cpu else loop.call_later(PLAN_AFTER_SECONDS, self._plan_ahead)
        outcome = await loop.run_in_executor(self._compute, self._run, rows, due)
        if planning:
            planning.cancel()
        self.step_started_at = None
        return outcome

    def _charge(self, batch: Sequence[tuple[LiveJob, Any]], started_at: float) -> None:
        now = self.clock()
        costs = [self.worker.cost(row) for _, row in batch]
        seconds_per_cost = (now - started_at) / sum(costs)
        for (job, _), cost in zip(batch, costs, strict=True):
            job.deadline.charge(now, cost * seconds_per_cost)

    def _run(self, rows: Sequence[Any], due: float) -> tuple[Sequence[Any], float]:
        try:
            with self._step_context(due):
                started_at = time.monotonic()
                results = self.worker.run(rows)
            assert len(results) == len(rows), f"{len(results)} results for {len(rows)} rows"
            return results, time.monotonic() - started_at
        except Exception as error:
            failure = self._internal(error)
            self._check_device()
            return [failure] * len(rows), 0

    def _internal(self, error: Exception) -> MeshError:
        failure = internal_error(f"the {self.stage}", error)
        if isinstance(error, MemoryError) or any(words in str(error) for words in OUT_OF_MEMORY):
            failure = Overloaded(f"the {self.stage} ran out of memory in this request's step")
        failure.stage = self.stage
        return failure

    @contextmanager
    def attending(self, job: LiveJob) -> Iterator[None]:
        """Wrap anything that changes a job: take the input that now fits, and let an error end it alone."""
        try:
            yield
            while job.inbox and not job.released:
                if isinstance(job.inbox[0], Finish):
                    job.inbox.clear()
                    job.input_ended = True
                    self.worker.end_input(job)
                elif self.worker.has_room(job):
                    if trail := job.inbox[0].trail:
                        job.chose(trail)
                    self.worker.accept(job, job.inbox[0])
                    job.inbox.popleft()
                    job.inlet.consumed()
                else:
                    break
            if self.step_started_at and job.queued_at is None and job.runnable and self.worker.has_work(job):
                job.queued_at = self.clock()  # its work came during a step
            self._settle(job)
        except MeshError as error:
            self.end(job, error)
        except Exception as error:
            self.end(job, self._internal(error))
        self._wake.set()

    def end(self, job: LiveJob, outcome: Outcome) -> None:
        """The one release path."""
        first = not job.released
        job.outcome = outcome
        if first:
            job.report_timing()
            job.inlet.decline()
            for future in job.deferred:
                future.cancel()
            if job.state is not None:
                self.worker.release(job)
                job.state = None
        job.output.end(outcome)
        self._settle(job)
        self._wake.set()

    def _settle(self, job: LiveJob) -> None:
        """Forget a released job once its backlog has left. The caller hears last, so it hears the truth."""
        error = job.outcome if isinstance(job.outcome, MeshError) else None
        if job.outcome is not None and job.output.closed and (job.answered or error):
            job.reports.end(job.outcome)
            if job.reports.closed and self.jobs.get(job.key) is job:
                del self.jobs[job.key]
                times = {"compute_seconds": job.compute_seconds, "queue_seconds": job.queue_seconds}
                job.record.close(error, epoch=job.key.epoch, steps=job.steps, **times)

    def _receive(self, peer: bytes, frame: Frame, buffers: list[bytes]) -> None:
        body = frame.WhichOneof("body")
        key = Key.of(frame)
        job = self.jobs.get(key)
        if body in ("open", "ping"):
            self._heard_from[peer] = time.monotonic()
        elif body == "end":
            self.listener.sender(peer)(key.frame(decline=Signal()), ())
        if body == "open" and job is None:
            self._open(key, peer, frame.open)
        elif job is not None:
            with self.attending(job):
                if body == "cancel":
                    raise Cancelled("the request was cancelled")
                elif body == "credit":
                    job.reports.receive(frame)
                elif body in ("data", "end"):
                    event = job.inlet.receive(frame, buffers, self.listener.sender(peer))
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
        with self.attending(job):
            if self.draining:
                raise Unavailable(f"the {self.stage} is shutting down")
            if len(self.jobs) > self._max_jobs:
                raise Overloaded(f"the {self.stage} holds its limit of {self._max_jobs} requests")
            check_options(opening.options)
            job.state = self.worker.open(opening.options)
            self.listener.sender(owner)(key.frame(opened=Signal()), ())

    def _receive_from_next(self, _: str, frame: Frame, __: list[bytes]) -> None:
        if job := self.jobs.get(Key.of(frame)):
            with self.attending(job):
                if frame.HasField("slack_seconds"):
                    job.deadline.postpone(self.clock() + frame.slack_seconds)
                else:
                    job.answered |= frame.HasField("decline")
                    job.output.receive(frame)

    def _lose_next(self, endpoint: str) -> None:
        for job in [job for job in self.jobs.values() if job.next_endpoint == endpoint and not job.answered]:
            message = f"the {self.stage} cannot reach {endpoint.removeprefix('tcp://')}, its next stage"
            self.end(job, Unavailable(message, reason=Reason.REPLICA_LOST, endpoint=endpoint))

    def _expire(self) -> None:
        now = self.clock()
        for job in [job for job in self.jobs.values() if job.expires_at < now]:
            self.end(job, TimedOut(f"the request's deadline passed in the {self.stage}"))

    async def _expire_leases(self) -> None:
        while True:
            await asyncio.sleep(self._lease_seconds / 5)
            now = time.monotonic()
            self._heard_from = {peer: at for peer, at in self._heard_from.items() if now - at < self._lease_seconds}
            for job in list(self.jobs.values()):
                if job.owner not in self._heard_from:
                    self.end(job, Unavailable(f"the {self.stage} lost touch with the caller"))
            self._expire()
